"""Run a model on batches of its inputs without changing it."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.backends.choice import uninterpreted
from tritonq.calibration.randomness import PrivateGenerators
from tritonq.core.errors import InputError


def batches_of(data: Any, option: str = "calibration") -> Iterable[Any]:
    if isinstance(data, Tensor | Mapping):  # iterating these would yield rows or keys
        return [data]
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"{option} must be an iterable of model inputs (tensors, tuples or dicts), not {data!r}")
    return data


def map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def call(model: nn.Module, batch: object, label: str, generators: PrivateGenerators | None = None) -> Any:
    """Run `model` on a copy of `batch` on the model's device. An offloaded model moves its inputs itself.

    A model that samples gets the same random numbers in every call, unless the calls share their `generators`.
    """
    if not isinstance(batch, Tensor | Mapping | list | tuple):
        raise InputError(
            f"{label} is a {type(batch).__name__}, not a tensor, tuple or dict; "
            "text needs a model that takes token ids, and cannot be mixed with tensors"
        )
    device = next(itertools.chain(model.parameters(), model.buffers())).device
    batch = map_tensors(lambda tensor: tensor.to(tensor.device if device.type == "meta" else device, copy=True), batch)
    args, kwargs = ((), batch) if isinstance(batch, Mapping) else ((batch,) if isinstance(batch, Tensor) else batch, {})
    try:
        with generators or PrivateGenerators():
            return model(*args, **kwargs)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"the float model fails on {label}: {error}") from error


@contextmanager
def temporary_eval_mode(model: nn.Module) -> Iterator[None]:
    """No gradients, dropout or running statistics. The modules' modes are put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    encoders = [module for module in model.modules() if getattr(module, "use_nested_tensor", None) is True]
    try:
        model.eval()
        with _overridden([(encoder, "use_nested_tensor", False) for encoder in encoders]), uncompiled(model):
            with torch.no_grad(), uninterpreted():
                yield
    finally:
        for module, training in modes:
            module.training = training


def uncompiled(model: nn.Module) -> AbstractContextManager[None]:
    """Bypass `torch.compile` in this model only. Compiled code would skip our hooks, or recompile for them."""

    def original(function: Any) -> Any:
        while (inner := getattr(function, "__dict__", {}).get("_torchdynamo_orig_callable")) is not None:
            function = inner
        return function

    @functools.cache
    def compiled_methods(kind: type) -> list[str]:
        functions = (item for base in kind.__mro__ for item in vars(base).items() if isinstance(item[1], FunctionType))
        return [name for name, function in functions if original(function) is not function]

    changes: list[tuple[nn.Module, str, object]] = []
    for module in model.modules():
        kind: Any = type(module)
        names = [name for name in compiled_methods(kind) if name not in vars(module)]
        overrides: dict[str, object] = {name: MethodType(original(getattr(kind, name)), module) for name in names}
        if (inner := module._modules.get("_orig_mod")) is not None:  # the wrapper that torch.compile returns
            overrides["forward"] = inner
        elif (forward := vars(module).get("forward")) is not original(forward):
            overrides["forward"] = original(forward)
        if vars(module).get("_compiled_call_impl") is not None:
            overrides["_compiled_call_impl"] = None
        changes += [(module, name, value) for name, value in overrides.items()]
    return _overridden(changes)


@contextmanager
def _overridden(changes: list[tuple[nn.Module, str, object]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, value in changes:
            attributes = vars(module)
            if name in attributes:
                stack.callback(attributes.update, {name: attributes[name]})
            else:
                stack.callback(attributes.pop, name, None)
            attributes[name] = value
        yield


def tensors_in(value: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors
