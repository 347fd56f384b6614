"""PSNR of a diffusion model's images against the float model's, from the same noise, with each of two samplers."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

import tritonq
from bench import results
from tritonq.cli.arguments import placement

MODEL = "google/ddpm-cifar10-32"

_IMAGES, _STEPS = 8, 20
_SAMPLERS: dict[str, Any] = {"DDIM": diffusers.DDIMScheduler, "DDPM": diffusers.DDPMScheduler}


def images(unet: Any, sampler: str) -> Tensor:
    """From 0 to 1. Every call starts from the same noise, and a sampler that adds noise adds the same."""
    scheduler, generator = _SAMPLERS[sampler].from_pretrained(MODEL), torch.Generator().manual_seed(1)
    scheduler.set_timesteps(_STEPS)
    x = torch.randn(_IMAGES, 3, 32, 32, generator=generator)
    for time in scheduler.timesteps:
        noise = unet(x.to(unet.device, unet.dtype), time).sample.float().cpu()
        x = scheduler.step(noise, time, x, generator=generator).prev_sample
    return (x / 2 + 0.5).clamp(0, 1)


def psnr(actual: Tensor, expected: Tensor) -> float:
    """In dB, from the mean squared error of all pixels."""
    return float(-10 * (actual - expected).square().mean().log10())


def in_bf16(unet: nn.Module) -> nn.Module:
    """Round the weights, and each module's output, to bf16. The real type is very slow on many CPUs."""
    for module in unet.bfloat16().float().modules():
        if not module._modules:
            module.register_forward_hook(lambda _, __, out: out.bfloat16().float())
    return unet


_RECIPES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "plain W8A8": lambda unet: tritonq.convert(unet, rotate=False),
    "rotation alone": lambda unet: tritonq.convert(unet, smooth=False),
    "no data": tritonq.convert,
    "bf16": in_bf16,
}


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.set_defaults(dtype="float32")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    original = diffusers.UNet2DModel.from_pretrained(MODEL, torch_dtype=dtype).to(device)
    expected, rows = {sampler: images(original, sampler) for sampler in _SAMPLERS}, []
    for recipe, make in _RECIPES.items():
        unet = make(copy.deepcopy(original))
        for sampler in _SAMPLERS:
            pair = images(unet, sampler), expected[sampler]
            figures = {"psnr": psnr(*pair), "worst_psnr": min(map(psnr, *pair)), "images": _IMAGES}
            rows.append({"model": MODEL, "recipe": recipe, "sampler": sampler} | figures)
    print(results.save("diffusion", rows, args, device, dtype)[list(rows[0])].to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
