"""Convert a language model and generate text, with memory and speed beside the float model's."""

import argparse
import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from tqdm.auto import tqdm

import tritonq
from tritonq import backends
from tritonq.benchmark.generation import timed_generate
from tritonq.benchmark.models import weight_bytes
from tritonq.cli import arguments, loading
from tritonq.core.config import dtype_name
from tritonq.core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


_TOKENS = 64
_LONG_PROMPT = 512
_INTERPRETED_TOKENS = 4  # the interpreter takes seconds for each


@dataclass
class Run:
    text: str
    tokens: int
    first_token_seconds: float
    prompt_tokens_per_second: float | None  # on a long prompt
    tokens_per_second: float | None  # after the first
    weight_bytes: int
    peak_gpu_bytes: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.add_argument("--prompt", default="Why is the sky blue?", help="what to ask (default: %(default)s)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    parser.add_argument(
        "--max-new-tokens",
        type=arguments.positive_int,
        metavar="N",
        help=f"tokens to generate (default: {_TOKENS}, or {_INTERPRETED_TOKENS} when the kernels are interpreted)",
    )
    parser.add_argument("--eager", action="store_true", help="on a GPU, do without compiling and CUDA graphs")
    arguments.add_selection_arguments(parser, embeddings=True)
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device, dtype = arguments.placement(args)
    interpreted = backends.select(device).name == "triton" and device.type == "cpu"
    tokens = args.max_new_tokens or (_INTERPRETED_TOKENS if interpreted else _TOKENS)
    source = arguments.source(args)
    arguments.check_not_converting(args, loading.load_config(args.model, **source))
    model = loading.load_model(args.model, device, dtype, **source)
    tokenizer = loading.load_tokenizer(args.model, **source)
    prompt = _encode(tokenizer, args.prompt, args.raw).to(device)
    loading.check_length(model.config, prompt.shape[1], tokens)
    graphed = device.type == "cuda" and not args.eager
    is_float = tritonq.report(model).coverage == 0  # and not an int8 checkpoint
    before = _generate(model, tokenizer, prompt, tokens, "float", True, graphed) if is_float else None
    summary = arguments.ensure_int8(model, args)
    after = _generate(model, tokenizer, prompt, tokens, "int8", not interpreted, graphed)

    if args.json:
        setting = {"model": args.model, "device": str(device), "dtype": dtype_name(dtype), "backend": summary.backend}
        setting |= {"coverage": summary.coverage, "int8_embeddings": arguments.has_int8_embeddings(model)}
        print(json.dumps(setting | {"float": before and asdict(before), "int8": asdict(after)}))
        return
    runs = {"int8": after} if before is None else {dtype_name(dtype): before, "int8": after}
    print(f"{after.text}\n\nmodel:    {args.model}, {arguments.describe_int8(model)}")
    print(f"back end: {summary.backend}\n\n{_table(runs)}")
    if interpreted:
        print("\nThe interpreter checks the kernels' values. Its speed says nothing about a GPU's.")


def _encode(tokenizer: "PreTrainedTokenizerBase", prompt: str, raw: bool) -> Tensor:
    if raw or not tokenizer.chat_template:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    else:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    if ids.numel() == 0:
        raise InputError("the prompt has no tokens: it is empty, or the model's tokenizer files are missing")
    return ids


def _generate(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    prompt: Tensor,
    tokens: int,
    label: str,
    warm_up: bool,
    graphed: bool,
) -> Run:
    options = {"eos_token_id": model.generation_config.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    if graphed:  # with a static cache, transformers compiles its step and runs it as a CUDA graph
        torch.compiler.reset()
        options["cache_implementation"] = "static"
    if warm_up:  # kernels compile here, and a graph is captured for a cache of the full length
        timed_generate(model, prompt, tokens if graphed else min(tokens, 3), **options)
    if prompt.is_cuda:
        torch.cuda.reset_peak_memory_stats(prompt.device)
    with tqdm(total=tokens, desc=f"Generating ({label})", unit="token", leave=False, disable=None) as bar:
        answer = timed_generate(model, prompt, tokens, bar.update, **options)
    peak = torch.cuda.max_memory_allocated(prompt.device) if prompt.is_cuda else None
    return Run(
        text=tokenizer.decode(answer.tokens[0], skip_special_tokens=True),
        tokens=answer.tokens.shape[1],
        first_token_seconds=answer.prompt_seconds,
        prompt_tokens_per_second=_prompt_speed(model, prompt) if warm_up else None,
        tokens_per_second=answer.step_seconds and 1 / answer.step_seconds,
        weight_bytes=weight_bytes(model),
        peak_gpu_bytes=peak,
    )


def _prompt_speed(model: "PreTrainedModel", prompt: Tensor) -> float:
    """Prefill tokens per second. The prompt is repeated to be long enough to time, and the first run warms up."""
    length = min(_LONG_PROMPT + 1, getattr(model.config, "max_position_embeddings", None) or _LONG_PROMPT + 1) - 1
    ids = prompt.repeat(1, _LONG_PROMPT // prompt.shape[1] + 1)[:, :length]
    return length / min(timed_generate(model, ids, 1).prompt_seconds for _ in range(2))


def _table(runs: dict[str, Run]) -> str:
    columns = [*runs, "speed-up"] if len(runs) > 1 else list(runs)
    lines = [" " * 28 + "".join(f"{name:>10}" for name in columns)]
    for title, field, unit in (
        ("weights in memory, MB", "weight_bytes", 1e6),
        ("peak GPU memory, MB", "peak_gpu_bytes", 1e6),
        ("first token, ms", "first_token_seconds", 1e-3),
        ("prompt, tokens per second", "prompt_tokens_per_second", 1),
        ("decoding, tokens per second", "tokens_per_second", 1),
    ):
        values = [getattr(run, field) for run in runs.values()]
        if any(value is not None for value in values):
            cells = ["-" if value is None else f"{value / unit:.{1 if value / unit >= 1 else 3}f}" for value in values]
            if field.endswith("per_second") and len(values) > 1 and all(values):
                cells.append(f"{values[1] / values[0]:.1f}x")
            lines.append(f"{title:<28}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)
