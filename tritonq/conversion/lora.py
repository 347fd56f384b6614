"""`merge_lora`: fold PEFT's adapters into the int8 layers that they wrap."""

from typing import Any

import torch
from torch import Tensor, nn

from tritonq.conversion.finalize import finalize
from tritonq.conversion.install import install
from tritonq.conversion.notes import UNFUSED, get_note, get_remarks, set_note
from tritonq.conversion.reverse import check_whole
from tritonq.conversion.selection import Layer
from tritonq.core.errors import InputError
from tritonq.introspect import adapters
from tritonq.introspect.copies import shallow_copy
from tritonq.nn.layer import Int8Layer, int8_layers
from tritonq.nn.scaling import Scaling
from tritonq.nn.single import SingleLayer
from tritonq.ops.checks import check_module


def merge_lora(model: nn.Module) -> Any:
    """Merge the active adapters into the weights, in place, and return the model without PEFT's wrappers.

    An int8 layer is quantized anew, with the smoothing, rotation and static scale that it had. The model is a
    PeftModel, or one that `load_adapter` has changed. A layer that cannot be merged raises before anything changes.
    """
    check_module("merge_lora", model)
    check_whole(model)
    if not (wrappers := adapters.layers_of(model)):
        raise InputError(f"{type(model).__name__} has no adapter to merge")
    names = {module: name for name, module in model.named_modules()}
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.no_grad():
        on_int8 = (wrapper for wrapper in wrappers if int8_layers(wrapper.get_base_layer()))
        merged = {wrapper: _merged(wrapper, names[wrapper], generator) for wrapper in on_int8}
        for wrapper in wrappers:
            if wrapper in merged:
                install(wrapper, Layer(wrapper.base_layer, ["base_layer"]), merged[wrapper])
            elif not wrapper.merged:
                wrapper.merge()
    is_fused = all(UNFUSED not in get_remarks(module) for module in names)
    model = adapters.remove(model)
    for name, layer in int8_layers(model).items():
        layer.set_name(name)
    finalize(model, is_fused)
    return model


def _merged(wrapper: Any, name: str, generator: torch.Generator) -> Int8Layer:
    """PEFT merges into a float copy of the layer, so each of its variants works."""
    layer = wrapper.base_layer
    if not isinstance(layer, SingleLayer) or layer.takes_codes or layer.owner is not None:
        raise InputError(
            f"the adapter of {name!r} is on no int8 linear layer or convolution with codes of its own; "
            "call tritonq.dequantize, merge, and convert again"
        )
    clone, adapted = shallow_copy(layer), shallow_copy(wrapper)
    clone.float_dtype = torch.float32
    clone._parameters["bias"] = None if layer.bias is None else nn.Parameter(layer.bias.to(torch.float32, copy=True))
    noise = _noise(clone, generator)
    clone.to_float()
    adapted._modules["base_layer"], adapted.merged_adapters = clone, []
    adapted.merge()
    if not clone.weight.isfinite().all():
        raise InputError(f"the adapter of {name!r} holds NaN or infinity")
    clone.weight += noise
    if clone.bias is not None:
        clone.bias = nn.Parameter(clone.bias.to(layer.bias.dtype), layer.bias.requires_grad)
    zero_point = None if layer.input_zero_point is None else int(layer.input_zero_point)
    scaling = Scaling(layer.multiplier, layer.input_scale, zero_point, layer.is_rotated, block=layer.block, flips=False)
    result = type(layer).with_scaling(clone, scaling)
    result.float_dtype = layer.float_dtype
    set_note(result, get_note(layer)._replace(sqnr=None))
    return result


def _noise(layer: Int8Layer, generator: torch.Generator) -> Tensor:
    """Up to half a step of the codes either way, as a float weight. Adding it makes the rounding stochastic.

    The weights lie on their steps exactly, and an adapter often moves them by less than half of one. Rounding to the
    nearest would then put them back, and lose the adapter.
    """
    clone, steps = shallow_copy(layer), torch.rand(layer.codes.shape, generator=generator, device="cpu") - 0.5
    clone._buffers |= {"codes": steps.to(layer.codes.device), "weight_zero_point": None}
    return clone.weight.values_of()
