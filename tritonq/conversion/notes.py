"""What `convert` decided about a layer or a model. It is kept on the module, so that it survives copies and pickles."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn


class Note(NamedTuple):
    reason: str = ""
    alpha: float | None = None
    group: str = ""  # the first of the layers that share this one's multiplier
    sqnr: float | None = None  # dB
    peaks: tuple[Tensor, Tensor] | None = None  # of the input's channels: as it arrives, and as it is rounded
    folded: bool = False  # it has taken over the BatchNorm after it


def set_note(module: nn.Module, note: Note) -> None:
    vars(module)["_tritonq_note"] = note._asdict()


def get_note(module: nn.Module) -> Note:
    return Note(**vars(module).get("_tritonq_note", {}))


def set_remarks(model: nn.Module, remarks: Iterable[str]) -> None:
    """Lines for `report` that belong to no one layer, such as what is not fused."""
    vars(model)["_tritonq_unfused"] = list(remarks)


def get_remarks(model: nn.Module) -> list[str]:
    return list(vars(model).get("_tritonq_unfused", ()))
