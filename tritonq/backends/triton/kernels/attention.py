"""Attention for a few new tokens in one launch: head norms, rotary embedding, cache write, softmax and output.

A unit of work is 16 rows of one sequence and KV head, where a row is a query head of a new token. So the heads of a
group share each key that is read. The blocks of keys are dealt out in turn to the unit's programs, as in
flash-decoding. Each program first writes the new tokens that fall into its own blocks, so none waits for another. The
last one to finish merges their results.

The grid does not depend on the cache's length. The programs work out how many of them a unit needs, and the others
leave at once. So a recorded launch or a CUDA graph stays valid while the cache grows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels import counters, norm
from tritonq.backends.triton.kernels.dependent import wait_for_inputs
from tritonq.backends.triton.kernels.epilogue import activate
from tritonq.backends.triton.kernels.heads import Recipe, apply_rope, load_entries, load_heads, rotated, store_entries
from tritonq.core.attention import Attention
from tritonq.core.config import cdiv, next_power_of_2

#: The largest head whose queries and sums fit in a program's registers.
MAX_SIZE = 256

_ROWS = tl.constexpr(16)  # the fewest that the tensor cores take
_MOST_SPLITS = tl.constexpr(32)
_BLOCKS_IN_A_SPLIT = tl.constexpr(4)  # with fewer, the merge would take longer than it saves
_BLOCK_BYTES = 16 * 1024
_HIDDEN = tl.constexpr(-60_000.0)  # a float mask hides a key with its dtype's lowest value, which is below this


class Operands(NamedTuple):
    """The kernel's arguments that change from call to call. `contexts` makes them from a view and its positions."""

    keys: Tensor  # contiguous [sequences, kv_heads, capacity, entry]; with pages, [capacity, kv_heads, entry]
    values: Tensor
    key_offset: Tensor | None
    capacity: int
    start: int
    length: int
    stored_length: Tensor | None  # if the length is on the device
    cos: Tensor | None
    sin: Tensor | None
    query_scale: Tensor | None
    mask: Tensor | None
    bias: Tensor | None
    query_starts: Tensor | None
    key_starts: Tensor | None
    slots: Tensor | None
    rotary_rows: int
    mask_width: int
    mask_stride: int  # from one sequence to the next
    mask_token_stride: int
    bias_width: int
    is_causal: int
    sequences: int
    longest: int  # the most new tokens in one sequence


class _Softmax(NamedTuple):
    """A running softmax for each row: the top score, and two sums that are weighted by exp(score - top)."""

    top: tl.tensor
    total: tl.tensor
    sums: tl.tensor


@triton.jit
def _take_length(length_ptr: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Read a length, and add `tokens` to it once every program has. Meanwhile its high half counts the readers."""
    word = tl.atomic_add(length_ptr, 1 << 32, sem="relaxed")
    length = word.to(tl.int32)
    if (word - length) >> 32 == tl.num_programs(0) * tl.num_programs(1) - 1:
        tl.store(length_ptr, (length + tokens).to(tl.int64))
    return length


@triton.jit
def _entry_offsets(slots_ptr: tl.tensor, keys: tl.tensor, valid: tl.tensor, RECIPE: tl.constexpr) -> tl.tensor:
    """Where these keys of a sequence lie in the cache, from the first entry of their head."""
    slots = keys.to(tl.int64) if slots_ptr is None else tl.load(slots_ptr + keys, valid, 0) * RECIPE.kv_heads
    return slots * RECIPE.entry


@triton.jit
def _load_mask(mask_ptrs: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """What a mask of either kind adds to the scores."""
    mask = tl.load(mask_ptrs, valid, 0)
    bias = mask.to(tl.float32) if mask.dtype.is_floating() else tl.where(mask != 0, 0.0, float("-inf"))
    return tl.where(valid, bias, float("-inf"))


@triton.jit
def _end_of_shown(
    mask_ptr: tl.tensor, first: tl.tensor, step: tl.tensor, end: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """`end`, or further if a row of the mask shows a key after that, in the blocks that start at `first + i * step`.

    A static cache's mask covers all its slots. Reading the mask there is far cheaper than reading the slots.
    """
    offs = tl.arange(0, 16)[:, None] * step + tl.arange(0, BLOCK_N)[None, :]
    ends = tl.zeros((16, BLOCK_N), tl.int32) + end
    for start in range(first + tl.maximum(end - first, 0) // step * step, width, 16 * step):
        keys = start + offs
        ends = tl.where(_load_mask(mask_ptr + keys, (keys >= end) & (keys < width)) > _HIDDEN, keys + 1, ends)
    return tl.max(ends)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """What to subtract from scores. A row that has seen no key yet has no top score."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _add_keys(state: _Softmax, scores: tl.tensor, values: tl.tensor, value_scales: tl.tensor) -> _Softmax:
    top = tl.maximum(state.top, tl.max(scores, axis=1))
    weights, decay = tl.exp(scores - _finite(top)[:, None]), tl.exp(state.top - _finite(top))
    scaled = (weights * value_scales).to(values.dtype)
    sums = tl.dot(scaled, values, state.sums * decay[:, None], input_precision="tf32x3")
    return _Softmax(top, state.total * decay + tl.sum(weights, axis=1), sums)


@triton.jit
def _store_partial(
    partials_ptr: tl.tensor, state: _Softmax, rows: tl.tensor, valid: tl.tensor, BLOCK_D: tl.constexpr
) -> None:
    """A partial result is a row of BLOCK_D sums, the top score, the total, and padding to 16 bytes."""
    row_ptrs = partials_ptr + rows * (BLOCK_D + 4)
    tl.store(row_ptrs[:, None] + tl.arange(0, BLOCK_D)[None, :], state.sums, valid[:, None])
    tl.store(row_ptrs + BLOCK_D, state.top, valid)
    tl.store(row_ptrs + BLOCK_D + 1, state.total, valid)


@triton.jit
def _merged(partials_ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor, BLOCK_D: tl.constexpr) -> _Softmax:
    """From the partial results in `rows` [few, splits], which are all loaded at once."""
    row_ptrs = partials_ptr + rows * (BLOCK_D + 4)
    sums = tl.load(row_ptrs[:, :, None] + tl.arange(0, BLOCK_D), valid[:, :, None], 0.0, cache_modifier=".cg")
    tops = tl.load(row_ptrs + BLOCK_D, valid, float("-inf"), cache_modifier=".cg")
    totals = tl.load(row_ptrs + BLOCK_D + 1, valid, 0.0, cache_modifier=".cg")
    top = tl.max(tops, axis=1)
    decay = tl.exp(tops - _finite(top)[:, None])
    return _Softmax(top, tl.sum(totals * decay, axis=1), tl.sum(sums * decay[:, :, None], axis=1))


@triton.jit
def _store_output(out_ptr: tl.tensor, state: _Softmax, rows: tl.tensor, valid: tl.tensor, RECIPE: tl.constexpr) -> None:
    """`out_ptr` points to the group's first head in the sequence's first new token. A row without keys gets zeros."""
    GROUP: tl.constexpr = RECIPE.group
    offs_d = tl.arange(0, RECIPE.block_d)[None, :]
    out = rotated(state.sums * (1.0 / tl.where(state.total == 0.0, 1.0, state.total))[:, None], RECIPE)
    heads = rows // GROUP * (RECIPE.kv_heads * GROUP) + rows % GROUP
    out_ptrs = out_ptr + heads[:, None] * RECIPE.size + offs_d
    tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), valid[:, None] & (offs_d < RECIPE.size))


@triton.jit(
    do_not_specialize=["tokens", *(name for name, kind in Operands.__annotations__.items() if kind is int)],
    do_not_specialize_on_alignment=["length_ptr", "mask_ptr", "query_starts_ptr", "key_starts_ptr", "slots_ptr"],
)
def attention_kernel(
    qkv_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # from here on, the fields of `Operands`
    values_ptr: tl.tensor,
    key_offset_ptr: tl.tensor,
    capacity: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    length_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_scale_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    rotary_rows: tl.tensor,
    mask_width: tl.tensor,
    mask_stride: tl.tensor,
    mask_token_stride: tl.tensor,
    bias_width: tl.tensor,
    is_causal: tl.tensor,
    sequences: tl.tensor,
    longest: tl.tensor,
    query_weight_ptr: tl.tensor,  # from here on, the module's settings
    query_bias_ptr: tl.tensor,
    QUERY_NORM: tl.constexpr,
    key_weight_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    KEY_NORM: tl.constexpr,
    sinks_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    RECIPE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    KV_HEADS: tl.constexpr = RECIPE.kv_heads
    GROUP: tl.constexpr = RECIPE.group
    SIZE: tl.constexpr = RECIPE.size
    WINDOW: tl.constexpr = RECIPE.window
    SOFT_CAP: tl.constexpr = RECIPE.soft_cap
    BLOCK_D: tl.constexpr = RECIPE.block_d
    BLOCK_N: tl.constexpr = RECIPE.block_n
    QUERIES: tl.constexpr = KV_HEADS * GROUP * SIZE
    IS_CROSS: tl.constexpr = RECIPE.is_cross
    INPUTS: tl.constexpr = QUERIES if IS_CROSS else QUERIES + 2 * KV_HEADS * SIZE
    FLOAT: tl.constexpr = qkv_ptr.dtype.element_ty
    # Weights times the scales of int8 values would underflow fp16.
    OPERAND: tl.constexpr = tl.bfloat16 if FLOAT == tl.float16 and keys_ptr.dtype.element_ty == tl.int8 else FLOAT
    unit, split, tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(longest * GROUP, _ROWS)
    sequence, kv_head, first_row = unit // tiles // KV_HEADS, unit // tiles % KV_HEADS, unit % tiles * _ROWS
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    out_ptr += kv_head * GROUP * SIZE
    wait_for_inputs(DEPENDENT)

    # Find the sequence: its `count` new tokens from `first_token` on, its `length` past ones, and its cache.
    if slots_ptr is None:
        first_token, count = sequence.to(tl.int64) * tokens, tokens
        head_offset = ((sequence.to(tl.int64) * KV_HEADS + kv_head) * capacity + start) * RECIPE.entry
    else:
        first_token, first_key = tl.load(query_starts_ptr + sequence), tl.load(key_starts_ptr + sequence)
        count = (tl.load(query_starts_ptr + sequence + 1) - first_token).to(tl.int32)
        length = (tl.load(key_starts_ptr + sequence + 1) - first_key).to(tl.int32) - count
        head_offset = kv_head * RECIPE.entry
        slots_ptr += first_key
        if (sequence == sequences - 1) & (first_row == 0) & (split == 0):  # the tokens that pad the batch
            for head in range(GROUP):
                for token in range(first_token + count, tokens):
                    tl.store(out_ptr + token * QUERIES + head * SIZE + offs_d, 0.0, offs_d < SIZE)
    if length_ptr is not None:
        length = _take_length(length_ptr, tokens)
        fits = (length >= 0) & (length + tokens <= (capacity - start if mask_ptr is None else mask_width))
        tl.device_assert(fits, "the static KV cache has no room for the new tokens")
        if not fits:
            return
    keys_ptr += head_offset
    values_ptr += head_offset
    out_ptr += first_token * QUERIES

    # Find this program's keys: blocks from `first` on, `step` apart, up to `end`.
    appended = 0 if IS_CROSS else count
    end = length + appended
    width = end if mask_ptr is None else mask_width
    oldest = tl.maximum(length + first_row // GROUP - WINDOW + 1, 0) if WINDOW > 0 else 0
    splits = tl.minimum(tl.cdiv(width - oldest, _BLOCKS_IN_A_SPLIT * BLOCK_N), tl.num_programs(1))
    if (split >= splits) | (first_row >= count * GROUP):
        return
    if splits > 1:
        counters.join(counters_ptr + unit)
    first, step = oldest + split * BLOCK_N, splits * BLOCK_N
    if mask_ptr is not None:
        mask_ptr += sequence.to(tl.int64) * mask_stride
        if width > end:
            for token in range(first_row // GROUP, tl.minimum(tl.cdiv(first_row + _ROWS, GROUP), count)):
                end = _end_of_shown(mask_ptr + token * mask_token_stride, first, step, end, width, BLOCK_N)

    # Make the queries.
    rows = first_row + tl.arange(0, _ROWS)
    valid, row_tokens, row_heads = rows < count * GROUP, rows // GROUP, kv_head * GROUP + rows % GROUP
    inputs = (first_token + row_tokens)[:, None]
    query = load_heads(
        qkv_ptr + inputs * INPUTS,
        row_heads[:, None],
        valid[:, None],
        query_weight_ptr,
        query_bias_ptr,
        QUERY_NORM,
        RECIPE,
    )
    query = apply_rope(query, cos_ptr, sin_ptr, inputs.to(tl.int32) % rotary_rows, valid[:, None], RECIPE)
    if query_scale_ptr is not None:
        scale *= tl.load(query_scale_ptr + inputs, valid[:, None], 0.0)
    if key_offset_ptr is not None:
        key_offset = tl.load(key_offset_ptr + kv_head * SIZE + offs_d, offs_d < SIZE, 0.0)
        offset_score = tl.sum(query * key_offset, axis=1, keep_dims=True)
    query = rotated(query, RECIPE).to(OPERAND)

    # Append the new tokens. Units that share a head write the same bits.
    for first_new in range(0, appended, _ROWS):
        new = first_new + tl.arange(0, _ROWS)
        is_ours = (new < count) & ((length + new - oldest) // BLOCK_N % splits == split)
        new_inputs, wanted = (first_token + new)[:, None], is_ours[:, None]
        key_ptrs = qkv_ptr + new_inputs * INPUTS + QUERIES
        key = load_heads(key_ptrs, kv_head, wanted, key_weight_ptr, key_bias_ptr, KEY_NORM, RECIPE)
        value = load_heads(key_ptrs + KV_HEADS * SIZE, kv_head, wanted, None, None, None, RECIPE)
        key = apply_rope(key, cos_ptr, sin_ptr, new_inputs.to(tl.int32) % rotary_rows, wanted, RECIPE)
        if key_offset_ptr is not None:
            key -= key_offset
        new_offsets = _entry_offsets(slots_ptr, length + new, is_ours, RECIPE)
        store_entries(keys_ptr + new_offsets, key, is_ours, RECIPE)
        store_entries(values_ptr + new_offsets, value, is_ours, RECIPE)
    tl.debug_barrier()

    # Attend. A sink is a key without a value, which the first program starts from.
    top = tl.full((_ROWS,), float("-inf"), tl.float32)
    if sinks_ptr is not None:
        top = tl.where(split == 0, tl.load(sinks_ptr + row_heads).to(tl.float32), top)
    state = _Softmax(top, tl.exp(top - _finite(top)), tl.zeros((_ROWS, BLOCK_D), tl.float32))
    for block in range(first, end, step):
        keys = block + tl.arange(0, BLOCK_N)
        offsets = _entry_offsets(slots_ptr, keys, keys < end, RECIPE)
        key_block, key_scales = load_entries(keys_ptr + offsets, keys < end, RECIPE)
        value_block, value_scales = load_entries(values_ptr + offsets, keys < end, RECIPE)
        distance = (length + row_tokens)[:, None] - keys[None, :]
        shown = (keys < end)[None, :] & (distance >= tl.where(is_causal != 0, 0, -width))
        if WINDOW > 0:
            shown &= distance < WINDOW
        if mask_ptr is None:
            bias = tl.where(shown, 0.0, float("-inf"))
        else:
            bias = _load_mask(mask_ptr + row_tokens[:, None] * mask_token_stride + keys, shown & valid[:, None])
        if bias_ptr is not None:
            bias_rows = (row_heads * tokens + row_tokens).to(tl.int64)[:, None]
            bias += tl.load(bias_ptr + bias_rows * bias_width + keys, shown & valid[:, None], 0.0).to(tl.float32)
        scores = tl.dot(query, tl.trans(key_block.to(OPERAND)), input_precision="tf32x3") * key_scales
        if key_offset_ptr is not None:
            scores += offset_score
        scores *= scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * activate(scores * (1 / SOFT_CAP), "tanh", 0.0)
        scores = tl.where(bias == float("-inf"), bias, scores + bias)
        state = _add_keys(state, scores, value_block.to(OPERAND), value_scales)

    if splits == 1:
        _store_output(out_ptr, state, rows, valid, RECIPE)
        return
    partials_ptr += unit * tl.num_programs(1) * _ROWS * (BLOCK_D + 4)
    _store_partial(partials_ptr, state, split * _ROWS + tl.arange(0, _ROWS), valid, BLOCK_D)
    if counters.count(counters_ptr + unit, splits, "acq_rel") == splits - 1:
        FEW: tl.constexpr = 2 if BLOCK_D <= 128 else 1  # rows at a time, for 64 values a thread at the most
        parts = tl.arange(0, _MOST_SPLITS)[None, :]
        for row in range(0, tl.minimum(count * GROUP - first_row, _ROWS), FEW):
            few = row + tl.arange(0, FEW)
            exists = first_row + few < count * GROUP
            whole = _merged(partials_ptr, parts * _ROWS + few[:, None], exists[:, None] & (parts < splits), BLOCK_D)
            _store_output(out_ptr, whole, first_row + few, exists, RECIPE)


def attention(
    qkv: Tensor,
    spec: Attention,
    operands: Operands,
    runner: launch.Runner = launch.RUNNER,
    dependent: bool = False,
    splits: int | None = None,
) -> Tensor:
    """`core.attention.attend`, for a contiguous `qkv` that is not empty. `splits` limits the programs of a unit."""
    (batch, tokens, _), device, group = qkv.shape, qkv.device, spec.heads // spec.kv_heads
    units = operands.sequences * spec.kv_heads * cdiv(operands.longest * group, _ROWS.value)
    if splits is None:  # two programs fit on most SMs
        splits = min(max(2 * launch.gpu_of(device).sm_count // units, 1), _MOST_SPLITS.value)
    block_d, is_int8 = max(next_power_of_2(spec.size), 16), operands.keys.dtype == torch.int8
    recipe = Recipe(
        spec.kv_heads,
        group,
        spec.size,
        entry=operands.keys.shape[3],
        rotate=(spec.size & -spec.size).bit_length() - 1 if is_int8 else 0,
        rotary_dim=0 if operands.cos is None else operands.cos.shape[2],
        turns_pairs=spec.turns_pairs,
        window=spec.window,
        soft_cap=float(spec.soft_cap),
        block_d=block_d,
        block_n=min(_BLOCK_BYTES // (block_d * qkv.itemsize), 128),
        is_cross=spec.is_cross,
    )
    out = runner.empty((batch, tokens, spec.heads * spec.size), qkv.dtype, device)
    is_heavy = is_int8 or block_d > 128 or operands.bias is not None  # four warps would run out of registers
    merged_units = units if splits > 1 else 1
    partials = runner.empty((merged_units, splits, _ROWS.value, block_d + 4), torch.float32, device)
    runner.launch(
        attention_kernel,
        (units, splits),
        device,
        *(qkv, out, partials, runner.empty((merged_units,), torch.int64, device), *operands),
        *(*norm.arguments(spec.query_norm), *norm.arguments(spec.key_norm), spec.sinks, float(spec.scale)),
        *(tokens, recipe, dependent),
        num_warps=8 if is_heavy else 4,
        num_stages=3,
        maxnreg=255,
        launch_pdl=dependent,
        enable_fp_fusion=True,
        debug=True,  # which keeps the assertion
        sanitize_overflow=False,
    )
    return out
