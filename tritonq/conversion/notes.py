"""What `convert` decided about a layer or a model. It is kept on the module, so that it survives copies and pickles."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

#: A checkpoint that has this remark is not fused when it is loaded.
UNFUSED = "nothing is fused, as `fuse` is False"

NO_DATA = "smoothed on made-up token ids; `calibration` takes real data"


class Note(NamedTuple):
    reason: str = ""
    alpha: float | None = None
    group: str = ""  # the first of the layers that share this one's multiplier
    sqnr: float | None = None  # dB
    peaks: tuple[Tensor, Tensor] | None = None  # of the input's channels: as it arrives, and as it is rounded


def set_note(module: nn.Module, note: Note) -> None:
    vars(module)["_tritonq_note"] = note._asdict()


def get_note(module: nn.Module) -> Note:
    return note_from(vars(module).get("_tritonq_note", {}))


def note_from(stored: Mapping[str, Any]) -> Note:
    """Earlier releases stored one more field."""
    return Note(**{name: value for name, value in stored.items() if name != "folded"})


def set_remarks(model: nn.Module, remarks: Iterable[str]) -> None:
    """Lines for `report` that belong to no one layer, such as that nothing is fused."""
    vars(model)["_tritonq_unfused"] = list(remarks)


def get_remarks(model: nn.Module) -> list[str]:
    return current_remarks(vars(model).get("_tritonq_unfused", ()))


def current_remarks(stored: Iterable[str]) -> list[str]:
    """Without what earlier releases said of their own fusions."""
    return [line for line in stored if line == UNFUSED or not line.startswith(("nothing is fused", "not fused in"))]
