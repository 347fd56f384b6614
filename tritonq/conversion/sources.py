"""The kinds of float layer that convert: how to watch each, and to build its int8 replacement."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.calibration.batches import map_tensors
from tritonq.calibration.heap import trim
from tritonq.calibration.padding import Padding
from tritonq.calibration.source import Input, Source
from tritonq.core import reference
from tritonq.core.config import BLOCK, WIDE_BLOCK, group_width
from tritonq.introspect import experts, offload
from tritonq.introspect.tensor_parallel import is_shard
from tritonq.nn.attending import Call, attend
from tritonq.nn.attention import INPUTS, MultiheadAttention, projections
from tritonq.nn.conv import Int8Conv1d, Int8Conv2d
from tritonq.nn.experts import Int8Experts
from tritonq.nn.linear import Int8Linear, float_matrix
from tritonq.nn.scaling import Scaling


class Convertible(Source):
    #: Whether the float module itself becomes the replacement, because others hold on to it.
    in_place = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        if is_shard(module):  # a trial on some ranks only would wait for the others for ever
            self.clips = False

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        """Build the int8 layer from each projection's scaling. Call it inside `loaded()`. The module is unchanged."""
        raise NotImplementedError

    def in_int8(self, scalings: Mapping[str, Scaling], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a call of the float layer would give in int8."""
        with self.loaded():
            replacement, device = self.build(scalings), next(self.module.parameters()).device
        trim()
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        return replacement(*args, **kwargs)

    def compare(
        self, scalings: Mapping[str, Scaling], args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, padding: Padding
    ) -> tuple[Tensor, Tensor]:
        """The rows of the result in int8, and of the float result `out`."""
        expected = self.output(out, padding)
        return self.output(self.in_int8(scalings, args, kwargs), padding).to(expected.device), expected

    def loaded(self) -> AbstractContextManager[object]:
        return offload.loaded(self.module)

    def depth(self) -> int:
        """The most products in one sum."""
        return max(weight.shape[2] for weight in self.weights().values())


def _first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return args[0] if args else next(iter(kwargs.values()), None)


class LinearSource(Convertible):
    def widens(self) -> bool:
        """True for layers that narrow their input. They read heads or MLP neurons, of which a token uses few."""
        outputs, inputs = float_matrix(self.module).shape
        return outputs <= inputs and inputs % WIDE_BLOCK == 0

    def weights(self) -> dict[str, Tensor]:
        return {"": float_matrix(self.module)[None]}

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        x = _first(args, kwargs)
        if isinstance(x, Tensor) and x.dim() and x.size(-1) == float_matrix(self.module).shape[1]:
            yield Input("", padding.rows(x), x)

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        return Int8Linear.with_scaling(self.module, scalings[""])


class ConvSource(Convertible):
    """A convolution. Each pixel counts as a row."""

    module: Any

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
        x, rank = _first(args, kwargs), len(self.module.kernel_size)
        if isinstance(x, Tensor) and x.dim() > rank and x.shape[-rank - 1] == self.module.in_channels:
            yield Input("", self._pixels(x))

    def output(self, out: Any, padding: Padding) -> Tensor:
        return self._pixels(out)

    def transform(self, rows: Tensor, multiplier: Tensor | None, rotate: bool, block: int = BLOCK) -> Tensor:
        rows = rows.float() if multiplier is None else rows * multiplier.to(rows.device)
        rows = rows.unflatten(1, (self.module.groups, -1))
        if rotate and self.rotates:
            rows = reference.rotate(reference.flip(F.pad(rows, (0, self._width - rows.shape[2]))))
        return rows.flatten(1)

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        kind = Int8Conv2d if isinstance(self.module, nn.Conv2d) else Int8Conv1d
        return kind.with_scaling(self.module, scalings[""])


class AttentionSource(Convertible):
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


class ExpertsSource(Convertible):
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
