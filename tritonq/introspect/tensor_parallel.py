"""transformers shards some layers by patching their `forward`. Any other patch counts as the user's."""

from types import CellType

from torch import nn


def wrapped_forward(module: nn.Module) -> CellType | None:
    """The closure cell in which transformers' patch keeps the layer's original forward, if it has that patch."""
    patch = vars(module).get("forward")
    if not getattr(patch, "__module__", "").startswith("transformers.") or not hasattr(patch, "__closure__"):
        return None
    cells = (cell for cell in patch.__closure__ or () if getattr(cell.cell_contents, "__self__", None) is module)  # type: ignore[union-attr]
    return next(cells, None)


def rebind(module: nn.Module) -> None:
    """Point that patch at the class that the module has now."""
    if (cell := wrapped_forward(module)) is not None:
        cell.cell_contents = type(module).forward.__get__(module)


def is_shard(module: nn.Module) -> bool:
    """Whether it is a plain layer with one rank's shard. Some versions make those, and join the results in hooks."""
    return "_hf_device_mesh" in module.__dict__
