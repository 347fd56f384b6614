"""Batches of model inputs: reading them, running them without a trace, and keeping a few for later passes."""

import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.errors import InputError
from tritonq.ops.backend import uninterpreted

_MOST_BATCHES = 32
_MOST_BYTES = 64 << 20


def batches_of(data: Any, option: str = "calibration") -> Iterable[Any]:
    if isinstance(data, Tensor | Mapping):  # iterating these would yield rows or keys
        return [data]
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"{option} must be an iterable of model inputs (tensors, tuples or dicts), not {data!r}")
    return data


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def call(model: nn.Module, batch: Any, label: str) -> Any:
    """Run `model` on a copy of `batch` on its device. An offloaded model has none, and moves its inputs itself."""
    if not isinstance(batch, Tensor | Mapping | list | tuple):
        raise InputError(f"{label} is a {type(batch).__name__}, not a tensor, tuple or dict; tokenize text first")
    device = next(itertools.chain(model.parameters(), model.buffers())).device
    batch = map_tensors(lambda tensor: tensor.to(tensor.device if device.type == "meta" else device, copy=True), batch)
    args, kwargs = ((), batch) if isinstance(batch, Mapping) else ((batch,) if isinstance(batch, Tensor) else batch, {})
    try:
        return model(*args, **kwargs)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"the float model fails on {label}: {error}") from error


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """No gradients, dropout or running statistics. The modules' modes and the random state are put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = sorted({tensor.device.index for tensor in model.parameters() if tensor.is_cuda})
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)  # it would hand attention nested tensors
        with torch.no_grad(), torch.random.fork_rng(gpus, device_type="cuda"), _uncompiled(), uninterpreted():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for module, training in modes:
            module.training = training


def _uncompiled() -> AbstractContextManager[Any]:
    """A compiled model would compile anew for our hooks. Importing the compiler takes seconds, if nothing has."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


class Padding:
    """Tells the rows of a layer's input that are real tokens, from the attention masks of a batch."""

    def __init__(self, batch: Any = None) -> None:
        named = batch if isinstance(batch, Mapping) else {}
        matrices = {key: value for key, value in named.items() if isinstance(value, Tensor) and value.dim() == 2}
        self._masks = [mask != 0 for key, mask in matrices.items() if str(key).endswith("attention_mask")]
        if "decoder_input_ids" in matrices and "decoder_attention_mask" not in matrices:
            self._masks.append(torch.ones_like(matrices["decoder_input_ids"], dtype=torch.bool))

    def rows(self, x: Tensor) -> Tensor:
        """`x` [..., K] as [M, K], without the padding tokens."""
        return (
            torch.cat(x.unbind()).flatten(end_dim=-2) if x.is_nested else x.reshape(-1, x.shape[-1])[self.real_rows(x)]
        )

    def real_rows(self, x: Tensor) -> Tensor | slice:
        """An index into the rows of `x` [..., K]. Where two masks fit, a row counts if it is real under either."""
        fitting = [mask.flatten() for mask in self._masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
        return torch.stack(fitting).any(dim=0).to(x.device) if fitting else slice(None)


class Sample:
    """Copies of a bounded, evenly drawn share of the batches, so that the data is read only once."""

    def __init__(self) -> None:
        self.firsts: list[Any] = []  # the first batch to reach each layer, which is never dropped
        self._others: list[Any] = []
        self._seen = 0
        self._random = random.Random(0)

    def offer(self, batch: Any, first_to_a_layer: bool) -> None:
        def copy() -> Any:
            return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), batch)

        if first_to_a_layer:
            self.firsts.append(copy())
            return
        self._seen += 1
        sizes: list[int] = []
        map_tensors(lambda tensor: sizes.append(tensor.nbytes), [batch, *self._others])
        if len(self._others) + 1 < _MOST_BATCHES and sum(sizes) <= _MOST_BYTES:
            self._others.append(copy())
        elif (place := self._random.randrange(self._seen)) < len(self._others):
            self._others[place] = copy()

    @property
    def batches(self) -> list[Any]:
        return self.firsts + self._others
