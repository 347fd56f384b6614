"""`dequantize`: turn an int8 model back into a float one."""

from torch import nn

from tritonq.blocks import int8_cache
from tritonq.conversion.finalize import Model, finalize
from tritonq.conversion.notes import set_remarks
from tritonq.core.errors import InputError
from tritonq.introspect import heads, offload
from tritonq.nn import plans
from tritonq.nn.layer import Int8Layer, int8_layers
from tritonq.nn.replacement import Replacement
from tritonq.nn.sharded import is_sharded
from tritonq.ops.checks import check_module


def dequantize(model: Model) -> Model:
    """Replace the int8 layers of `model` with float ones, in place, and return it.

    Their weights are what the codes stand for, with smoothing and rotation undone, so they keep the rounding error.
    Modules that take codes as their input stay as they are.
    """
    check_module("dequantize", model)
    check_whole(model)
    if not int8_layers(model):
        raise InputError(f"{type(model).__name__} has no int8 layer to dequantize")
    ties = {layer: layer.owner for layer in int8_layers(model).values() if layer.owner is not None}
    for module in model.modules():
        plans.forget(module)
        int8_cache.forget(module)
    try:
        _to_float(model)
        for layer, owner in ties.items():
            if not isinstance(owner, Int8Layer):  # which it still is if it lies outside this model
                layer.register_parameter("weight", owner.weight)
    finally:
        finalize(model, True)  # it unfuses the blocks that have no int8 layer left
        set_remarks(model, [])
        heads.recall_float_ties(model)
    return model


def check_whole(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if is_sharded(module) or offload.is_offloaded(module):
            how = "sharded over ranks" if is_sharded(module) else "offloaded"
            raise InputError(f"{name!r} is {how}; to save, merge or dequantize a model, it must be whole and in memory")


def _to_float(module: nn.Module) -> None:
    if isinstance(module, Replacement) and module.stored_kind is not None:
        module.to_float()
    for child in module.children():
        _to_float(child)
