"""Random whole layers with every option, for comparing a back end with the reference."""

import torch
from hypothesis import strategies as st

from tests.support import assert_same_codes, codes, sqnr
from tritonq.backends import stepwise
from tritonq.core import reference
from tritonq.core.config import ACTIVATIONS, FLOAT_DTYPES, Window, group_width, round_up
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight

REFERENCE = stepwise.backend("reference", "", reference)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def _layer(draw, k, n, depth, inputs):
    """The spec and weights for `n` outputs, and the dtype of the input."""
    torch.manual_seed(draw(st.integers(0, 999)))
    dtype, maybe = draw(st.sampled_from(FLOAT_DTYPES)), lambda tensor: tensor if draw(st.booleans()) else None
    weight = QuantizedWeight(
        codes(n, depth), (torch.rand(n) + 0.5) / (64 * depth**0.5), maybe(torch.randn(n).to(dtype))
    )
    spec = LayerSpec(k, dtype, activation=draw(st.sampled_from((None, None, None, *ACTIVATIONS))), activation_param=0.3)
    if inputs != "codes":
        weight = weight._replace(multiplier=maybe(torch.rand(k) + 0.5))
    if inputs != "dynamic":  # small enough for codes of -128 to occur
        spec, weight = spec._replace(x_zero_point=-7), weight._replace(sums=weight.codes.sum(1, dtype=torch.int32))
        weight = weight._replace(zero_point=maybe(torch.randint(-9, 9, (n,), dtype=torch.int32)))
    if inputs == "static":
        weight = weight._replace(
            input_scale=torch.tensor([0.02]), input_zero_point=torch.tensor([-7], dtype=torch.int32)
        )
    if inputs == "codes":
        spec = spec._replace(x_scale=0.02)
    if draw(st.integers(0, 4)) == 0:
        spec = spec._replace(out_dtype=torch.int8, out_scale=0.03, out_zero_point=5)
    return spec, weight, dtype


def _residual(draw, spec, shape):
    return torch.randn(shape).to(spec.out_dtype) if spec.out_scale is None and draw(st.booleans()) else None


INPUTS = st.sampled_from(["dynamic", "dynamic", "static", "codes"])


@st.composite
def linear_layers(draw, most=300):
    """The arguments of `Backend.linear`, then those of its call."""
    rows = draw(st.sampled_from([1, 2, 3, 5, 8, 9, 17, 40, 65, most]))
    k, n, inputs = draw(st.integers(1, most)), draw(st.integers(1, most)), draw(INPUTS)
    spec, weight, dtype = _layer(draw, k, n, round_up(k, 16 if inputs == "codes" else 64), inputs)
    x, norms = codes(rows, k) if inputs == "codes" else torch.randn(rows, k).to(dtype), NormWeights()
    prologue = None if inputs == "codes" or k < 4 else draw(st.sampled_from([None, "rms", "layer", "gate"]))
    spec = spec._replace(rotate=inputs != "codes" and draw(st.booleans()))
    if prologue == "gate":
        spec, x = spec._replace(gate=draw(st.sampled_from(["silu", "gelu_tanh"]))), torch.randn(rows, 2 * k).to(dtype)
    elif prologue:
        spec = spec._replace(norm=prologue, eps=0.01, offset=draw(st.sampled_from([0.0, 1.0])))
        norms = NormWeights(*(torch.randn(k).to(dtype) if draw(st.booleans()) else None for _ in range(2)))
    if groups := draw(st.sampled_from([0, 0, 1, min(rows, 3), rows])):  # as in a diffusion transformer
        kind = draw(st.sampled_from([dtype, torch.float32]))
        modulation = torch.randn(2, groups, k).to(kind) if spec.norm else ()
        norms = NormWeights(*modulation, gain=torch.rand(groups, n).to(kind))
    return (spec, weight, norms), (x, _residual(draw, spec, (rows, n)))


@st.composite
def convolutions(draw, most=70):
    mode, groups = (
        draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"])),
        draw(st.integers(1, 3)),
    )
    kernel = draw(st.just((1, 1)) | pairs(1, 3))
    window = Window(
        kernel,
        draw(pairs(1, 2)),
        draw(pairs(1, 2)),
        *draw(st.tuples(pairs(0, 2), pairs(0, 2)) | st.just(((0, 0),) * 2)),
        groups,
        mode,
    )
    k, n, inputs = (
        draw(st.sampled_from([1, 3, 16, 20, 33, 64, most])),
        draw(st.integers(1, most)) * groups,
        draw(INPUTS),
    )
    spec, weight, dtype = _layer(draw, k * groups, n, window.taps * group_width(k), inputs)
    if k <= 4:  # as in every real layer, the pads are zeros, which the CPU kernels then skip
        weight.codes.view(n, window.taps, -1)[..., k:] = 0
        weight = weight._replace(sums=None if weight.sums is None else weight.codes.sum(1, dtype=torch.int32))
    rotate = inputs != "codes" and k > 32 and draw(st.booleans())
    spec, norms = (
        spec._replace(window=window, channels_last=draw(st.booleans()), rotate=rotate, batch_eps=0.1),
        NormWeights(),
    )
    if draw(st.booleans()):
        affine = [torch.randn(n).to(dtype) if draw(st.booleans()) else None for _ in range(2)]
        norms = NormWeights(None, None, torch.randn(n).to(dtype), torch.rand(n).to(dtype), *affine)
    shape = (draw(st.integers(1, 3)), k * groups, *draw(pairs(5, 5 + most // 5)))
    x = codes(*shape) if inputs == "codes" else torch.randn(shape).to(dtype)
    x = x.contiguous(memory_format=torch.channels_last) if draw(st.booleans()) else x
    return (spec, weight, norms), (x, _residual(draw, spec, (len(x), n, *window.output(window.padded(shape[2:])))))


def mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, QuantizedWeight | NormWeights):
        return value._make(mapped(function, item) for item in value)
    return tuple(mapped(function, item) for item in value) if type(value) is tuple else value


def assert_matches_the_reference(backend, case, move=lambda tensor: tensor):
    (spec, _, _), kind = case[0], "linear" if case[0][0].window is None else "conv"
    bound, arguments = mapped(move, case)
    actual, expected = getattr(backend, kind)(*bound)(*arguments).cpu(), getattr(REFERENCE, kind)(*case[0])(*case[1])
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.is_contiguous(memory_format=torch.channels_last if spec.channels_last else torch.contiguous_format)
    if spec.norm or spec.gate:  # a few codes may differ by a step
        assert (actual.float() - expected.float()).abs().max() <= (
            2 if spec.out_scale else 0.1 + expected.abs().max() / 100
        )
        assert torch.equal(actual, expected) or sqnr(actual, expected) > 40
    elif spec.out_scale:
        assert_same_codes(actual, expected)
    else:
        torch.testing.assert_close(actual, expected, rtol=max(torch.finfo(actual.dtype).eps, 1e-5), atol=1e-5)
