"""Inputs and comparisons that the tests share."""

import copy
import os
import re
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parent.parent
HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
IS_PRETEND = False  # see pretend_gpu.py
KERNEL_DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


def codes(*shape, device="cpu"):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


def exact_product(x, weight):
    """The oracle for accumulators: int64 on the CPU, which shares nothing with any back end."""
    return x.cpu().long() @ weight.cpu().long().T


def unit_scale(device="cpu"):
    return torch.ones(1, device=device)


def hadamard(width):
    """The rotation as a dense fp64 matrix, built by Sylvester's recursion."""
    block = torch.ones(1, 1, dtype=torch.float64)
    while len(block) < 64:
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), block)
    return torch.block_diag(*[block / 8] * (width // 64))


def sqnr(actual, expected):
    """Signal to noise in dB. Unlike a cosine, it sees a wrong overall scale."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float(20 * torch.log10(expected.norm() / (actual - expected).norm()))


def assert_same_codes(actual, expected):
    """Equal but for near-ties: one step, in under 0.1% of the elements."""
    assert actual.dtype == expected.dtype == torch.int8
    steps = (actual.cpu().int() - expected.cpu().int()).abs()
    assert steps.max() <= 1
    assert steps.sum() <= max(1, 1e-3 * steps.numel())


def assert_same_output(actual, expected, magnitude=4.0):
    """Within one step of the output dtype, plus a few fp32 roundings of intermediates of size `magnitude`."""
    if expected.dtype == torch.int8:
        assert_same_codes(actual, expected)
    else:
        rtol = max(torch.finfo(expected.dtype).eps, 4e-6)
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=rtol, atol=5e-7 * magnitude, equal_nan=True)


def run_python(code, **env):
    """Run `code` in a new process, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def brevitas_entry(layer, dialect="shifted"):
    """An entry of quant_params.json for a float layer, and a function that simulates the layer as Brevitas does."""
    weight, conv = layer.weight.detach().clone(), layer.weight.dim() == 4
    low, high = (extreme.view(-1, *[1] * (weight.dim() - 1)) for extreme in weight.flatten(1).aminmax(dim=1))
    scale = (high.clamp(min=0) - low.clamp(max=0)) / 255
    zero_point = (-low.clamp(max=0) / scale).round()
    if dialect == "symmetric":
        scale, zero_point = torch.maximum(high, -low) / 128, torch.full_like(scale, 128)
    multiplier = torch.rand((1, layer.in_channels, 1, 1) if conv else (1, layer.in_features)) + 0.5
    unsigned, input_scale = dialect == "unsigned input", torch.tensor(2**-6)  # small enough for the clamp to matter
    input_zp = torch.tensor(90.0 * unsigned)
    tensors = {"smoothquant_mul": multiplier, "input_scale": input_scale, "input_zp": input_zp, "weight_scale": scale}
    if dialect != "symmetric":
        tensors["weight_zp"] = zero_point - 128 * (dialect != "unshifted")
    entry = {name: value.flatten().tolist() if value.dim() else float(value) for name, value in tensors.items()}
    entry |= {f"{name}_shape": list(value.shape) for name, value in tensors.items()}
    if dialect != "unshifted":
        entry |= {"input_zp_dtype": "torch.uint8" if unsigned else "torch.int8", "weight_zp_dtype": "torch.float32"}
    simulated = copy.deepcopy(layer)
    simulated.weight.data = ((weight / scale + zero_point).round().clamp(0, 255) - zero_point) * scale

    def run(x):
        steps = ((x * multiplier / input_scale).round() + input_zp).clamp(*((0, 255) if unsigned else (-128, 127)))
        return simulated((steps - input_zp) * input_scale)

    return entry, run


def launches(call):
    """The kernels and grids that `call` launches, with the cached launch path out of the way."""
    from tritonq.backends.triton import launch, replay

    made, real, caller = [], launch.launch, threading.current_thread()

    def spy(kernel, grid, *args, **options):
        if threading.current_thread() is caller:  # the self-check has a thread of its own
            made.append((kernel.fn.__name__.removesuffix("_kernel"), grid))
        return real(kernel, grid, *args, **options)

    replay.replays.clear()
    with mock.patch.object(launch, "launch", spy), mock.patch.object(replay, "KNOWN_VERSIONS", ()):
        call()
    replay.replays.clear()
    return made


def kernels(call):
    return [name for name, _ in launches(call)]


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
