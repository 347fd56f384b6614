"""Tell what is watching a module's calls: PyTorch's hooks, accelerate's patches, transformers' recorders."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from tritonq.introspect.tensor_parallel import is_shard


def watches_every_call() -> bool:
    """Whether gradients, autocast, tracing or a global hook make every block call its modules one by one."""
    return bool(
        torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch.jit.is_tracing()
    )


def is_patched(module: nn.Module) -> bool:
    return "forward" in module.__dict__ and getattr(module.forward, "__func__", None) is not type(module).forward


def recorders_on(module: nn.Module) -> list[Callable[[], bool]] | None:
    """A check for each of transformers' output hooks on `module`. None if it has any other hook, or a patch.

    Once transformers has been asked for hidden states or attentions, it leaves hooks on the model for good. Those do
    nothing until it is asked again, and each check tells whether its hook is collecting outputs now.
    """
    if module._forward_pre_hooks or is_patched(module) or is_shard(module):
        return None
    if module._forward_hooks and torch.compiler.is_compiling():
        return None
    recorders: list[Any] = [_recorder(hook) for hook in module._forward_hooks.values()]
    return None if None in recorders else recorders


def _recorder(hook: object) -> Callable[[], bool] | None:
    """The check for one of transformers' output hooks, or None for any other hook."""
    if not inspect.isfunction(hook) or hook.__module__ != "transformers.utils.output_capturing":
        return None
    variables = inspect.getclosurevars(hook)
    collector, key = variables.globals.get("_active_collector"), variables.nonlocals.get("key")
    return None if collector is None or key is None else functools.partial(_is_collecting, collector, key)


def _is_collecting(collector: Any, key: str) -> bool:
    return key in (collector.get() or ())


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Set the module's class, and update the bound forwards that accelerate keeps on the instance."""
    if getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward:
        vars(module)["_old_forward"] = types.MethodType(kind.forward, module)
    if not is_patched(module):
        vars(module).pop("forward", None)
    module.__class__ = kind


def is_placed(module: nn.Module) -> bool:
    """Whether accelerate moves its inputs, and perhaps swaps the tensors of all its modules."""
    return "_hf_hook" in module.__dict__
