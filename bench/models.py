"""Time whole models beside float: prefill and decode tokens per second, and peak memory. The weights are random."""

import sys
from collections.abc import Sequence

import transformers
from tqdm.auto import tqdm

from bench import results
from bench.shapes import MODELS
from tritonq.benchmark.models import measure_model
from tritonq.cli.arguments import placement
from tritonq.cli.loading import random_model


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: 7B and 8B; on a CPU, a small one")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--prompt-tokens", type=int, help="default: 1024; on a CPU, 512 shared among the batch")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    on_gpu = device.type == "cuda"
    for name in args.models or (["llama-3-8b", "qwen2.5-7b"] if on_gpu else ["smollm2-135m"]):
        model = random_model(transformers.AutoConfig.for_model(**MODELS[name]), device, dtype)
        prompts = [(batch, args.prompt_tokens or (1024 if on_gpu else max(512 // batch, 1))) for batch in args.batches]
        rows = [{"model": name} | row for row in tqdm(measure_model(model, prompts), name, 4 * len(prompts))]
        frame = results.save("models", rows, args, device, dtype)
        print(frame.loc[:, "model":"peak_mb"].round(2).to_string(index=False))  # type: ignore[misc]
        del model
    return 0


if __name__ == "__main__":
    sys.exit(main())
