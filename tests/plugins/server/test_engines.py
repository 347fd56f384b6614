import queue
from contextlib import closing

import pytest
import torch
import transformers

import tritonq
from tests import models
from tritonq.plugins.server import engines
from tritonq.plugins.server.sampling import Sampler, Token
from tritonq.plugins.server.schema import Request

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32, "factor": 2.0}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


def start(engine, prompt, tokens, sample=None):
    """The job, and the queue of its tokens."""
    out, sample = queue.Queue(), sample or Sampler(Request(), transformers.GenerationConfig(), prompt)
    engine.submit(job := engines.Job(prompt, tokens, [], sample, out.put))
    return job, out


def greedy(engine, prompt, tokens):
    job, out = start(engine, prompt, tokens)
    ids = [out.get(timeout=60).id for _ in range(tokens)]
    engine.release(job)
    return ids


def generated(model, prompt, tokens):
    options = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("falcon", {}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
        ("rwkv", {}),
        ("mamba", {}),
        ("llama", {"rope_parameters": LONG_ROPE}),
    ],
)
def test_a_model_that_cannot_be_batched_is_left_able_to_answer_one_at_a_time(kind, options):
    model = models.causal(kind, **options)
    expected = generated(model, [5, 6, 7], 4)
    with pytest.raises(engines.NotBatchableError, match="rotary" if kind == "llama" else "paged cache"):
        engines.Batching(model, cache_tokens=256)
    with closing(engines.Sequential(model)) as engine:
        assert greedy(engine, [5, 6, 7], 4) == expected


def test_an_int8_cache_is_batched_and_takes_a_third_of_the_memory_of_fp32(tiny):
    model, sizes = tritonq.convert(models.llama(initializer_range=0.2), kv_cache="int8"), []
    for own in (tiny.model, model):
        with closing(engines.Batching(own, cache_tokens=256)) as engine:
            assert greedy(engine, [5, 6, 7], 8) == generated(own, [5, 6, 7], 8)
            sizes.append(engine._manager.batch_processor.cache.cache_tensor.nbytes)
    assert sizes[1] / sizes[0] == (16 + 4) / (16 * 4)


def test_a_follow_up_turn_reads_little_more_than_its_new_tokens(tiny):
    prompt, counts = torch.randint(96, (1500,)).tolist(), []
    with closing(engines.Batching(tiny.model, cache_tokens=2048)) as engine:
        prompt += [*greedy(engine, prompt, 4), 5, 6]
        with tiny.model.model.embed_tokens.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel())):
            greedy(engine, prompt, 1)
    assert counts == [1506 % 64]


def test_a_job_whose_sampler_fails_harms_no_other(server, tiny):
    sample = Sampler(Request(), transformers.GenerationConfig(), [5])
    job, out = start(server.engine, [5], 10000, lambda logits: sample(logits * torch.nan))
    assert greedy(server.engine, [5, 6, 7], 8) == generated(tiny.model, [5, 6, 7], 8)
    assert isinstance(out.get(timeout=60), FloatingPointError)
    assert out.empty()
    server.engine.release(job)


def test_a_client_is_answered_after_those_who_filled_the_cache_have_left(tiny):
    def leave_once_it_is_full(logits):
        if scheduler.block_new_requests:
            left.put(list(map(engine.release, jobs)))
        return Token(7)

    with closing(engines.Batching(tiny.model, cache_tokens=256)) as engine:
        scheduler, left = engine._manager.batch_processor.scheduler, queue.Queue()
        with engine._manager.pause():
            jobs = [start(engine, [token] * 120, 130, leave_once_it_is_full)[0] for token in (5, 6)]
        left.get(timeout=60)
        assert greedy(engine, [5, 6, 7], 2) == generated(tiny.model, [5, 6, 7], 2)
