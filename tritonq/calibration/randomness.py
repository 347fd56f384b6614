"""Random numbers for a model that we build, and for trial runs of one that samples, as a VAE does."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FUNCTIONS = "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal poisson"
_METHODS = "bernoulli multinomial bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"
_SAMPLERS = {getattr(torch, name) for name in _FUNCTIONS.split()} | {getattr(Tensor, name) for name in _METHODS.split()}
_SAMPLERS |= {nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_}


class PrivateGenerators(TorchFunctionMode):
    """Within it, this thread draws from generators with a fixed seed, so two trials get the same numbers.

    PyTorch's global generator is shared by all threads, so putting its state back would make the others repeat their
    draws. A sampler that takes no generator, such as `F.gumbel_softmax`, still advances it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            x, kept = args[0], 1 - kwargs["p"]
            mask = torch.empty_like(x).bernoulli_(kept, generator=self._generator(x.device)) / kept
            return x.mul_(mask) if kwargs["inplace"] else x * mask
        if func in _SAMPLERS and kwargs.get("generator") is None:
            devices = (value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            device = next(devices, torch.get_default_device()) if kwargs.get("device") is None else kwargs["device"]
            kwargs = kwargs | {"generator": self._generator(torch.device(device))}
        return func(*args, **kwargs)

    def _generator(self, device: torch.device) -> torch.Generator | None:
        if device not in self._generators and device.type != "meta":
            self._generators[device] = torch.Generator(device).manual_seed(0)
        return self._generators.get(device)
