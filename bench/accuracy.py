"""KL divergence from the float model for each recipe, on the first 8 windows of 512 tokens of a text."""

import functools
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tritonq
from bench import results
from tritonq.benchmark.accuracy import compare
from tritonq.calibration.text import read_windows
from tritonq.cli import arguments, loading
from tritonq.introspect.copies import sharing_tensors

MODELS = [
    arguments.DEFAULT_MODEL,
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")),
    "openai-community/gpt2",
]

#: The layers that follow a norm, which are all that the original SmoothQuant can smooth.
_AFTER_A_NORM = {"llama": ["*.[qkv]_proj", "*.gate_proj", "*.up_proj"], "gpt2": ["*.c_attn", "*.c_fc"]}


def recipes(data: list[Tensor], model_type: str) -> dict[str, list[dict[str, Any]]]:
    """The calls to `convert` that make each. SmoothQuant's strength is the one that it publishes for Llama.

    torchao converts only nn.Linear, of which GPT-2's blocks have none.
    """
    plain: dict[str, Any] = {"rotate": False}
    calibrated: dict[str, Any] = {"calibration": data}
    smoothquant = [plain | calibrated | {"alpha": 0.85, "include": _AFTER_A_NORM.get(model_type)}, plain]
    return {
        "plain W8A8": [plain],
        **({"torchao": []} if importlib.util.find_spec("torchao") and model_type != "gpt2" else {}),
        **({"original SmoothQuant": smoothquant} if model_type in _AFTER_A_NORM else {}),
        "rotation alone": [{"smooth": False}],
        "no data": [{}],
        "no data, int8 head and embeddings": [{"embeddings": True}],
        "no data, int8 cache": [{"kv_cache": "int8"}],
        "self": [{"calibration": "self"}],
        "calibrated": [calibrated],
        "static": [calibrated | {"activations": "static"}],
    }


def _with_torchao(model: Any) -> Any:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(model.base_model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return model


def _share_of_bf16_bytes(model: Any, original: Any) -> float:
    """Of the whole model, with what stays float counted as bf16."""
    codes = tritonq.report(model).to_frame().query("status == 'int8'").bytes.sum()
    return (codes + 2 * sum(map(Tensor.numel, model.parameters()))) / (2 * original.num_parameters())


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("text", type=Path, help="text to score: WikiText-2's raw test split")
    parser.add_argument("calibration", type=Path, help="text to calibrate on: its validation split")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--recipes", nargs="+", choices=recipes([], "llama"), help="default: all")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.set_defaults(dtype="float32")
    args = parser.parse_args(argv)
    device, dtype = arguments.placement(args)
    for name in args.models:
        original, tokenizer = loading.load_model(name, device, dtype), loading.load_tokenizer(name)
        text, data = (
            read_windows(tokenizer, path, args.windows, args.length) for path in (args.text, args.calibration)
        )
        text = [window.to(device) for window in text]
        if (tokens := min(torch.cat(text, 1).numel(), torch.cat(data, 1).numel())) < args.windows * args.length:
            sys.exit(f"a file has only {tokens} tokens, too few for {args.windows} windows of {args.length}")
        rows = []
        # Tensors hash by identity, so the float model runs once on each window.
        floats = torch.no_grad()(functools.cache(functools.partial(original, use_cache=False)))
        for recipe, calls in recipes(data, original.config.model_type).items():
            if args.recipes and recipe not in args.recipes:
                continue
            model = sharing_tensors(original) if calls else _with_torchao(sharing_tensors(original))
            for options in calls:
                tritonq.convert(model, **options)
            size = {"share_of_bf16_bytes": _share_of_bf16_bytes(model, original) if calls else None}
            rows.append({"model": name, "recipe": recipe} | compare(model, floats, text) | size)
            print(rows[-1], flush=True)
        results.save("accuracy", rows, args, device, dtype)
    return 0


if __name__ == "__main__":
    sys.exit(main())
