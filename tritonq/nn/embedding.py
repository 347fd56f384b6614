"""The int8 replacement for nn.Embedding."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonq.core import reference
from tritonq.core.config import BLOCK
from tritonq.core.errors import InputError
from tritonq.introspect.copies import without_matrices
from tritonq.nn.matrix import Int8Matrix
from tritonq.nn.scaling import Scaling


def _exact_product(rows: Tensor, matrix: Tensor) -> Tensor:
    if not torch._C._is_any_autocast_enabled():  # to enter the context would take longer than the product
        return rows @ matrix
    with torch.autocast("cuda" if rows.is_cuda else "cpu", enabled=False):
        return rows @ matrix


class ScaledEmbedding(nn.Embedding):
    """Stands in for a model's subclass of Embedding that scales the rows it looks up."""

    embed_scale: float

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale


class Int8Embedding(Int8Matrix, nn.Embedding):  # type: ignore[misc, override]
    """A table whose rows are stored as those of a linear layer are, so that an output head can share them.

    A lookup gathers codes and undoes their rotation and smoothing, in plain PyTorch on every back end. `factor`
    multiplies the result, as Gemma's and BART's embeddings do.
    """

    stored_kind = "embedding"
    _FIXED = ("max_norm",)
    _hadamard: Tensor

    def __init__(self, table: nn.Embedding, scaling: Scaling, factor: float = 1.0) -> None:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = table.weight.shape
        self.padding_idx, self.factor = table.padding_idx, factor
        self.max_norm = None
        self._label = f"{type(self).__name__}({self.num_embeddings}, {self.embedding_dim})"
        self._store(table.weight.detach(), None, scaling._replace(input_scale=None, input_zero_point=None))
        self._make_hadamard()
        self.train(table.training)

    @classmethod
    def empty(cls, module: nn.Module, **options: Any) -> Self:
        if not isinstance(module, nn.Embedding):
            raise InputError(f"Int8Embedding is made from an nn.Embedding, not {type(module).__name__}")
        return cls(without_matrices(module), Scaling(), float(options["factor"]))

    def stored_options(self) -> dict[str, Any]:
        return {"factor": self.factor}

    def to_float(self) -> None:
        defaults: dict[str, Any] = {"norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}
        defaults |= {} if self.factor == 1 else {"embed_scale": self.factor}
        vars(self).update(defaults | vars(self))
        others = {name: parameter for name, parameter in self._parameters.items() if name != "bias"}
        self._become(nn.Embedding if self.factor == 1 else ScaledEmbedding, {"weight": self.float_parameter()} | others)

    @torch.inference_mode(False)
    def _make_hadamard(self) -> None:
        matrix = reference.rotate(torch.eye(BLOCK, dtype=torch.float32, device="cpu"))
        self.register_buffer("_hadamard", matrix.to(self.codes.device), persistent=False)

    def finish_loading(self) -> None:
        super().finish_loading()
        self._make_hadamard()

    def forward(self, input: Tensor) -> Tensor:
        self.follow_edits()
        buffers: Any = self._buffers
        if not isinstance(input, Tensor) or input.dtype not in (torch.int32, torch.int64):
            raise InputError(f"{self._label} takes int32 or int64 ids, but got {getattr(input, 'dtype', type(input))}")
        self._check_device(input, buffers["codes"])
        ids = input.reshape(-1)
        rows = buffers["codes"].index_select(0, ids).float()
        if self.is_rotated:  # whole numbers times 1/8 and their sums are exact, even in tf32
            rows = _exact_product(rows.view(-1, BLOCK), buffers["_hadamard"]).view(rows.shape)
        rows = rows[:, : self.embedding_dim] * buffers["weight_scale"].index_select(0, ids)[:, None]
        rows = rows if buffers["multiplier"] is None else rows * buffers["multiplier"]
        rows = rows if self.factor == 1 else rows * self.factor
        return rows.to(buffers["_like"].dtype).view(*input.shape, self.embedding_dim)

    def weight_shape(self) -> tuple[int, ...]:
        return self.num_embeddings, self.embedding_dim

    def extra_repr(self) -> str:
        factor = "" if self.factor == 1 else f", factor={self.factor:g}"
        return f"{self.num_embeddings}, {self.embedding_dim}{factor}"
