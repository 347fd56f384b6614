"""Time a decoded token of each family beside that of a Llama with as many active weights, through `generate`.

A model is a hub name, or a type of model, which gets a width of 768, 8 blocks and random weights.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import tritonq
from bench import engines, results
from tests.tools import sweep
from tritonq.backends.cpu import library
from tritonq.cli.arguments import DEFAULT_MODEL, placement
from tritonq.cli.loading import load_model
from tritonq.nn.experts import ExpertsProjection
from tritonq.nn.layer import int8_layers

WHOLE = "mistral qwen2 qwen3 gemma gemma2 gemma3_text phi3 gpt2 smollm3 ministral3 granite glm4 olmo2 mixtral qwen3_moe"
KINDS = f"{WHOLE} granitemoe gpt_oss qwen3_5_text qwen3_next llama4_text deepseek_v3".split()
NAMED = [DEFAULT_MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]

_PROMPT, _NEW_TOKENS, _VOCABULARY = 64, 33, 8192
_SIZES = {"hidden_size": 768, "n_embd": 768, "num_hidden_layers": 8, "n_layer": 8, "vocab_size": _VOCABULARY}
_SIZES |= {"num_attention_heads": 12, "n_head": 12, "num_key_value_heads": 4, "head_dim": 64, "sliding_window": 32}
_SIZES |= dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "n_inner"), 2048)
_SIZES |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 512)
_SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8)
_SIZES |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "q_lora_rank": 384, "kv_lora_rank": 256}
_SIZES |= {"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}


def _random(kind: str) -> Any:
    usual = vars(transformers.AutoConfig.for_model(kind))
    sizes = {name: size for name, size in _SIZES.items() if name in usual} | {"pad_token_id": 0}
    sizes |= {"num_key_value_heads": 12} if kind == "deepseek_v3" else {}
    return (
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).float().eval()
    )


def _active_weights(model: Any) -> int:
    """Those that a token meets: a share of the experts', and none of an embedding table's."""
    top_k = getattr(model.config, "num_experts_per_tok", 0)
    layers = [own for own in int8_layers(model).values() if not isinstance(own, torch.nn.Embedding)]
    counts = (own.codes[:top_k] if isinstance(own, ExpertsProjection) else own.codes for own in layers)
    return sum(codes.numel() for codes in counts)


def _llama_like(model: Any) -> Any:
    config = model.config
    width, blocks, heads = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    per_block = (_active_weights(model) - width * config.vocab_size) / blocks
    middle = round((per_block - 2 * width * width * (1 + kv_heads / heads)) / (3 * width) / 64) * 64
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": True}
    llama = transformers.LlamaConfig(
        vocab_size=config.vocab_size, hidden_size=width, intermediate_size=middle, num_hidden_layers=blocks, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(llama, dtype=model.dtype).eval()


@contextlib.contextmanager
def _native_calls() -> Iterator[list[tuple[float, float]]]:
    """The start and the length of each call that computes in the CPU kernels. The model must not have run yet."""
    kernels, calls = library.load(library.instruction_set()), []

    def timed(function: Any) -> Any:
        def call(job: Any) -> int:
            start, result = time.perf_counter(), function(job)
            calls.append((start, time.perf_counter() - start))
            return result

        return call

    with mock.patch.multiple(kernels, **{name: timed(getattr(kernels, name)) for name in ("run_stack", "run_layer")}):
        yield calls


@torch.no_grad()
def measure(name: str, device: torch.device, dtype: torch.dtype, rounds: int) -> dict[str, Any]:
    model = load_model(name, device, dtype) if "/" in name else _random(name).to(dtype)
    tritonq.convert(model, embeddings=True, smooth=False)
    llama = tritonq.convert(_llama_like(model), embeddings=True, smooth=False)
    ids = torch.randint(3, _VOCABULARY, (1, _PROMPT), generator=torch.Generator().manual_seed(0))
    with _native_calls() as calls:
        runs = [[engines.in_transformers(own)(ids, _NEW_TOKENS).times for own in (model, llama)] for _ in range(rounds)]
    ours, theirs = (statistics.median(np.median(np.diff(run[i][1:])) for run in runs) for i in (0, 1))
    spans = [(times[2], times[-1]) for times, _ in runs]
    shares = [sum(own for at, own in calls if start < at < end) / (end - start) for start, end in spans]
    figures = {"token_ms": 1e3 * ours, "llama_ms": 1e3 * theirs, "outside_kernels": 1 - statistics.median(shares)}
    return {"model": name, "fused": sweep.extent_of_fusion(model), "weights": _active_weights(model)} | figures


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=NAMED + KINDS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.set_defaults(device="cpu")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    for name in args.models:
        print(row := measure(name, device, dtype, args.rounds), flush=True)
        results.save("families", [row], args, device, dtype)
    return 0


if __name__ == "__main__":
    sys.exit(main())
