"""`tritonq serve` in a process of its own, on loopback, with OpenAI's client."""

import importlib.util
import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import psutil
import pytest
import torch
import transformers

import tritonq
from tests.cli.conftest import write_model
from tests.support import ROOT
from tritonq.cli import main, parser

CONTEXT = 65536


@contextmanager
def serving(name, log, *options):
    command = [sys.executable, "-m", "tritonq", "serve", name, "--port", "0", "--device", "cpu", "--json", *options]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line, log.read_text()
            url = json.loads(line)["url"]
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) as client:
                yield SimpleNamespace(name=name, process=process, url=url, client=client, log=log)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A float model, and its checkpoint as `serve` would convert it."""
    torch.manual_seed(0)
    home = tmp_path_factory.mktemp("serve")
    source = write_model(home / "float", max_position_embeddings=CONTEXT, initializer_range=0.2)
    model = tritonq.convert(transformers.AutoModelForCausalLM.from_pretrained(source), embeddings=True)
    tritonq.save(model, home / "int8")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(source)).save_pretrained(home / "int8")

    def expected(prompt, tokens):
        ids = tokenizer(f"w1 {prompt}", return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=tokens, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    return SimpleNamespace(home=home, float=source, int8=str(home / "int8"), expected=expected)


@pytest.fixture(scope="module")
def server(folders):
    with serving(folders.float, folders.home / "log", "--cache-tokens", str(CONTEXT)) as running:
        yield running


def chat(server, prompt="w5 w6", **options):
    options = {"model": server.name, "max_tokens": 8} | options
    return server.client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)


def answer(server, prompt="w5 w6", **options):
    reply = chat(server, prompt, **options)
    if options.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def refusal(server, prompt="w5 w6", **options):
    with pytest.raises(openai.BadRequestError) as caught:
        answer(server, prompt, **options)
    return caught.value.response.json()["detail"]


def children(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def is_idle(server):
    return all(child.cpu_percent(0.25) == 0 for child in children(server))


@pytest.mark.parametrize("stream", [False, True])
def test_it_answers_as_the_int8_model_does(server, folders, stream):
    assert answer(server, stream=stream) == folders.expected("w5 w6", 8)
    assert "output head in int8, embeddings in int8" in server.log.read_text()


def test_sixteen_requests_at_once_each_get_their_own_answer(server, folders):
    requests = [(" ".join(f"w{3 + 5 * i + j}" for j in range(1 + i % 7)), 4 + i % 5, i % 2 == 0) for i in range(16)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda own: answer(server, own[0], max_tokens=own[1], stream=own[2]), requests))
    assert answers == [folders.expected(prompt, tokens) for prompt, tokens, _ in requests]
    assert len(set(answers)) == 16


def test_a_short_request_does_not_wait_for_a_long_one(server, folders):
    with chat(server, max_tokens=CONTEXT - 9, stream=True) as stream:
        assert any(chunk.choices[0].delta.content for chunk in stream)
        assert answer(server, "w9") == folders.expected("w9", 8)


def test_a_client_that_hangs_up_frees_the_model(server, folders):
    """The whole answer would take many minutes."""
    with chat(server, max_tokens=CONTEXT - 9, stream=True) as stream:
        assert any(chunk.choices[0].delta.content for chunk in stream)
        assert not is_idle(server)
    assert any(is_idle(server) for _ in range(60))
    assert answer(server) == folders.expected("w5 w6", 8)


def test_each_request_has_its_own_temperature_and_top_p(server, folders):
    greedy = folders.expected("w5 w6", 8)
    assert len({greedy, *(answer(server, temperature=2) for _ in range(3))}) == 4
    assert answer(server, temperature=2, top_p=0) == answer(server, temperature=0, frequency_penalty=0) == greedy


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "w5 " * CONTEXT}, f"has {CONTEXT + 1} tokens, but the model takes at most {CONTEXT}"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"top_p": 2}, "top_p from 0 to 1"),
        ({"max_tokens": 0}, "max_tokens 1 or more"),
        ({"stop": ["w7"]}, "cannot apply `stop`"),
        ({"frequency_penalty": 0.5}, "cannot apply `frequency_penalty`"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_request_is_refused_and_harms_no_other(server, folders, options, message, stream):
    assert message in refusal(server, stream=stream, **options)
    assert answer(server) == folders.expected("w5 w6", 8)


def test_it_serves_one_model_on_loopback(server, folders):
    assert [model.id for model in server.client.models.list()] == [folders.float]
    assert "pinned to" in refusal(server, model=folders.int8)
    listening = [own for own in psutil.Process(server.process.pid).net_connections() if own.status == "LISTEN"]
    assert [f"http://{own.laddr.ip}:{own.laddr.port}/v1" for own in listening] == [server.url]
    assert server.url.startswith("http://127.0.0.1:")
    assert parser().parse_args(["serve", "model", "--host", "0.0.0.0"]).host == "0.0.0.0"


def test_a_checkpoint_one_request_at_a_time_and_a_clean_stop(folders, tmp_path):
    options = "--sequential", "--max-model-len", "12", "--backend", "reference"
    with serving(folders.int8, tmp_path / "log", *options) as server:
        assert answer(server, stream=True) == folders.expected("w5 w6", 8)
        assert answer(server, temperature=2) != answer(server, temperature=2)
        assert answer(server, logit_bias={"7": 100}).split() == ["w7"] * 8
        cut = chat(server, max_tokens=100)
        assert (cut.usage.total_tokens, cut.choices[0].finish_reason) == (12, "length")
        started = children(server)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert server.process.stdout.read() == ""
        assert psutil.wait_procs(started, timeout=30)[1] == []
    assert "back end: reference" in (log := server.log.read_text())
    assert not any(word in log for word in ("Traceback", "leaked"))


def test_mistakes_are_found_before_the_model_loads(folders, capsys, monkeypatch):
    def error(*words):
        assert main(["serve", *words]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in error(folders.float, "--port", str(taken.getsockname()[1]))
    assert "exceeds the model's 65536" in error(folders.float, "--max-model-len", "70000")
    assert "--exclude is for a float model" in error(folders.int8, "--exclude", "lm_head")
    transformers.MambaConfig().save_pretrained(mamba := shutil.copytree(folders.float, folders.home / "mamba"))
    assert "cannot batch a mamba model" in error(str(mamba))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.17.0")
    assert "needs transformers 5.27, not 5.17.0" in error(folders.float)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "uvicorn" else name)
    assert "needs uvicorn: install tritonq's `serve` extra" in error(folders.float)


def test_tokens_are_drawn_by_their_probabilities():
    from tritonq.plugins.server import _draw

    torch.manual_seed(0)
    probabilities = torch.tensor([[0, 0.1, 0, 0.6, 0.3, 0], [1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1]])
    shares = torch.nn.functional.one_hot(_draw(probabilities, 20000), 6).float().mean(dim=1)
    torch.testing.assert_close(shares, probabilities, atol=0.015, rtol=0)
    assert not shares[probabilities == 0].any()
    with pytest.raises(RuntimeError, match="nan"):
        _draw(probabilities * torch.nan, 1)
