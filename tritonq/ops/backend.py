"""The one place that picks a back end."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tritonq import cpu, reference
from tritonq.config import Epilogue, Grid, Quantizer, Window
from tritonq.errors import BackendError, InputError, TritonqWarning
from tritonq.tuning.gpu import Gpu

Result = TypeVar("Result")

BACKENDS = ("triton", "cpu", "reference")

OPS = ("quantize", "matmul", "shared", "bmm", "experts", "pixels", "conv", "activation", "softmax")

_FAST = "triton on a GPU"

_requested: ContextVar[str | None] = ContextVar("tritonq_backend", default=None)


class Backend(NamedTuple):
    """Each op has the signature of its namesake in `reference`."""

    name: str
    detail: str  # how it runs, and why no faster one does
    quantize: Callable[[Tensor, Quantizer], tuple[Tensor, Tensor]]
    matmul: Callable[[Tensor, Tensor, Epilogue], Tensor]
    shared: Callable[[Tensor, Sequence[Tensor], Sequence[Epilogue]], Tensor]
    bmm: Callable[[Tensor, Tensor, Epilogue], Tensor]
    experts: Callable[[Tensor, Tensor, Tensor, Epilogue], Tensor]
    pixels: Callable[[Tensor, Quantizer, Window, int], tuple[Tensor, Tensor | None]]
    conv: Callable[[Tensor, Tensor, Window, Epilogue, bool], Tensor]
    activation: Callable[[Tensor, Grid, Grid, str | None, float, Tensor | None], Tensor]
    softmax: Callable[[Tensor, Grid, Grid], Tensor]
    linear: Callable[..., Tensor] | None = None  # a faster way to run quantize and matmul in turn
    cached: Callable[..., Any] | None = None  # `replay.cached`
    gpu: Gpu | None = None  # what tuning results are filed under

    def run(self, settings: Any, inputs: Sequence[Tensor | None], call: Callable[["Backend"], Result]) -> Result:
        """`call(self)`, on the cached launch path if there is one. It gives views of the last op's output."""
        if self.cached is None:
            return call(self)

        def through(runner: Any) -> Result:
            ops: dict[str, Any] = {op: functools.partial(getattr(self, op), runner=runner) for op in OPS}
            return call(self._replace(**ops))

        return self.cached(settings, inputs, through)

    def __str__(self) -> str:
        return f"{self.name} ({self.detail})"


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run int8 layers on the back end `name` inside this block, in this thread. It overrides TRITONQ_BACKEND.

    `"triton"` compiles the kernels for GPU tensors and interprets them for CPU tensors. A back end that cannot run
    raises; it is never swapped for another.
    """
    _check_name(name, "back end")
    token = _requested.set(name)
    try:
        yield
    finally:
        _requested.reset(token)


def select(device: torch.device) -> Backend:
    """The back end for tensors on `device`: the one asked for, or else the fastest that works."""
    return _resolve(device, _requested.get() or os.environ.get("TRITONQ_BACKEND") or None)


@contextmanager
def uninterpreted() -> Iterator[None]:
    """For our own trial runs of a model: where the kernels would be interpreted, the default back end runs."""
    token = _requested.set(_FAST) if (_requested.get() or os.environ.get("TRITONQ_BACKEND")) == "triton" else None
    try:
        yield
    finally:
        if token is not None:
            _requested.reset(token)


def _check_name(name: str, what: str) -> None:
    if name not in BACKENDS:
        raise InputError(f"unknown {what} {name!r}; choose from {', '.join(BACKENDS)}")


@functools.cache
def _resolve(device: torch.device, name: str | None) -> Backend:
    if name == _FAST:
        return _resolve(device, None if device.type == "cpu" else "triton")
    if name is not None:
        _check_name(name, "TRITONQ_BACKEND")
    if name == "reference":
        return _reference("plain PyTorch, as requested")
    if device.type == "cpu" and name != "triton":
        return Backend("cpu", cpu.route()[0], *(getattr(cpu, op) for op in OPS))
    if name == "cpu":
        raise BackendError(f"the cpu back end cannot run tensors on {device}; move the model or choose another")
    obstacle = _triton_obstacle(device)
    if obstacle is None:
        return _triton(device)
    if name == "triton":
        raise BackendError(f"the triton back end cannot run on {device}: {obstacle}")
    message = f"int8 layers on {device} fall back to plain PyTorch, which is slower than float: {obstacle}"
    warnings.warn(message, TritonqWarning, stacklevel=2)
    return _reference(f"plain PyTorch, because {obstacle}")


def _reference(detail: str) -> Backend:
    return Backend("reference", detail, *(getattr(reference, op) for op in OPS))


def _triton(device: torch.device) -> Backend:
    from tritonq.kernels import launch, linear, replay

    gpu = launch.gpu_of(device)
    detail = f"{gpu.name}, sm_{gpu.arch}" if device.type == "cuda" else "interpreted on the CPU"
    if device.type == "cuda" and launch.TRITON not in replay.KNOWN_VERSIONS:
        detail += f"; slower plain launches, as Triton {gpu.triton_version} is new to this tritonq"
    ops = (getattr(importlib.import_module(f"tritonq.kernels.{op}"), op) for op in OPS)
    return Backend("triton", detail, *ops)._replace(linear=linear.linear, cached=replay.cached, gpu=gpu)


def _triton_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu") or (device.type == "cuda" and torch.version.hip):
        return "the kernels are written for NVIDIA GPUs"
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "the GPU is sm_{}{} and Triton's int8 dot needs sm_80 or later".format(*capability)
    try:
        from tritonq.kernels import launch
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return launch.obstacle(device)
