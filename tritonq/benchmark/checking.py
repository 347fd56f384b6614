"""Check an implementation's output before it is timed."""

import torch
from torch import Tensor

from tritonq.core.errors import BackendError


def checked_sqnr(label: str, actual: Tensor, expected: Tensor, at_least: float) -> float:
    """The ratio of signal to noise in dB, which must reach `at_least`."""
    expected = expected.float()
    ratio = float(20 * torch.log10(expected.norm() / (actual.float() - expected).norm()))
    if not ratio >= at_least:
        raise BackendError(f"{label} is wrong, so it was not timed: {ratio:.1f} dB from the float output")
    return ratio
