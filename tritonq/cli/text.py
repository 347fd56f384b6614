"""Earlier releases had these two here."""

from tritonq.calibration.files import read_text
from tritonq.calibration.text import read_windows

__all__ = ["read_text", "read_windows"]
