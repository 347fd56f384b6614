"""A whole model with random weights beside float and the other int8 paths: prefill, and decode eager and graphed.

Nothing is compiled but the peers' own layers. A decode step is one `forward` after a prompt, always at the same
position, so that it can be captured as a CUDA graph as it is.
"""

import copy
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import tritonq
from bench import results, rivals
from bench.shapes import MODELS
from tritonq.benchmark import timing
from tritonq.benchmark.checking import checked_sqnr
from tritonq.cli.arguments import placement
from tritonq.cli.loading import random_model
from tritonq.core.errors import first_line


class _PeerLayer(nn.Module):
    def __init__(self, layer: nn.Linear, rival: rivals.Rival) -> None:
        super().__init__()
        self.__dict__["run"] = rival(layer, layer.weight[:1])

    def forward(self, x: Tensor) -> Tensor:
        return self.__dict__["run"](x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _with_peer(model: Any, rival: rivals.Rival) -> Any:
    """The head stays float, as `convert` leaves it."""
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.set_submodule(name, _PeerLayer(layer, rival))
    return model


def _decode(model: Any, token: Tensor, cache: Any) -> Any:
    own = copy.copy(cache)  # the step replaces the tensors of this copy, and the prompt's stay as they are
    own.layers = [copy.copy(layer) for layer in cache.layers]
    return model(token, past_key_values=own)


def _measure(models: dict[str, Any], args: Any, device: torch.device) -> Iterator[dict[str, Any]]:
    """Of the float model and one other."""
    generator, other = torch.Generator().manual_seed(0), list(models)[1]
    for phase, batch, length in (
        ("prefill", 1, args.prefill),
        *(("decode", own, args.context) for own in args.batches),
    ):
        ids = torch.randint(models["float"].config.vocab_size, (batch, length), generator=generator).to(device)
        calls = {name: functools.partial(model, ids, logits_to_keep=1) for name, model in models.items()}
        if phase == "decode":
            cache = calls["float"]().past_key_values
            calls = {name: functools.partial(_decode, model, ids[:, -1:], cache) for name, model in models.items()}
        sqnr = checked_sqnr(f"{other}'s {phase}", calls[other]().logits, calls["float"]().logits, at_least=10)
        for graphed in (False, True) if phase == "decode" and device.type == "cuda" else (False,):
            steps = {name: [call] * (4 if phase == "decode" else 1) for name, call in calls.items()}
            times = timing.measure(steps, device, graphed, args.rounds)
            time, float_us = times[other], times["float"].median_us
            yield {
                **{"rival": other, "phase": phase, "mode": "graphed" if graphed else "eager"},
                **{"batch": batch, "prompt_tokens": length, **time._asdict(), "float_us": float_us},
                "tokens_per_second": 1e6 * (batch if phase == "decode" else length) / time.median_us,
                **{"speedup": float_us / time.median_us, "sqnr_db": sqnr, "error": ""},
            }


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--layers", type=int, help="default: all, or 8 on a GPU with under 40 GB")
    parser.add_argument("--prefill", type=int, default=4096, help="tokens of the prompt that is timed")
    parser.add_argument("--context", type=int, default=512, help="tokens before a decode step")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    sizes, label = MODELS[args.model], args.model
    if args.layers is None and device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory < 39e9:
        args.layers = min(sizes["num_hidden_layers"], 8)
    if args.layers is not None:
        sizes, label = sizes | {"num_hidden_layers": args.layers}, f"{label}, {args.layers} layers"
    original = random_model(transformers.AutoConfig.for_model(**sizes), device, dtype).requires_grad_(False)
    makers: dict[str, Any] = {"tritonq": tritonq.convert}
    makers |= {name: functools.partial(_with_peer, rival=rival) for name, rival in rivals.peers(device).items()}

    rows: list[dict[str, Any]] = []

    def keep(row: dict[str, Any]) -> None:  # a crash or a time limit later loses nothing
        rows.append({"model": label} | row)
        results.save("llama", rows, args, device, dtype)
        print(*(f"{value:.4g}" if isinstance(value, float) else value for value in row.values()), sep="\t", flush=True)

    for name, make in makers.items():
        try:
            with torch._dynamo.config.patch(recompile_limit=64):  # a peer compiles once for each shape
                for row in _measure({"float": original, name: make(copy.deepcopy(original))}, args, device):
                    if not rows:
                        print(*row, sep="\t")
                    keep(row)
        except Exception as error:
            if name == "tritonq":
                raise
            keep({"rival": name, "error": f"{type(error).__name__}: {first_line(error)}"})
    return 0


if __name__ == "__main__":
    sys.exit(main())
