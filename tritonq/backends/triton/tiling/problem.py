"""Layers as the tuner sees them. Each lists the launches that it makes for a number of rows."""

from typing import NamedTuple

import torch

from tritonq.backends.triton.tiling import keys, rules
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.backends.triton.tiling.keys import Key
from tritonq.core.config import BLOCK, Epilogue, Prologue, Quantizer, Window, group_width, round_up

_PRESENT = torch.empty(0, device="meta")  # a key records only whether a step has its tensor


class Extras(NamedTuple):
    """What a layer may have beyond symmetric codes between floats."""

    x_zero_point: bool = False
    weight_zero_point: bool = False
    activation: str | None = None
    codes_in: bool = False
    codes_out: bool = False
    norm: str | None = None
    gate: str | None = None
    residual: bool = False  # keys do not record it


class LayerProblem(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the floats in and out
    n: int
    k: int
    bias: bool = False
    smoothed: bool = False
    rotate: bool = True
    static: bool = False
    extras: Extras = Extras()
    multiple: int = BLOCK  # that K is padded to
    block: int = BLOCK  # of the rotation; keys do not record it

    @property
    def layer(self) -> "LayerProblem":
        return self

    @property
    def width(self) -> int:
        return round_up(self.k, self.multiple)

    @property
    def epilogue(self) -> Epilogue:
        """With the steps that it has, for a key."""
        extras = self.extras
        bias, x_zero, weight_zero = (
            _PRESENT if step else None for step in (self.bias, extras.x_zero_point, extras.weight_zero_point)
        )
        dtype = torch.int8 if extras.codes_out else self.dtype
        return Epilogue(dtype, _PRESENT, _PRESENT, bias, x_zero, None, weight_zero, activation=extras.activation)

    @property
    def quantizer(self) -> Quantizer:
        """With the steps that it has, for a key."""
        multiplier, scale = (_PRESENT if step else None for step in (self.smoothed, self.static))
        prologue = Prologue(_PRESENT if self.extras.gate else None, norm=self.extras.norm, gate=self.extras.gate)
        return Quantizer(self.width, self.rotate, multiplier, scale, prologue=prologue)

    def quantize_key(self, gpu: Gpu, m: int) -> Key:
        return keys.quantize_key(gpu, m, self.k, self.dtype, self.quantizer)

    def matmul_key(self, gpu: Gpu, m: int) -> Key:
        return keys.matmul_key(gpu, m, self.n, self.width, self.epilogue)

    def linear_key(self, gpu: Gpu, m: int) -> Key:
        return keys.linear_key(gpu, m, self.k, self.dtype, self.quantizer, self.n, self.epilogue)

    def launches(self, gpu: Gpu, m: int) -> list[Key]:
        """The product's comes last."""
        if self.extras.codes_in:
            return [self.matmul_key(gpu, m)]
        can_be_one = m <= keys.BUCKETS["linear"][-1] and not self.extras.weight_zero_point
        return [self.quantize_key(gpu, m), *[self.linear_key(gpu, m)] * can_be_one, self.matmul_key(gpu, m)]

    def by_rule(self, gpu: Gpu, key: Key) -> MatmulConfig:
        return rules.matmul_config(gpu, key.m, key.n, key.k)


class ExpertsProblem(NamedTuple):
    layer: LayerProblem  # of one expert
    experts: int
    top_k: tuple[int, ...] = (1, 2, 4, 8)  # the router, not the layer, knows how many experts a token takes

    def launches(self, gpu: Gpu, m: int) -> list[Key]:
        layer = self.layer
        shape, slots = (self.experts, layer.n, layer.width, layer.epilogue), [m * top_k for top_k in self.top_k]
        return [layer.quantize_key(gpu, s) for s in (m, *slots)] + [keys.experts_key(gpu, s, *shape) for s in slots]

    def by_rule(self, gpu: Gpu, key: Key) -> MatmulConfig:
        return rules.experts_config(gpu, key.m, self.experts, key.n, key.k)


class BmmProblem(NamedTuple):
    layer: LayerProblem  # of one item
    batch: int

    def launches(self, gpu: Gpu, m: int) -> list[Key]:
        return [keys.bmm_key(gpu, self.batch, m, self.layer.n, round_up(self.layer.k, 16), self.layer.epilogue)]

    def by_rule(self, gpu: Gpu, key: Key) -> MatmulConfig:
        return rules.batched_config(gpu, key.detail("batch"), key.m, key.n, key.k)


class ConvProblem(NamedTuple):
    layer: LayerProblem  # of one group: n and k are its output and input channels
    window: Window
    channels_last: bool

    def launches(self, gpu: Gpu, m: int) -> list[Key]:
        depth = self.window.taps * group_width(self.layer.k)
        return [keys.conv_key(gpu, m, self.layer.n, depth, self.window, self.channels_last, self.layer.epilogue)]

    def by_rule(self, gpu: Gpu, key: Key) -> MatmulConfig:
        layout = self.channels_last, self.layer.extras.residual
        return rules.conv_config(gpu, self.window.groups, key.m, key.n, key.k, *layout)


Problem = LayerProblem | ExpertsProblem | BmmProblem | ConvProblem
