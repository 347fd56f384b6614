"""What runs in int8, on which back end, and why the rest does not."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from tritonq import backends
from tritonq.blocks import int8_cache
from tritonq.conversion.notes import UNFUSED, get_note, get_remarks
from tritonq.conversion.report import plot
from tritonq.conversion.report.fusions import describe_fusions
from tritonq.conversion.selection import Layer, find_layers, weight_matrices
from tritonq.core.config import BLOCK
from tritonq.core.errors import InputError
from tritonq.nn.layer import Int8Layer
from tritonq.ops.checks import check_module
from tritonq.tuning_problems import slower_than_float_at

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_WORST = 3

_READ_DIRECTLY = "its weight was read directly, which dequantizes it each time; if the model does that, `exclude` it"


class Row(NamedTuple):
    name: str
    status: str  # "int8" or "float"
    reason: str  # why it is float, or why it is not smoothed
    shape: str
    weights: int
    bytes: int  # of the weights, with their scales and multiplier
    backend: str = ""
    rotation: int = 0
    alpha: float | None = None
    group: str = ""
    slower_at: str = ""  # the buckets of M at which tuning found the float layer faster
    activations: str = ""  # "dynamic" or "static"
    sqnr: float | None = None  # dB, on the calibration data
    fusions: str = ""  # the kinds that it is in, joined by "+"


class Report:
    """One row for each layer with matrix or convolution weights. Printing it gives a table."""

    def __init__(self, model: nn.Module) -> None:
        layers = find_layers(model)
        int8 = {layer.name: layer.module for layer in layers if isinstance(layer.module, Int8Layer)}
        self._backends = sorted({str(backends.select(module.compute_device)) for module in int8.values()})
        self._peaks = {name: both for name, module in int8.items() if (both := get_note(module).peaks) is not None}
        self._fusions, obstacles, kinds = describe_fusions(model)
        self._rows = [_row(layer)._replace(fusions=kinds.get(layer.module, "")) for layer in layers]
        self._tables = {layer.name for layer in layers if layer.is_table}
        self._remarks = get_remarks(model)
        if int8_cache.is_used_in(model):
            self._remarks.append("the KV cache is int8")
        if UNFUSED not in self._remarks:
            self._remarks += _counted("not fused in", obstacles)

    @property
    def coverage(self) -> float:
        """The share, 0 to 1, of all matrix and convolution weights (embeddings aside) that run in int8."""
        rows = [row for row in self._rows if row.name not in self._tables]
        return sum(row.weights for row in rows if row.status == "int8") / max(sum(row.weights for row in rows), 1)

    @property
    def backend(self) -> str:
        """The back end that the int8 layers run on, with how or why. Several are joined by semicolons."""
        return "; ".join(self._backends) or "none"

    def to_frame(self) -> "pd.DataFrame":
        """A DataFrame with a row for each layer, in the model's order.

        Columns: name, status, reason, shape, weights, bytes, backend, rotation, alpha, group, slower_at, activations,
        sqnr and fusions.
        """
        import pandas as pd

        return pd.DataFrame(self._rows, columns=list(Row._fields)).astype({"sqnr": float})

    @property
    def fusions(self) -> list[str]:
        """A line for each fusion that is in force: the module that it runs in, and what it does."""
        return list(self._fusions)

    @property
    def sqnr(self) -> "pd.Series":
        """Each layer's signal-to-noise ratio on the calibration data, in dB, by name and worst first."""
        return self.to_frame().set_index("name").sqnr.dropna().sort_values(kind="stable")

    def plot(self, layers: str | Iterable[str] | None = None) -> "Figure":
        """The maxima of each input channel, before and after smoothing and rotation, as a matplotlib figure.

        It shows the layers named, or else the three inputs with the largest outliers.
        """
        if not self._peaks:
            raise InputError("there are no activations to plot: convert with model inputs as `calibration`")
        if layers is None:
            firsts = {row.group: row.name for row in reversed(self._rows) if row.name in self._peaks}
            ranked = sorted(firsts.values(), key=lambda name: -_prominence(self._peaks[name][0]))
            layers = ranked[:_WORST]
        names = [layers] if isinstance(layers, str) else list(layers)
        if missing := [name for name in names if name not in self._peaks]:
            raise InputError(f"{missing[0]!r} is not a calibrated int8 layer, such as {next(iter(self._peaks))!r}")
        return plot.outliers({name: self._peaks[name] for name in names})

    def __repr__(self) -> str:
        """Layers that differ only in their block number share a line. After calibration the worst come first."""
        rows = sorted(self._rows, key=lambda row: math.inf if row.sqnr is None else row.sqnr)
        measured = [row for row in rows if row.sqnr is not None]
        alike: dict[tuple[str, ...], list[Row]] = {}
        for row in rows:
            alike.setdefault((fold_numbers(row.name), row.shape, row.status, _describe(row)), []).append(row)
        table = [["layer", "count", "shape", "status", "SQNR, dB", "note"]]
        for (name, shape, status, note), same in alike.items():
            span = " to ".join(dict.fromkeys(f"{row.sqnr:.1f}" for row in (same[0], same[-1]) if row.sqnr is not None))
            name = name if len(same) > 1 else same[0].name
            table.append([name, str(len(same)), shape, status, span, note])
        if not measured:  # leave out the SQNR column
            table = [[*cells[:-2], cells[-1]] for cells in table]
        widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        count = sum(row.status == "int8" for row in rows)
        summary = f"{count} of {len(self._rows)} layers and {self.coverage:.1%} of the weights are int8"
        worst = []
        if measured:
            worst.append("worst: " + ", ".join(f"{row.name} {row.sqnr:.1f} dB" for row in measured[:_WORST]))
        fusions = _counted("fused in", self._fusions)
        return "\n".join([*lines, "", *fusions, *self._remarks, *worst, summary, f"back end: {self.backend}"])


def report(model: nn.Module) -> Report:
    """Describe `model` as it is now: each layer's status, and the back end for the device that it is on."""
    check_module("report", model)
    return Report(model)


def _counted(start: str, lines: list[str]) -> list[str]:
    """Lines that differ only in the number of their block become one."""
    counts = Counter(re.sub(r"^[^:]*", lambda block: fold_numbers(block[0]), line) for line in lines)
    return [f"{start} {line}" + (f" (x{count})" if count > 1 else "") for line, count in counts.items()]


def _prominence(peaks: Tensor) -> float:
    return float((peaks.max() / peaks[peaks > 0].median()).nan_to_num(0))


def fold_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _row(layer: Layer) -> Row:
    module = layer.module
    note = get_note(module)
    if isinstance(module, Int8Layer):
        is_tied = module.owner is not None
        stored = () if is_tied else (module.codes, module.weight_scale, module.multiplier)
        reason = ", ".join(filter(None, (note.reason, "tied, with no codes of its own" if is_tied else "")))
        activations = "dynamic" if module.input_scale is None and not module.takes_codes else "static"
        return Row(
            layer.name,
            "float" if module.is_read_directly else "int8",
            _READ_DIRECTLY if module.is_read_directly else reason,
            shape="x".join(map(str, module.weight_shape())),
            weights=math.prod(module.weight_shape()),
            bytes=sum(tensor.nbytes for tensor in stored if tensor is not None),
            backend=backends.select(module.compute_device).name,
            rotation=module.block if module.is_rotated else 0,
            alpha=note.alpha,
            group=note.group,
            slower_at="" if layer.is_table else ", ".join(map(str, slower_than_float_at(module))),
            activations="" if layer.is_table else activations,
            sqnr=note.sqnr,
        )
    matrices = list(module.parameters()) if layer.is_table else weight_matrices(module)
    return Row(
        layer.name,
        "float",
        note.reason or "not converted",
        shape=", ".join("x".join(map(str, matrix.shape)) for matrix in matrices),
        weights=sum(matrix.numel() for matrix in matrices),
        bytes=sum(matrix.nbytes for matrix in matrices),
        sqnr=note.sqnr,
    )


def _describe(row: Row) -> str:
    rotated = f"rotated in blocks of {row.rotation}" if row.rotation > BLOCK else "rotated"
    parts = [rotated if row.rotation else "", "" if row.alpha is None else f"smoothed (alpha {row.alpha:g})"]
    if row.activations == "static":
        parts.append("static")
    if row.group not in ("", row.name):
        parts.append(f"multiplier shared with {row.group.rpartition('.')[2]}")
    if row.slower_at:
        parts.append(f"slower than float at M = {row.slower_at}")
    return ", ".join(part for part in (*parts, row.reason) if part)
