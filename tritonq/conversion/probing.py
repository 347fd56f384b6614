"""Tell what a small module computes by running it, not by its class."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tritonq import reference
from tritonq.config import ACTIVATIONS, Prologue
from tritonq.fusion.values import Activation


def _outputs(module: nn.Module, parameters: Mapping[str, Tensor], x: Tensor) -> Tensor | None:
    """In fp32 on the CPU. None if it cannot take `x`, or if its mode makes a difference."""
    mode, outs = module.training, []
    try:
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            for module.training in (False, True):
                outs.append(torch.func.functional_call(module, dict(parameters), x.clone()))
    except Exception:  # it is for something else
        return None
    finally:
        module.training = mode
    alike = all(isinstance(out, Tensor) and (out.shape, out.dtype) == (x.shape, x.dtype) for out in outs)
    return outs[0] if alike and torch.equal(*outs) else None


def _noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def activation_in(module: nn.Module) -> Activation | None:
    """Which of the epilogue's activations `module` is."""
    if module._modules or any(True for _ in itertools.chain(module.parameters(), module.buffers())):
        return None
    x = _noise(2, 4, 64) * torch.tensor([0.1, 1, 4, 300], device="cpu")[:, None]
    x[0, 0, 0] = -1
    if (y := _outputs(module, {}, x)) is None:
        return None
    params = {"leaky_relu": -float(y[0, 0, 0]), "elu": float(y[0, 0, 0] / x[0, 0, 0].expm1())}
    for name in ACTIVATIONS:
        param = float(f"{params.get(name, 0):.6g}")
        if not torch.equal(x, y) and torch.allclose(y, reference.activate(x, name, param), rtol=1e-5, atol=2e-6):
            return name, param
    return None


def norm_in(module: nn.Module, width: int) -> Prologue | None:
    """Which norm over `width` channels `module` is, without its tensors."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if (
        module._modules
        or list(module.buffers())
        or set(shapes) - {"weight", "bias"}
        or set(shapes.values()) - {(width,)}
    ):
        return None
    vectors = {name: _noise(width, seed=seed) for seed, name in enumerate(shapes, start=1)}
    sizes = torch.tensor([1e-8, 1e-3, 1, 300], device="cpu")  # small ones show epsilon
    x = (_noise(2, 4, width) + 0.5) * sizes[:, None]
    if (y := _outputs(module, vectors, x)) is None:
        return None
    epsilons = [value for value in vars(module).values() if isinstance(value, float) and 0 < value < 1]
    for norm, eps, offset in itertools.product(("rms", "layer"), epsilons, (0.0, 1.0)):
        prologue = Prologue(None, vectors.get("weight"), vectors.get("bias"), norm, eps, offset)
        if torch.allclose(y, reference.prepare(x, prologue), rtol=1e-4, atol=2e-5):
            return prologue._replace(weight=None, bias=None)
    return None
