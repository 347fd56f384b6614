"""The calls that the compile audit makes. Their tensors are empty and on the CPU."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from bench.shapes import CONVOLUTIONS, Convolution, distinct_shapes
from tests.tools.offline import chosen
from tritonq.backends.protocol import Form
from tritonq.backends.triton import inputs, steps
from tritonq.backends.triton.dispatch import Dispatcher
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.kernels.sums import sums
from tritonq.backends.triton.tiling import rules
from tritonq.backends.triton.tiling.configs import DECODE_ROWS, GLUON, MatmulConfig
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.core.attention import Attention
from tritonq.core.config import WIDE_BLOCK, Epilogue, QuantParams, Window, group_width
from tritonq.core.spec import NO_NORMS, LayerSpec, Norm, NormWeights
from tritonq.core.weight import QuantizedWeight
from tritonq.ops import bmm
from tritonq.ops.activation import activation
from tritonq.ops.experts import experts
from tritonq.ops.layer import bind
from tritonq.ops.softmax import softmax
from tritonq.tuner import candidates
from tritonq.tuning_problems import LayerProblem

ROWS = (1, 16, 128, 4096)


class Case(NamedTuple):
    label: str
    m: int
    n: int
    k: int
    call: Callable[[], object]


_floats = functools.partial(torch.empty, dtype=torch.float32)
_halves = functools.partial(torch.empty, dtype=torch.bfloat16)
_codes = functools.partial(torch.empty, dtype=torch.int8)
_integers = functools.partial(torch.empty, dtype=torch.int32)


def layer_case(m: int, n: int, k: int, smoothed: bool) -> Case:
    """The launches of a converted bf16 layer, by the path that its forward takes."""

    def call() -> None:
        width = -(-k // 64) * 64
        weight = QuantizedWeight(_codes(n, width), _floats(n), None, _floats(k) if smoothed else None)
        bind(LayerSpec(k, torch.bfloat16, True), [weight], NO_NORMS)(_halves(m, k))

    return Case("smoothed layer" if smoothed else "layer", m, n, k, call)


def fused_case(m: int, n: int, k: int, prologue: str, config: MatmulConfig | None = None) -> Case:
    """After a norm; or after a gate, and with a residual."""

    @chosen(config)
    def call() -> None:
        spec, weight = LayerSpec(k, torch.bfloat16, True), QuantizedWeight(_codes(n, k), _floats(n), None, _floats(k))
        if prologue == "silu":
            bind(spec._replace(gate="silu", block=WIDE_BLOCK), [weight], NO_NORMS)(_halves(m, 2 * k), _halves(m, n))
        else:
            norms = NormWeights(_halves(k), _halves(k) if prologue == "layer" else None)
            bind(spec._replace(norm=prologue, eps=1e-5), [weight], norms)(_halves(m, k))

    return Case(f"layer after {prologue}" + ", in one launch" * (config is not None), m, n, k, call)


def modulated_case(m: int, n: int, k: int, groups: int) -> Case:
    """The two layers of a diffusion transformer's MLP, with a modulation for each of `groups` samples."""

    def call() -> None:
        up, down = (
            QuantizedWeight(_codes(*shape), _floats(shape[0]), _halves(shape[0]), _floats(shape[1]))
            for shape in ((n, k), (k, n))
        )
        spec = LayerSpec(k, torch.bfloat16, True, activation="gelu_tanh", norm="layer", eps=1e-6, offset=1.0)
        bind(spec, [up], NormWeights(_halves(groups, k), _halves(groups, k)))(_halves(m, k))
        gain = NormWeights(gain=_halves(groups, k))
        bind(LayerSpec(n, torch.bfloat16, True), [down], gain)(_halves(m, n), _halves(m, k))

    return Case(f"MLP with {groups} modulations", m, n, k, call)


def gain_case(m: int, n: int, k: int, config: MatmulConfig) -> Case:
    """A gated residual for two samples, in a variant that only the tuner chooses."""
    epilogue = Epilogue(torch.bfloat16, _floats(m), _floats(n), _halves(n), residual=_halves(m, n), gain=_halves(2, n))
    return Case("gated residual", m, n, k, lambda: matmul(_codes(m, k), _codes(n, k), epilogue, config))


def turn_case(label: str, heads: int, norm_width: int) -> Case:
    norm, table = Norm("rms", norm_width, 1e-6, _halves(norm_width)), _floats(1, 16, 128)
    spec = Attention(heads, heads, 128, 0.1, turns_pairs=True, query_norm=norm, key_norm=norm)
    return Case(label, 16, heads, 128, lambda: Dispatcher().turn(_halves(1, 16, spec.inputs), spec, table, table))


def matmul_case(m: int, n: int, k: int, config: MatmulConfig | None = None, heavy: bool = False) -> Case:
    """A matmul alone. The heavy epilogue has every step, so it needs the most registers."""

    def call() -> None:
        epilogue = Epilogue(torch.bfloat16, _floats(m), _floats(n))
        if heavy:
            zero_points = (_integers(m), _integers(n), _integers(n), _integers(m))
            epilogue = Epilogue(
                torch.int8, _floats(m), _floats(n), _floats(n), *zero_points, _floats(1), _integers(1), "gelu"
            )
        elif config is not None and config.variant in GLUON and n == 4096:  # as in a block
            epilogue = epilogue._replace(residual=_halves(m, n))
        run = Dispatcher().matmul if config is None else functools.partial(matmul, config=config)
        run(_codes(m, k), _codes(n, k), epilogue)

    return Case("full epilogue" if heavy else "matmul", m, n, k, call)


def _tuner_only(gpu: Gpu, m: int, n: int, k: int) -> Iterator[MatmulConfig]:
    """The many-row variants that only the tuner chooses, on the rule's tile. Large problems get the largest tile."""
    tile = rules.matmul_config(gpu, m, n, k)._replace(block_k=128, num_stages=4)
    tile = tile._replace(block_m=128, block_n=256, num_warps=8) if m >= 4096 else tile
    for variant in ("persistent", *GLUON):
        config = rules.deepest_pipeline(tile._replace(variant=variant), gpu, gpu.shared_memory)
        if m > DECODE_ROWS and config is not None and config.fits(gpu, m, k):
            yield config


def experts_case(tokens: int, top_k: int, count: int, n: int, k: int, down: bool) -> Case:
    """A projection of a mixture of experts. The down projection has a row, and a multiplier, for each slot."""

    def call() -> None:
        x, index = _halves(tokens * top_k if down else tokens, k), torch.empty(tokens * top_k, dtype=torch.int64)
        multiplier = _floats(count, k) if down else None
        experts(
            x, index, QuantizedWeight(_codes(count, n, k), _floats(count, n), None, multiplier), True, torch.bfloat16
        )

    return Case(f"{count} experts", tokens * top_k // count, n, k, call)


def conv_case(shape: Convolution, channels_last: bool = True, kernel: int = 3, kind: str = "dynamic") -> Case:
    """`kind` is "dynamic", "static", "codes" within a chain, or "residual" at the end of a ResNet's block."""
    batch, side, channels, n, stride = shape[:5]
    k, padding = kernel**2 * group_width(channels), (kernel // 2,) * 2

    def call() -> None:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        x = (_codes if kind == "codes" else _halves)(batch, channels, side, side, memory_format=layout)
        window = Window((kernel, kernel), (stride, stride), (1, 1), padding, padding)
        weight, norms, residual = (
            QuantizedWeight(_codes(n, k), _floats(n), _halves(n), _floats(channels)),
            NO_NORMS,
            None,
        )
        spec = LayerSpec(channels, torch.bfloat16, True, window=window, channels_last=channels_last)
        if kind == "static":
            weight = weight._replace(input_scale=_floats(1))
        elif kind == "codes":
            weight = weight._replace(multiplier=None, sums=_integers(n))
            spec = spec._replace(out_dtype=torch.int8, rotate=False, x_scale=0.1, x_zero_point=-128, out_scale=0.1)
        elif kind == "residual":
            norms = NormWeights(None, None, *(_halves(n) for _ in range(4)))
            residual = _halves(batch, n, side // stride, side // stride, memory_format=layout)
        bind(spec._replace(activation="relu" if kind in ("codes", "residual") else None), [weight], norms)(x, residual)

    label = f"{kernel}x{kernel} {kind} conv" + ", NCHW" * (not channels_last)
    return Case(label, batch * (side // stride) ** 2, n, k, call)


def bmm_case(batch: int, m: int, n: int, k: int) -> Case:
    return Case("bmm", m, n, k, lambda: bmm(_codes(batch, m, k), _codes(batch, n, k), 1.0, 1.0, x_zero_point=-128))


def codes_case() -> Case:
    def call() -> None:
        grids = QuantParams(0.1, 3), QuantParams(0.1)
        activation(_codes(64, 64, 256), *grids, "elu", 1.0)
        activation(_codes(64, 64, 256), *grids, "leaky_relu", 0.0, _floats(64))
        softmax(_codes(4096, 1024), *grids, -1)
        sums(_codes(4096, 4096), -128)
        sums(_codes(64, 1, 30, 30, 128), -128, Window((3, 3)))

    return Case("codes to codes", 0, 0, 0, call)


def attention_case(label: str, spec: Attention, form: Form, dtype: torch.dtype = torch.bfloat16) -> Case:
    """The rotary embedding turns whole heads."""

    def call() -> None:
        context = inputs.Maker(torch.device("meta")).context(spec, form._replace(rotary=(spec.size, dtype)), dtype)
        qkv = torch.empty((*context[1].cos.shape[:2], spec.inputs), dtype=dtype, device="meta")  # type: ignore[union-attr]
        Dispatcher().attention(qkv, spec, steps.operands_of(qkv, spec, context))

    return Case(f"{label}, {form.cache}{' int8' * form.is_int8} cache", 1, spec.heads, spec.size, call)


def decoder_cases() -> Iterator[Case]:
    """Between them they have every step of the attention kernel."""
    llama, head_norm = Attention(32, 8, 128, 0.1), Norm("rms", 256, 1e-6, _halves(256), offset=1.0)
    gemma = Attention(8, 4, 256, 0.1, soft_cap=50.0, query_norm=head_norm, key_norm=head_norm)
    yield attention_case("Llama-3-8B", llama, Form("dynamic"))
    yield attention_case("Llama-3-8B", llama, Form("static", mask=torch.bool))
    yield attention_case("Qwen2-7B", Attention(28, 4, 128, 0.1), Form("dynamic", True, True, mask=torch.bool))
    yield attention_case("gpt-oss", Attention(64, 8, 64, 0.1, window=128, sinks=_halves(64)), Form("paged"))
    yield attention_case("Gemma", gemma, Form("static", mask=torch.bfloat16))
    t5 = Attention(12, 12, 64, 1.0)
    yield attention_case("T5", t5, Form("dynamic", bias=torch.bfloat16))
    yield attention_case("T5's cross-attention", t5._replace(is_cross=True), Form("dynamic", mask=torch.bool))
    x, norm = _halves(1, 1, 3584), Norm("rms", 3584, 1e-6, _halves(3584), offset=1.0)
    yield Case("norm and residual", 1, 0, 3584, lambda: Dispatcher().add_norm(x, norm, 1.0, x))


def cases(gpu: Gpu) -> Iterator[Case]:
    for m in ROWS:  # Llama-3-8B
        for n, k in distinct_shapes("llama-3-8b"):
            yield layer_case(m, n, k, smoothed=False)
            yield from (matmul_case(m, n, k, config) for config in _tuner_only(gpu, m, n, k))
        yield fused_case(m, 4096 + 2 * 1024, 4096, "rms")
        yield fused_case(m, 2 * 14336, 4096, "layer" if m == 128 else "rms")
        yield fused_case(m, 4096, 14336, "silu")
    for n, k, prologue in ((4096 + 2 * 1024, 4096, "rms"), (2 * 14336, 4096, "rms"), (4096, 14336, "silu")):
        key = LayerProblem(torch.device("cpu"), torch.bfloat16, n, k).linear_key(gpu, 16)
        yield from (fused_case(16, n, k, prologue, config) for config in candidates.first_round(gpu, key)[-2:])  # type: ignore[arg-type]
    for config in (config for config in _tuner_only(gpu, 4096, 4100, 4160) if config.variant in GLUON):
        yield from (matmul_case(4096, 4100, 4160, config), matmul_case(4096, 4096, 4096, config, heavy=True))
    for tokens in (1, 32, 4096):  # Mixtral-8x7B and Qwen3-30B-A3B
        yield experts_case(tokens, 2, 8, 2 * 14336, 4096, down=False)
        yield experts_case(tokens, 8, 128, 2048, 768, down=True)
    for m in (16, 64, 4096):
        yield matmul_case(m, 4096, 4096, heavy=True)
    yield matmul_case(16, 256, 32768)  # so few tiles that K is split
    yield layer_case(4096, 4100, 4095, smoothed=True)  # padding must save the async loads of a ragged K
    resnet = CONVOLUTIONS["resnet-50"]
    yield from map(conv_case, (*resnet, CONVOLUTIONS["sdxl"][0]))
    yield from (conv_case(resnet[2], channels_last=False), conv_case(Convolution(64, 28, 512, 128), kernel=1))
    yield from (conv_case(resnet[2], kind=kind) for kind in ("static", "codes"))
    yield from (conv_case(Convolution(64, 28, 128, 512), last, 1, "residual") for last in (True, False))
    yield from (bmm_case(32, 1024, 1024, 64), bmm_case(32, 1024, 64, 1024), codes_case())
    yield from decoder_cases()
    yield from (modulated_case(4096, 12288, 3072, groups) for groups in (1, 2))  # Flux
    yield from (gain_case(4096, 3072, 3072, config) for config in _tuner_only(gpu, 4096, 3072, 3072))
    yield from (turn_case("Flux's heads", 24, 128), turn_case("Wan's heads", 40, 40 * 128))
