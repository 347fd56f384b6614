"""Rebuild the tables in the docs, and the plots beside the results, from the CSV files in bench/results alone."""

import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from bench.linear import OTHER_FLOAT
from bench.plot import plot
from bench.results import RESULTS

ROOT = RESULTS.parent.parent
PAGES = [ROOT / "docs" / name for name in ("benchmarks.md", "accuracy.md", "serving.md")]

_REGION = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _markdown(frame: pd.DataFrame, formats: dict[str, str]) -> str:
    def cell(column: str, value: object) -> str:
        return "" if pd.isna(value) else format(value, formats.get(column, ""))  # type: ignore[call-overload]

    lines = [list(frame.columns), ["---"] * frame.shape[1]]
    lines += [[cell(str(column), value) for column, value in row.items()] for row in frame.to_dict("records")]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _accuracy(rows: pd.DataFrame) -> str:
    names = {"model": "model", "recipe": "recipe", "kl": "KL", "kl_p999": "99.9th percentile"}
    names |= {"top1": "same top token", "perplexity": "perplexity", "float_perplexity": "in float"}
    names["share_of_bf16_bytes"] = "bytes over bf16"
    formats = dict(zip(list(names.values())[2:], (".4f", ".3f", ".1%", ".2f", ".2f", ".1%"), strict=True))
    return _markdown(rows.assign(model=rows.model.str.rpartition("/")[2])[list(names)].rename(columns=names), formats)


def _no_data(rows: pd.DataFrame) -> str:
    """For each text, the error by default and then that with the rotation alone."""
    rows = rows.assign(model=rows.model.str.rpartition("/")[2])
    cells = rows.pivot_table("error", ["model", "metric", "text"], "smooth", sort=False)
    both = cells[True].map("{:.5f}".format) + cells[False].map(" ({:.5f})".format)
    return _markdown(both.unstack("text", sort=False).reset_index(), {})


def _conversion(rows: pd.DataFrame) -> str:
    names = {"ns_per_weight": "ns per weight", "extra_peak_layers": "peak over the float model, in layers"}
    names["share_left"] = "memory afterwards, over the float model's"
    names["peak_over_checkpoint"] = "peak over the checkpoint's size"
    shown = rows[["model", "recipe", "seconds", *names]].rename(columns=names)
    return _markdown(shown, dict.fromkeys(["seconds", *names.values()], ".2f"))


def _scaling(rows: pd.DataFrame) -> str:
    cells = rows.assign(cost=rows.seconds.map("{:.2f} s".format) + rows.extra_mb.map(", {:.0f} MB".format))
    return _markdown(cells.set_index(["model", "step"]).cost.unstack(sort=False).reset_index(), {})


def _serving(rows: pd.DataFrame) -> str:
    """Each measure beside its peer, which is the faster of several floats."""
    keys, is_ours = ["model", "measure"], rows.rival == "tritonq"
    peers = rows[~is_ours].sort_values("median").drop_duplicates(keys, keep="last")
    both = rows[is_ours].merge(peers, on=keys, suffixes=("", "_peer"))
    columns = {"model": both.model.str.rpartition("/")[2], "measure": both.measure, "tritonq": both["median"]}
    columns |= {"peer": both.rival_peer + both.median_peer.map(": {:.1f}".format)}
    columns["ratio"] = both["median"] / both.median_peer
    return _markdown(pd.DataFrame(columns), {"tritonq": ".1f", "ratio": ".2f"})


def _llama(rows: pd.DataFrame) -> str:
    rows = rows.dropna(subset="speedup").rename(columns={"prompt_tokens": "prompt"})
    speeds = rows.pivot_table("speedup", ["model", "phase", "mode", "batch", "prompt"], "rival")
    return _markdown(speeds.reset_index(), dict.fromkeys(map(str, speeds), ".2f") | {"batch": ".0f", "prompt": ".0f"})


def _noise(rows: pd.DataFrame) -> str:
    cells = rows.pivot_table("kl", ["model", "outputs"], "recipe", sort=False)
    return _markdown(cells.reset_index(), dict.fromkeys(cells.columns, ".5f"))


def _diffusion(rows: pd.DataFrame) -> str:
    cells = rows.assign(psnr=rows.psnr.map("{:.1f}".format) + rows.worst_psnr.map(" ({:.1f})".format))
    return _markdown(cells.set_index(["recipe", "sampler"]).psnr.unstack(sort=False).reset_index(), {})


def _resnet(rows: pd.DataFrame) -> str:
    same = rows.same_top1.astype(str) + " of " + rows.crops.astype(str)
    columns = {"recipe": rows.recipe, "KL": rows.kl, "same top class": same, "BatchNorms fused": rows.folded}
    return _markdown(pd.DataFrame(columns | {"layers handed int8": rows.chained}), {"KL": ".3f"})


def _conv(rows: pd.DataFrame) -> str:
    speeds = rows[rows.rival == "tritonq"].groupby("model").speedup
    means = speeds.agg(shapes="count", lowest="min", highest="max", mean=statistics.geometric_mean).reset_index()
    return _markdown(
        means.rename(columns={"mean": "geometric mean"}), dict.fromkeys(("lowest", "highest", "geometric mean"), ".2f")
    )


def _blocks(rows: pd.DataFrame) -> str:
    names = {"rival": "block", "bytes_per_token": "MB moved per token", "weight_share": "model's weights over bf16"}
    names |= {"host_ms": "host ms per token"}
    shown = rows.assign(bytes_per_token=rows.bytes_per_token / 1e6)[["tokens", "rival", "launches", *list(names)[1:]]]
    return _markdown(
        shown.rename(columns=names), dict(zip(list(names.values())[1:], (".3f", ".1%", ".1f"), strict=True))
    )


def _tasks(rows: pd.DataFrame) -> str:
    same = rows.same.astype(str) + " of " + rows.outputs.astype(str) + " " + rows.output
    return _markdown(rows[["model", "coverage"]].assign(**{"same as float": same}), {"coverage": ".0%"})


def _host(rows: pd.DataFrame) -> str:
    times = rows.pivot_table("median_us", ["model", "m"], "rival").reset_index()
    times = times.assign(share=times.tritonq / times.plain).rename(columns={"model": "version and variant", "m": "M"})
    times = times.rename(columns={"plain": "plain, us", "tritonq": "tritonq, us"})
    return _markdown(times, {"plain, us": ".0f", "tritonq, us": ".0f", "share": ".0%"})


def _linear(rows: pd.DataFrame) -> str:
    """For each M, the range over a block's shapes of the speed over the faster float."""
    times = rows.pivot_table("median_us", ["model", "mode", "projections", "m"], "rival")
    floats = [name for name in ("float", OTHER_FLOAT) if name in times]
    speeds: Any = times.drop(columns=floats).rdiv(times[floats].min(axis=1), axis=0).stack().dropna()
    ranges = speeds.groupby(["model", "mode", "rival", "m"]).agg(lambda own: f"{own.min():.1f}-{own.max():.1f}")
    failed = "".join(
        f"\n- {name} failed on {len(errors)} shapes: {errors.iloc[0]}"
        for name, errors in rows.dropna(subset="error").groupby("rival").error
    )
    return _markdown(ranges.unstack("m").add_prefix("M = ").reset_index(), {}) + failed + "\n" * bool(failed)


def _models(rows: pd.DataFrame) -> str:
    """Prompts too short to time are left out."""
    rows = rows[(rows.phase == "decode") | (rows.batch * rows.prompt_tokens >= 128)]
    rows = rows.assign(model=rows.model.str.rpartition("/")[2], phase=rows.phase.replace("prefill", "prompt"))
    rates = rows.pivot_table("tokens_per_second", ["model", "phase", "batch", "prompt_tokens"], "rival")
    ours = [name for name in rates if str(name).startswith("tritonq")]
    peers = [name for name in rates if "float" not in str(name) and name not in ours]
    shown = rates[ours].assign(float=rates.filter(like="float").max(axis=1)).join(rates[peers])
    best = shown[peers].max(axis=1)
    ratios = {"over float": shown.tritonq / shown["float"], "over the fastest peer": shown.tritonq / best}
    if len(ours) > 1:
        ratios["with the int8 cache"] = shown[ours[1]] / best
    formats = dict.fromkeys(map(str, shown), ".1f") | dict.fromkeys(ratios, ".2f")
    return _markdown(shown.assign(**ratios).reset_index().rename(columns={"prompt_tokens": "prompt"}), formats)


def _families(rows: pd.DataFrame) -> str:
    columns = {"model": rows.model.str.rpartition("/")[2], "fused": rows.fused, "active weights, M": rows.weights / 1e6}
    columns |= {"ms a token": rows.token_ms, "over the Llama's time": rows.token_ms / rows.llama_ms}
    columns["outside the kernels"] = rows.outside_kernels
    return _markdown(pd.DataFrame(columns), dict(zip(list(columns)[2:], (".0f", ".1f", ".2f", ".0%"), strict=True)))


def _encoders(rows: pd.DataFrame) -> str:
    times = rows.pivot_table("median_us", ["model", "input", "dtype", "channels_last"], "rival") / 1e3
    best = times["float"].groupby(["model", "input"]).transform("min")
    times = times.assign(
        **{"over float": times["float"] / times.tritonq, "over the fastest float": best / times.tritonq}
    )
    names = {"float": "float, ms", "tritonq": "tritonq, ms", "channels_last": "channels-last"}
    formats = {
        name: ".1f" if "ms" in name else ".2f" for name in ("float, ms", "tritonq, ms", *times.filter(like="over"))
    }
    return _markdown(times.reset_index().rename(columns=names), formats)  # type: ignore[arg-type]


def _race(rows: pd.DataFrame) -> str:
    shown = rows.assign(model=rows.model.str.rpartition("/")[2], ms=rows.median_us / 1e3)
    names = {"speedup": "over the faster float", "same": "output shared with fp32", "sqnr": "SQNR, dB"}
    shown = shown[["model", "rival", "dtype", "ms", *(name for name in names if name in rows)]].rename(columns=names)
    return _markdown(shown, dict(zip(["ms", *names.values()], (".0f", ".2f", ".0%", ".0f"), strict=True)))


def _flux_launches(rows: pd.DataFrame) -> str:
    names = {"rival": "block", "ours": "our kernels", "pytorch": "PyTorch's"}
    return _markdown(rows[["model", *names]].rename(columns=names), {})


_TABLES: dict[str, Callable[[pd.DataFrame], str]] = {
    "accuracy": _accuracy,
    "no_data": _no_data,
    "conversion": _conversion,
    "scaling": _scaling,
    "serving": _serving,
    "llama": _llama,
    "tasks": _tasks,
    "resnet": _resnet,
    "noise": _noise,
    "diffusion": _diffusion,
    "conv": _conv,
    "blocks": _blocks,
    "host": _host,
    "linear": _linear,
    "models": _models,
    "families": _families,
    "encoders": _encoders,
    "seq2seq": _race,
    "flux": _race,
    "flux_launches": _flux_launches,
}


def table(name: str) -> str:
    """One section for each device that has results."""
    sections = []
    for path in sorted(RESULTS.glob(f"*/{name}.csv")):
        rows = pd.read_csv(path, dtype={"commit": str})
        device, backend, dtype, torch = (
            ", ".join(rows[column].unique()) for column in ("device", "backend", "dtype", "torch")
        )
        sections.append(f"**{device}**; {dtype}; back end {backend}; torch {torch}.\n\n{_TABLES[name](rows)}")
    return "\n".join(sections) or "Not measured.\n"


def updated(page: Path) -> str:
    return _REGION.sub(lambda region: f"{region[1]}{table(region[2])}{region[3]}", page.read_text(encoding="utf-8"))


def main() -> int:
    for page in PAGES:
        page.write_text(updated(page), encoding="utf-8")
    for path in RESULTS.glob("*/linear.csv"):
        plot(path)
    return 0


if __name__ == "__main__":
    sys.exit(main())
