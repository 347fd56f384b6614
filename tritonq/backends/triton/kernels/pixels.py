"""Smooth, rotate, quantize, pad and lay out images for `conv`: x [B, C, H, W] to codes [B, groups, H', W', WIDTH].

A plane is one group of one image. The input may have any strides, and is not copied first.

per plane   a window sums over pixels, so they share a scale: one launch finds maxima, and a second one rounds
per pixel   for 1x1 windows, one launch: a program goes over its pixels' channels twice, the second time from cache
static      one pass, in which a value that is not finite spoils its plane's scale
int8 input  only moved
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.rotation import magnitude, rotate, scale_of
from tritonq.backends.triton.kernels.rounding import load_zero_point, round_to_int8, saturate_to_int8
from tritonq.backends.triton.tiling import rules
from tritonq.core.config import BLOCK, Quantizer, Window, cdiv, next_power_of_2

_SIZES = ["H", "W", "PADDED_H", "PADDED_W"]


class _Plane(NamedTuple):
    """Where one starts. The kernels' `images` are x and its four strides."""

    x_ptr: tl.tensor
    first_channel: tl.tensor


@triton.jit
def _plane(images: tl.tuple, number: tl.tensor, C: tl.constexpr, GROUPS: tl.constexpr) -> _Plane:
    first = number % GROUPS * C
    x_ptr = images[0] + (number // GROUPS).to(tl.int64) * images[1] + first.to(tl.int64) * images[2]
    return _Plane(x_ptr, first)


@triton.jit
def _source(at: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """`reference.padding_sources`"""
    if MODE == "reflect":
        at = size - 1 - tl.abs(size - 1 - tl.abs(at))
    elif MODE == "replicate":
        at = tl.minimum(tl.maximum(at, 0), size - 1)
    elif MODE == "circular":
        at = (at + size) % size
    return at


@triton.jit
def _load(
    images: tl.tuple,
    plane: _Plane,
    multiplier_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    offs_c: tl.tensor,
    fill: tl.tensor,
    C: tl.constexpr,
    ROTATE: tl.constexpr,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    """[pixels, channels], smoothed and rotated. Threads follow the last dimension, so planar input loads transposed."""
    pixel_ptrs = plane.x_ptr + rows.to(tl.int64) * images[3] + columns.to(tl.int64) * images[4]
    offsets, in_c = offs_c.to(tl.int64) * images[2], offs_c < C
    if PLANAR:
        v = tl.trans(tl.load(pixel_ptrs[None, :] + offsets[:, None], real[None, :] & in_c[:, None], other=fill))
    else:
        v = tl.load(pixel_ptrs[:, None] + offsets[None, :], real[:, None] & in_c[None, :], other=fill)
    if v.dtype != tl.int8:
        v = v.to(tl.float32)
        if multiplier_ptr is not None:
            v *= tl.load(multiplier_ptr + plane.first_channel + offs_c[None, :], in_c[None, :], other=0.0)
        if ROTATE:  # `reference.flip`
            pairs = offs_c & (offs_c >> 1)
            v *= (1 - 2 * ((pairs ^ (pairs >> 2) ^ (pairs >> 4)) & 1)).to(tl.float32)[None, :]
        v = rotate(v, ROTATE)
    return v


@triton.jit(do_not_specialize=["H", "W", "SHARES"])
def peaks_kernel(
    images: tl.tuple,
    multiplier_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    SHARES: tl.tensor,
    C: tl.constexpr,
    GROUPS: tl.constexpr,
    ROTATE: tl.constexpr,
    PLANAR: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """peaks [planes, SHARES]: the largest magnitude in every SHARES-th tile of a plane."""
    CHUNKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    plane = _plane(images, tl.program_id(0) // SHARES, C, GROUPS)
    peaks = tl.zeros((BLOCK_P, BLOCK_C), tl.int32)
    for tile in range(tl.program_id(0) % SHARES, tl.cdiv(H * W, BLOCK_P) * CHUNKS, SHARES):
        offs_p = tile // CHUNKS * BLOCK_P + tl.arange(0, BLOCK_P)
        offs_c = tile % CHUNKS * BLOCK_C + tl.arange(0, BLOCK_C)
        v = _load(
            images, plane, multiplier_ptr, offs_p // W, offs_p % W, offs_p < H * W, offs_c, 0.0, C, ROTATE, PLANAR
        )
        peaks = tl.maximum(peaks, magnitude(v))
    tl.store(peaks_ptr + tl.program_id(0), tl.max(peaks))


@triton.jit
def fill_kernel(scales_ptr: tl.tensor, static_scale_ptr: tl.tensor) -> None:
    tl.store(scales_ptr + tl.program_id(0), tl.load(static_scale_ptr))


@triton.jit(do_not_specialize=[*_SIZES, "SHARES"])
def pixels_kernel(
    images: tl.tuple,
    multiplier_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    static_scale_ptr: tl.tensor,
    zero_point_ptr: tl.tensor,
    fill: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    PADDED_H: tl.tensor,
    PADDED_W: tl.tensor,
    SHARES: tl.tensor,
    TOP: tl.constexpr,
    LEFT: tl.constexpr,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    PER_PIXEL: tl.constexpr,
    MOST_SHARES: tl.constexpr,
    C: tl.constexpr,
    GROUPS: tl.constexpr,
    ROTATE: tl.constexpr,
    PLANAR: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    TAKEN: tl.constexpr = CHUNKS if PER_PIXEL else 1  # the chunks that one program takes
    area = PADDED_H * PADDED_W
    tiles = tl.cdiv(area, BLOCK_P) * (CHUNKS // TAKEN)
    number, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    plane = _plane(images, number, C, GROUPS)
    offs_p = tile // (CHUNKS // TAKEN) * BLOCK_P + tl.arange(0, BLOCK_P)
    first_c = tile % (CHUNKS // TAKEN) * BLOCK_C + tl.arange(0, BLOCK_C)
    rows, columns = _source(offs_p // PADDED_W - TOP, H, MODE), _source(offs_p % PADDED_W - LEFT, W, MODE)
    real = (offs_p < area) & (rows >= 0) & (rows < H) & (columns >= 0) & (columns < W)
    places = number.to(tl.int64) * area + offs_p

    if PER_PIXEL:
        peaks = tl.zeros((BLOCK_P, BLOCK_C), tl.int32)
        for i in range(CHUNKS):
            v = _load(images, plane, multiplier_ptr, rows, columns, real, first_c + i * BLOCK_C, 0.0, C, ROTATE, PLANAR)
            peaks = tl.maximum(peaks, magnitude(v))
        scale, inverse = scale_of(tl.max(peaks, axis=1), static_scale_ptr, ROTATE)
        tl.store(scales_ptr + places, scale, offs_p < area)
    elif peaks_ptr is not None:
        shares = tl.arange(0, MOST_SHARES)[None, :]
        peak = tl.max(tl.load(peaks_ptr + number * SHARES + shares, shares < SHARES, other=0), axis=1)
        scale, inverse = scale_of(peak, None, ROTATE)
        if tile == 0:
            tl.store(scales_ptr + number + tl.arange(0, 1), scale)

    for i in range(TAKEN):
        offs_c = first_c + i * BLOCK_C
        if scales_ptr is None:
            codes = _load(images, plane, multiplier_ptr, rows, columns, real, offs_c, fill, C, ROTATE, PLANAR)
        else:
            v = _load(images, plane, multiplier_ptr, rows, columns, real, offs_c, 0.0, C, ROTATE, PLANAR)
            if static_scale_ptr is None:
                codes = round_to_int8(v * inverse[:, None], 0)
            elif PER_PIXEL:
                codes = saturate_to_int8(v * inverse[:, None], load_zero_point(zero_point_ptr))
            else:
                checked, factor = scale_of(tl.max(magnitude(v), axis=1), static_scale_ptr, ROTATE)
                tl.store(scales_ptr + number + 0 * offs_p, checked, checked != checked)  # all that race here write NaN
                codes = saturate_to_int8(v * factor[:, None], load_zero_point(zero_point_ptr))
        in_tile = (offs_p < area)[:, None] & (offs_c < WIDTH)[None, :]
        tl.store(codes_ptr + places[:, None] * WIDTH + offs_c[None, :], codes, in_tile)


def pixels(
    x: Tensor, quantizer: Quantizer, window: Window, fill: int = 0, runner: launch.Runner = launch.RUNNER
) -> tuple[Tensor, Tensor | None]:
    """`reference.pixels`, for an `x` that is not empty."""
    (batch, all_channels, height, width), groups, device = x.shape, window.groups, x.device
    padded, planes, channels = window.padded((height, width)), batch * groups, all_channels // groups
    gpu, is_codes = launch.gpu_of(device), x.dtype == torch.int8
    per_pixel = window.taps == 1 and not is_codes
    block_c = min(next_power_of_2(quantizer.width), BLOCK)
    block_p = rules.pixels_in_a_tile(gpu, planes, padded[0] * padded[1], block_c, per_pixel)
    chunks = cdiv(quantizer.width, block_c)
    images = (x, *x.stride()), quantizer.multiplier
    shared = (channels, groups, quantizer.stages, x.stride(1) != 1, block_p, block_c)
    options = {"num_warps": 4, "enable_fp_fusion": False}

    codes = runner.empty((batch, groups, *padded, quantizer.width), torch.int8, device)
    scales, peaks, shares = None, None, 0
    if not is_codes:
        scales = runner.empty((batch, groups, *padded) if per_pixel else (batch, groups), torch.float32, device)
        if not per_pixel and quantizer.scale is not None:
            runner.launch(fill_kernel, (planes,), device, scales, quantizer.scale, **options | {"num_warps": 1})
        elif not per_pixel:
            shares = rules.shares_of_a_plane(gpu, planes, cdiv(height * width, block_p) * chunks)
            peaks = runner.empty((planes, shares), torch.int32, device)
            runner.launch(
                peaks_kernel, (peaks.numel(),), device, *images, peaks, height, width, shares, *shared, **options
            )
    runner.launch(
        pixels_kernel,
        (planes * cdiv(padded[0] * padded[1], block_p) * (1 if per_pixel else chunks),),
        device,
        *(*images, codes, scales, peaks, quantizer.scale, quantizer.zero_point, float(fill), height, width, *padded),
        *(shares, *window.before, window.mode, quantizer.width, per_pixel, rules.MOST_SHARES, *shared),
        **options,
    )
    return codes, scales
