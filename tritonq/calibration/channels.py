"""Running statistics of an input's channels. Their size does not depend on how many rows they have seen."""

import math

import torch
from torch import Tensor

from tritonq.core.reference import absmax

#: Each channel starts out with this many rows at the median channel's level. That steadies the statistics of made-up
#: tokens, and of an expert that few tokens reach, while a huge channel still stands out.
_PRIOR_ROWS = 128


class Channels:
    """One set of statistics [1, K], or a set for each expert [E, K]. They are kept on the CPU."""

    def __init__(self, sets: int, width: int) -> None:
        self.peaks = torch.zeros(sets, width, dtype=torch.float32, device="cpu")
        self.rows = torch.zeros(sets, 1, dtype=torch.float64, device="cpu")
        self._squares = torch.zeros(sets, width, dtype=torch.float64, device="cpu")
        self._sums = torch.zeros_like(self._squares)
        self._shares = torch.zeros_like(self._squares)  # as if every row had length 1
        self.most_rows = math.inf  # that count against the prior
        self.lowest, self.highest = 0.0, 0.0  # of all channels, with their signs

    def add(self, rows: Tensor, number: int = 0) -> bool:
        """Count `rows` [M, K] into set `number`. False, with nothing counted, if they are not all finite."""
        peaks = absmax(rows, dim=0).float().cpu()
        if not peaks.isfinite().all():
            return False
        unit = float(peaks.max()) or 1.0  # keeps the squares within fp32
        scaled = rows.to(torch.float32, copy=True).div_(unit)
        self._sums[number] += scaled.sum(dim=0).cpu().double() * unit
        squares = scaled.square_()
        self.peaks[number] = torch.maximum(self.peaks[number], peaks)
        self.rows[number] += len(rows)
        self.lowest, self.highest = min(self.lowest, float(rows.min())), max(self.highest, float(rows.max()))
        self._squares[number] += squares.sum(dim=0).cpu().double() * unit**2
        self._shares[number] += squares.div_(squares.sum(dim=1, keepdim=True).clamp_(min=1e-37)).sum(dim=0).cpu()
        return True

    def merge(self, other: "Channels") -> None:
        self.peaks = torch.maximum(self.peaks, other.peaks)
        self.rows += other.rows
        self.lowest, self.highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        self._sums += other._sums
        self._squares += other._squares
        self._shares += other._shares

    def keep_only_the_range(self) -> None:
        """Free all but the lowest and highest value, once the multipliers are made."""
        self.peaks = self._sums = self._squares = self._shares = torch.empty(0, device="cpu")

    def mean(self) -> Tensor:
        """[K], over all rows of all sets."""
        return (self._sums.sum(dim=0) / self.rows.sum()).float()

    def levels(self) -> Tensor:
        """Each channel's root mean square, up to a factor. Zero in a set that saw nothing.

        A third of it counts rows as they are, and a third is the peak, so that the few huge tokens on which attention
        rests keep their precision however long the texts are. The last third counts all rows alike, so that those few
        cannot decide everything.
        """
        parts = (self._squares, self.peaks.double().square(), self._shares)
        energy = torch.stack([part / part.mean(dim=1, keepdim=True).clamp(min=1e-300) for part in parts]).mean(dim=0)
        prior = _PRIOR_ROWS * energy.median(dim=1, keepdim=True).values
        rows = self.rows.clamp(max=self.most_rows)
        return ((rows * energy + prior) / (rows + _PRIOR_ROWS)).sqrt().float()
