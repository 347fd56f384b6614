"""What `convert` decided about a layer or a model. It is kept on the module, so that it survives copies and pickles."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from tritonq import legacy

#: A checkpoint that has this remark is not fused when it is loaded.
UNFUSED = "nothing is fused, as `fuse` is False"


class Note(NamedTuple):
    reason: str = ""
    alpha: float | None = None
    group: str = ""  # the first of the layers that share this one's multiplier
    sqnr: float | None = None  # dB
    peaks: tuple[Tensor, Tensor] | None = None  # of the input's channels: as it arrives, and as it is rounded


def set_note(module: nn.Module, note: Note) -> None:
    vars(module)["_tritonq_note"] = note._asdict()


def get_note(module: nn.Module) -> Note:
    return Note(**legacy.note_fields(vars(module).get("_tritonq_note", {})))


def set_remarks(model: nn.Module, remarks: Iterable[str]) -> None:
    """Lines for `report` that belong to no one layer, such as that nothing is fused."""
    vars(model)["_tritonq_unfused"] = list(remarks)


def get_remarks(model: nn.Module) -> list[str]:
    return legacy.without_fusion_remarks(vars(model).get("_tritonq_unfused", ()), kept=UNFUSED)
