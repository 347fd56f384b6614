"""The targets for an H100, beside what the benchmarks have measured in one folder of results."""

import math
import statistics
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from bench.linear import GPU_ROWS, block_speedups
from bench.results import TUNED
from bench.shapes import CONVOLUTIONS

_MODEL = "llama-3-8b"

#: The lowest speed over bf16 of a block's projections, at these values of M.
_BLOCKS = {
    "M >= 2048": (1.5, [m for m in GPU_ROWS if m >= 2048]),
    "M <= 16": (1.7, [m for m in GPU_ROWS if m <= 16]),
    "any M": (1.2, list(GPU_ROWS)),
}


def table(folder: Path) -> pd.DataFrame:
    """All times are under CUDA graphs, with the quantization. A target with a measurement missing is NaN."""
    columns = {"untuned": _measured(folder, ""), "tuned": _measured(folder, TUNED)}
    rows = {
        name: {"target": target} | {column: figures[name][1] for column, figures in columns.items()}
        for name, (target, _) in columns["untuned"].items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def _measured(folder: Path, label: str) -> dict[str, tuple[float, float]]:
    """Each target's value, and the one measured."""
    linear, llama = (_rows(folder / f"{name}.csv", _MODEL + label) for name in ("linear", "llama"))
    tops: dict[int, float] = {}
    blocks: dict[int, float] = {}
    decode: dict[int, float] = {}
    if len(linear):
        rows = linear.query("mode == 'graphed' and rival == 'tritonq' and projections == 'gate_up'")
        tops = dict(zip(rows.m, rows.tops, strict=True))
        rows = block_speedups(linear).reset_index().query("mode == 'graphed'")
        blocks = dict(zip(rows.m, rows.tritonq, strict=True))
    if len(llama):
        rows = llama.query("mode == 'graphed' and rival == 'tritonq' and batch == 1")
        decode = dict(zip(rows.prompt_tokens, rows.speedup, strict=True))
    found = {"TOPS of gate and up, M = 4096": (1350.0, _lowest(tops, [4096]))}
    for name, (target, lengths) in _BLOCKS.items():
        found[f"a block's projections over bf16, {name}"] = (target, _lowest(blocks, lengths))
    for tokens in (512, 4096):
        found[f"the whole model over bf16, after {tokens} tokens"] = (1.6, _lowest(decode, [tokens]))
    for model in ("resnet-50", "sdxl"):
        conv = _rows(folder / "conv.csv", model + label)
        speeds = conv[conv.rival == "tritonq"].speedup.tolist() if len(conv) else []
        is_whole = len(speeds) == len(CONVOLUTIONS[model])
        found[f"{model}'s convolutions over fp16"] = (1.3, statistics.geometric_mean(speeds) if is_whole else math.nan)
    return found


def _rows(path: Path, model: str) -> pd.DataFrame:
    return pd.read_csv(path).query("model == @model") if path.exists() else pd.DataFrame()


def _lowest(figures: dict[int, float], keys: Iterable[int]) -> float:
    return pd.Series([figures.get(key, math.nan) for key in keys]).min(skipna=False)
