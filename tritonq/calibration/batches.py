"""Run a model on batches of its inputs, and leave no trace on it."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.backends.choice import uninterpreted
from tritonq.core.errors import InputError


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
        raise InputError(
            f"{label} is a {type(batch).__name__}, not a tensor, tuple or dict; "
            "text needs a model that takes token ids, and cannot be mixed with tensors"
        )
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
def temporary_eval_mode(model: nn.Module) -> Iterator[None]:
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


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found
