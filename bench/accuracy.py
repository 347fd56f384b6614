"""KL divergence from the float model for each recipe, on the first 8 windows of 512 tokens of a text."""

import copy
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tritonq
from bench import results
from tritonq.benchmark.accuracy import compare
from tritonq.cli import arguments, loading
from tritonq.cli.text import read_windows

MODELS = [arguments.DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"]

#: The layers that follow a norm, which are all that the original SmoothQuant can smooth.
_AFTER_A_NORM = {"llama": ["*.[qkv]_proj", "*.gate_proj", "*.up_proj"], "gpt2": ["*.c_attn", "*.c_fc"]}


def recipes(data: list[Tensor], model_type: str) -> dict[str, list[dict[str, Any]]]:
    """The calls to `convert` that make each. SmoothQuant's strength is the one that it publishes for Llama."""
    plain: dict[str, Any] = {"rotate": False}
    calibrated: dict[str, Any] = {"calibration": data}
    smoothquant = [plain | calibrated | {"alpha": 0.85, "include": _AFTER_A_NORM.get(model_type)}, plain]
    return {
        "plain W8A8": [plain],
        **({"original SmoothQuant": smoothquant} if model_type in _AFTER_A_NORM else {}),
        "no data": [{}],
        "self": [{"calibration": "self"}],
        "calibrated, alpha 0.5": [calibrated | {"alpha": 0.5}],
        "calibrated": [calibrated],
        "static": [calibrated | {"activations": "static"}],
    }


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
            model = copy.deepcopy(original)
            for options in calls:
                tritonq.convert(model, **options)
            layers = tritonq.report(model).to_frame().query("status == 'int8'")
            size = {"int8_layers": len(layers), "share_of_bf16_bytes": layers.bytes.sum() / (2 * layers.weights.sum())}
            rows.append({"model": name, "recipe": recipe} | compare(model, floats, text) | size)
        print(results.save("accuracy", rows, args, device, dtype)[list(rows[0])].to_string(index=False), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
