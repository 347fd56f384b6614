"""Compare fused with unfused int8, on a small random model of every causal and masked LM that transformers has.

With --round-trips, save and load each of those instead, and every other kind of model too.
"""

import argparse
import collections
import contextlib
import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

import tritonq
from tests.tools.round_trips import round_trip
from tritonq.blocks import fusions_in
from tritonq.core.errors import first_line

#: In decibels, for the worst token. A fused norm moves a few codes by one step; a wrong fusion is off by far more.
LEAST_SQNR = 30
_MOST_PARAMETERS = 60_000_000
_VOCABULARY = 128

_HEADS = {
    "causal": ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "AutoModelForCausalLM"),
    "masked": ("MODEL_FOR_MASKED_LM_MAPPING_NAMES", "AutoModelForMaskedLM"),
    "seq2seq": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES", "AutoModelForSeq2SeqLM"),
    "vision": ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", "AutoModelForImageTextToText"),
    "base": ("MODEL_MAPPING_NAMES", "AutoModel"),
}

_SIZES = {
    64: "hidden_size d_model n_embd embedding_size emb_dim dim word_embed_proj_dim true_hidden_size",
    96: "intermediate_size ffn_dim n_inner d_ff encoder_ffn_dim decoder_ffn_dim hidden_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size expert_ffn_hidden_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_experts_per_tok top_k moe_topk",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim rotary_dim",
    1: "n_group topk_group first_k_dense_replace",
    _VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


#: What some kinds need beside those.
_EXTRA: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 8},
    "mobilebert": {"intra_bottleneck_size": 64},
    "reformer": {"axial_pos_embds": False, "is_decoder": True},
    "luke": {"entity_vocab_size": 16},
    "xmod": {"default_language": "en_XX"},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_moe": {"moe_k": 2},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
}
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def _shrunk(config: Any, layers: int) -> Any:
    """Built anew from its smaller sizes, so that what it derives from them follows."""
    small: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = _shrunk(value, layers).to_dict()
        elif name in _SMALL and isinstance(value, int | None):
            small[name] = layers if name in _LAYERS else _SMALL[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= _VOCABULARY:
            small[name] = 1
    if "qk_rope_head_dim" in vars(config):
        small |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
    return type(config)(**small | _EXTRA.get(config.model_type, {}))


def small_model(kind: str, auto: Any, layers: int = 2) -> Any:
    config = _shrunk(transformers.AutoConfig.for_model(kind), layers)
    with torch.device("meta"):
        if (size := sum(own.numel() for own in auto.from_config(config).parameters())) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config).float().eval()
    for name, parameter in model.named_parameters():  # ones, zeros and tiny weights would hide a mistake
        if parameter.dim() == 1 and ("norm" in name.lower() or "ln_" in name or "bias" in name):
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif parameter.dim() == 2 and "embed" not in name:
            parameter.data.normal_(std=0.08)
    return model


def outputs(model: Any, is_causal: bool) -> list[Any]:
    """The logits and every hidden state of a padded batch; then the logits of tokens decoded from a cache."""
    ids = torch.randint(3, _VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, slice(3) if is_causal else slice(-3, None)] = 0
    torch.manual_seed(0)
    out = model(input_ids=ids, attention_mask=mask, output_hidden_states=True)
    found = [out.logits, *(out.get("hidden_states") or ())]
    found = [own[mask.bool()] if type(own) is Tensor and own.shape[:2] == mask.shape else own for own in found]
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False, "pad_token_id": 0}
    forced = {"max_new_tokens": 3, "min_new_tokens": 3, "prefix_allowed_tokens_fn": lambda *_: [5]}
    with contextlib.suppress(
        Exception
    ):  # some cannot generate; `compare` sees to it that all three models agree on that
        found += model.generate(ids, attention_mask=mask, **options, **forced).logits if is_causal else ()
    return found


def worst_sqnr(actual: Tensor, expected: Tensor) -> float:
    """Over the rows."""
    actual, expected = (own.double().nan_to_num(0, 0, 0) for own in (actual, expected))
    return float((20 * torch.log10((expected.norm(dim=-1) + 1e-30) / ((actual - expected).norm(dim=-1) + 1e-40))).min())


def extent_of_fusion(model: Any) -> str:
    """ "wholly" means that no module keeps int8 layers from fusing, and no attention is left to PyTorch."""
    found = list(fusions_in(model))
    if not any(own.steps or own.remarks for own in found):
        return "not at all"
    return "in part" if any(own.obstacles for own in found) else "wholly"


@torch.no_grad()
def compare(kind: str, is_causal: bool, layers: int = 2) -> tuple[str, str]:
    """The outcome, and what there is to say about it."""
    try:
        model = small_model(
            kind, transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM, layers
        )
        count = len(outputs(model, is_causal))
    except Exception as error:  # a hybrid may need more layers to have one of each kind
        return compare(kind, is_causal, 6) if layers == 2 else ("no small float model", first_line(error)[:100])
    try:
        fused, plain = (tritonq.convert(copy.deepcopy(model), fuse=fuse) for fuse in (True, False))
        actual, expected = outputs(fused, is_causal), outputs(plain, is_causal)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {first_line(error)[:100]}"
    if not len(actual) == len(expected) == count or list(map(type, actual)) != list(map(type, expected)):
        return "FAILED", f"{len(actual)} outputs fused, {len(expected)} unfused and {count} in float, or other types"
    sqnr = min(worst_sqnr(*pair) for pair in zip(actual, expected, strict=True) if isinstance(pair[0], Tensor))
    extent = extent_of_fusion(fused)
    if sqnr < (100 if extent == "not at all" else LEAST_SQNR):
        return "FAILED", f"{sqnr:.0f} dB"
    is_one_call = any("blocks are one native call" in line for line in tritonq.report(fused).fusions)
    return f"fused {extent}", f"{min(sqnr, 999):.0f} dB" + ", a token is one call" * is_one_call


@torch.no_grad()
def save_and_load(kind: str, auto: Any, layers: int = 2) -> tuple[str, str]:
    try:
        model = small_model(kind, auto, layers)
    except Exception as error:
        return save_and_load(kind, auto, 6) if layers == 2 else ("no small float model", first_line(error)[:100])
    return round_trip(model)


def _cases(round_trips: bool) -> Iterator[tuple[str, str, Callable[[], tuple[str, str]]]]:
    """For round trips, a kind without any of the heads comes as its base model."""
    seen: set[str] = set()
    for head, (table, auto) in list(_HEADS.items())[: None if round_trips else 2]:
        for kind in (kind for kind in getattr(modeling_auto, table) if head != "base" or kind not in seen):
            seen.add(kind)
            if round_trips:
                yield head, kind, functools.partial(save_and_load, kind, getattr(transformers, auto))
            else:
                yield head, kind, functools.partial(compare, kind, head == "causal")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types, such as llama (default: all)")
    parser.add_argument("--round-trips", action="store_true", help="save and load each model")
    args, outcomes = parser.parse_args(argv), collections.Counter[str]()
    for head, kind, run in (case for case in _cases(args.round_trips) if case[1] in args.kinds or not args.kinds):
        with warnings.catch_warnings(action="ignore"):
            outcome, detail = run()
        outcomes[outcome] += 1
        print(f"{head:<8}{kind:<31} {outcome:<28}{detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(outcomes["FAILED"] > 0 or not outcomes)


if __name__ == "__main__":
    sys.exit(main())
