"""Tiny models with random weights."""

import torch
import transformers
from torch import nn

VOCABULARY = 96

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}


_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 96}

#: What each architecture needs beside the sizes above.
ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "gemma": {"head_dim": 16},
    "mistral": {},
    "opt": {"ffn_dim": 160, "word_embed_proj_dim": 64},
    "falcon": {},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "moe_intermediate_size": 48},
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 64},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "head_dim": 16},
    "llama4_text": _EXPERTS | {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 96},
}


def causal(kind, **options):
    """Norm weights and biases are random too, since ones and zeros would hide a mistake."""
    attention = options.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(kind, **_DECODER | ARCHITECTURES.get(kind, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += torch.randn_like(parameter) * (0.1 if "norm" in name else 0.02)
    return model


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER | options)).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def mlp():
    return nn.Sequential(nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 24)).eval()


def tokens(batch=2, length=12):
    return torch.randint(3, VOCABULARY, (batch, length))


def with_statistics(model):
    """In eval mode, with BatchNorms that do something."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for vector in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
                vector.data += torch.rand_like(vector) - 0.5
    return model.eval()
