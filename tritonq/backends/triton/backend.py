"""The Triton back end: a layer is a quantize and a product, on the cached launch path."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tritonq.backends import stepwise
from tritonq.backends.protocol import Backend, Call
from tritonq.backends.triton import launch, proof, replay, steps
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight


def backend(device: torch.device) -> Backend:
    gpu = launch.gpu_of(device)
    detail = f"{gpu.name}, sm_{gpu.arch}" if device.type == "cuda" else "interpreted on the CPU"
    if device.type == "cuda" and launch.TRITON not in replay.KNOWN_VERSIONS:
        detail += f"; slower plain launches, as Triton {gpu.triton_version} is new to this tritonq"
    made = stepwise.backend("triton", detail, steps.through(launch.RUNNER), _bind)
    return made._replace(gpu=gpu, setbacks=functools.partial(proof.failures, gpu))


def _bind(layer: Callable[..., Tensor], spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights) -> Call:
    """Eager decoding is bound by the time of `call`, so all that concerns only the weights is done before."""
    weight = QuantizedWeight._make(own if own is None else own.detach().contiguous() for own in weight)
    norms = NormWeights._make(own if own is None else own.detach().contiguous() for own in norms)
    fixed = (*weight, *norms)
    kind = replay.kind_of((layer, spec), fixed)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in fixed]
    takes_strides, up_start = layer is stepwise.conv, spec.in_features if spec.gate else 0

    def call(x: Tensor, other: Tensor | None = None) -> Tensor:
        """`other` is the residual, or the experts' index."""
        if not takes_strides:  # a copy made any later could not be replayed
            x, other = x.contiguous(), other if other is None else other.contiguous()
        at, other_at = x.data_ptr(), 0 if other is None else other.data_ptr()
        facts = other if other is None else (other.shape, other.stride(), other.dtype, other_at & 15, other_at == at)
        key = (kind, x.shape, x.stride(), x.dtype, at & 15, facts)
        if (again := replay.replays.get(key)) is not None:
            return again((at, at + up_start * x.itemsize, other_at, *addresses))
        inputs = (x, x[..., up_start:] if up_start else None, other, *fixed)
        return replay.first_time(
            key, x.device, inputs, lambda runner: layer(steps.through(runner), spec, weight, norms, x, other)
        )

    return call
