from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import tritonq
from tests import models
from tritonq.plugins.server import sampling
from tritonq.plugins.server.schema import Request


def sampler(config=None, prompt=(0,), **fields):
    return sampling.Sampler(Request(**fields), transformers.GenerationConfig(**config or {}), list(prompt))


def draws(sample, logits, count):
    return [sample(logits).id for _ in range(count)]


def test_greedy_takes_the_first_of_equal_logits():
    logits = torch.tensor([0.0, 1, 1, 1])
    assert draws(sampler(), logits, 20) == draws(sampler({"do_sample": True}, temperature=0), logits, 20) == [1] * 20


@pytest.mark.parametrize(
    ("config", "fields", "warpers"),
    [
        ({}, {"temperature": 2}, [("Temperature", 2.0)]),
        ({}, {"temperature": 1, "top_k": 2**31, "top_p": 0.7}, [("TopP", 0.7)]),
        ({}, {"temperature": 1, "top_p": 0}, [("TopK", 1)]),
        ({}, {"temperature": 1, "min_p": 0.2}, [("MinP", 0.2)]),
        ({"do_sample": True, "top_k": 4, "top_p": 0.8}, {}, [("TopK", 4), ("TopP", 0.8)]),
        ({"do_sample": True, "top_k": 1, "typical_p": 0.6}, {"top_k": -1}, [("Typical", 0.6)]),
    ],
)
def test_tokens_are_drawn_as_transformers_would_draw_them(config, fields, warpers):
    logits = torch.tensor([0.3, -torch.inf, 2.0, 1.0, -1.0, 1.5, 0.1, -9.0])
    expected = logits[None]
    for name, value in warpers:
        expected = getattr(transformers, f"{name}LogitsWarper")(value)(None, expected)
    counts, expected = Counter(draws(sampler(config, seed=0, **fields), logits, 1500)), expected[0].softmax(0)
    shares = torch.tensor([counts[token] / 1500 for token in range(8)])
    torch.testing.assert_close(shares, expected, atol=0.035, rtol=0)
    assert not shares[expected == 0].any()


def test_without_top_k_any_token_can_be_drawn():
    assert len(set(draws(sampler({"do_sample": True}, seed=0), torch.zeros(96), 400))) > 80


def test_penalties_count_the_tokens_of_the_answer_as_openai_defines_them():
    logits = torch.tensor([2.5, 1.2, 0.0])
    assert draws(sampler(frequency_penalty=1), logits, 6) == [0, 0, 1, 0, 1, 2]
    assert draws(sampler(presence_penalty=2), logits, 4) == [0, 1, 0, 0]
    assert draws(sampler(logit_bias={"0": -100, "2": 1.5}), logits, 2) == [2, 2]


@pytest.mark.parametrize(
    "config",
    [
        {"repetition_penalty": 5.0},
        {"no_repeat_ngram_size": 1},
        {"sequence_bias": [[[9], 50.0]]},
        {"bad_words_ids": [[token] for token in range(10, 96)]},
        {"suppress_tokens": list(range(10, 96))},
        {"begin_suppress_tokens": list(range(10, 96))},
        {"min_new_tokens": 12, "eos_token_id": list(range(10, 96))},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_generation_config_does_what_it_does_in_generate(config):
    model, ids = models.llama(eos_token_id=None, tie_word_embeddings=True), [15, 16, 17]
    plain, expected = (
        model.generate(torch.tensor([ids]), max_new_tokens=12, **own)[0].tolist() for own in ({}, config)
    )
    sample = sampler(config, ids)
    for _ in range(12):
        ids.append(sample(model(torch.tensor([ids])).logits[0, -1].detach()).id)
    assert ids == expected != plain


def test_it_names_the_settings_that_it_does_not_apply():
    with pytest.warns(tritonq.TritonqWarning, match="does not apply num_beams from"):
        sampling.warn_of_unapplied_settings(transformers.GenerationConfig(num_beams=4, guidance_scale=1))


@pytest.mark.parametrize(("fields", "lengths"), [({}, []), ({"top_k": 40}, []), ({"top_k": 40, "top_p": 0.9}, [40])])
def test_the_vocabulary_is_never_sorted_for_greedy_or_top_k(fields, lengths):
    class Sorts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            if "sort" in function.name().split("::")[1].removeprefix("searchsorted"):
                seen.append(args[0].numel())
            return function(*args, **kwargs or {})

    seen, sample = [], sampler({"do_sample": bool(fields)}, **fields)
    with Sorts():
        sample(torch.rand(5000))
    assert seen == lengths
