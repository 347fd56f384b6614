"""Multipliers that move the difficulty of an input into the weights (SmoothQuant; Xiao et al., 2023)."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tritonq.calibration.channels import Channels

#: A channel counts as at least this share of the median one. One that calibration barely used may be large later, and
#: must not then be amplified into an outlier.
_FLOOR = 0.01

_CHUNK = 1 << 18


class Columns(NamedTuple):
    """Column statistics of all the weights that read one tensor: [sets, K] each, on the CPU."""

    peaks: Tensor
    levels: Tensor  # root mean squares. Each matrix counts alike, as its overall size says nothing of its importance.


class Smoothing(NamedTuple):
    multiplier: Tensor  # [sets, K]
    alpha: float


def columns(weight: Tensor, sets: int) -> Columns:
    """Column statistics of `weight` [G, N, K]: for each of its matrices, or for all together if `sets` is 1."""
    step = max(_CHUNK * (64 if weight.is_cuda else 1) // weight.shape[2], 1)
    peaks, squares = weight.new_zeros((2, len(weight), weight.shape[2]), dtype=torch.float32)
    for peak, square, matrix in zip(peaks, squares, weight, strict=True):
        for rows in matrix.split(step):  # each is read from memory once
            sizes = rows.abs().float()
            torch.maximum(peak, sizes.amax(dim=0), out=peak)
            square += sizes.square_().sum(dim=0)
    peaks, squares = peaks.cpu(), squares.cpu().clamp_(max=1e30)
    if sets == 1:
        peaks, squares = peaks.amax(dim=0, keepdim=True), squares.sum(dim=0, keepdim=True)
    levels = (squares / squares.mean(dim=1, keepdim=True).clamp(min=1e-30)).sqrt() * weight.shape[1] ** 0.5
    return Columns(peaks, levels)


def joined(members: Iterable[Columns]) -> Columns:
    peaks, levels = (torch.stack(part) for part in zip(*members, strict=True))
    levels = levels.square().sum(dim=0).sqrt()
    return Columns(peaks.amax(dim=0), levels / levels.mean(dim=1, keepdim=True).clamp(min=1e-30))


def by_peaks(inputs: Channels, weights: Columns, alpha: float) -> Smoothing:
    """SmoothQuant's formula: `max|W|^(1 - alpha) / max|x|^alpha`."""
    return _smoothing(inputs, inputs.peaks, weights.peaks, alpha)


def by_levels(inputs: Channels, weights: Columns) -> Smoothing:
    """`sqrt(rms(W) / rms(x))`.

    A rotated row's maximum follows its length, not its largest channel. So the rounding noise of a layer is
    proportional to `|x * m|^2 * |W / m|^2`, and by the Cauchy-Schwarz inequality this `m` makes that least.
    """
    return _smoothing(inputs, inputs.levels(), weights.levels, 0.5)


def for_static(inputs: Channels, weights: Columns, alpha: float) -> Smoothing:
    """`rms(W)^(1 - alpha) / max|x|^alpha`: one scale must hold every token, so the input's peaks matter again."""
    return _smoothing(inputs, inputs.peaks, weights.levels, alpha)


def _smoothing(inputs: Channels, x: Tensor, weight: Tensor, alpha: float) -> Smoothing:
    multiplier = _floored(weight) ** (1 - alpha) / _floored(x) ** alpha
    return Smoothing(torch.where(inputs.rows > 0, multiplier, 1.0), alpha)


def _floored(sizes: Tensor) -> Tensor:
    """`sizes` with zeros replaced by the median, and the rest raised to at least `_FLOOR` times the median."""
    seen = sizes > 1e-15
    median = sizes.where(seen, torch.nan).nanmedian(dim=1, keepdim=True).values.nan_to_num(1.0)
    return torch.where(seen, torch.maximum(sizes, _FLOOR * median), median)
