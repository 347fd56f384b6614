"""A vLLM plugin that lets the engine run on a CPU, from the wheel that has only GPU kernels.

vLLM has a model runner for CPUs without Triton. This selects it, and supplies in PyTorch the C functions that it needs
for greedy decoding and for pooling. None of them touches a linear layer.
"""

from unittest import mock

import torch


def requests(slots, starts):
    """For each request of a step: its place in the batch, its slot in the runner's state, and its tokens."""
    for place, slot in enumerate(slots.tolist()):
        yield place, slot, slice(int(starts[place]), int(starts[place + 1]))


def gather_block_table_cpu(table, output, slots, counts, _padded):
    for place, slot in enumerate(slots.tolist()):
        output[place, : counts[slot]] = table[slot, : counts[slot]]


def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block_size, is_enabled, pad):
    mapping.fill_(pad)
    if is_enabled:
        compute_slot_mapping_kernel_impl(starts, positions, table[slots.long()], mapping, block_size)


def compute_slot_mapping_kernel_impl(starts, positions, table, mapping, block_size):
    for place, _, tokens in requests(torch.arange(len(table)), starts):
        mapping[tokens] = table[place, positions[tokens] // block_size] * block_size + positions[tokens] % block_size


def prepare_prefill_inputs_cpu(ids, _next_ids, slots, starts, all_ids, prompt_lengths, computed):
    for _, slot, tokens in requests(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            ids[tokens] = all_ids[slot, computed[slot] :][: len(ids[tokens])]


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for place, slot, tokens in requests(slots, starts):
        lengths[place] = computed[slot] + len(positions[tokens])
        positions[tokens] = torch.arange(computed[slot], lengths[place])


def combine_sampled_and_draft_tokens_cpu(ids, slots, last_ids, starts, lengths, prompt_lengths, *_drafts):
    for place, slot, tokens in requests(slots, starts):
        if lengths[place] > prompt_lengths[slot]:
            ids[tokens] = last_ids[slot]
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(slots, computed, last_ids, _counts, sampled, sampled_counts, _rejected, starts, all_ids, lengths):
    for place, slot, tokens in requests(slots, starts):
        computed[slot] += tokens.stop - tokens.start
        if sampled_counts[place]:
            last_ids[slot] = all_ids[slot, lengths[slot]] = sampled[place, 0]
            lengths[slot] += 1


def gumbel_sample_cpu(logits, slots, temperatures, *_):
    assert not temperatures[slots.long()].any(), "the stand-in decodes only greedily"
    return logits.argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, mapping, _isa, **_):
    """The caches are [blocks, heads, tokens of a block, head size]."""
    (tokens,) = torch.where(mapping[: len(key)] >= 0)
    blocks, offsets = mapping[tokens] // key_cache.shape[2], mapping[tokens] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[tokens], value[tokens]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **how):
    for place, _, tokens in requests(torch.arange(len(seq_lens)), query_start_loc):
        length, queries = int(seq_lens[place]), query[tokens].transpose(0, 1)
        blocks = block_table[place, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].repeat_interleave(len(queries) // cache.shape[1], 0)
            for cache in (key_cache, value_cache)
        )
        distance = torch.arange(length - queries.shape[1], length)[:, None] - torch.arange(length)
        scores = queries @ keys.mT * how["scale"]
        if how["softcap"]:
            scores = (scores / how["softcap"]).tanh() * how["softcap"]
        if how["alibi_slopes"] is not None:
            scores -= how["alibi_slopes"][:, None, None] * distance
        if how["causal"]:
            scores.masked_fill_(distance < 0, -torch.inf)
        if how["sliding_window"] > 0:
            scores.masked_fill_(distance.abs() >= how["sliding_window"], -torch.inf)
        output[tokens] = (scores.softmax(-1) @ values).transpose(0, 1)


def install():
    from vllm import _cpu_ops
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.platforms.cpu import CpuPlatform

    for name, function in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            setattr(_cpu_ops, name, function)
    torch.ops._C.compute_slot_mapping_kernel_impl = compute_slot_mapping_kernel_impl
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.gelu_new = None  # a layer looks it up, and then runs PyTorch's
    torch.accelerator.empty_cache = lambda: None  # PyTorch's CUDA build asks for a GPU
    FixFunctionalizationPass.__call__ = lambda self, graph: None  # it only rewrites calls of the GPU kernels

    update_for_cpu = CpuPlatform.check_and_update_config

    def update(config):
        """Keep the piecewise compile that a GPU gets, which vLLM turns off on a CPU."""
        compilation = config.compilation_config
        is_piecewise = compilation.mode == CompilationMode.VLLM_COMPILE
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # which it demands on x86
            update_for_cpu(config)
        if is_piecewise:
            compilation.mode, compilation.compile_sizes = CompilationMode.VLLM_COMPILE, []
        config.kernel_config.enable_jit_warmup = False  # which would try every kind of sampling

    CpuPlatform.check_and_update_config = staticmethod(update)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
    CpuPlatform.simple_compile_backend = "eager"  # for vLLM's small helpers; a model still goes through Inductor
