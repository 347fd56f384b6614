"""A causal language model beside its int8 copy: prefill, decode and memory. Both run eagerly, on one kind of cache."""

import copy
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tritonq.benchmark.checking import checked_sqnr
from tritonq.benchmark.generation import timed_generate
from tritonq.benchmark.timing import Call, Timing
from tritonq.conversion.convert import convert

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_ROUNDS = 5

#: The tokens that each run generates after its prompt.
DECODE_TOKENS = 17


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))


@torch.no_grad()
def measure_model(
    model: "PreTrainedModel", prompts: Sequence[tuple[int, int]], int8: "PreTrainedModel | None" = None
) -> Iterator[dict[str, Any]]:
    """A row for each of `prompts` (batch size, tokens), phase and rival. Without `int8`, a copy is converted."""
    models = {"float": model, "tritonq": convert(copy.deepcopy(model)) if int8 is None else int8}
    generator = torch.Generator().manual_seed(0)
    for shape in prompts:
        ids = torch.randint(model.get_input_embeddings().num_embeddings, shape, generator=generator)
        yield from _measure_batch(models, ids.to(model.device))


def _measure_batch(models: "dict[str, PreTrainedModel]", ids: Tensor) -> Iterator[dict[str, Any]]:
    batch, prompt_tokens = ids.shape

    def prefill(model: "PreTrainedModel") -> Any:
        return model(ids, use_cache=True, logits_to_keep=1)  # as `generate` does

    checked_sqnr("the int8 model", prefill(models["tritonq"]).logits, prefill(models["float"]).logits, at_least=10)
    rounds = [
        {name: timed_generate(model, ids, DECODE_TOKENS) for name, model in models.items()} for _ in range(_ROUNDS + 1)
    ]
    for phase, tokens, field in (("prefill", ids.numel(), "prompt_seconds"), ("decode", batch, "step_seconds")):
        # The first round warms up.
        times = {name: Timing.of([1e6 * getattr(runs[name], field) for runs in rounds[1:]]) for name in models}
        for name, time in times.items():
            weights, call = weight_bytes(models[name]), functools.partial(prefill, models[name])
            yield {
                **{"batch": batch, "prompt_tokens": prompt_tokens, "phase": phase, "rival": name, "mode": "eager"},
                **time._asdict(),
                "tokens_per_second": 1e6 * tokens / time.median_us,
                "speedup": times["float"].median_us / time.median_us,
                "weight_mb": weights / 1e6,
                # A decode step's cache is allocated before the step, so prefill alone shows a whole peak.
                "peak_mb": (weights + _peak_growth(call, ids.device)) / 1e6 if phase == "prefill" else None,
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
