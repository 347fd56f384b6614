"""`vllm serve`, the piecewise compile, LoRA and two ranks."""

import copy
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import torch

from tests.support import sqnr
from tests.vllm_plugin.checkpoints import check_close, clear_cases, converted, float_model, int8_bytes, logits_of, saved
from tests.vllm_plugin.engine import NEW_TOKENS, PIECEWISE, engine, generate, server


def test_a_compiled_server_answers_several_clients_with_our_tokens(tmp_path, monkeypatch):
    def ask(prompt):
        options = {"temperature": 0, "max_tokens": NEW_TOKENS, "extra_body": {"ignore_eos": True}}
        text = client.completions.create(model="int8", prompt=" ".join(f"w{token}" for token in prompt), **options)
        return [int(word.removeprefix("w")) for word in text.choices[0].text.split()]

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model = converted(float_model(tie_word_embeddings=True), embeddings=True)
    prompts, answers = clear_cases(model, 8)
    arguments = ["--served-model-name=int8", f"--compilation-config={json.dumps(PIECEWISE)}"]
    arguments += ["--max-num-batched-tokens=16"]  # so that pieces of prompts share a step with other answers
    with server(saved(model, tmp_path / "int8"), tmp_path / "log", *arguments) as client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, prompts)) == answers
    (graph,) = (tmp_path / "cache").rglob("computation_graph.py")
    assert "torch.ops.tritonq." in graph.read_text()
    assert "submod_4" in graph.read_text()  # it is cut before and after each of the two layers' attention


def test_a_compiled_model_comes_back_from_the_cache_and_takes_new_weights(tmp_path, monkeypatch):
    from vllm.compilation.counter import compilation_counter

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    first, second = (converted(float_model("qwen3", intermediate_size=512), embeddings=True) for _ in range(2))
    (prompts, answers), (later_prompts, later_answers) = clear_cases(first), clear_cases(second)
    folder = saved(first, tmp_path / "first")
    with engine(folder, enforce_eager=False, compilation_config=PIECEWISE) as llm:
        assert generate(llm, prompts)[0] == answers
    torch.compiler.reset()
    from_the_cache = compilation_counter.expect(num_aot_artifacts_loaded=1, num_aot_compiles=0)
    with from_the_cache, engine(folder, enforce_eager=False, compilation_config=PIECEWISE) as llm:
        assert generate(llm, prompts)[0] == answers
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(saved(second, tmp_path / "second"))})
        assert generate(llm, later_prompts)[0] == later_answers


def test_the_cache_tells_apart_two_recipes_in_one_folder(tmp_path):
    """The rotation is a constant of the compiled graph."""
    from vllm.config.utils import hash_config

    keys = []
    for rotate in (False, True, True):
        torch.manual_seed(0)
        with engine(saved(converted(float_model("qwen3"), rotate=rotate), tmp_path)) as llm:
            keys.append(hash_config(llm.llm_engine.vllm_config.model_config))
    assert keys[0] != keys[1] == keys[2]


def test_requests_with_and_without_an_adapter_get_our_tokens(tmp_path):
    from vllm.lora.request import LoRARequest

    model = converted(float_model("qwen3"))
    folder, (plain_prompts, plain_answers) = saved(model, tmp_path / "int8"), clear_cases(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    prompts, answers = clear_cases(model)
    adapters = [LoRARequest("adapter", 1, str(tmp_path / "adapter"))] * len(prompts) + [None] * len(plain_prompts)
    with engine(folder, enable_lora=True) as llm:
        assert generate(llm, prompts + plain_prompts, lora_request=adapters)[0] == answers + plain_answers
        assert generate(llm, prompts)[0] != answers
        llm.collective_rpc("reload_weights")
        assert generate(llm, prompts + plain_prompts, lora_request=adapters)[0] == answers + plain_answers


def test_two_ranks(tmp_path):
    """With 200 or 768 inner channels, or 3 heads to a rank, the ranks part inside a rotation block."""
    cases = {
        "whole blocks": ({"intermediate_size": 512}, {}),
        "split wide blocks": ({"intermediate_size": 768}, {}),
        "split blocks": ({"num_attention_heads": 6, "hidden_size": 192}, {}),
        "one key head": ({"kind": "qwen3", "num_key_value_heads": 1}, {}),
        "tied embeddings": ({"kind": "qwen3", "tie_word_embeddings": True}, {"embeddings": True}),
        "static": ({"intermediate_size": 512}, {"activations": "static"}),
        "joined on disk": ({"kind": "phi3"}, {}),
        "reordered": ({"kind": "bloom"}, {}),
    }
    pairs = {}
    for name, (sizes, recipe) in cases.items():
        pairs[name] = (original := float_model(**sizes)), converted(copy.deepcopy(original), **recipe)
        saved(pairs[name][1], tmp_path / name)
    command = [sys.executable, "-m", "tests.vllm_plugin.rank", tmp_path]
    with subprocess.Popen(command, env=os.environ | {"RANK": "1", "LOCAL_RANK": "1"}) as other:
        try:
            subprocess.run(command, env=os.environ | {"RANK": "0", "LOCAL_RANK": "0"}, check=True, timeout=900)
            assert other.wait(120) == 0
        finally:
            other.kill()
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for name, (original, model) in pairs.items():
        answers, logits, size = first[name]
        # Each rank scales its own part of a token, so the result is as close to float as ours, but not equal to it.
        exact = logits_of(original, answers)
        assert sqnr(logits, exact) > sqnr(logits_of(model, answers), exact) - 1.5, name
        assert max(size, second[name][2]) < 0.75 * int8_bytes(model.state_dict().values()), name
    answers, logits, _ = first["static"]
    check_close(logits, logits_of(pairs["static"][1], answers))
