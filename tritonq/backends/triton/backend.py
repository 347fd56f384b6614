"""The Triton back end: a layer is a quantize and a product, on the cached launch path."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tritonq.backends import stepwise
from tritonq.backends.protocol import Backend, Call
from tritonq.backends.triton import decoder, launch, precompile, probes, records, replay, selfcheck
from tritonq.backends.triton.dispatch import Dispatcher, may_run
from tritonq.backends.triton.tiling import lookup
from tritonq.core.decoder import Projection
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight


def backend(device: torch.device) -> Backend:
    gpu = launch.gpu_of(device)
    detail = f"{gpu.name}, sm_{gpu.arch}" if device.type == "cuda" else "interpreted on the CPU"
    if device.type == "cuda" and launch.TRITON not in replay.KNOWN_VERSIONS:
        detail += f"; slower plain launches, as Triton {gpu.triton_version} is new to this tritonq"
    made = stepwise.backend("triton", detail, Dispatcher(), _bind)
    return made._replace(
        attention=decoder.attention,
        turn=Dispatcher().turn,
        attention_tokens=decoder.FEW_TOKENS,
        stack=decoder.stack,
        routes=False,
        precompile=precompile.for_halves,
        gpu=gpu,
        failed_checks=functools.partial(selfcheck.failures, gpu),
    )


def _bind(layer: Callable[..., Tensor], spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights) -> Call:
    """Eager decoding is bound by the time of `call`, so all that concerns only the weights is done before."""
    weight, norms = records.mapped(launch.readable, (weight, norms))
    fixed = (*weight, *norms)
    kind = replay.kind_of((layer, spec), fixed)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in fixed]
    takes_strides, up_start = layer is stepwise.conv, spec.in_features if spec.gate else 0

    def call(x: Tensor, other: Tensor | None = None) -> Tensor:
        """`other` is the residual, or the experts' index."""
        at, other_at = launch.address_of(x), 0 if other is None else launch.address_of(other)
        if not (takes_strides or (x.is_contiguous() and (other is None or other.is_contiguous()))):
            x, other = x.contiguous(), other if other is None else other.contiguous()  # a later copy has no replay
            at, other_at = x.data_ptr(), 0 if other is None else other.data_ptr()
        facts = other if other is None else (other.shape, other.stride(), other.dtype, other_at & 15, other_at == at)
        key = (kind, lookup.generation, x.shape, x.stride(), x.dtype, at & 15, facts)
        if (again := replay.replays.get(key)) is not None:
            return again((at, at + up_start * x.itemsize, other_at, *addresses))
        if key in replay.replays:
            return layer(Dispatcher(), spec, weight, norms, x, other)
        if layer is not stepwise.conv:  # whose tiles go by the size of its images
            slots = len(other) // len(x) if layer is stepwise.experts and other is not None else 0
            called = precompile.Layer(Projection(spec, weight, norms), x.dtype, other is not None, slots)
            precompile.precompile(x.device, [called])
        recorder = replay.Recorder((x, x[..., up_start:] if up_start else None, other, *fixed))
        out = layer(Dispatcher(recorder), spec, weight, norms, x, other)
        again = recorder.replay(out)
        replay.remember(key, again if again is not None and may_run(x.device, probes.REPLAY) else None)
        return out

    return call
