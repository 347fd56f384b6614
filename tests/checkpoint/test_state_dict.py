import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tritonq import TritonqError, dequantize_state_dict, quantize_state_dict


def test_keys_codes_and_what_passes_through():
    state = {"weighted.weight": torch.tensor([[127, 0.5], [-1.5, 2.5]]) / 4, "norm.weight": torch.ones(2), "step": 3}
    state |= {
        "mask": torch.ones(2, 2),
        "ids.weight": torch.ones(2, 2, dtype=torch.int64),
        "zero.weight": torch.zeros(1, 1),
    }
    packed = quantize_state_dict(state)
    assert packed["weighted.weight_quant"].tolist() == [[127, 0], [-2, 2]]
    assert (packed["weighted.weight_scale"].tolist(), packed["zero.weight_scale"].tolist()) == (0.25, 0)
    assert all(packed[key] is state[key] for key in ("norm.weight", "step", "mask", "ids.weight"))
    assert list(dequantize_state_dict(packed)) == list(state)
    assert not dequantize_state_dict(packed)["zero.weight"].any()
    chosen = quantize_state_dict(state, filter=lambda key, _: key == "mask")
    assert set(chosen) - set(state) == {"mask_quant", "mask_scale"}
    assert torch.equal(dequantize_state_dict(chosen)["mask"], state["mask"])


@given(nbits=st.sampled_from([8, 16]), size=st.floats(1e-3, 1e3), dtype=st.sampled_from([torch.float32, torch.float16]))
def test_a_round_trip_is_within_half_a_step(nbits, size, dtype):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(dtype)
    weight = model[0].weight.data.mul_(size).float().clone()
    packed = quantize_state_dict(model.state_dict(), nbits)
    assert packed["0.weight_quant"].element_size() * 8 == nbits
    assert packed["0.weight_quant"].abs().max() == 2 ** (nbits - 1) - 1
    assert (dequantize_state_dict(packed)["0.weight"] - weight).abs().max() <= 0.51 * packed["0.weight_scale"]
    model.load_state_dict(dequantize_state_dict(packed))


def test_stochastic_rounding_is_unbiased_and_follows_its_generator():
    state = {"weight": torch.tensor([127, 0.3, -5.9, 4]).expand(20_000, 4)}
    one, again = (
        quantize_state_dict(state, stochastic=True, generator=torch.Generator().manual_seed(3)) for _ in range(2)
    )
    assert torch.equal(one["weight_quant"], again["weight_quant"])
    assert dequantize_state_dict(one)["weight"].mean(0).tolist() == pytest.approx([127, 0.3, -5.9, 4], abs=0.012)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize_state_dict({}, 4), "not 4"),
        (lambda: quantize_state_dict({"a.weight": torch.full((1, 1), float("nan"))}), "'a.weight' holds NaN"),
        (
            lambda: quantize_state_dict({"a.weight": torch.full((1, 1), float("-inf"))}),
            "'a.weight' holds NaN or infinity",
        ),
        (lambda: quantize_state_dict({"weight": torch.ones(1, 1), "weight_scale": 1}), "already"),
        (lambda: quantize_state_dict(nn.Linear(1, 1)), "not Linear"),
        (lambda: dequantize_state_dict({"a.weight_quant": torch.ones(1)}), "needs a.weight_scale"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(TritonqError, match=message):
        call()
