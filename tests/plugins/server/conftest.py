"""Servers in threads of the test's process, on loopback, with OpenAI's client."""

import copy
import socket
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import httpx
import openai
import pytest
import torch
import transformers

import tritonq
from tests.cli.conftest import write_model
from tritonq.plugins.server import app, engines, guards
from tritonq.plugins.server.service import Service

CONTEXT = 32768
NAME = "tiny/model"


@contextmanager
def serving(model, tokenizer, engine, **access):
    server = app.server(Service(NAME, model, tokenizer, engine), guards.Access(**access))
    with closing(engine), socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        root = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with httpx.Client(base_url=root, timeout=60, verify=False) as http:  # there are no certificates to load
                client = openai.OpenAI(base_url=f"{root}/v1", api_key="none", max_retries=0, timeout=60)
                with client:
                    yield SimpleNamespace(client=client, http=http, engine=engine)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    folder = write_model(tmp_path_factory.mktemp("server"), max_position_embeddings=CONTEXT, initializer_range=0.2)
    model = tritonq.convert(transformers.AutoModelForCausalLM.from_pretrained(folder), embeddings=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def expected(prompt="w5 w6", tokens=8, **options):
        ids = tokenizer(f"w1 {prompt}", return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=tokens, do_sample=False, **options)[0, ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    return SimpleNamespace(model=model, tokenizer=tokenizer, expected=expected)


@pytest.fixture(scope="package")
def server(tiny):
    """It has a model of its own: transformers changes a model's config during a call, so threads cannot share one."""
    model = copy.deepcopy(tiny.model)
    with serving(model, tiny.tokenizer, engines.Batching(model, cache_tokens=CONTEXT)) as running:
        yield running


def chat(server, prompt="w5 w6", **options):
    options = {"model": NAME, "max_tokens": 8, "messages": [{"role": "user", "content": prompt}]} | options
    return server.client.chat.completions.create(**options)


def answer(server, prompt="w5 w6", **options):
    reply = chat(server, prompt, **options)
    if options.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content
