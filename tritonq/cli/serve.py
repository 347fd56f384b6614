"""Serve a language model in int8 behind an OpenAI-compatible API, with streaming and continuous batching."""

import argparse
import gc
import importlib.util
import json
import os
import signal
import socket
import sys
from contextlib import closing, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from tritonq.cli import arguments, loading
from tritonq.core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from tritonq.plugins.server.engines import Engine


_PACKAGES = ("transformers", "pydantic", "starlette", "uvicorn")
_KEY_VARIABLE = "TRITONQ_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder, of a float model or an int8 checkpoint")
    arguments.add_source_arguments(parser)
    parser.add_argument("--served-model-name", metavar="NAME", help="the model's name in the API (default: MODEL)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    access = parser.add_mutually_exclusive_group()
    access.add_argument("--api-key", metavar="KEY", help=f"the key that clients must send (default: ${_KEY_VARIABLE})")
    access.add_argument("--no-api-key", action="store_true", help="answer anyone on any address, as behind a proxy")
    count: dict[str, Any] = {"type": arguments.positive_int, "metavar": "N"}
    parser.add_argument("--max-model-len", help="tokens in a prompt and its answer (default: the model's)", **count)
    batching = parser.add_mutually_exclusive_group()
    batching.add_argument(
        "--cache-tokens",
        help="tokens that all requests hold together (default: 16384; on a GPU, all that fit)",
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
    _check_installed()
    from tritonq.plugins.server import app, engines, guards
    from tritonq.plugins.server.service import Service

    access = guards.Access(_key(args), args.no_api_key)
    if not (access.key or access.is_open or guards.is_loopback(args.host)):
        raise InputError(
            f"other machines could reach {args.host!r}, so pass --api-key or set {_KEY_VARIABLE}; "
            "behind a proxy that checks keys, pass --no-api-key"
        )
    (device, dtype), source = arguments.placement(args), arguments.source(args)
    _check_servable(args, loading.load_config(args.model, **source))
    tokenizer = loading.load_tokenizer(args.model, **source)
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise InputError(f"the tokenizer files of {args.model} are missing")
    os.environ.update(engines.environment(device))
    if args.backend:  # `use_backend` does not reach the engine's thread
        os.environ["TRITONQ_BACKEND"] = args.backend

    with _listen(args.host, args.port) as listener, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        model = loading.load_model(args.model, device, dtype, **source)
        print(f"{arguments.ensure_int8(model, args)}\n{args.model}: {arguments.describe_int8(model)}", file=sys.stderr)
        with closing(_engine(model, args)) as engine:
            service = Service(args.served_model_name or args.model, model, tokenizer, engine)
            _announce(service.name, listener, args.json)
            gc.freeze()  # or a full collection would now and then stall every stream
            try:
                with redirect_stdout(sys.stderr):  # for the log of requests
                    app.server(service, access).run([listener])
            finally:
                gc.unfreeze()  # or Triton would report leaks at exit


def _check_installed() -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f"this command needs {', '.join(missing)}: install tritonq's `serve` extra")
    from transformers import __version__ as version

    if not version.startswith("5.27."):
        raise InputError(f"this command needs transformers 5.27, not {version}: install tritonq's `serve` extra")


def _key(args: argparse.Namespace) -> str | None:
    if args.no_api_key:
        return None
    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise InputError("the API key is empty, or has characters that an HTTP header cannot hold")
    return key


def _check_servable(args: argparse.Namespace, config: "PreTrainedConfig") -> None:
    loading.check_causal(config)
    kind = loading.model_class(config, **arguments.source(args))
    if config.is_encoder_decoder or not kind.can_generate():
        raise InputError(f"{args.model} is a {kind.__name__}, and this command takes a causal language model")
    arguments.check_not_converting(args, config)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context and (args.max_model_len or 0) > context:
        raise InputError(f"--max-model-len {args.max_model_len} exceeds the model's {context}")


def _listen(host: str, port: int) -> socket.socket:
    """Bind the port before the model loads, so that a port in use is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token would wait for the one after it
    return listener


def _engine(model: "PreTrainedModel", args: argparse.Namespace) -> "Engine":
    from tritonq.plugins.server import engines

    if not args.sequential:
        try:
            return engines.Batching(model, args.max_model_len, args.cache_tokens)
        except engines.NotBatchableError as error:
            print(f"{args.model} cannot be batched, so it answers one request at a time: {error}", file=sys.stderr)
    return engines.Sequential(model, args.max_model_len)


def _announce(name: str, listener: socket.socket, as_json: bool) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    print(json.dumps({"model": name, "url": url}) if as_json else f"serving {name} at {url}", flush=True)
