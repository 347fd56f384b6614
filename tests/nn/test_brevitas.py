import pytest
import torch
from torch import nn

import tritonq
from tests.support import brevitas_entry, sqnr
from tritonq.nn import QuantConv2d, QuantLinear

CASES = {
    "linear": (QuantLinear, lambda: nn.Linear(75, 20), (2, 5, 75)),
    "conv": (QuantConv2d, lambda: nn.Conv2d(8, 12, 3, stride=2, padding=2, groups=2), (2, 8, 9, 7)),
}


@pytest.mark.parametrize(("kind", "build", "shape"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("dialect", ["shifted", "unshifted", "symmetric", "unsigned input"])
@torch.no_grad()
def test_it_computes_what_brevitas_simulates(device, kind, build, shape, dialect):
    layer, x = build(), torch.randn(shape) + 0.5
    layer.weight += 0.04
    entry, simulated = brevitas_entry(layer, dialect)
    assert sqnr(kind(layer.to(device), entry)(x.to(device)), simulated(x)) > 100
    assert sqnr(kind.from_float(layer.half(), entry)(x.to(device).half()), simulated(x)) > 35


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale": None}, "no 'weight_scale'"),
        ({"input_scale_shape": None}, "no 'input_scale_shape'"),
        ({"input_scale": 0.0}, "'input_scale' must be positive and finite"),
        ({"smoothquant_mul": [float("nan")] * 6}, "'smoothquant_mul' must be positive and finite"),
        ({"smoothquant_mul": [1.0] * 5, "smoothquant_mul_shape": [1, 5]}, "does not fit the layer's 6 channels"),
        ({"weight_scale_shape": [1, 4]}, "'weight_scale_shape' is"),
        ({"weight_scale": [1.0, 2.0]}, "has 2 values"),
        ({"weight_scale": "big"}, "must be numbers"),
        ({"weight_zp": [200] * 4}, "from -128 to 127"),
        ({"weight_zp": [0.5] * 4}, "whole numbers"),
        ({"input_zp": 300}, "outside the range"),
        ({"input_zp_dtype": "torch.float8_e4m3fn"}, "float8_e4m3fn; only 8-bit integers"),
        ({"output_scale": 1.0}, "output quantizers are not supported"),
    ],
)
def test_a_bad_entry_is_named(change, message):
    layer = nn.Linear(6, 4)
    entry = {key: value for key, value in (brevitas_entry(layer)[0] | change).items() if value is not None}
    with pytest.raises(tritonq.TritonqError, match=message):
        QuantLinear(layer, entry)
