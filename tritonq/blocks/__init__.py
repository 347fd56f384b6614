"""Fusion by explicit forwards.

A module gets a forward of ours only if its own is one that we have read, or that its user has registered. Ours computes
the same from the same live modules, in fewer calls, and steps aside whenever that cannot be relied on.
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
