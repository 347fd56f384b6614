import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cpu.fence import fence_outputs, fenced
from tests.backends.layers import REFERENCE, assert_matches_the_reference, convolutions, linear_layers, mapped
from tests.support import codes
from tritonq import TritonqError, backends
from tritonq.backends.cpu import backend
from tritonq.core.spec import NO_NORMS, LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight


@settings(max_examples=150)
@given(case=linear_layers() | convolutions(), at_end=st.booleans())
def test_any_layer_matches_the_reference_between_fences(cpu, case, at_end):
    with pytest.MonkeyPatch.context() as patch:
        fence_outputs(patch, at_end)
        assert_matches_the_reference(cpu, case, lambda tensor: fenced(tensor, at_end))


@settings(max_examples=30)
@given(
    rows=st.integers(1, 150),
    fan_out=st.integers(1, 3),
    count=st.integers(1, 6),
    n=st.integers(1, 120),
    at_end=st.booleans(),
)
def test_experts_match_the_reference_between_fences_whatever_the_index(cpu, rows, fan_out, count, n, at_end):
    multiplier = torch.rand((count, 70) if fan_out == 1 else 70) + 0.5
    weight = QuantizedWeight(codes(count, n, 128), torch.rand(count, n), torch.randn(count, n), multiplier)
    index = torch.randint(-1, count + 1, (rows * fan_out,))
    index[-1] = 2**40
    case = (LayerSpec(70, torch.float32, True), weight, NO_NORMS), (torch.randn(rows, 70), index)
    expected = REFERENCE.experts(*case[0])(*case[1])
    with pytest.MonkeyPatch.context() as patch:
        fence_outputs(patch, at_end)
        bound, arguments = mapped(lambda tensor: fenced(tensor, at_end), case)
        assert torch.equal(cpu.experts(*bound)(*arguments), expected)


def test_a_row_does_not_depend_on_its_batch_or_on_the_threads(cpu):
    weight, x = QuantizedWeight(codes(700, 512), torch.rand(700), torch.randn(700)), torch.randn(300, 500)
    spec = LayerSpec(500, torch.float32, True, activation="gelu", norm="layer", eps=0.1)
    call = cpu.linear(spec, weight, NormWeights(torch.randn(500)))
    x[7, 3] = torch.nan
    together = call(x)
    assert together.isnan().any(dim=1).nonzero().tolist() == [[7]]
    torch.set_num_threads(1)
    for rows in (1, 2, 5, 8, 20, 100):
        assert torch.equal(call(x[-rows:]), together[-rows:])


@given(case=linear_layers())
def test_the_route_through_onednn_gives_the_same(monkeypatch, case):
    has = dict(torch.cpu.get_capabilities())
    if not has.get("avx512_vnni"):
        pytest.skip("oneDNN has no fast exact product here")
    ours = backends.select(torch.device("cpu"))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", lambda: has | {"amx_int8": True})
        theirs = backend.backend()
    assert "oneDNN" in theirs.detail
    assert torch.equal(theirs.linear(*case[0])(*case[1]), ours.linear(*case[0])(*case[1]))


SOUND = QuantizedWeight(codes(8, 64), torch.ones(8), torch.ones(8), torch.ones(60), torch.ones(1))


@pytest.mark.parametrize(
    "damage",
    [
        {"codes": codes(8, 32)},
        {"codes": codes(9, 64)},
        {"codes": codes(8, 80)},
        {"codes": codes(8, 1, 64)},
        {"codes": torch.ones(8, 64)},
        {"codes": torch.ones(8, 64, dtype=torch.int8, device="meta")},
        {"scale": torch.ones(7)},
        {"scale": torch.ones(8, dtype=torch.float16)},
        {"bias": torch.ones(1)},
        {"multiplier": torch.ones(59)},
        {"input_scale": torch.ones(0)},
        {"sums": torch.ones(8, dtype=torch.int8)},
        {"zero_point": torch.ones(4, dtype=torch.int32)},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_damaged_weight_is_refused(damage):
    with pytest.raises(TritonqError, match="must hold"):
        backends.select(torch.device("cpu")).linear(
            LayerSpec(60, torch.float32, True), SOUND._replace(**damage), NO_NORMS
        )


@pytest.mark.parametrize(
    "arguments",
    [(torch.ones(2, 59),), (codes(2, 60),), (torch.ones(2, 60), torch.ones(1, 8)), (torch.ones(2, 60), codes(2, 8))],
)
def test_an_input_that_does_not_fit_is_refused(arguments):
    call = backends.select(torch.device("cpu")).linear(LayerSpec(60, torch.float32, True), SOUND, NO_NORMS)
    with pytest.raises(TritonqError, match="must hold"):
        call(*arguments)
