"""Put a model into eval mode and out of `torch.compile`, for a while."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from tritonq.backends.choice import uninterpreted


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
