"""Static scales: a second pass that watches each token's maximum after smoothing and rotation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from tritonq.calibration.channels import Channels
from tritonq.calibration.observe import Group, Site, tap_inputs
from tritonq.calibration.smoothing import Columns, Smoothing
from tritonq.calibration.source import Input, Source
from tritonq.calibration.trial import trial_of
from tritonq.core.config import QuantParams
from tritonq.core.reference import absmax
from tritonq.nn.scaling import Scaling

_BINS_PER_OCTAVE = 4
_OCTAVES = 64  # on each side of 1

#: If some token's maximum is over four times this quantile of the maxima, all those over twice it are outliers.
_BULK = 0.85

#: Clipping outliers is proposed only where it cuts the noise of the other tokens by this factor.
_CLIPPING_GAIN = 2


class Static(NamedTuple):
    smoothing: Smoothing
    scale: float
    share: float  # of the calibration tokens that exceed the scale's range


class TokenPeaks:
    """A histogram of tokens' maxima, with the largest that fell into each bin."""

    def __init__(self) -> None:
        self._counts = torch.zeros(2 * _OCTAVES * _BINS_PER_OCTAVE, dtype=torch.int64, device="cpu")
        self._largest = torch.zeros_like(self._counts, dtype=torch.float32)

    def add(self, rows: Tensor) -> None:
        peaks = absmax(rows, dim=1).cpu()
        peaks = peaks[peaks > 0]  # any scale holds a row of zeros
        bins = ((peaks.log2() + _OCTAVES) * _BINS_PER_OCTAVE).clamp(0, len(self._counts) - 1).long()
        self._counts += bins.bincount(minlength=len(self._counts))
        self._largest.scatter_reduce_(0, bins, peaks, "amax")

    def quantile(self, share: float) -> float:
        return float(self._largest[(self._counts.cumsum(0) >= share * self._counts.sum()).int().argmax()])

    def ranges(self) -> list[tuple[float, float]]:
        """(Maximum, share of tokens clipped) for the range of all tokens, and for the range without outliers."""
        bulk = self.quantile(_BULK)
        inside = self._largest <= (2 if self._largest.max() > 4 * bulk else 4) * bulk
        clipped = float(self._counts[~inside].sum() / self._counts.sum().clamp(min=1))
        return [(float(self._largest.max()), 0.0), (float(self._largest[inside].max()), clipped)]


def choose(
    model: nn.Module,
    sources: Mapping[str, Source],
    candidates: Mapping[Group, tuple[Columns, Sequence[Smoothing]]],
    batches: Sequence[Any],
    rotation: Callable[[Group], Scaling],
) -> dict[Group, tuple[Static, Static | None]]:
    """For each group, the best multiplier and scale that clip nothing, and a clipping pair if that is far better.

    `rotation` gives a group's scaling, but for its multiplier and scale.
    """
    peaks = {group: [TokenPeaks() for _ in smoothings] for group, (_, smoothings) in candidates.items()}
    groups = {site: group for group in candidates for site in group.sites}
    last: list[Tensor | None] = [None]

    def tap(site: Site, read: Input) -> None:
        if (group := groups.get(site)) is None or (read.tensor is not None and read.tensor is last[0]):
            return
        last[0] = read.tensor  # the next member of the group is about to show the same one
        for smoothing, histogram in zip(candidates[group][1], peaks[group], strict=True):
            scaling = rotation(group)._replace(multiplier=smoothing.multiplier[0])
            histogram.add(sources[site.layer].transform(read.rows, scaling))

    with trial_of(model) as trial:
        tap_inputs(trial, sources, tap)
        for batch in tqdm(batches, desc="Choosing scales", unit="batch", delay=2):
            trial.run(batch)
    chosen = {group: _best(*candidates[group], peaks[group]) for group in candidates}
    return {group: pair for group, pair in chosen.items() if pair is not None}


def _best(
    weights: Columns, smoothings: Sequence[Smoothing], histograms: Sequence[TokenPeaks]
) -> tuple[Static, Static | None] | None:
    """The best choice without clipping, and any far better one with it. None if the group saw only zeros."""
    choices = []
    for smoothing, histogram in zip(smoothings, histograms, strict=True):
        gain = float((weights.levels.double() / smoothing.multiplier).square().sum())
        for top, share in histogram.ranges():
            # The input's rounding grows with the range. The weights' is as large as a scale per token would give.
            noise = gain * (top**2 + histogram.quantile(0.5) ** 2)
            if top > 1e-30:
                choices.append((noise, Static(smoothing, top / 127, share)))
    choices.sort(key=lambda pair: pair[0])
    for noise, unclipped in (pair for pair in choices if not pair[1].share):
        return unclipped, choices[0][1] if _CLIPPING_GAIN * choices[0][0] < noise else None
    return None


def covering(channels: Channels) -> QuantParams | None:
    """The grid of 256 codes from the lowest value seen to the highest."""
    scale = (channels.highest - channels.lowest) / 255
    return QuantParams(scale, round(-channels.lowest / scale) - 128) if scale > 1e-30 else None
