"""Fusion by explicit forwards.

A module gets a fused forward only if tritonq knows its original forward, or its user has registered one. The fused
forward computes the same result from the same modules in fewer calls. Whenever it might not, the original one runs.
"""

from tritonq.blocks import families
from tritonq.blocks.block import Fusions, changed_classes, fuse, fusions_in, is_fused, register_block
from tritonq.blocks.sequential import chained_layers

__all__ = [
    "Fusions",
    "chained_layers",
    "changed_classes",
    "families",
    "fuse",
    "fusions_in",
    "is_fused",
    "register_block",
]
