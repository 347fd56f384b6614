"""What a back end offers."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.core import reference
from tritonq.core.config import Epilogue, Quantizer, QuantParams
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight

#: A whole layer: `call(x, residual=None)`, or for experts `call(x, index)`. `x` is not empty.
#: It keeps the memory that its weights had when it was made, and sees writes to that, but not new tensors.
Call = Callable[..., Tensor]
Bind = Callable[[LayerSpec, QuantizedWeight, NormWeights], Call]


class Backend(NamedTuple):
    name: str
    detail: str  # how it runs, and why no faster one does

    # Whole layers. How one is split into launches or native calls is the back end's own affair.
    linear: Bind  # [..., K] to [..., N]
    conv: Bind  # [B, C, H, W] to [B, N, H', W']
    experts: Bind  # [M, K] and the expert of each slot [S] to [S, N]

    # Single steps, for `tritonq.ops` and the modules from codes to codes. `reference` defines each.
    quantize: Callable[[Tensor, Quantizer], tuple[Tensor, Tensor]]
    matmul: Callable[[Tensor, Tensor, Epilogue], Tensor]
    bmm: Callable[[Tensor, Tensor, Epilogue], Tensor]
    activation: Callable[[Tensor, QuantParams, QuantParams, str | None, float, Tensor | None], Tensor]
    softmax: Callable[[Tensor, QuantParams, QuantParams], Tensor]

    attend: Callable[..., Call] | None = None  # self-attention, if it has its own: see `cpu.attention`
    attends_prompts: bool = False  # whether that is also faster than PyTorch's for many tokens
    gpu: Gpu | None = None  # what tuning results are filed under
    sums: Callable[..., Tensor] = reference.sums  # of codes, for zero points
    setbacks: Callable[[], list[str]] = list  # what has been found not to work since it was chosen

    def __str__(self) -> str:
        return f"{self.name} ({'; '.join([self.detail, *self.setbacks()])})"
