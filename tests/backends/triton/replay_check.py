"""Compare what reaches the CUDA driver from a replay and from a plain launch. `test_replay.py` runs it in a process."""

import ctypes
import itertools
import re
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from torch import nn

import tritonq
from tests.tools import stub_driver
from tritonq.backends.triton import launch, replay
from tritonq.backends.triton.tiling import lookup, table
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core.attention import Attention, CacheView, Positions, Storage
from tritonq.core.decoder import Half, Projection
from tritonq.core.spec import NO_NORMS, LayerSpec, NormWeights
from tritonq.core.weight import join
from tritonq.ops.layer import bind
from tritonq.tuning_problems import problem_of

binaries, seen = {}, []
DEPENDENT_LAUNCH = 6  # the number of that launch attribute


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),  # grid, block and shared memory
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int * 18)),  # each starts with its number
        ("count", ctypes.c_uint),
    )


@ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def observe(config, function, parameters):
    name, widths = binaries[function]
    data = [ctypes.string_at(parameters[i], width) for i, width in enumerate(widths)]
    values = [int.from_bytes(raw[at : at + 8], "little") for raw in data for at in range(0, len(raw), 8)]
    attributes = [config[0].attributes[i][0] for i in range(config[0].count)]
    seen.append((name, function, list(config[0].sizes), attributes, config[0].stream, values))


def note_binary(module, function, name, files, digest):
    ptx = Path(next(path for path in files.values() if path.endswith(".ptx"))).read_text()
    sizes = re.findall(r"\.param (?:\.[ufb](\d+)|\.align)", ptx)  # the stub fills 48 bytes of a TMA descriptor
    binaries[function] = name, [int(bits) // 8 if bits else 48 for bits in sizes]


def trace(layer, x):
    """The launches of one call, with addresses as names, and how many went by `kernel[grid]`."""
    seen.clear()
    allocated, empty = [], torch.empty

    def keep(*args, **options):
        allocated.append(empty(*args, **options))
        return allocated[-1]

    with mock.patch.object(launch, "launch", wraps=launch.launch) as plain, mock.patch.object(torch, "empty", keep):
        result = layer(x)
    outs = result if isinstance(result, list) else [result]
    layouts = [(out.shape, out.stride(), out.dtype, out.data_ptr() - outs[0].data_ptr()) for out in outs]
    known = {"x": x, "out": outs[0], **dict(layer.named_buffers()), **dict(layer.named_parameters())}
    names = {tensor.data_ptr(): name for name, tensor in known.items()}
    scratch = sorted({value for *_, values in seen for value in values if value >= 2**20 and value not in names})
    room = {}
    for address, following in zip(scratch, [*scratch[1:], 2**64], strict=True):
        (owner,) = [tensor for tensor in allocated if 0 <= address - tensor.data_ptr() < tensor.nbytes]
        room[address] = min(following, owner.data_ptr() + owner.nbytes) - address
        assert address % 16 == 0

    def name(value):
        return names.setdefault(value, f"scratch {len(names)}") if value >= 2**20 else value

    launches = [(*head, [name(value) for value in values]) for *head, values in seen]
    return (launches, type(result), layouts), {names[address]: size for address, size in room.items()}, plain.call_count


def check(make_layer, shape, kernels):
    """Record with one layer and input, replay with others, and compare with a plain launch of those."""
    trace(make_layer(), torch.randn(shape).bfloat16())
    layer, x = make_layer(), torch.randn(shape).bfloat16()
    replayed, room, plain_launches = trace(layer, x)
    assert plain_launches == 0
    with mock.patch.object(replay, "replays", {}):
        expected, needed, plain_launches = trace(layer, x)
    assert [name for name, *_ in expected[0]] == [f"{kernel}_kernel" for kernel in kernels]
    assert plain_launches == len(kernels)
    assert replayed == expected
    assert all(room[name] >= size for name, size in needed.items())
    assert {stream for *_, stream, _ in replayed[0]} == {stub_driver.STREAM}
    assert all((DEPENDENT_LAUNCH in launched[3]) == (kernels[-1] == "decode") for launched in replayed[0])


def plain_layer():
    return tritonq.nn.Int8Linear.from_float(nn.Linear(128, 64, bias=False))


def full_layer():
    return tritonq.nn.Int8Linear.from_float(nn.Linear(128, 64), multiplier=torch.rand(128) + 1)


class Fused(nn.Module):
    """A norm, and layers that share it."""

    def __init__(self, count=2):
        super().__init__()
        self.layers, self.gain = nn.ModuleList([plain_layer() for _ in range(count)]), nn.Parameter(torch.ones(128))
        join(self.weights())

    def weights(self):
        return [layer.quantized_weight() for layer in self.layers]

    def forward(self, x):
        return bind(LayerSpec(128, x.dtype, True, norm="rms", eps=1e-5), self.weights(), NormWeights(self.gain))(x)


class Gated(Fused):
    """Its gate and its up are halves of one tensor, and it adds a residual."""

    def forward(self, x):
        self.register_buffer("up", x[..., 128:])  # for `trace` to know their addresses
        self.register_buffer("residual", x.new_zeros(*x.shape[:-1], 128))
        return bind(LayerSpec(128, x.dtype, True, gate="silu"), self.weights(), NO_NORMS)(x, self.residual)


class Activating(Fused):
    def forward(self, x):
        return bind(LayerSpec(128, x.dtype, True, activation="relu"), self.weights(), NO_NORMS)(x)


class Attending(nn.Module):
    """The attention half of a block. Each has a cache of another length and capacity, and a mask to match."""

    lengths = itertools.cycle((7, 1, 16))

    def __init__(self):
        super().__init__()
        self.first, self.second = (tritonq.nn.Int8Linear.from_float(nn.Linear(*own)) for own in ((64, 96), (64, 64)))
        self.length = next(self.lengths)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(2, 1, 2 * self.length + 1, 16).bfloat16())
        self.register_buffer("mask", torch.ones(2, 1, 1, self.length + 1, dtype=torch.bool))

    def forward(self, x):
        layers = (Projection(own.spec(x.dtype), own.quantized_weight(), NO_NORMS) for own in (self.first, self.second))
        half = Half(*layers, Attention(4, 1, 16, 0.0))  # the bits of another scale would look like an address
        context = CacheView(Storage(self.keys, self.values), self.length, self.length), Positions(mask=self.mask)
        return tritonq.backends.select(x.device).stack([half], 64, x.dtype)(x, [context])


def conv_layer(**options):
    return tritonq.nn.Int8Conv2d.from_float(nn.Conv2d(64, 32, 3, padding=1), **options)


def store(layer, m, config, kind="matmul_key"):
    key = getattr(problem_of(layer.bfloat16()), kind)(launch.gpu_of(None), m)
    table.merge(lookup.user_table(), [table.Entry(key, config, 1, 2)])
    lookup.reload()


def main(folder):
    library = stub_driver.install(folder)
    ctypes.c_void_p.in_dll(library, "observer").value = ctypes.cast(observe, ctypes.c_void_p).value
    triton.knobs.runtime.kernel_load_end_hook.add(note_binary)

    check(plain_layer, (1, 1, 128), ["quantize", "decode"])
    check(full_layer, (1, 1, 128), ["quantize", "decode"])
    compiled = len(binaries)
    for m in (2, 3, 16):
        check(full_layer, (m, 128), ["quantize", "decode"])
    assert len(binaries) == compiled, "a new length compiled a new kernel"
    check(full_layer, (2, 50, 128), ["quantize", "grouped"])

    check(Fused, (1, 3, 128), ["quantize", "decode"])
    check(Fused, (3, 1, 128), ["quantize", "decode"])
    check(lambda: Fused(3), (2, 35, 128), ["quantize", "grouped"])
    check(lambda: Fused(1), (2, 3, 128), ["quantize", "decode"])
    for shape in ((2, 3), (3, 2)):
        check(Gated, (*shape, 256), ["quantize", "decode"])
        check(Activating, (*shape, 128), ["quantize", "decode"])
    check(Attending, (2, 1, 64), ["quantize", "decode", "attention", "quantize", "decode"])
    check(lambda: conv_layer().to(memory_format=torch.channels_last), (2, 64, 9, 9), ["peaks", "pixels", "conv"])
    check(conv_layer, (2, 64, 9, 9), ["peaks", "pixels", "conv"])
    check(lambda: conv_layer(input_scale=0.1), (2, 64, 9, 9), ["fill", "pixels", "conv"])

    store(full_layer(), 3, MatmulConfig("decode", 16, 32, 64, 4, 3, split_k=2))
    check(full_layer, (3, 128), ["quantize", "decode"])
    for split_k in (1, 2):
        store(full_layer(), 3, MatmulConfig("quantizing", 16, 32, 64, 4, 3, split_k), "linear_key")
        check(full_layer, (3, 128), ["decode"])
    store(full_layer(), 3, MatmulConfig("decode", 16, 32, 64, 4, 3), "linear_key")
    for variant in ("persistent", "overlapped", "specialized"):
        store(full_layer(), 100, MatmulConfig(variant, 64, 64, 64, 4, 3))
        check(full_layer, (100, 128), ["quantize", variant])

    # Code compiled for aligned addresses must never get others.
    aligned, shifted = (torch.randn(3 * 128 + 1).bfloat16()[start:][: 3 * 128].view(3, 128) for start in (0, 1))
    assert trace(full_layer(), aligned)[0][0][0][1] != trace(full_layer(), shifted)[0][0][0][1]

    def plain_launches_of_second_call(x):
        with mock.patch.object(launch, "launch", wraps=launch.launch) as plain:
            full_layer()(x), plain.reset_mock(), full_layer()(x)
        return plain.call_count

    ctypes.c_void_p.in_dll(library, "observer").value = None
    with mock.patch.object(replay, "KNOWN_VERSIONS", ()):
        assert plain_launches_of_second_call(torch.randn(7, 128).bfloat16()) == 2
    print("replays match")


if __name__ == "__main__":
    with torch.no_grad(), tritonq.use_backend("triton"):
        main(Path(sys.argv[1]))
