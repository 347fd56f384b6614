"""The kinds of float layer that convert: how to watch each, and to build its int8 replacement."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.calibration.batches import first_input
from tritonq.calibration.padding import Padding
from tritonq.calibration.source import Input, Source
from tritonq.core import reference
from tritonq.core.config import BLOCK, WIDE_BLOCK, group_width
from tritonq.introspect import experts
from tritonq.nn.attending import Call, attend
from tritonq.nn.attention import INPUTS, MultiheadAttention, projections
from tritonq.nn.conv import int8_conv_for
from tritonq.nn.embedding import Int8Embedding
from tritonq.nn.experts import Int8Experts
from tritonq.nn.linear import Int8Linear, float_matrix
from tritonq.nn.scaling import Scaling


class LinearSource(Source):
    def widens(self) -> bool:
        """True for layers that narrow their input. They read heads or MLP neurons, of which a token uses few."""
        outputs, inputs = float_matrix(self.module).shape
        return outputs <= inputs and inputs % WIDE_BLOCK == 0

    def weights(self) -> dict[str, Tensor]:
        return {"": float_matrix(self.module)[None]}

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        x = first_input(args, kwargs)
        if isinstance(x, Tensor) and x.dim() and x.size(-1) == float_matrix(self.module).shape[1]:
            yield Input("", padding.rows(x), x)

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        return Int8Linear.with_scaling(self.module, scalings[""])


class ConvSource(Source):
    """A convolution. Each pixel counts as a row."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._width = group_width(module.in_channels // module.groups)
        self.rotates = self._width % BLOCK == 0

    def weights(self) -> dict[str, Tensor]:
        weight = self.module.weight.detach().flatten(2).unflatten(0, (self.module.groups, -1))
        return {"": weight.permute(1, 3, 0, 2).flatten(2).flatten(0, 1)[None]}

    def depth(self) -> int:
        return math.prod(self.module.kernel_size) * self._width

    def _pixels(self, x: Tensor) -> Tensor:
        return x.movedim(-len(self.module.kernel_size) - 1, -1).flatten(end_dim=-2)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        x, rank = first_input(args, kwargs), len(self.module.kernel_size)
        if isinstance(x, Tensor) and x.dim() > rank and x.shape[-rank - 1] == self.module.in_channels:
            yield Input("", self._pixels(x))

    def output(self, out: Any, padding: Padding) -> Tensor:
        return self._pixels(out)

    def transform(self, rows: Tensor, scaling: Scaling) -> Tensor:
        rows = rows.float() if scaling.multiplier is None else rows * scaling.multiplier.to(rows.device)
        rows = rows.unflatten(1, (self.module.groups, -1))
        if scaling.rotate and self.rotates:
            rows = reference.rotate(reference.flip(F.pad(rows, (0, self._width - rows.shape[2]))))
        return rows.flatten(1)

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        return int8_conv_for(self.module).with_scaling(self.module, scalings[""])


class AttentionSource(Source):
    def weights(self) -> dict[str, Tensor]:
        return {part: layer.weight.detach()[None] for part, layer in projections(self.module).items()}

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        call, layers = Call(*args, **kwargs), projections(self.module)
        for part, x in zip(INPUTS, (call.query, call.key, call.value), strict=True):
            yield Input(part, x.flatten(end_dim=-2), x)
        query, key, value = (layers[part](x) for part, x in zip(INPUTS, call, strict=False))
        mixed, _ = attend(self.module, call._replace(query=query, key=key, value=value, need_weights=False))
        yield Input("out_proj", mixed.flatten(end_dim=-2))

    def output(self, out: Any, padding: Padding) -> Tensor:
        return out[0].flatten(end_dim=-2)

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        return MultiheadAttention.with_scaling(self.module, scalings)


class ExpertsSource(Source):
    static = False  # a rarely used expert's range cannot be calibrated

    def __init__(self, module: nn.Module, layout: experts.Layout) -> None:
        super().__init__(module)
        self._layout = layout

    def weights(self) -> dict[str, Tensor]:
        return {part: self._layout.weight(self.module, part) for part in self._layout.parts}

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        layout = self._layout
        x, index, _ = layout.bind(args, kwargs)
        rows = x.flatten(end_dim=-2)
        if rows.numel() == 0:
            return
        real = padding.real_rows(x)
        rows, index = rows[real], index.view(len(rows), -1)[real].flatten()
        yield Input(layout.up, rows)
        with self.loaded():
            rows, index = (tensor.to(layout.weight(self.module, layout.up).device) for tensor in (rows, index))
            hidden = layout.hidden(self.module, layout.in_float(self.module, layout.up)(rows, index))
        yield Input("down_proj", hidden, expert=index, sets=layout.experts)

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        return Int8Experts(self.module, self._layout, scalings)


class TableSource(Source):
    """An embedding table. Its input is not quantized, so calibration has nothing to watch."""

    def __init__(self, module: nn.Module, factor: float) -> None:
        super().__init__(module)
        self._factor = factor

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        return Int8Embedding(self.module, scalings[""], self._factor)
