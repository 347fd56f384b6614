"""Time whole models through `generate`, eagerly and with every layer in int8, beside float and the peers.

A model is a hub name or a folder, or the name of some sizes in `shapes.py`, which get random weights and no peers.
"""

import contextlib
import copy
import itertools
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import tritonq
from bench import engines, results
from bench.shapes import MODELS
from tritonq.benchmark.models import weight_bytes
from tritonq.benchmark.provenance import version_of
from tritonq.cli.arguments import placement
from tritonq.cli.loading import load_model, random_model
from tritonq.core.config import dtype_name

SMOLLM2 = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]

_NEW_TOKENS = 33
_TEXT = "One, two, three, four, five, six, seven, eight, nine, ten. "  # what comes next is never in doubt
_PACKAGES = {"CTranslate2": "ctranslate2", "llama.cpp": "llama-cpp-python"}
_first_tokens = itertools.cycle(range(20, 90))

INT8_CACHE = "tritonq, int8 cache"


def prompts(name: str, batch: int, tokens: int) -> torch.Tensor:
    if name in MODELS:
        return torch.randint(MODELS[name]["vocab_size"], (batch, tokens), generator=torch.Generator().manual_seed(0))
    ids = transformers.AutoTokenizer.from_pretrained(name)(_TEXT * (tokens // 8 + batch)).input_ids
    return torch.tensor([ids[start : start + tokens] for start in range(batch)])


def measure(
    rivals: dict[str, engines.Engine], ids: torch.Tensor, rounds: int, floats: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """The rivals take turns. A row's speed-up is over the faster of the `floats`, if there are any."""
    runs = []
    for _ in range(rounds):
        ids[:, 0] = next(_first_tokens)  # or a cache of prefixes would answer
        runs.append({name: engine(ids, _NEW_TOKENS) for name, engine in rivals.items()})
    for phase, tokens, start, end in (("prefill", ids.numel(), 0, 1), ("decode", len(ids) * (_NEW_TOKENS - 1), 1, -1)):
        rates = {name: [tokens / (run[name].times[end] - run[name].times[start]) for run in runs] for name in rivals}
        baseline = max((statistics.median(rates[name]) for name in floats), default=math.nan)
        for name, own in rates.items():
            firsts = zip(runs[0][name].first_tokens, runs[0][[*floats, "tritonq"][0]].first_tokens, strict=True)
            yield {
                **{"batch": len(ids), "prompt_tokens": ids.shape[1], "phase": phase, "rival": name},
                **{"tokens_per_second": statistics.median(own), "slowest": min(own), "fastest": max(own)},
                "speedup": statistics.median(own) / baseline,
                "same_first_token": statistics.mean(ours == theirs for ours, theirs in firsts),
            }


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.set_defaults(dtype="bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else None)
    parser.add_argument("--models", nargs="+", help="default: llama-3-8b and qwen2.5-7b; on a CPU, the three SmolLM2s")
    parser.add_argument("--cases", nargs="+", default=["1x512", "1x16", "1x4096", "8x64"], metavar="BATCHxTOKENS")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", nargs="+", default=[], metavar="RIVAL", help="such as float32 or CTranslate2")
    parser.add_argument("--openvino", type=Path, metavar="ENVIRONMENT", help="the folder of one with OpenVINO GenAI")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    for name in args.models or (SMOLLM2 if device.type == "cpu" else ["llama-3-8b", "qwen2.5-7b"]):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack, torch.no_grad():
            rows = list(_rows(name, device, dtype, args, Path(folder), stack))
        frame = results.save("models", rows, args, device, dtype)
        print(frame.loc[:, "model":"same_first_token"].round(2).to_string(index=False))  # type: ignore[misc]
    return 0


def _rows(
    name: str, device: torch.device, dtype: torch.dtype, args: Any, folder: Path, stack: contextlib.ExitStack
) -> Iterator[dict[str, Any]]:
    config = transformers.AutoConfig.for_model(**MODELS[name]) if name in MODELS else None
    model = load_model(name, device, dtype) if config is None else random_model(config, device, dtype)
    peers = engines.installed_peers() if config is None and device.type == "cpu" else {}
    rivals = {peer: make(name, model, folder) for peer, make in peers.items() if peer not in args.without}
    versions = {peer: version_of(package) for peer, package in _PACKAGES.items() if peer in rivals}
    if args.openvino is not None:
        rivals["OpenVINO"], versions["OpenVINO"] = stack.enter_context(engines.in_openvino(name, args.openvino, folder))
    models = {"tritonq": tritonq.convert(copy.deepcopy(model), embeddings=True)}
    if INT8_CACHE not in args.without:
        models[INT8_CACHE] = tritonq.convert(copy.deepcopy(models["tritonq"]), kv_cache="int8")
    dtypes = dict.fromkeys([dtype, torch.float32, torch.bfloat16] if device.type == "cpu" else [dtype])
    floats = [dtype_name(own) for own in dtypes if dtype_name(own) not in args.without]
    models |= {
        own: model if own == dtype_name(dtype) else copy.deepcopy(model).to(getattr(torch, own)) for own in floats
    }
    rivals |= {rival: engines.in_transformers(own) for rival, own in models.items()}
    for engine in rivals.values():  # it warms up, and reads its weights
        engine(prompts(name, 1, 16), 4)
    for case in args.cases:
        rows = list(measure(rivals, prompts(name, *map(int, case.split("x"))), args.rounds, floats))
        for row in rows:
            rival = row["rival"]
            size = weight_bytes(models[rival]) / 1e6 if rival in models else None
            yield {"model": name, **row, "weight_mb": size, "version": versions.get(rival, version_of("transformers"))}
        for rival in list(floats):  # a float dtype that loses both phases is not worth the time of the other cases
            if all(row["speedup"] < 1 for row in rows if row["rival"] == rival):
                floats.remove(rival)
                del rivals[rival]


if __name__ == "__main__":
    sys.exit(main())
