"""The tensors of an int8 layer, and how several layers keep theirs in one buffer."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq.core import reference
from tritonq.core.config import BLOCK, Index

#: The fields that hold a value, or a row of them, for each output.
_PER_OUTPUT = ("codes", "scale", "bias", "sums", "zero_point")


class QuantizedWeight(NamedTuple):
    """Int8 weights with all that is needed to apply them. A layer's `quantized_weight()` does not copy its tensors."""

    codes: Tensor  # int8 [N, K padded with zeros]; experts have a leading dimension, here and below
    scale: Tensor  # fp32 [N]
    bias: Tensor | None = None
    multiplier: Tensor | None = None  # fp32 [K]: the SmoothQuant factor on each input
    input_scale: Tensor | None = None  # fp32 [1], if it is static
    input_zero_point: Tensor | None = None  # int32 [1]
    sums: Tensor | None = None  # int32 [N]: of each row of codes, if the input can have a zero point
    zero_point: Tensor | None = None  # int32 [N]

    def rows(self, index: Index) -> "QuantizedWeight":
        """The weight of some of the outputs, or of one expert."""
        parts = {name: tensor[index] for name in _PER_OUTPUT if (tensor := getattr(self, name)) is not None}
        return self._replace(**parts)

    def dequantized(self, rotate: bool, block: int = BLOCK) -> Tensor:
        """fp32 [N, K], still smoothed. With zero points, the pads are not 0."""
        steps = self.codes.float() if self.zero_point is None else self.codes.float() - self.zero_point[:, None]
        return reference.rotate(steps * self.scale[:, None], block) if rotate else steps * self.scale[:, None]

    def matrix(self, rotate: bool, in_features: int, block: int = BLOCK) -> Tensor:
        """The fp32 matrix [N, K] that a linear layer applies to its raw input."""
        matrix = self.dequantized(rotate, block)[:, :in_features]
        return matrix if self.multiplier is None else matrix * self.multiplier


def concatenated(weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
    """One weight with the outputs of all, without a copy. None unless `join` has put them into one buffer."""
    if len(weights) == 1:
        return weights[0]
    fields: dict[str, Any] = {}
    for name in _PER_OUTPUT:
        parts = [getattr(weight, name) for weight in weights]
        if any(part is not None for part in parts):
            if (joined := _joined_view(parts)) is None:
                return None
            fields[name] = joined
    return weights[0]._replace(**fields)


def join(weights: Sequence[QuantizedWeight]) -> None:
    """Move the tensors of layers that read one input into one buffer of each kind, so that they make one matmul.

    Each tensor gets a storage of its own over its part of the buffer. A plain view would look like a tied weight to
    safetensors and accelerate, which would refuse or drop it, and pickle would write the whole buffer for each.
    """
    for name in _PER_OUTPUT:
        parts = [getattr(weight, name) for weight in weights]
        if not _can_join(parts) or _joined_view(parts) is not None:
            continue
        if any(part.is_cpu and part.is_shared() for part in parts):
            continue
        with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
            buffer, start = torch.cat(parts).untyped_storage(), 0
            for part in parts:
                storage: Any = buffer[start : start + part.nbytes]
                storage.tritonq_buffer = weakref.ref(buffer)
                part.data = part.new_empty(0).set_(storage, 0, part.shape)
                start += part.nbytes


def _can_join(parts: Sequence[Tensor]) -> bool:
    if any(type(part) not in (Tensor, torch.nn.Parameter) or not (part.is_cpu or part.is_cuda) for part in parts):
        return False
    kinds = {(part.dtype, part.device, part.shape[1:], part.is_inference()) for part in parts}
    return len(kinds) == 1 and len(set(map(id, parts))) == len(parts)


def _joined_view(parts: Sequence[Any]) -> Tensor | None:
    if not _can_join(parts):
        return None
    if (buffer := getattr(parts[0].untyped_storage(), "tritonq_buffer", lambda: None)()) is None:
        return None
    end = buffer.data_ptr()
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous():
            return None
        end += part.nbytes
    if end > buffer.data_ptr() + buffer.nbytes():
        return None
    return parts[0].new_empty(0).set_(buffer, 0, (sum(map(len, parts)), *parts[0].shape[1:]))
