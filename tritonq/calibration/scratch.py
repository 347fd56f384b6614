"""A copy of a model for trial runs, which takes no memory for weights and leaves no trace on the original."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tritonq.calibration.batches import tensors_in
from tritonq.calibration.modes import uncompiled
from tritonq.core.quiet import no_warnings
from tritonq.introspect import offload
from tritonq.nn.sharded import is_sharded


@contextmanager
def scratch_copy(model: nn.Module) -> Iterator[nn.Module]:
    """Yield a copy without hooks that shares the model's tensors. Its writes to them are undone at the end."""
    modules, tensors = list(model.modules()), list(itertools.chain(model.parameters(), model.buffers()))
    memo: dict[int, Any] = {id(hook): hook for hook in offload.hooks_in(model)}
    memo |= {id(tensor): _alias(tensor) for tensor in tensors}
    for module in modules:
        memo |= {id(hooks): type(hooks)() for hooks in (module._forward_pre_hooks, module._forward_hooks)}
    try:
        with no_warnings():
            with uncompiled(model):
                trial_model = copy.deepcopy(model, memo)
            for module in trial_model.modules():  # such a patch would call the original
                if isinstance(vars(module).get("forward"), FunctionType) and _can_unpatch(module):
                    del vars(module)["forward"]
            with _undoing_writes(tensors):
                yield trial_model
    finally:
        for module in modules:  # reference cycles would keep the float weights alive
            if id(module) in memo:
                vars(memo[id(module)]).clear()


def _can_unpatch(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not any(map(is_sharded, module.modules()))


def _address(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return tensor.untyped_storage().data_ptr() if is_plain else None


def _alias(tensor: Tensor) -> Tensor:
    """A new tensor on the same memory, so that assigning to its `.data` changes only the copy."""
    if _address(tensor) is None:
        return tensor
    with torch.inference_mode(tensor.is_inference()):
        alias = nn.Parameter(tensor.data, False) if isinstance(tensor, nn.Parameter) else tensor.data
    vars(alias).update(vars(tensor))
    return alias


class _Journal(TorchDispatchMode):
    def __init__(self, addresses: set[int | None]) -> None:
        super().__init__()
        self.entries: list[tuple[Tensor, Tensor]] = []
        self._addresses = addresses - {None}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func._schema.is_mutable:
            for at, argument in enumerate(func._schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    written = tensors_in(args[at] if at < len(args) else (kwargs or {}).get(argument.name))
                    watched = (tensor for tensor in written if _address(tensor) in self._addresses)
                    self.entries += [(tensor.data, tensor.clone()) for tensor in watched]
        return func(*args, **kwargs or {})


@contextmanager
def _undoing_writes(tensors: list[Tensor]) -> Iterator[None]:
    journal = _Journal(set(map(_address, tensors)))
    torch._C._push_on_torch_dispatch_stack(journal)  # `with journal` would also set flags of the whole process
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        with torch.inference_mode():
            for tensor, before in reversed(journal.entries):
                tensor.copy_(before)
