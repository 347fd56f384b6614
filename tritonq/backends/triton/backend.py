"""The Triton back end: a layer is a quantize and a product, on the cached launch path."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tritonq.backends import stepwise
from tritonq.backends.protocol import Backend, Call
from tritonq.backends.triton import launch, probes, replay, selfcheck
from tritonq.backends.triton.dispatch import Dispatcher, may_run
from tritonq.backends.triton.tiling import lookup
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight


def backend(device: torch.device) -> Backend:
    gpu = launch.gpu_of(device)
    detail = f"{gpu.name}, sm_{gpu.arch}" if device.type == "cuda" else "interpreted on the CPU"
    if device.type == "cuda" and launch.TRITON not in replay.KNOWN_VERSIONS:
        detail += f"; slower plain launches, as Triton {gpu.triton_version} is new to this tritonq"
    made = stepwise.backend("triton", detail, Dispatcher(), _bind)
    return made._replace(gpu=gpu, failed_checks=functools.partial(selfcheck.failures, gpu))


def _bind(layer: Callable[..., Tensor], spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights) -> Call:
    """Eager decoding is bound by the time of `call`, so all that concerns only the weights is done before."""
    weight = QuantizedWeight._make(None if part is None else part.detach().contiguous() for part in weight)
    norms = NormWeights._make(None if part is None else part.detach().contiguous() for part in norms)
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
        key = (kind, lookup.generation, x.shape, x.stride(), x.dtype, at & 15, facts)
        if (again := replay.replays.get(key)) is not None:
            return again((at, at + up_start * x.itemsize, other_at, *addresses))
        if key in replay.replays:
            return layer(Dispatcher(), spec, weight, norms, x, other)
        recorder = replay.Recorder((x, x[..., up_start:] if up_start else None, other, *fixed))
        out = layer(Dispatcher(recorder), spec, weight, norms, x, other)
        again = recorder.replay(out)
        replay.remember(key, again if again is not None and may_run(x.device, probes.REPLAY) else None)
        return out

    return call
