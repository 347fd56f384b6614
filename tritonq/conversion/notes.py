"""What `convert` decided about a layer. It is kept on the module, so that it survives copies and pickles."""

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
