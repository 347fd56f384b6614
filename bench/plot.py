"""The picture beside the results of `bench.linear`."""

from pathlib import Path

import pandas as pd

from bench.linear import block_speedups

_COLOURS = {
    "tritonq": "#0072b2",
    "tritonq matmul": "#56b4e9",
    "int_mm": "#e69f00",
    "torchao": "#009e73",
    "other float": "#999999",
    "gemlite": "#cc79a7",
}


def plot(path: Path) -> None:
    """A block's speed over float against M: a panel for each model and mode."""
    from matplotlib.figure import Figure

    rows = pd.read_csv(path)
    panels = block_speedups(rows).groupby(["model", "mode"])
    columns = rows["mode"].nunique()
    figure = Figure(figsize=(6 * columns, 3.6 * len(panels) / columns), layout="constrained")
    for number, ((model, mode), speeds) in enumerate(panels, start=1):
        axes = figure.add_subplot(-(-len(panels) // columns), columns, number)
        lengths = speeds.index.get_level_values("m")
        axes.axhline(1, color="grey", linewidth=1)
        for rival in speeds.columns:
            axes.plot(lengths, speeds[rival], marker="o", label=rival, color=_COLOURS[rival])
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, map(str, lengths))
        axes.set(
            title=f"{model}, {mode}", xlabel="tokens (M)", ylabel=f"speed over {rows.dtype.iloc[0]}", ylim=(0, None)
        )
        axes.legend(frameon=False)
    figure.suptitle(rows.device.iloc[0])
    figure.savefig(path.with_suffix(".png"), dpi=110)
