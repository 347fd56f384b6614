"""A whole model with random weights beside float and the other int8 paths: prefill, and decode eager and graphed.

Nothing is compiled but the peers' own layers. A decode step is one `forward` that fills the last slot of a static
cache, so that it can be captured as a CUDA graph as it is. All rivals have the same attention, and none copies keys.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

import tritonq
from bench import results, rivals
from bench.shapes import MODELS
from tritonq import backends
from tritonq.benchmark import timing
from tritonq.benchmark.checking import checked_sqnr
from tritonq.cli.arguments import placement
from tritonq.cli.loading import random_model
from tritonq.core.attention import Attention, Positions
from tritonq.core.errors import first_line
from tritonq.introspect import kv_cache

#: Many random blocks amplify rounding, so this only tells a model from noise, which has 0 dB or less.
#: `bench.check` is the strict test.
_LEAST_SQNR = 3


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


def _attend(module: Any, op: backends.DecoderCall, hidden_states: Tensor, **arguments: Any) -> tuple[Tensor, None]:
    """A decode step of Llama's attention module, with tritonq's attention op between its own projections."""
    x, config = hidden_states, module.config
    qkv = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], dim=-1)
    (cache,) = (value for value in arguments.values() if isinstance(value, transformers.Cache))  # its name varies
    layer: Any = kv_cache.layer_of(cache, module.layer_idx)
    view, _ = layer.reserve(kv_cache.Heads(len(x), config.num_key_value_heads, module.head_dim, x.dtype, x.device), 1)
    cos, sin = arguments["position_embeddings"]
    out = op(qkv, [(view, Positions(cos, sin, mask=arguments["attention_mask"]))])
    layer.commit(view, 1)
    return module.o_proj(out), None


@contextlib.contextmanager
def _same_attention(models: dict[str, Any], device: torch.device) -> Iterator[None]:
    """While it lasts, the models can only decode.

    With a static cache or under capture, transformers builds a mask, and then repeats the keys and values for each
    query head. So the rivals get the back end's attention op, as the converted model has. If there is none, all get
    PyTorch's without a mask, which a full cache does not need.
    """
    backend = backends.select(device)
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    with contextlib.ExitStack() as stack:
        for name, model in models.items():
            if not backend.attention_tokens:
                stack.enter_context(mock.patch.object(model.config, "_attn_implementation_internal", "unmasked"))
            elif name != "tritonq":
                heads = model.config.num_attention_heads, model.config.num_key_value_heads
                for module in (block.self_attn for block in model.model.layers):
                    op = backend.attention(Attention(*heads, module.head_dim, module.scaling))
                    stack.enter_context(mock.patch.object(module, "forward", functools.partial(_attend, module, op)))
        yield


def _decode_steps(models: dict[str, Any], ids: Tensor) -> dict[str, Callable[[], Any]]:
    """For each model, a step after the prompt `ids` that can be repeated. They share the float model's cache."""
    cache = transformers.StaticCache(models["float"].config, max_cache_len=ids.shape[1] + 1)
    models["float"](ids, past_key_values=cache, logits_to_keep=1)
    lengths, token = [layer.cumulative_length for layer in cache.layers], ids[:, -1:].contiguous()

    def step(model: Any) -> Any:
        out = model(token, past_key_values=cache)
        torch._foreach_sub_(lengths, 1)  # one launch takes the token back out of every layer
        return out

    return {name: functools.partial(step, model) for name, model in models.items()}


def _measure(models: dict[str, Any], args: Any, device: torch.device) -> Iterator[dict[str, Any]]:
    """Of the float model and one other. The first batch size, which the targets are for, comes before the prefill."""
    generator, other = torch.Generator().manual_seed(0), list(models)[1]
    cases = [("decode", batch, length) for batch in args.batches for length in args.context]
    cases.insert(len(args.context), ("prefill", 1, args.prefill))
    for phase, batch, length in cases:
        ids = torch.randint(models["float"].config.vocab_size, (batch, length), generator=generator).to(device)
        calls: dict[str, Any] = {
            name: functools.partial(model, ids, logits_to_keep=1) for name, model in models.items()
        }
        is_decode = phase == "decode"
        calls = _decode_steps(models, ids) if is_decode else calls
        with _same_attention(models, device) if is_decode else contextlib.nullcontext():
            sqnr = checked_sqnr(f"{other}'s {phase}", calls[other]().logits, calls["float"]().logits, _LEAST_SQNR)
            for graphed in (False, True) if is_decode and device.type == "cuda" else (False,):
                steps = {name: [call] * (4 if is_decode else 1) for name, call in calls.items()}
                times = timing.measure(steps, device, graphed, args.rounds)
                time, float_us = times[other], times["float"].median_us
                yield {
                    **{"rival": other, "phase": phase, "mode": "graphed" if graphed else "eager"},
                    **{"batch": batch, "prompt_tokens": length, **time._asdict(), "float_us": float_us},
                    "tokens_per_second": 1e6 * (batch if is_decode else length) / time.median_us,
                    **{"speedup": float_us / time.median_us, "sqnr_db": sqnr, "error": ""},
                }


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--layers", type=int, help="default: all, or 8 on a GPU with under 40 GB")
    parser.add_argument("--prefill", type=int, default=4096, help="tokens of the prompt that is timed")
    parser.add_argument("--context", type=int, nargs="+", default=[512, 4096], help="tokens before a decode step")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="time float and tritonq only; the peers compile slowly")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    sizes, label = MODELS[args.model], args.model
    if args.layers is None and device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory < 39e9:
        args.layers = min(sizes["num_hidden_layers"], 8)
    if args.layers is not None:
        sizes, label = sizes | {"num_hidden_layers": args.layers}, f"{label}, {args.layers} layers"
    original = random_model(transformers.AutoConfig.for_model(**sizes), device, dtype).requires_grad_(False)
    makers: dict[str, Any] = {"tritonq": tritonq.convert}
    peers = {} if args.no_peers else rivals.peers(device)
    makers |= {name: functools.partial(_with_peer, rival=rival) for name, rival in peers.items()}

    rows: list[dict[str, Any]] = []

    def keep(row: dict[str, Any]) -> None:  # a crash or a time limit later loses nothing
        rows.append({"model": results.label(label, device)} | row)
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
