import pytest
import torch

from bench import layer_timing as linear
from bench import rivals
from tritonq import TritonqError
from tritonq.benchmark import timing

CPU = torch.device("cpu")
ROOFLINE = linear.Roofline(copy_gbps=100, float_tops=1, int8_tops=2)


def halving(layer, example):
    return lambda x: layer(x) / 2


def test_figures_follow_from_the_times_and_a_wrong_peer_is_not_timed(monkeypatch):
    def measure(calls, *_, **__):
        return {name: timing.Timing(*[4 if name == "float" else 2] * 3) for name in calls}

    monkeypatch.setattr(timing, "measure", measure)
    rows = {
        row["rival"]: row for row in linear.measure_layer(10, 100, 200, CPU, torch.float32, ROOFLINE, {"p": halving})
    }
    ours = [rows["tritonq"][name] for name in ("speedup", "tops", "gbps", "roofline_share")]
    assert ours == pytest.approx([2, 0.2, (8000 + 20_000 + 4000) / 2000, 0.16])
    assert "6.0 dB" in rows["p"]["error"]
    assert "median_us" not in rows["p"]


def test_a_wrong_result_of_our_own_stops_the_benchmark(monkeypatch):
    monkeypatch.setitem(rivals.REQUIRED, "tritonq", halving)
    with pytest.raises(TritonqError, match="not timed"):
        linear.measure_layer(4, 8, 8, CPU, torch.float32, ROOFLINE, {})
