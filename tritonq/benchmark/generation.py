"""The one timer of a whole language model, which `tritonq generate`, `tritonq bench` and the benchmarks share."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Generation(NamedTuple):
    tokens: Tensor  # the new ones, [batch, steps]
    times: list[float]  # in seconds: the start, then the arrival of each step's tokens

    @property
    def prompt_seconds(self) -> float:
        """The time to the first token."""
        return self.times[1] - self.times[0]

    @property
    def step_seconds(self) -> float | None:
        """The mean over the steps after the first."""
        return (self.times[-1] - self.times[1]) / (len(self.times) - 2) if len(self.times) > 2 else None


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens, already copied to the host."""

    def __init__(self, on_step: Callable[[], object]) -> None:
        self.times: list[float] = []
        self._on_step = on_step

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            self._on_step()

    def end(self) -> None:
        pass


def timed_generate(
    model: "PreTrainedModel", ids: Tensor, steps: int, on_step: Callable[[], object] = lambda: None, **options: Any
) -> Generation:
    """Time greedy decoding. `options` go to `generate`; unless they name an `eos_token_id`, all steps are taken."""
    ids, clock = ids.to(model.device), _Clock(on_step)
    usual = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    out = model.generate(ids, max_new_tokens=steps, streamer=clock, **usual | options)
    return Generation(out[:, ids.shape[1] :], clock.times)
