"""Where rows go: bench/results/<device>/<benchmark>.csv."""

import argparse
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tritonq import backends
from tritonq.backends.triton.tiling import lookup
from tritonq.benchmark.provenance import device_name, provenance
from tritonq.cli.arguments import add_placement_arguments

RESULTS = Path(__file__).parent / "results"

#: After a model's name, in the rows that were measured with a tuning table.
TUNED = ", tuned"

#: The exit status of a benchmark that ran out of time, and has more to do.
UNFINISHED = os.EX_TEMPFAIL


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark has."""
    result = argparse.ArgumentParser(description=description)
    add_placement_arguments(result)
    result.add_argument("--out", type=Path, default=RESULTS, help="default: bench/results")
    result.add_argument("--commit", default=_commit(), help="for a copy of the tree that has no git history")
    return result


def folder(out: Path, device: torch.device) -> Path:
    path = out / re.sub(r"[^a-z0-9]+", "-", device_name(device).lower())
    path.mkdir(parents=True, exist_ok=True)
    return path


def label(model: str, device: torch.device) -> str:
    """Its name in the results, so that tuned rows do not replace untuned ones."""
    gpu = backends.select(device).gpu
    return model + TUNED if gpu is not None and lookup.count(gpu) else model


def save(
    name: str, rows: list[dict[str, Any]], args: argparse.Namespace, device: torch.device, dtype: torch.dtype
) -> pd.DataFrame:
    """Write `rows` in place of the file's earlier rows for the same models, and return them."""
    setting = provenance(device, dtype) | {"commit": args.commit}
    frame = pd.DataFrame([row | {name: row.get(name, value) for name, value in setting.items()} for row in rows])
    path = folder(args.out, device) / f"{name}.csv"
    earlier = pd.read_csv(path, dtype={"commit": str}) if path.exists() else frame[:0]
    pd.concat([earlier[~earlier.model.isin(frame.model)], frame]).to_csv(path, index=False, float_format="%.6g")
    return frame


def _commit() -> str:
    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=RESULTS.parent.parent, text=True, stderr=subprocess.DEVNULL)

    try:
        changed = git("status", "--porcelain", "--", "tritonq", "bench", ":!bench/results")
        return git("rev-parse", "--short=10", "HEAD").strip() + ("-dirty" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
