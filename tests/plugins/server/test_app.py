"""What an application sees of a server with a tiny model."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.plugins.server.conftest import CONTEXT, NAME, answer, chat, serving
from tritonq.plugins.server import engines, guards

HELLO = {"messages": [{"role": "user", "content": "w5 w6"}], "max_tokens": 8}
streams = pytest.mark.parametrize("stream", [False, True])


@streams
def test_it_answers_as_generate_does(server, tiny, stream):
    assert answer(server, stream=stream) == tiny.expected()
    penalized = answer(server, stream=stream, max_tokens=40, extra_body={"repetition_penalty": 3})
    assert penalized == tiny.expected(tokens=40, repetition_penalty=3.0) != tiny.expected(tokens=40)


def test_replies_and_streams_have_openais_form(server):
    whole = ChatCompletion.model_validate(server.http.post("/v1/chat/completions", json=HELLO).json())
    assert (whole.model, whole.choices[0].finish_reason, whole.usage.total_tokens) == (NAME, "length", 11)
    options = {"model": whole.model, "stream": True, "stream_options": {"include_usage": True}}
    *events, done, rest = server.http.post("/v1/chat/completions", json=HELLO | options).text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    first, *_, last, usage = (ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events)
    assert (first.choices[0].delta.role, last.choices[0].finish_reason) == ("assistant", "length")
    assert (usage.choices, usage.usage) == ([], whole.usage)
    assert list(server.client.models.list()) == [server.client.models.retrieve(NAME)]
    with pytest.raises(openai.NotFoundError, match=f"only the model '{NAME}'"):
        chat(server, model="another")


@streams
def test_a_stop_string_ends_the_answer_and_is_cut_from_it(server, tiny, stream):
    text = tiny.expected()
    stop = " ".join(text.split()[3:5])[1:-1]  # it starts in one token, and ends in the next
    assert answer(server, stop=stop, stream=stream, max_tokens=CONTEXT) == text[: text.index(stop)]
    assert answer(server, stop=["never", text[-2:] + " never"], stream=stream) == text


def test_no_answer_depends_on_other_traffic(tiny):
    """The cache is too small for all, so prompts are cut anywhere, pages are shared, and answers are started again."""
    words = [f"w{i}" for i in torch.randint(3, 96, (400,)).tolist()]
    requests = [
        {"prompt": " ".join(words[i % 3 :][: (62, 66, 3, 130, 260)[i % 5]]), "seed": i // 2, "temperature": i % 2}
        for i in range(16)
    ]
    with serving(tiny.model, tiny.tokenizer, engines.Batching(tiny.model, cache_tokens=640)) as server:

        def ask(request):
            (choice,) = chat(server, max_tokens=12, logprobs=True, **request).choices
            return choice.message.content, [token.logprob for token in choice.logprobs.content]

        alone = list(map(ask, requests))
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(ask, requests)) == alone
        assert chat(server, "w5 " * 630, max_tokens=100).usage.total_tokens == 640
    assert len({text for text, _ in alone}) > 12


def test_a_seed_is_for_its_own_request(server):
    seeded = [answer(server, temperature=2, seed=seed) for seed in (1, 1, -1)]
    assert seeded[0] == seeded[1] != seeded[2]
    after = [answer(server, temperature=2, seed=seed) for seed in (1, None, 1, None)]
    assert after[1] != after[3]
    choices = chat(server, temperature=2, seed=1, n=3).choices
    assert [choice.index for choice in choices] == [0, 1, 2]
    assert choices[0].message.content == seeded[0]
    assert len({choice.message.content for choice in choices}) == 3


def test_completions_take_several_prompts_and_give_the_models_log_probabilities(server, tiny):
    body = {"prompt": [[1, 5, 6], [9]], "max_tokens": 8, "n": 2, "logprobs": 2}
    reply = Completion.model_validate(server.http.post("/v1/completions", json=body).json())
    first, second, third, _ = reply.choices
    assert first.text == second.text == f" {tiny.expected()}" != third.text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 32)
    values, ids = tiny.model(torch.tensor([[1, 5, 6]])).logits[0, -1].log_softmax(0).topk(2)
    top = {f" w{i}": value for i, value in zip(ids.tolist(), values.tolist(), strict=True)}
    assert first.logprobs.top_logprobs[0] == pytest.approx(top, abs=1e-4)
    assert first.logprobs.text_offset[:2] == [8, 8 + len(first.logprobs.tokens[0])]
    chunks = server.client.completions.create(model=NAME, prompt="w1 w5 w6", max_tokens=8, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"w1 w5 w6{first.text}"


def test_a_short_request_does_not_wait_for_a_long_one(server, tiny):
    with chat(server, max_tokens=CONTEXT, stream=True) as stream:
        assert any(chunk.choices[0].delta.content for chunk in stream)
        assert answer(server, "w9") == tiny.expected("w9")


@streams
def test_a_client_that_hangs_up_frees_the_model(server, tiny, stream, monkeypatch):
    released, release, jobs = threading.Event(), server.engine.release, []
    monkeypatch.setattr(server.engine, "release", lambda job: (release(job), jobs.append(job), released.set()))
    if stream:
        with chat(server, "w7", max_tokens=CONTEXT, stream=True) as chunks:
            assert any(chunk.choices[0].delta.content for chunk in chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            chat(server, "w7", max_tokens=CONTEXT, timeout=0.2)
    assert released.wait(30)
    assert answer(server) == tiny.expected()
    assert not server.engine._manager.batch_processor.scheduler.active_requests.keys() & {job.id for job in jobs}


@pytest.mark.parametrize("kind", [engines.Batching, engines.Sequential])
def test_a_failure_of_the_model_is_reported_and_the_next_client_is_answered(tiny, kind):
    def fail(module, args):
        raise MemoryError("no room")

    expected = tiny.expected()
    with serving(tiny.model, tiny.tokenizer, kind(tiny.model, 12)) as server:
        with tiny.model.lm_head.register_forward_pre_hook(fail):
            with pytest.raises(openai.InternalServerError, match="the model failed: no room"):
                answer(server)
            with pytest.raises(openai.APIError, match="the model failed: no room"):
                answer(server, stream=True)
            *_, last = server.client.responses.create(model=NAME, input="w5", stream=True)
            assert (last.type, last.response.error.message) == ("response.failed", "the model failed: no room")
        assert answer(server) == expected
        assert chat(server, max_tokens=100).usage.total_tokens == 12


def test_only_the_documented_routes_exist(server):
    paths = "/reset", "/load_model", "/docs", "/openapi.json", "/v1/audio/transcriptions", "/v1/embeddings"
    for method, path in itertools.product(("GET", "POST"), paths):
        reply = server.http.request(method, path)
        assert (reply.status_code, reply.json()["error"]["message"]) == (404, "Not Found")
    assert server.http.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (json.dumps(HELLO), {"Content-Type": "text/plain"}, 415, "must be application/json"),
        (json.dumps(HELLO), {"Host": "example.test"}, 403, "Host header"),
        (json.dumps(HELLO), {"Host": "127.0.0.1.example.test:80"}, 403, "Host header"),
        (json.dumps(HELLO | {"user": "w" * 2**20}), {}, 413, "larger than 1048576 bytes"),
        ('{"tools": ' + "[" * 64 + "]" * 64 + "}", {}, 400, "nested more than 64 deep"),
        ("[" * 100000, {}, 400, "nested more than 64 deep"),
        ('{"temperature": NaN}', {}, 400, "cannot be read"),
        ('{"user": "\\ud800"}', {}, 400, "cannot be read"),
        (b"\xff", {}, 400, "cannot be read"),
        ("[]", {}, 400, "not a JSON object"),
    ],
    ids=range(10),
)
def test_a_bad_body_or_header_is_refused(server, body, headers, status, message):
    headers = {"Content-Type": "application/json"} | headers
    reply = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]", "[::1]:8000"])
def test_every_name_of_loopback_is_taken(server, host):
    assert server.http.get("/v1/models", headers={"Host": host}).status_code == 200


def test_with_a_key_it_answers_any_host_that_has_the_key(tiny):
    with serving(tiny.model, tiny.tokenizer, engines.Sequential(tiny.model), key="secret") as server:
        for call in (server.client.models.list, lambda: chat(server)):
            with pytest.raises(openai.AuthenticationError, match="key is missing or wrong"):
                call()
        assert server.http.get("/v1/models", headers={"Authorization": b"Bearer \xe9"}).status_code == 401
        headers = {"Authorization": "Bearer secret", "Host": "example.test"}
        assert answer(server, extra_headers=headers) == tiny.expected()
    guards.Access(is_open=True).check({"host": "example.test"})
