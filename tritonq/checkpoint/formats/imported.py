"""What the readers of other tools' formats share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint.restore import Contents
from tritonq.checkpoint.structure import structure_of
from tritonq.core.config import BLOCK
from tritonq.nn import Int8Linear
from tritonq.nn.conv import int8_conv_for
from tritonq.nn.linear import linear_around
from tritonq.nn.scaling import Scaling, Stored

REQUANTIZED = "quantized again with dynamic scales, as our kernels lack the rotation that the checkpoint has"


def requantized(weight: Tensor) -> Scaling:
    """New codes for a float weight into which the checkpoint's rotation has been folded."""
    unsigned = Scaling(rotate=weight.shape[1] % BLOCK == 0, flips=False)
    layer = Int8Linear.with_scaling(linear_around(weight), unsigned)
    return Scaling(rotate=layer.is_rotated, stored=Stored(layer.codes[:, : layer.in_features], layer.weight_scale))


def contents_of(
    model: nn.Module, tensors: dict[str, Tensor], scalings: Mapping[str, Scaling], reasons: Mapping[str, str]
) -> Contents:
    """`scalings` has the stored codes of the layers that are int8. `tensors` has all else, their biases too."""
    structure: dict[str, Any] = {"layers": {}, "buffers": {}, "folded": [], "remarks": []}
    structure["notes"] = {name: {"reason": reason} for name, reason in reasons.items()}
    for name, scaling in scalings.items():
        module, prefix = model.get_submodule(name), f"{name}." if name else ""
        if isinstance(module, Int8Linear):  # the model is converted already
            module = linear_around(torch.empty(module.weight_shape(), dtype=module.float_dtype, device="meta"))
        kind = int8_conv_for(module) if isinstance(module, nn.Conv1d | nn.Conv2d) else Int8Linear
        with torch.inference_mode(False):
            layer = kind.with_scaling(module, scaling)
        layer_structure = structure_of(layer)
        structure["layers"][name] = layer_structure["layers"][""]
        structure["buffers"][name] = layer_structure["buffers"][""] | {"bias": f"{prefix}bias" in tensors}
        tensors |= {prefix + key: tensor for key, tensor in layer.state_dict().items() if key != "bias"}
    return Contents(structure, tensors)
