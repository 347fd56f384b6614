import weakref

import pytest
import torch
from torch import nn

from tests.support import run_python
from tritonq.backends.triton import launch, replay
from tritonq.nn import Int8Linear

pytestmark = pytest.mark.skipif(launch.TRITON not in replay.KNOWN_VERSIONS, reason="this Triton takes plain launches")


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is here")
def test_a_replay_hands_the_driver_what_a_plain_launch_does(tmp_path):
    script = f"""
        import runpy, sys
        sys.argv[1:] = [{str(tmp_path)!r}]
        runpy.run_module("tests.backends.triton.replay_check", run_name="__main__")
    """
    assert "replays match" in run_python(script)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 256, 256), (200, 256, 256), (3, 64, 32768)])
@torch.no_grad()
def test_a_replay_equals_a_plain_launch_and_keeps_nothing_alive(cuda, m, n, k):
    first, second = (Int8Linear.from_float(nn.Linear(k, n, device=cuda)) for _ in range(2))
    replay.replays.clear()
    first(torch.randn(m, k, device=cuda))
    assert [type(again) for again in replay.replays.values()] == [replay.Replay]
    codes = weakref.ref(first.codes)
    del first
    assert codes() is None

    x = torch.randn(m, k, device=cuda)
    replayed = second(x)
    replay.replays.clear()
    assert torch.equal(replayed, second(x))
