"""A compiled prefill, and `generate` under CUDA graphs, beside the float model with the same attention and cache."""

import copy
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import tritonq
from bench import results
from bench.shapes import MODELS
from tritonq.benchmark import timing
from tritonq.benchmark.checking import checked_sqnr
from tritonq.cli.arguments import placement
from tritonq.cli.loading import random_model


def _timed(calls: dict[str, Any], device: torch.device, setting: dict[str, Any], tokens: int) -> list[dict[str, Any]]:
    for call in (*calls.values(), *calls.values()):  # the first call compiles, and the second captures
        call()
    times = timing.measure({name: [call] for name, call in calls.items()}, device, rounds=3)
    return [
        setting
        | {"rival": name, **time._asdict(), "tokens_per_second": 1e6 * tokens / time.median_us}
        | {"speedup": times["float"].median_us / time.median_us}
        for name, time in times.items()
    ]


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--prefill", type=int, default=4096)
    parser.add_argument("--tokens", type=int, nargs=2, default=[1024, 128], metavar=("IN", "OUT"))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    original = random_model(transformers.AutoConfig.for_model(**MODELS[args.model]), device, dtype)
    models = {"float": original, "tritonq": tritonq.convert(copy.deepcopy(original))}
    rows: list[dict[str, Any]] = []

    def keep(new: list[dict[str, Any]]) -> None:
        rows.extend({"model": args.model} | row for row in new)
        print(results.save("generation", rows, args, device, dtype)[list(rows[0])].tail(2).to_string(index=False))

    def prompt(batch: int, length: int) -> torch.Tensor:
        return torch.randint(original.config.vocab_size, (batch, length), device=device)

    ids, (length, new) = prompt(1, args.prefill), args.tokens
    compiled = {name: torch.compile(model, mode="reduce-overhead", fullgraph=True) for name, model in models.items()}
    calls = {name: functools.partial(model, ids, use_cache=False, logits_to_keep=1) for name, model in compiled.items()}
    checked_sqnr("the int8 model", calls["tritonq"]().logits.clone(), calls["float"]().logits.clone(), at_least=10)
    keep(_timed(calls, device, {"phase": "prefill", "batch": 1, "tokens_in": args.prefill}, args.prefill))
    for batch in args.batches:
        torch.compiler.reset()
        ids, options = prompt(batch, length), {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False}
        options |= {"attention_mask": torch.ones_like(ids), "cache_implementation": "static", "pad_token_id": 0}
        calls = {name: functools.partial(model.generate, ids, **options) for name, model in models.items()}
        keep(_timed(calls, device, {"phase": "generate", "batch": batch, "tokens_in": length}, batch * new))
    return 0


if __name__ == "__main__":
    sys.exit(main())
