"""Layers as the tuner sees them. Each lists the launches that it makes for a number of tokens."""

from typing import NamedTuple

import torch

from tritonq.config import BLOCK, Epilogue, Quantizer, round_up
from tritonq.tuning import keys, rules
from tritonq.tuning.configs import MatmulConfig
from tritonq.tuning.gpu import Gpu
from tritonq.tuning.keys import Key

_PRESENT = torch.empty(0, device="meta")  # a key records only whether a step has its tensor


def _epilogue(dtype: torch.dtype, bias: bool) -> Epilogue:
    return Epilogue(dtype, _PRESENT, _PRESENT, _PRESENT if bias else None)


class LayerProblem(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the input and the output
    n: int
    k: int
    bias: bool = False
    smoothed: bool = False
    rotate: bool = True
    static: bool = False

    @property
    def width(self) -> int:
        return round_up(self.k, BLOCK)

    def quantize_key(self, gpu: Gpu, m: int) -> Key:
        multiplier, scale = (_PRESENT if step else None for step in (self.smoothed, self.static))
        return keys.quantize_key(gpu, m, self.k, self.dtype, Quantizer(self.width, self.rotate, multiplier, scale))

    def matmul_key(self, gpu: Gpu, m: int) -> Key:
        return keys.matmul_key(gpu, m, self.n, self.width, _epilogue(self.dtype, self.bias))

    def launches(self, gpu: Gpu, m: int) -> list[Key]:
        return [self.quantize_key(gpu, m), self.matmul_key(gpu, m)]

    def by_rule(self, gpu: Gpu, key: Key) -> MatmulConfig:
        return rules.matmul_config(gpu, key.m, key.n, key.k)


class ExpertsProblem(NamedTuple):
    layer: LayerProblem  # of one expert
    experts: int

    @property
    def device(self) -> torch.device:
        return self.layer.device

    def launches(self, gpu: Gpu, m: int) -> list[Key]:
        """The router, not the layer, knows how many experts a token takes, so this covers 1 to 8."""
        layer = self.layer
        shape = (self.experts, layer.n, layer.width, _epilogue(layer.dtype, layer.bias))
        slots = [m * top_k for top_k in (1, 2, 4, 8)]
        return [layer.quantize_key(gpu, s) for s in slots] + [keys.experts_key(gpu, s, *shape) for s in slots]

    def by_rule(self, gpu: Gpu, key: Key) -> MatmulConfig:
        return rules.experts_config(gpu, key.m, self.experts, key.n, key.k)


Problem = LayerProblem | ExpertsProblem
