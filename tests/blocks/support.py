import contextlib
import copy
import unittest.mock

import pytest
import torch
import transformers

import tritonq
from tests import models
from tests.tools.sweep import worst_sqnr
from tritonq.backends.cpu import decoder

IS_EARLY = transformers.__version__.startswith("5.0.")
needs_newer = pytest.mark.skipif(IS_EARLY, reason="these bodies are known from transformers 5.17 on")
GREEDY = {"do_sample": False, "pad_token_id": 0, "max_new_tokens": 6, "min_new_tokens": 6}


def build(kind, **options):
    """With weights large enough for attention to matter."""
    sizes = {"head_dim": 16, "pad_token_id": 0, "initializer_range": 0.08, "num_local_experts": 4}
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 8}
    sizes |= {
        "smollm3": {"no_rope_layer_interval": 2},
        "ministral3": {"rope_parameters": rope | {"llama_4_scaling_beta": 0.7}},
        "granite": {"residual_multiplier": 0.4, "attention_multiplier": 0.2},
        "granitemoe": {"residual_multiplier": 0.4, "attention_multiplier": 0.2},
        "gemma2": {"attn_logit_softcapping": 0.5, "sliding_window": 6},
        "gpt_oss": {"sliding_window": 6, "swiglu_limit": 0.7},
    }.get(kind, {})
    return models.causal(kind, **sizes | options)


@contextlib.contextmanager
def native_calls():
    """The number of halves in each call of the CPU kernels' stack, and 0 for each of attention alone."""
    counts, run = [], decoder.run
    with unittest.mock.patch.object(decoder, "run", lambda *args: counts.append(args[1].count) or run(*args)):
        yield counts


def logits(model, ids, **options):
    """Of each generated token. The tokens are forced, so that a near-tie cannot send two models different ways."""
    forced = {"prefix_allowed_tokens_fn": lambda *_: [5], "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, **GREEDY | forced | options).logits)


def padded(ids):
    return {"attention_mask": (torch.arange(ids.shape[1]) >= 3 * torch.arange(len(ids))[:, None]).long()}


def both(model, **options):
    return tritonq.convert(copy.deepcopy(model), **options), tritonq.convert(model, fuse=False, **options)


def kinds(model):
    """What each int8 layer fuses, by the last part of its name."""
    rows = tritonq.report(model).to_frame().query("status == 'int8'")
    return dict(zip(rows.name.str.rpartition(".")[2], rows.fusions, strict=True))


def assert_same(actual, expected, least=30):
    """In every row. Fusion changes some roundings, which a narrow random model shows at 33 dB or more."""
    assert (type(actual), actual.shape, actual.dtype) == (type(expected), expected.shape, expected.dtype)
    assert actual.isfinite().all()
    assert (found := worst_sqnr(actual.cpu(), expected.cpu())) > least, found


def assert_mostly_same(actual, expected):
    """For a mixture, in which a rounding can tip the router for a token. A wrong router would change most tokens."""
    errors = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()
    kept = errors.argsort()[: len(errors) * 3 // 4]
    assert_same(actual.flatten(0, -2)[kept], expected.flatten(0, -2)[kept])
