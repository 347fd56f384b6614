"""The int8 modules that `convert` installs."""

from tritonq.nn.experts import Int8Experts
from tritonq.nn.linear import Int8Linear

__all__ = ["Int8Experts", "Int8Linear"]
