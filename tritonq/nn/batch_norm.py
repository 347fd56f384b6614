"""A BatchNorm whose scale and shift the convolution before it has taken over."""

from typing import Any

import torch
from torch import Tensor, nn


def affine_of(norm: Any) -> Tensor:
    """fp32 [2, C]: the gain and the shift that an eval-mode BatchNorm applies."""
    gain = (norm.running_var.float() + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight.detach().float())
    return torch.stack([gain, (0 if norm.bias is None else norm.bias.detach().float()) - norm.running_mean * gain])


class Folded(nn.Module):
    """It keeps its parameters, and does nothing for as long as they are the ones that were folded.

    In training, after it, and with other parameters loaded, it undoes the fold and then works as it used to.
    """

    folded: Tensor  # `affine_of` at the time
    running_mean: Any
    running_var: Any
    _is_current = True

    def forward(self, input: Any) -> Any:
        if self.training:
            self._is_current = False
        if self._is_current:
            return input
        gain, shift = self.folded.view(2, -1, *[1] * (input.dim() - 2))
        return super().forward(((input - shift) / torch.where(gain == 0, 1, gain)).to(input.dtype))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + "running_mean" in state_dict:  # a float state dict gives the convolution its unfolded weights
            state_dict.setdefault(prefix + "folded", torch.eye(2, 1).expand_as(self.folded).to(self.folded).clone())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._compare()

    def _compare(self) -> None:
        if not self.folded.is_meta:
            affine, tolerance = affine_of(self), 8 * torch.finfo(self.running_var.dtype).eps
            sizes = torch.stack([affine[0].abs(), affine[1].abs() + (affine[0] * self.running_mean).abs()])
            self._is_current = bool(((affine - self.folded).abs() <= tolerance * sizes).all())


class FoldedBatchNorm1d(Folded, nn.BatchNorm1d):  # type: ignore[misc]
    pass


class FoldedBatchNorm2d(Folded, nn.BatchNorm2d):  # type: ignore[misc]
    pass


FOLDED: dict[type[nn.Module], type[nn.Module]] = {nn.BatchNorm1d: FoldedBatchNorm1d, nn.BatchNorm2d: FoldedBatchNorm2d}


def mark_folded(norm: nn.Module) -> None:
    if type(norm) in FOLDED:
        norm.register_buffer("folded", affine_of(norm))
        norm.__class__ = FOLDED[type(norm)]
