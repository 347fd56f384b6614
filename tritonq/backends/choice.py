"""The one place that picks a back end."""

import functools
import os
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from tritonq.backends import stepwise
from tritonq.backends.cpu import backend as cpu
from tritonq.backends.protocol import Backend
from tritonq.core import reference
from tritonq.core.errors import BackendError, InputError, TritonqWarning

BACKENDS = ("triton", "cpu", "reference")

_TRITON_ON_GPU_ONLY = "triton on a GPU"

_requested: ContextVar[str | None] = ContextVar("tritonq_backend", default=None)

# What `os.environ` holds. Asking it for a variable that is not set would cost a microsecond in every layer's call.
_ENVIRONMENT: dict[str | bytes, str | bytes] = vars(os.environ)["_data"]
_VARIABLE = os.environ.encodekey("TRITONQ_BACKEND")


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


def requested() -> Hashable:
    """A key that changes whenever `select` might choose differently. It is much quicker than `select`."""
    return _requested.get(), _ENVIRONMENT.get(_VARIABLE)


@contextmanager
def uninterpreted() -> Iterator[None]:
    """For our own trial runs of a model: where the kernels would be interpreted, the default back end runs."""
    is_triton = (_requested.get() or os.environ.get("TRITONQ_BACKEND")) == "triton"
    token = _requested.set(_TRITON_ON_GPU_ONLY) if is_triton else None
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
    if name == _TRITON_ON_GPU_ONLY:
        return _resolve(device, None if device.type == "cpu" else "triton")
    if name is not None:
        _check_name(name, "TRITONQ_BACKEND")
    if name == "reference":
        return _reference("plain PyTorch, as requested")
    if name == "cpu" and device.type != "cpu":
        raise BackendError(f"the cpu back end cannot run tensors on {device}; move the model or choose another")
    wanted = name or ("cpu" if device.type == "cpu" else "triton")
    try:
        return cpu.backend() if wanted == "cpu" else _triton(device)
    except BackendError as error:
        if name is not None:
            raise BackendError(f"the {name} back end cannot run on {device}: {error}") from error
        cause = f"the CPU kernels cannot load: {error}" if wanted == "cpu" else error
    message = f"int8 layers on {device} fall back to plain PyTorch, which is slower than float: {cause}"
    warnings.warn(message, TritonqWarning, stacklevel=2)
    return _reference(f"plain PyTorch, because {cause}")


def _reference(detail: str) -> Backend:
    return stepwise.backend("reference", detail, reference)


def _triton(device: torch.device) -> Backend:
    if (obstacle := _triton_obstacle(device)) is not None:
        raise BackendError(obstacle)
    from tritonq.backends.triton.backend import backend

    return backend(device)


def _triton_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu") or (device.type == "cuda" and torch.version.hip):
        return "the kernels are written for NVIDIA GPUs"
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "the GPU is sm_{}{} and Triton's int8 dot needs sm_80 or later".format(*capability)
    try:
        from tritonq.backends.triton import launch
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return launch.obstacle(device)
