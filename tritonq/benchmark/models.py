"""A causal language model beside its int8 copy: prefill, decode and memory. Both run eagerly, on one kind of cache."""

import copy
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.benchmark import timing
from tritonq.benchmark.checking import checked_sqnr
from tritonq.benchmark.timing import Call
from tritonq.conversion.convert import convert

_PREFILL_ROUNDS = 15
_DECODE_ROUNDS = 7
_DECODE_STEPS = 4

#: Positions that decoding takes after the prompt: the timed steps and their warm-up.
DECODE_TOKENS = (_DECODE_ROUNDS + 1) * _DECODE_STEPS


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))


@torch.no_grad()
def measure_model(model: Any, prompts: Sequence[tuple[int, int]], int8: Any = None) -> Iterator[dict[str, Any]]:
    """A row for each of `prompts` (batch size, tokens), phase and rival. Without `int8`, a copy is converted."""
    models = {"float": model, "tritonq": convert(copy.deepcopy(model)) if int8 is None else int8}
    generator = torch.Generator().manual_seed(0)
    for shape in prompts:
        ids = torch.randint(model.get_input_embeddings().num_embeddings, shape, generator=generator)
        yield from _measure_batch(models, ids.to(model.device))


def _measure_batch(models: dict[str, Any], ids: Tensor) -> Iterator[dict[str, Any]]:
    batch, prompt_tokens = ids.shape

    def prefill(model: Any) -> Call:
        return lambda: model(ids, use_cache=True, logits_to_keep=1)  # as `generate` does

    def decode(model: Any, output: Any) -> Call:
        cache = {key: output[key] for key in ("cache", "past_key_values") if key in output.keys()}  # new and old name
        return lambda: model(ids[:, -1:], use_cache=True, **cache)

    outputs: dict[str, Any] = {name: prefill(model)() for name, model in models.items()}
    checked_sqnr("the int8 model", outputs["tritonq"].logits, outputs["float"].logits, at_least=10)
    decodes = {name: decode(model, outputs[name]) for name, model in models.items()}
    for phase, calls, tokens, steps, rounds in (
        ("prefill", {name: prefill(model) for name, model in models.items()}, ids.numel(), 1, _PREFILL_ROUNDS),
        ("decode", decodes, batch, _DECODE_STEPS, _DECODE_ROUNDS),
    ):
        times = timing.measure({name: [call] * steps for name, call in calls.items()}, ids.device, rounds=rounds)
        for name, time in times.items():
            weights = weight_bytes(models[name])
            yield {
                **{"batch": batch, "prompt_tokens": prompt_tokens, "phase": phase, "rival": name, "mode": "eager"},
                **time._asdict(),
                "tokens_per_second": 1e6 * tokens / time.median_us,
                "speedup": times["float"].median_us / time.median_us,
                "weight_mb": weights / 1e6,
                # A decode step's cache is allocated before the step, so prefill alone shows a whole peak.
                "peak_mb": (weights + _peak_growth(calls[name], ids.device)) / 1e6 if phase == "prefill" else None,
            }


def _peak_growth(call: Call, device: torch.device) -> int:
    """The most bytes of tensors that `call` has alive at once, beyond those that were there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0)
