"""What linear layers and embedding tables share: one matrix of codes, which several of them may be tied to."""

from collections.abc import Callable
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor

from tritonq.core.config import BLOCK, round_up
from tritonq.nn.layer import Int8Layer
from tritonq.nn.scaling import quantize_weight

_SHARED = ("codes", "weight_scale", "multiplier", "rotation")


class Int8Matrix(Int8Layer):
    """Codes [rows, columns padded to whole blocks].

    A tied layer holds its owner's tensors, and follows it through moves and loads. Its own state dict lacks them.
    """

    def tie_to(self, owner: Int8Layer) -> None:
        vars(self)["owner"] = owner  # not as a child, or the model would hold it twice
        self._non_persistent_buffers_set.update(_SHARED)
        self._follow_owner()

    def _follow_owner(self) -> None:
        if self.owner is not None:
            self._set_optional({name: self.owner._buffers[name] for name in _SHARED})
            self.is_rotated, self.block = self.owner.is_rotated, self.owner.block
            self._read_buffers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.owner is not None:
            self.owner._apply(fn)
        self._follow_owner()
        super()._apply(fn, recurse)
        self._follow_owner()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.owner is not None:
            state_dict.pop(prefix + "weight", None)  # a float model has the tied weight under each of its names
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._follow_owner()

    def finish_loading(self) -> None:
        self._follow_owner()
        self._non_persistent_buffers_set.difference_update(_SHARED)  # or they would be cleared
        super().finish_loading()
        if self.owner is not None:
            self.tie_to(self.owner)

    def _width(self) -> int:
        return round_up(self.weight_shape()[1], BLOCK)

    def _laid_out(self, weight: Tensor) -> Tensor:
        return weight if self._width() == weight.shape[1] else F.pad(weight, (0, self._width() - weight.shape[1]))

    def _quantized(self, weight: Tensor, multiplier: Tensor | None, mean: Tensor | None) -> tuple[Tensor, Tensor]:
        codes, scales = quantize_weight(weight[None], multiplier, self.is_rotated, self._width(), self.block)
        return codes[0].detach(), scales[0].detach()

    def _rows(self, rows: slice) -> Tensor:
        return self.quantized_weight().rows(rows).matrix(self.is_rotated, self.weight_shape()[1], self.block)

    def _dequantize(self) -> Tensor:
        matrix = self._rows(slice(None))
        return (matrix.T if self.is_transposed else matrix).to(self._like.dtype).contiguous()

    def _stands_for(self, weight: Tensor) -> bool:
        if weight.shape != self.weight.shape or weight.is_meta or self.codes.is_meta:
            return False
        matrix = weight.detach().T if self.is_transposed else weight.detach()
        for rows in (slice(start, start + 1024) for start in range(0, len(matrix), 1024)):
            ours = self._rows(rows)
            if ((ours - matrix[rows].to(ours)).norm(dim=1) > 0.1 * ours.norm(dim=1)).any():
                return False
        return True
