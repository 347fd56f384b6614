"""Serve a language model in int8 behind an OpenAI-compatible API, with streaming and continuous batching."""

import argparse
import functools
import importlib.util
import json
import os
import signal
import socket
import sys
from contextlib import redirect_stdout, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from tritonq.blocks import int8_cache
from tritonq.cli import arguments, loading
from tritonq.core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_PACKAGES = ("transformers", "fastapi", "openai", "pydantic", "uvicorn")

#: transformers would fill 60% of the host's memory with the cache, and let one long prompt stall every stream.
_CPU_CACHE_TOKENS = 16384
_CPU_BATCH_TOKENS = 512
_PAGE_TOKENS = 256

_NO_INT8_PAGES = "--kv-cache int8 needs --sequential, since the paged cache of a batch holds floats"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder, of a float model or an int8 checkpoint")
    arguments.add_source_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    count: dict[str, Any] = {"type": arguments.positive_int, "metavar": "N"}
    parser.add_argument("--max-model-len", help="tokens in a prompt and its answer (default: the model's)", **count)
    batching = parser.add_mutually_exclusive_group()
    batching.add_argument(
        "--cache-tokens",
        help=f"tokens that all requests hold together (default: {_CPU_CACHE_TOKENS}; on a GPU, all that fit)",
        **count,
    )
    batching.add_argument("--sequential", action="store_true", help="answer one request at a time, without batching")
    arguments.add_selection_arguments(parser, embeddings=True)
    arguments.add_common_arguments(parser)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def run(args: argparse.Namespace) -> None:
    device, dtype = arguments.placement(args)
    server, source = _server(), arguments.source(args)
    config = loading.load_config(args.model, **source)
    loading.check_causal(config)
    arguments.check_not_converting(args, config)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context and (args.max_model_len or 0) > context:
        raise InputError(f"--max-model-len {args.max_model_len} exceeds the model's {context}")
    tokenizer = loading.load_tokenizer(args.model, **source)
    if not args.sequential and (obstacle := server.batching_obstacle(config)) is not None:
        raise InputError(f"transformers cannot batch a {config.model_type} model ({obstacle}); pass --sequential")
    if args.kv_cache and not args.sequential:
        raise InputError(_NO_INT8_PAGES)
    options = engine_options(device, args.max_model_len or context, args.cache_tokens, args.sequential)

    with _listen(args.host, args.port) as listener, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        line = json.dumps({"model": args.model, "url": url}) if args.json else f"serving {args.model} at {url}"
        load = functools.partial(_load, args, device, dtype)
        announce = functools.partial(print, line, file=sys.stdout, flush=True)
        try:
            with redirect_stdout(sys.stderr):  # for the log of requests
                server.serve(args.model, load, tokenizer, listener, announce, source, **options)
        except RuntimeError as error:  # the model's process failed, and has logged why
            raise InputError(f"cannot serve {args.model}: {error}") from error


def engine_options(
    device: torch.device, context: int | None, cache_tokens: int | None = None, sequential: bool = False
) -> dict[str, Any]:
    """The options of transformers' server, by the names of its flags."""
    options = {"continuous_batching": not sequential, "max_model_len": context}
    if sequential:
        return options
    if device.type == "cpu":
        cache_tokens, options["cb_max_batch_tokens"] = cache_tokens or _CPU_CACHE_TOKENS, _CPU_BATCH_TOKENS
    if cache_tokens:
        options["max_model_len"] = min(context or cache_tokens, cache_tokens)
        options["cb_num_blocks"] = -(-cache_tokens // _PAGE_TOKENS)
    return options


def engine_environment(device: torch.device) -> dict[str, str]:
    """A CPU's attention reads shared keys where they are, so transformers need not copy them for each head."""
    return {"TRANSFORMERS_SDPA_FORCE_GQA": "1"} if device.type == "cpu" else {}


def _server() -> ModuleType:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f"this command needs {', '.join(missing)}: install tritonq's `serve` extra")
    from transformers import __version__ as version

    if tuple(map(int, version.split(".")[:2])) < (5, 27):
        raise InputError(f"this command needs transformers 5.27, not {version}: install tritonq's `serve` extra")
    from tritonq.plugins import server

    return server


def _listen(host: str, port: int) -> socket.socket:
    """Bind the port before the model loads, so that a port in use is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token would wait for the one after it
    return listener


def _load(args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> "PreTrainedModel":
    """Load and convert the model. This runs in the model's process."""
    os.environ.update(engine_environment(device) | ({"TRITONQ_BACKEND": args.backend} if args.backend else {}))
    model = loading.load_model(args.model, device, dtype, **arguments.source(args))
    if int8_cache.is_used_in(model) and not args.sequential:
        raise InputError(_NO_INT8_PAGES)
    print(f"{arguments.ensure_int8(model, args)}\n{args.model}: {arguments.describe_int8(model)}", file=sys.stderr)
    return model
