"""A picture of what smoothing and rotation do to the outliers of layers' inputs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from tritonq.core.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def outliers(peaks: Mapping[str, tuple[Tensor, Tensor]]) -> "Figure":
    """A panel for each layer. Smoothing rescales the input, so each curve is relative to its own median."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("plotting needs matplotlib: install tritonq's `plot` extra") from error
    figure = Figure(figsize=(9, 0.5 + 2.2 * len(peaks)), layout="constrained")
    for number, (name, curves) in enumerate(peaks.items(), start=1):
        axes = figure.add_subplot(len(peaks), 1, number)
        for label, colour, curve in zip(("before", "after"), ("#e69f00", "#0072b2"), curves, strict=True):
            relative = curve / curve[curve > 0].median()
            axes.plot(relative.numpy(), color=colour, linewidth=0.8, label=f"{label}: up to {relative.max():.1f}")
        axes.set(title=name, ylabel="maximum / median", yscale="log")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.supxlabel("input channel", fontsize="medium")
    return figure
