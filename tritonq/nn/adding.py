"""Add a change to a weight that is int8 already, with as little new rounding error as possible."""

import torch
from torch import Tensor

from tritonq.core.config import MIN_SCALE
from tritonq.core.weight import QuantizedWeight


def added(weight: QuantizedWeight, codes: Tensor, scale: Tensor) -> QuantizedWeight:
    """`weight` plus a change that has these `codes` and this `scale`, and is smoothed and rotated as it is.

    A row keeps its scale, so that only the change is rounded, and a change of zero leaves every code as it is. Only a
    row that leaves the range of the codes gets a new scale, if that is more exact than clamping it.
    """
    offset = 0 if weight.zero_point is None else weight.zero_point[:, None]
    change = codes * (scale / weight.scale)[:, None]  # in steps of the weight's codes, as all that follows
    exact = weight.codes - offset + change
    moved = weight.codes + _rounded(change)
    kept = moved.clamp(-128, 127)
    stretch = (exact.abs().amax(dim=1, keepdim=True) / 127).clamp_(min=MIN_SCALE)
    rescaled = _rounded(exact / stretch).clamp_(-127, 127)
    is_kept = ((kept - offset - exact) / stretch).norm(dim=1) <= (rescaled - exact / stretch).norm(dim=1)
    is_kept |= (kept == moved).all(dim=1)
    result = torch.where(is_kept[:, None], kept, rescaled).to(torch.int8)
    return weight._replace(
        codes=result,
        scale=torch.where(is_kept, weight.scale, weight.scale * stretch[:, 0]),
        sums=None if weight.sums is None else result.sum(dim=1, dtype=torch.int32),
        zero_point=None if weight.zero_point is None else weight.zero_point * is_kept,
    )


def _rounded(values: Tensor) -> Tensor:
    """Round at random and without bias, since rounding to the nearest would lose a change of less than half a step.

    The chances are the same in each call and for both signs, so adding the opposite change takes this one out again.
    """
    generator = torch.Generator().manual_seed(0)
    rows, columns = (torch.rand(size, generator=generator, device="cpu").to(values.device) for size in values.shape)
    chances = (rows[:, None] + columns).frac_()  # any two are independent
    return chances.add_(values.abs()).floor_().copysign_(values)
