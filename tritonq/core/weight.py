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
            if (joined := _joined_view(parts, weights)) is None:
                return None
            fields[name] = joined
    return weights[0]._replace(**fields)


def join(weights: Sequence[QuantizedWeight]) -> None:
    """Move the tensors of layers that read one input into one buffer of each kind, so that they make one matmul.

    Each tensor gets a storage of its own over its part of the buffer. A plain view would look like a tied weight to
    safetensors and accelerate, which would refuse or drop it, and pickle would write the whole buffer for each.
    A layer that lacks the bias that the others have leaves a gap of zeros in the buffer.
    """
    for name in _PER_OUTPUT:
        parts = [getattr(weight, name) for weight in weights]
        present = [part for part in parts if part is not None]
        if not _can_join(present) or (name != "bias" and len(present) < len(parts)):
            continue
        if _joined_view(parts, weights) is not None or any(part.is_cpu and part.is_shared() for part in present):
            continue
        with torch.inference_mode(present[0].is_inference()), torch.no_grad():
            pairs = zip(parts, weights, strict=True)
            filled = [present[0].new_zeros(len(weight.codes)) if part is None else part for part, weight in pairs]
            buffer, start = torch.cat(filled).untyped_storage(), 0
            for part in filled:
                storage: Any = buffer[start : start + part.nbytes]
                storage.tritonq_buffer, storage.tritonq_gaps = weakref.ref(buffer), _gaps(parts)
                part.data = part.new_empty(0).set_(storage, 0, part.shape)
                start += part.nbytes


def _can_join(parts: Sequence[Tensor]) -> bool:
    if any(type(part) not in (Tensor, torch.nn.Parameter) or not (part.is_cpu or part.is_cuda) for part in parts):
        return False
    kinds = {(part.dtype, part.device, part.shape[1:], part.is_inference()) for part in parts}
    return len(kinds) == 1 and len(set(map(id, parts))) == len(parts)


def _gaps(parts: Sequence[Tensor | None]) -> list[int]:
    return [i for i, part in enumerate(parts) if part is None]


def _joined_view(parts: Sequence[Any], weights: Sequence[QuantizedWeight]) -> Tensor | None:
    if not _can_join(present := [part for part in parts if part is not None]):
        return None
    first, storage = present[0], present[0].untyped_storage()
    if (buffer := getattr(storage, "tritonq_buffer", lambda: None)()) is None or storage.tritonq_gaps != _gaps(parts):
        return None
    end = buffer.data_ptr()
    for part, weight in zip(parts, weights, strict=True):
        if part is not None and (part.data_ptr() != end or len(part) != len(weight.codes) or not part.is_contiguous()):
            return None
        end += len(weight.codes) * first.itemsize if part is None else part.nbytes
    if end > buffer.data_ptr() + buffer.nbytes():
        return None
    return first.new_empty(0).set_(buffer, 0, (sum(len(weight.codes) for weight in weights), *first.shape[1:]))
