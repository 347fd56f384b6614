"""Time Flux's two kinds of block, at its real width and with random weights, beside float.

With --launches it counts the kernels that they would launch on an H100 instead. That needs no GPU, and a process in
which no GPU driver is loaded.
"""

import copy
import ctypes
import functools
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_flux
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import tritonq
from bench import race, results
from tests.tools import stub_driver
from tritonq.benchmark.checking import checked_sqnr
from tritonq.cli.arguments import placement

_BLOCKS = {"double": transformer_flux.FluxTransformerBlock, "single": transformer_flux.FluxSingleTransformerBlock}
_HEAD_SIZE = 128


def _block(kind: str, heads: int) -> nn.Module:
    torch.manual_seed(0)
    return _BLOCKS[kind](heads * _HEAD_SIZE, heads, _HEAD_SIZE).eval()


def _calling(block: Any, heads: int, image: int, text: int) -> Callable[[], tuple[Tensor, Tensor]]:
    like, generator = block.attn.norm_q.weight, torch.Generator().manual_seed(0)
    shapes = ((1, image, heads * _HEAD_SIZE), (1, text, heads * _HEAD_SIZE), (1, heads * _HEAD_SIZE))
    inputs = [torch.randn(shape, generator=generator).to(like) for shape in shapes]
    angles = torch.randn(image + text, _HEAD_SIZE // 2, generator=generator).repeat_interleave(2, dim=1).to(like.device)
    return functools.partial(block, *inputs, (angles.cos(), angles.sin()))


def _checked(rival: str, output: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> dict[str, Any]:
    return {"sqnr": checked_sqnr(rival, torch.cat(output, dim=1), torch.cat(expected, dim=1), at_least=30)}


class _Ops(TorchDispatchMode):
    """Counts the ops of torch that are a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (
            func.is_view or func.overloadpacket.__name__.startswith(("empty", "new_empty", "set_", "_unsafe_view"))
        )
        return func(*args, **kwargs or {})


def launches(driver: ctypes.CDLL, kind: str, heads: int, image: int, text: int) -> list[dict[str, Any]]:
    """Of our kernels, as the stub driver sees them, and of PyTorch's."""
    floats, rows = _block(kind, heads).bfloat16(), []
    ours: list[object] = []
    blocks = {name: tritonq.convert(copy.deepcopy(floats), fuse=name == "fused") for name in ("unfused", "fused")}
    observer = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(lambda *launch: ours.append(launch))
    ctypes.c_void_p.in_dll(driver, "observer").value = ctypes.cast(observer, ctypes.c_void_p).value
    one_kernel: dict[str, Any] = {  # on a CPU these are slow, or several ops
        "linear": lambda x, weight, bias: x.new_zeros(*x.shape[:-1], len(weight)),
        "rms_norm": lambda x, *_: x.clone(),
        "scaled_dot_product_attention": lambda query, *_, **__: torch.zeros_like(query),
    }
    for rival, block in ({"float": floats} | blocks).items():
        call = _calling(block, heads, image, text)
        with mock.patch.multiple(F, **one_kernel), tritonq.use_backend("triton"):
            for _ in range(3):  # the first two make the block's plan
                ours.clear()
                with _Ops() as ops:
                    call()
        rows.append({"rival": rival, "ours": len(ours), "pytorch": ops.count})
    ctypes.c_void_p.in_dll(driver, "observer").value = None
    return rows


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--heads", type=int, default=24, help="of 128 channels each")
    parser.add_argument("--tokens", type=int, nargs=2, default=(1024, 256), metavar=("IMAGE", "TEXT"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--launches", action="store_true")
    args = parser.parse_args(argv)
    (device, dtype), sizes, rows = placement(args), (args.heads, *args.tokens), []
    with tempfile.TemporaryDirectory() as folder:
        driver = stub_driver.install(Path(folder)) if args.launches else None
        for kind in _BLOCKS:
            if driver is None:
                models = race.models(_block(kind, args.heads), device, dtype)
                found = race.race(
                    race.named(models, lambda block: _calling(block, *sizes)), _checked, device, args.rounds
                )
            else:
                setting = {"dtype": "bfloat16", "backend": "triton (launched into a stub driver)"}
                found = [row | setting for row in launches(driver, kind, *sizes)]
            rows += [{"model": f"Flux's {kind} block", "tokens": sum(args.tokens)} | row for row in found]
    frame = results.save("flux_launches" if args.launches else "flux", rows, args, device, dtype)
    print(frame[list(rows[0])].round(2).to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
