"""Time ResNet-50 and a sentence embedder, eagerly and with every layer in int8, beside fp32 and bf16."""

import copy
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

import tritonq
from bench import results
from tritonq.benchmark import timing
from tritonq.benchmark.checking import checked_sqnr
from tritonq.cli.arguments import placement
from tritonq.core.config import dtype_name

#: The shapes of each model's inputs: images, or token ids.
INPUTS: dict[str, list[tuple[int, ...]]] = {
    "microsoft/resnet-50": [(1, 3, 224, 224), (16, 3, 224, 224)],
    "sentence-transformers/all-MiniLM-L6-v2": [(32, 128)],
}


@torch.no_grad()
def measure(model: Any, shape: tuple[int, ...], rounds: int) -> Iterator[dict[str, Any]]:
    """Float and int8 each run from both dtypes, and images in both layouts. A speed-up is over the fastest float."""
    is_image, generator = len(shape) == 4, torch.Generator().manual_seed(0)
    x = (
        torch.randn(shape, generator=generator)
        if is_image
        else torch.randint(model.config.vocab_size, shape, generator=generator)
    )
    expected, calls = model(x := x.to(model.device)).last_hidden_state, {}
    for dtype in (torch.float32, torch.bfloat16):
        for layout in (torch.contiguous_format, torch.channels_last)[: 1 + is_image]:
            own, floats = (
                x.to(dtype, memory_format=layout) if is_image else x,
                copy.deepcopy(model).to(dtype, memory_format=layout),
            )
            for rival, module in (("float", floats), ("tritonq", tritonq.convert(copy.deepcopy(floats), include="*"))):
                checked_sqnr(rival, module(own).last_hidden_state, expected, at_least=5)
                calls[rival, dtype_name(dtype), layout == torch.channels_last] = [functools.partial(module, own)]
    times = timing.measure(calls, model.device, rounds=rounds)  # type: ignore[arg-type]
    baseline = min(time.median_us for (rival, *_), time in times.items() if rival == "float")
    for (rival, dtype_label, channels_last), time in times.items():
        setting = {
            "input": "x".join(map(str, shape)),
            "rival": rival,
            "dtype": dtype_label,
            "channels_last": channels_last,
        }
        yield setting | time._asdict() | {"speedup": baseline / time.median_us}


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    for name, shapes in INPUTS.items():
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).to(device)
        rows = [{"model": name} | row for shape in shapes for row in measure(model, shape, args.rounds)]
        print(results.save("encoders", rows, args, device, dtype)[list(rows[0])].round(2).to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
