"""The last step for a model that has been converted, loaded, merged or dequantized."""

from typing import TypeVar

from torch import nn

from tritonq import blocks, legacy
from tritonq.calibration.heap import trim
from tritonq.conversion.notes import UNFUSED, get_remarks, set_remarks
from tritonq.conversion.patches import patch_parameter_accessors
from tritonq.introspect.heads import forget_float_ties
from tritonq.introspect.libraries import attach_quantizers
from tritonq.nn.layer import int8_layers

Model = TypeVar("Model", bound=nn.Module)


def finalize(model: Model, fuse: bool) -> Model:
    blocks.fuse(model, fuse)
    remarks = [remark for remark in get_remarks(model) if remark != UNFUSED]
    set_remarks(model, remarks if fuse else [*remarks, UNFUSED])
    legacy.accept_folds(model)
    forget_float_ties(model)
    patch_parameter_accessors(model)
    attach_quantizers(model, set(int8_layers(model).values()))
    trim()
    return model
