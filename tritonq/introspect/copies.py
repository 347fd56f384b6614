"""Copies of modules that take no memory for their weights."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn


def shallow_copy(module: nn.Module) -> Any:
    """A copy that shares the tensors and the children, but not the dicts that hold them."""
    result = copy.copy(module)
    vars(result).update({name: dict(vars(module)[name]) for name in ("_parameters", "_buffers", "_modules")})
    return result


def sharing_tensors(model: nn.Module) -> Any:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def without_matrices(layer: nn.Module) -> Any:
    """A shallow copy with its weight matrices on the meta device."""
    result = shallow_copy(layer)
    for name, tensor in layer.named_parameters(recurse=False):
        if tensor.dim() > 1 and "bias" not in name:
            result._parameters[name] = meta_like(tensor)
    return result


def meta_like(tensor: Tensor) -> Any:
    """An empty meta tensor of the same shape and dtype."""
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def on_meta(model: nn.Module) -> Any:
    """A copy with its tensors on the meta device. It shares the model's other objects, which may not be copyable."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    memo: dict[int, object] = {id(tensor): meta_like(tensor) for tensor in tensors}
    pending: list[Any] = [model]
    seen = set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, nn.Module | dict | list | tuple):
            held = vars(item) if isinstance(item, nn.Module) else item
            pending += held.values() if isinstance(held, dict) else held
        elif not (callable(item) or isinstance(item, set) or type(item).__module__.startswith("tritonq.")):
            memo.setdefault(id(item), item)
    return copy.deepcopy(model, memo)
