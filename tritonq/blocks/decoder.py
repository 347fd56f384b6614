"""Pre-norm decoder blocks: Llama's and its relatives', and GPT-2's. Each is four int8 calls around its attention."""

from collections.abc import Callable
from typing import Any

from tritonq.blocks import mlp
from tritonq.blocks.attention import FAMILIES, Attention
from tritonq.blocks.planner import UNKNOWN, NotFusableError, Planner
from tritonq.integrations import bodies

_ROTARY = [name for name, family in FAMILIES.items() if family.rotary]


def _attention(block: Any, module: Any, known: list[str], planner: Planner, norm: Any, residual: bool) -> Attention:
    attention = Attention(module, planner.inline(module, *known), planner, norm, residual)
    if attention.signature.cache != bodies.signature_of(block).cache:  # they are of different versions
        raise NotFusableError(module, UNKNOWN)
    return attention


def llama(block: Any, body: str, planner: Planner) -> Callable[..., Any]:
    """Gemma 2 and 3 also normalise each half's output, so their residuals cannot be fused."""
    signature, module, is_gemma = bodies.signature_of(block), block.self_attn, body == "Gemma2DecoderLayer"
    if body == "Phi3DecoderLayer":
        planner.skip(block.resid_attn_dropout)
        planner.skip(block.resid_mlp_dropout)
    attention = _attention(block, module, _ROTARY, planner, block.input_layernorm, not is_gemma)
    norm = block.pre_feedforward_layernorm if is_gemma else block.post_attention_layernorm
    feed_forward = mlp.second_half(block.mlp, norm, planner, not is_gemma)
    if not is_gemma:
        attention.continue_with(feed_forward, planner)

    def forward(block: Any, *args: Any, **kwargs: Any) -> Any:
        if (arguments := signature.bind(args, kwargs)) is None or not attention.can_take(arguments):
            return NotImplemented
        x = arguments.pop("hidden_states")
        if is_gemma:
            x = x + block.post_attention_layernorm(attention(module, x, None, arguments)[0])
            return x + block.post_feedforward_layernorm(feed_forward(x))
        return attention(module, x, x, arguments)[0]

    return forward


def gpt2(block: Any, body: str, planner: Planner) -> Callable[..., Any]:
    signature, module = bodies.signature_of(block), block.attn
    attention = _attention(block, module, ["GPT2Attention", "GPT2Attention 5.0"], planner, block.ln_1, True)
    attention.continue_with(mlp.second_half(block.mlp, block.ln_2, planner), planner)

    def forward(block: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(args, kwargs)
        if arguments is None or not attention.can_take(arguments):
            return NotImplemented
        x, wants_weights = arguments.pop("hidden_states"), arguments.get("output_attentions")
        x, weights = attention(module, x, x, arguments)
        return x if body == "GPT2Block" else (x, weights) if wants_weights else (x,)

    return forward


PLANS = dict.fromkeys(("LlamaDecoderLayer", "Phi3DecoderLayer", "Gemma2DecoderLayer"), llama)
PLANS |= dict.fromkeys(("GPT2Block", "GPT2Block 5.0"), gpt2)
