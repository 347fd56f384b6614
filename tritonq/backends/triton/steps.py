"""The launchers, as steps for `stepwise`. Where no kernel passes its check, the reference's step runs."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tritonq.backends.triton import launch, proof
from tritonq.backends.triton.activation import activation
from tritonq.backends.triton.bmm import bmm
from tritonq.backends.triton.conv import conv
from tritonq.backends.triton.decode import in_one_launch
from tritonq.backends.triton.experts import experts
from tritonq.backends.triton.matmul import matmul
from tritonq.backends.triton.pixels import pixels
from tritonq.backends.triton.quantize import quantize
from tritonq.backends.triton.softmax import softmax
from tritonq.backends.triton.sums import sums
from tritonq.core import reference

LAUNCHERS: dict[str, Callable[..., Any]] = {
    own.__name__: own for own in (activation, bmm, conv, experts, matmul, pixels, quantize, softmax, sums)
}
WITHOUT_VARIANTS = ("quantize", "pixels", "sums", "activation", "softmax")


def through(runner: launch.Runner) -> SimpleNamespace:
    checked = {name: functools.partial(_checked, name, runner) for name in LAUNCHERS}
    return SimpleNamespace(**checked, in_one_launch=functools.partial(in_one_launch, runner=runner))


def _checked(name: str, runner: launch.Runner, x: Tensor, *args: Any) -> Any:
    try:
        if name not in WITHOUT_VARIANTS or launch.is_proven(x.device, name):
            return LAUNCHERS[name](x, *args, runner=runner)
    except proof.NoKernelError:
        pass
    return getattr(reference, name)(x, *args)
