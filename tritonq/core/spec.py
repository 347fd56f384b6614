"""The records that describe a whole layer to a back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from tritonq.core.config import BLOCK, Window


class LayerSpec(NamedTuple):
    """What a layer computes, apart from its tensors. It is frozen and hashable.

    u = x, or norm(x), or gate(x[..., :in_features]) * x[..., in_features:]
    out = activation(gain * batch_norm(int8 layer(u)) + residual)
    """

    in_features: int  # for a convolution, the channels of all groups
    out_dtype: torch.dtype
    rotate: bool = False
    x_scale: float | None = None  # if the input is codes already
    x_zero_point: int = 0  # of those codes, or of the static ones that the layer makes
    activation: str | None = None
    activation_param: float = 0.0
    out_scale: float | None = None  # for int8 output
    out_zero_point: int = 0
    norm: str | None = None  # "rms" or "layer"
    eps: float = 0.0
    offset: float = 0.0  # added to the norm's weight, as Gemma adds 1
    gate: str | None = None  # an activation
    gate_param: float = 0.0
    batch_eps: float = 0.0
    window: Window | None = None  # for a convolution
    channels_last: bool = False  # the layout of a convolution's output
    block: int = BLOCK  # of the rotation; only a linear layer's can be wider


class NormWeights(NamedTuple):
    """The tensors of the norm before a layer, and of the BatchNorm and the gain after it. Every call reads them anew.

    A diffusion transformer modulates a linear layer for each sample or token. Then `weight`, `bias` and `gain` are
    matrices: the input's rows are cut into as many equal groups as they have rows, and each group takes one.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    batch_mean: Tensor | None = None
    batch_variance: Tensor | None = None
    batch_weight: Tensor | None = None
    batch_bias: Tensor | None = None
    gain: Tensor | None = None


NO_NORMS = NormWeights()


class Norm(NamedTuple):
    """A norm that is applied to each group of `width` consecutive values."""

    kind: str  # "rms" or "layer"
    width: int
    eps: float
    weight: Tensor | None
    bias: Tensor | None = None
    offset: float = 0.0  # added to the weight
