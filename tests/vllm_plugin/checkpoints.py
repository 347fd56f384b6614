"""Tiny int8 models, their folders, and what our own code makes of them."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.models.bloom.modeling_bloom import BloomGelu

import tritonq
from tests import models
from tests.support import sqnr
from tests.vllm_plugin.engine import NEW_TOKENS, generate
from tritonq.checkpoint.structure import structure_of

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 200, "initializer_range": 0.1}
PROMPTS = [list(range(3, 90, 7)), [5, 9, 14], [61, 8]]

BloomGelu.forward = torch.nn.GELU().forward  # vLLM's BLOOM has the exact GELU, and transformers' an approximation


def float_model(kind="llama", **sizes):
    """vLLM runs Llama on transformers' modules, and Qwen3 on its own, whose o_proj has no bias."""
    usual = {"pad_token_id": 0, "attention_bias": kind == "llama"}
    usual |= {"falcon": {}, "gpt_neox": {"num_key_value_heads": 4}}.get(kind, {"head_dim": 32})
    return models.causal(kind, **SIZES | usual | sizes)


def converted(model, **recipe):
    return tritonq.convert(model, **{"calibration": [models.tokens(), torch.tensor(PROMPTS[:1])]} | recipe)


def tokenizer():
    """Token 7 is the word `w7`."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(models.VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def saved(model, folder, format="tritonq"):
    tritonq.save(model, folder, format, tokenizer=tokenizer())
    return folder


def version_1(model, folder, without=()):
    """As `save_pretrained` wrote it, without checksums."""
    header = {"quant_method": "tritonq", "version": 1, "structure": structure_of(model)}
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "quantization_config": header}
    tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items() if not name.startswith(without)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def int8_bytes(tensors):
    return sum({tensor.data_ptr(): tensor.numel() for tensor in tensors if tensor.dtype == torch.int8}.values())


@torch.no_grad()
def outputs_of(model, texts=PROMPTS):
    """The first output for each text: logits or hidden states. The reference has attention in float, as vLLM has."""
    with tritonq.use_backend("reference"):
        return [model(torch.tensor([text]))[0][0] for text in texts]


def logits_of(model, answers):
    """Those that each token of the answers to PROMPTS is chosen from."""
    texts = [prompt + answer[:-1] for prompt, answer in zip(PROMPTS, answers, strict=True)]
    return torch.stack([logits[-NEW_TOKENS:] for logits in outputs_of(model, texts)])


def check_close(actual, expected, is_all_int8=True):
    """vLLM's norms and attention round differently, which flips a code in some rows. The others are all but equal."""
    rows = zip(actual.flatten(0, -2), expected.flatten(0, -2), strict=True)
    best = max(sqnr(*pair) for pair in rows)
    assert sqnr(actual, expected) > 30
    assert best > 90 or not is_all_int8


def check_logits(llm, model, is_all_int8=True):
    answers, logits = generate(llm, PROMPTS)
    check_close(logits, logits_of(model, answers), is_all_int8)


def clear_cases(model, count=4):
    """Prompts of several lengths, and `generate`'s answers. No token of them is so near a tie that rounding decides."""
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    prompts, answers = [], []
    for length in list(range(2, 40, 3)) * 20:
        ids = models.tokens(1, length)
        result = model.generate(input_ids=ids, max_new_tokens=NEW_TOKENS, **options)
        if torch.cat(result.logits).topk(2).values.diff().abs().min() > 0.15:
            prompts.append(ids[0].tolist())
            answers.append(result.sequences[0, length:].tolist())
        if len(prompts) == count:
            return prompts, answers
    raise AssertionError("too few prompts have a clear answer")
