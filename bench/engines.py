"""Ways to generate greedily from one Llama-style model: transformers, CTranslate2, llama.cpp and OpenVINO GenAI.

Each is a function of prompts [batch, tokens] and a number of new tokens. It times each step.
"""

import contextlib
import importlib.util
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonq.benchmark.generation import timed_generate
from tritonq.core.config import round_up


class Run(NamedTuple):
    times: list[float]  # the start, then the arrival of each step's tokens
    first_tokens: list[int]  # of each sequence


Engine = Callable[[Tensor, int], Run]


def in_transformers(model: Any) -> Engine:
    def run(ids: Tensor, count: int) -> Run:
        tokens, times = timed_generate(model, ids, count)
        return Run(times, tokens[:, 0].tolist())

    return run


def in_ctranslate2(name: str, model: Any, folder: Path) -> Engine:
    """With its int8 weights and activations."""
    import ctranslate2
    import transformers

    path = ctranslate2.converters.TransformersConverter(name).convert(str(folder / "ctranslate2"), quantization="int8")
    generator = ctranslate2.Generator(path, compute_type="int8", intra_threads=torch.get_num_threads())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def run(ids: Tensor, count: int) -> Run:
        prompts, arrivals = [tokenizer.convert_ids_to_tokens(row) for row in ids.tolist()], {-1: time.perf_counter()}
        results = generator.generate_batch(
            prompts,
            max_length=count,
            min_length=count,
            include_prompt_in_result=False,
            callback=lambda token: arrivals.update({token.step: time.perf_counter()}),
        )
        return Run(list(arrivals.values()), [result.sequences_ids[0][0] for result in results])

    return run


def in_llama_cpp(name: str, model: Any, folder: Path) -> Engine:
    """With Q8_0 weights, through its C interface, so that no Python sampler slows it."""
    import llama_cpp as llama

    _write_gguf(model, folder / "model.gguf")
    llama.llama_backend_init()
    llama._logger.set_verbose(False)
    loaded = llama.llama_model_load_from_file(bytes(folder / "model.gguf"), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_threads = options.n_threads_batch = torch.get_num_threads()

    def run(ids: Tensor, count: int) -> Run:
        sequences, length = ids.shape
        options.n_seq_max, options.n_ctx, options.n_batch = (
            sequences,
            sequences * round_up(length + count, 256),
            ids.numel(),
        )
        context, batch = llama.llama_init_from_model(loaded, options), llama.llama_batch_init(ids.numel(), 0, 1)
        times, steps, start = [time.perf_counter()], [ids.tolist()], 0
        for _ in range(count):
            width, batch.n_tokens = len(steps[-1][0]), 0
            for sequence, row in enumerate(steps[-1]):
                for offset, token in enumerate(row):
                    at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                    batch.token[at], batch.pos[at], batch.logits[at] = token, start + offset, offset == width - 1
                    batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            if failure := llama.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode answered {failure}")
            logits = (llama.llama_get_logits_ith(context, (i + 1) * width - 1) for i in range(sequences))
            steps.append([[int(np.ctypeslib.as_array(own, (model.config.vocab_size,)).argmax())] for own in logits])
            start += width
            times.append(time.perf_counter())
        llama.llama_batch_free(batch)
        llama.llama_free(context)
        return Run(times, [row[0] for row in steps[1]])

    return run


@contextlib.contextmanager
def in_openvino(name: str, environment: Path, folder: Path) -> Iterator[tuple[Engine, str]]:
    """With int8 weights and its default 8-bit cache; and its version. Its exporter needs an environment of its own."""
    task = ["--task", "text-generation-with-past", "--weight-format", "int8"]
    export = [environment / "bin" / "optimum-cli", "export", "openvino", "-m", name, *task, folder / "openvino"]
    subprocess.run(list(map(str, export)), check=True, stdout=subprocess.DEVNULL)
    script = Path(__file__).with_name("openvino_worker.py")
    command = [environment / "bin" / "python", "-I", script, folder / "openvino", torch.get_num_threads()]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        assert worker.stdout is not None
        answers = map(json.loads, worker.stdout)

        def run(ids: Tensor, count: int) -> Run:
            print(json.dumps([ids.tolist(), count]), file=worker.stdin, flush=True)
            return Run(*next(answers))

        yield run, next(answers)


def _write_gguf(model: Any, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    if config.model_type != "llama":
        raise ValueError(f"only a Llama can be written for llama.cpp, not a {config.model_type}")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names, kind = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, parameter in model.named_parameters():
        weight, own = parameter.detach().float(), names.get_name(name, try_suffixes=(".weight",))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it turns adjacent channels, not a head's two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.dim() == 1:
            writer.add_tensor(own, weight.numpy())
        else:
            writer.add_tensor(own, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def installed_peers() -> dict[str, Callable[[str, Any, Path], Engine]]:
    peers = {"CTranslate2": (in_ctranslate2, ["ctranslate2"]), "llama.cpp": (in_llama_cpp, ["llama_cpp", "gguf"])}
    return {name: make for name, (make, needs) in peers.items() if all(map(importlib.util.find_spec, needs))}
