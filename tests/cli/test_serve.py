"""The command `tritonq serve`. The tests of its API are in tests/plugins/server."""

import importlib.util
import json
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import openai
import psutil
import pytest
import torch
import transformers

import tritonq
from tests import models
from tests.cli.conftest import write_model
from tests.support import ROOT
from tritonq.cli import main
from tritonq.plugins.server import app, engines, guards


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    """The command sets these for its whole process."""
    monkeypatch.setenv("TRANSFORMERS_SDPA_FORCE_GQA", "0")
    monkeypatch.delenv("TRITONQ_API_KEY", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *args: None)


def test_it_serves_on_loopback_and_lets_an_answer_finish_when_it_is_stopped(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "model", initializer_range=0.2)
    model = tritonq.convert(transformers.AutoModelForCausalLM.from_pretrained(folder), embeddings=True, kv_cache="int8")
    ids = model.generate(torch.tensor([[5, 6]]), max_new_tokens=40)[0, 2:].tolist()
    monkeypatch.setenv("TRITONQ_API_KEY", "secret")
    options = "--port 0 --device cpu --json --kv-cache int8 --served-model-name tiny --max-model-len 42".split()
    command = [sys.executable, "-m", "tritonq", "serve", folder, *options]
    with (
        (log := tmp_path / "log").open("w") as errors,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            started = json.loads(process.stdout.readline() or pytest.fail(log.read_text()))
            (listener,) = psutil.Process(process.pid).net_connections()
            assert started == {"model": "tiny", "url": f"http://127.0.0.1:{listener.laddr.port}/v1"}
            with openai.OpenAI(base_url=started["url"], api_key="secret", max_retries=0, timeout=60) as client:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="none").models.list()
                chunks = client.completions.create(model="tiny", prompt="w5 w6", stream=True)
                process.send_signal(signal.SIGTERM)
                assert "".join(chunk.choices[0].text for chunk in chunks).split() == [f"w{i}" for i in ids if i != 2]
            assert (process.wait(60), process.stdout.read()) == (0, "")
        finally:
            process.kill()
    assert "output head in int8, embeddings in int8, KV cache in int8" in log.read_text()
    assert not any(words in log.read_text() for words in ("Traceback", "leaked", "cannot be batched"))


@pytest.mark.parametrize("kind", ["llama", "falcon"])
def test_it_answers_one_request_at_a_time_if_it_is_told_to_or_has_to(kind, model_folder, monkeypatch, capsys):
    def server(service, access):
        seen.append((type(service.engine), service.name, access, tritonq.backends.select(torch.device("cpu")).name))
        return SimpleNamespace(run=lambda listeners: None)

    seen = []
    monkeypatch.setattr(app, "server", server)
    monkeypatch.setenv("TRITONQ_BACKEND", "cpu")
    models.causal(kind).save_pretrained(model_folder)
    options = ["--port", "0", "--device", "cpu", "--backend", "reference", "--no-api-key"]
    assert main(["serve", model_folder, *options, *(["--sequential"] if kind == "llama" else [])]) == 0
    assert seen == [(engines.Sequential, model_folder, guards.Access(is_open=True), "reference")]
    assert ("cannot be batched, so it answers one request at a time" in capsys.readouterr().err) == (kind == "falcon")


def test_mistakes_are_found_before_the_model_loads(model_folder, tmp_path, capsys, monkeypatch):
    def error(*words):
        assert main(["serve", *words]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    def with_config(config):
        config.save_pretrained(folder := shutil.copytree(model_folder, tmp_path / config.model_type))
        return str(folder)

    monkeypatch.setattr("tritonq.cli.loading.load_model", lambda *args, **source: pytest.fail("it loaded the model"))
    tritonq.save(tritonq.convert(models.llama()), tmp_path / "int8")
    capsys.readouterr()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in error(model_folder, "--port", str(taken.getsockname()[1]))
    monkeypatch.setattr(socket, "create_server", lambda *args, **options: pytest.fail("it listened"))
    assert "exceeds the model's 64" in error(model_folder, "--max-model-len", "70000")
    assert "--exclude is for a float model" in error(str(tmp_path / "int8"), "--exclude", "lm_head")
    assert "is a BertModel, and" in error(with_config(transformers.BertConfig(architectures=["BertModel"])))
    assert "is a Qwen3Model, and" in error(with_config(transformers.Qwen3Config(architectures=["Qwen3Model"])))
    assert "takes a causal language model" in error(with_config(transformers.BartConfig()))
    assert "pass --api-key or set TRITONQ_API_KEY" in error(model_folder, "--host", "0.0.0.0")
    assert "the API key is empty" in error(model_folder, "--api-key", "")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.17.0")
    assert "needs transformers 5.27, not 5.17.0" in error(model_folder)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "uvicorn" else name)
    assert "needs uvicorn: install tritonq's `serve` extra" in error(model_folder)
