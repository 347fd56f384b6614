"""Layers as the tuner and the report see them. Each lists the launches that it makes for a number of rows."""

from typing import NamedTuple

import torch

from tritonq import backends
from tritonq.backends.triton.tiling import keys, lookup, rules
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.backends.triton.tiling.keys import Key
from tritonq.core.config import BLOCK, Epilogue, Prologue, Quantizer, Window, group_width, round_up
from tritonq.core.spec import LayerSpec
from tritonq.nn.compat.bmm import MODES, BatchMatMulActivation
from tritonq.nn.compat.linear import CodesLinear
from tritonq.nn.conv import Int8Conv1d, Int8Conv2d
from tritonq.nn.experts import ExpertsProjection
from tritonq.nn.layer import Int8Layer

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
    smoothed: bool = True  # whether it has a multiplier, as every rotated linear layer does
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
        if m > keys.BUCKETS["linear"][-1] or self.extras.weight_zero_point:
            return [self.quantize_key(gpu, m), self.matmul_key(gpu, m)]
        return [self.quantize_key(gpu, m), self.linear_key(gpu, m), self.matmul_key(gpu, m)]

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


def problem_of(layer: Int8Layer) -> Problem:
    """For any int8 layer but an embedding table, which only looks its rows up."""
    device, dtype, shape = layer.compute_device, layer.float_dtype, layer.weight_shape()
    steps = layer.bias is not None, layer.multiplier is not None, layer.is_rotated
    extras = Extras(layer.weight_sum is not None, layer.weight_zero_point is not None)
    if isinstance(layer, ExpertsProjection):
        return ExpertsProblem(LayerProblem(device, dtype, shape[1], shape[2], *steps), layer.count)
    if isinstance(layer, BatchMatMulActivation):
        extras = extras._replace(activation=MODES[layer.nonlinear_mode], codes_in=True, codes_out=True)
        return BmmProblem(LayerProblem(device, torch.float32, shape[1], shape[2], *steps, extras=extras), layer.batch)
    if isinstance(layer, CodesLinear):
        extras = extras._replace(activation=layer.ACTIVATION, codes_in=True, codes_out=True)
    is_static = layer.input_scale is not None
    problem = LayerProblem(device, dtype, shape[0], shape[1], *steps, is_static, extras, block=layer.block)
    if isinstance(layer, Int8Conv1d | Int8Conv2d):
        contiguous_batch = torch.empty([1] * len(shape), device="meta")
        spec = layer.spec_for(contiguous_batch, LayerSpec(layer.in_channels, dtype, layer.is_rotated))
        assert spec.window is not None
        return ConvProblem(problem._replace(n=shape[0] // layer.groups), spec.window, spec.channels_last)
    return problem if problem.width == layer.codes.shape[1] else problem._replace(multiple=16)


def slower_than_float_at(layer: Int8Layer) -> list[int]:
    """The buckets of M at which tuning found the float layer faster."""
    gpu = backends.select(layer.compute_device).gpu
    if gpu is None:
        return []
    problem = problem_of(layer)
    entries = (lookup.find(gpu, problem.launches(gpu, m)[-1]) for m in keys.BUCKETS["matmul"])
    return [entry.key.m for entry in entries if entry is not None and entry.loses_to_float]
