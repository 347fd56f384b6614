"""What fusion saves in a Llama block: launches, bytes moved, and the host's time.

Without a GPU the kernels launch into a stub driver, and the float model's ops run on the CPU.
"""

import copy
import functools
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import tritonq
from bench import results
from bench.shapes import MODELS
from tests.tools import stub_driver
from tests.tools.offline import chosen
from tritonq.backends.triton import launch, replay
from tritonq.backends.triton.kernels.attention import attention_kernel
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.benchmark import timing
from tritonq.benchmark.models import weight_bytes
from tritonq.cli.arguments import placement
from tritonq.cli.loading import random_model
from tritonq.nn.weight import flatten

_CPU = torch.device("cpu")

#: The fused model, where a tuning table has chosen to quantize inside each matmul's launch.
_ONE_LAUNCH = "fused, quantizing"
_CONFIGS = {_ONE_LAUNCH: MatmulConfig("quantizing", 16, 64, 64, 4, 3)}


def rivals(sizes: dict[str, Any], dtype: torch.dtype, device: torch.device = _CPU) -> dict[str, Any]:
    model = random_model(transformers.AutoConfig.for_model(**sizes), device, dtype)
    converted = {name: tritonq.convert(copy.deepcopy(model), fuse=name == "fused") for name in ("unfused", "fused")}
    return {"float": model} | converted | {_ONE_LAUNCH: converted["fused"]}


class _Tally(TorchDispatchMode):
    """Each op that is a kernel on a GPU, with the bytes of its operands and results. It computes no matmul."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.moved: list[int] = []
        self._counted = set(block.modules()) - {block, block.self_attn}  # so not attention itself, nor the residuals

    def launch(self, kernel: Any, grid: Any, device: Any, *args: Any, **_: Any) -> None:
        tensors = {id(each): each.nbytes for each in flatten(args) if isinstance(each, Tensor)}
        if kernel is not attention_kernel:
            self.moved.append(sum(tensors.values()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "mm":
            out = args[0].new_zeros(len(args[0]), args[1].shape[1])
        else:
            out = (args[0].clone(), args[0][..., 0].float()) if "attention" in name else func(*args, **kwargs or {})
        running = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        inside = next((each for each in running if isinstance(each, nn.Module)), None) in self._counted
        if inside and not func.is_view and name not in ("empty", "_unsafe_view"):
            self.launch(None, None, None, args, out)
        return out


@torch.no_grad()
def work(name: str, *lengths: int) -> list[dict[str, Any]]:
    """Of the two norms, the seven projections and the gating of one block in bf16, launched as for an H100."""
    sizes, rows = MODELS[name], []
    models = rivals(sizes | {"num_hidden_layers": 1, "vocab_size": 8}, torch.bfloat16)
    rest = 2 * sizes["hidden_size"] * (2 * sizes["vocab_size"] + 1)  # the embeddings, the head and the last norm
    totals = {
        rival: rest + sizes["num_hidden_layers"] * weight_bytes(own.model.layers[0]) for rival, own in models.items()
    }
    for tokens, (rival, model) in ((tokens, pair) for tokens in lengths for pair in models.items()):
        if rival == _ONE_LAUNCH and tokens > 16:
            continue
        tally = _Tally(model.model.layers[0])
        with mock.patch.object(launch, "launch", tally.launch), chosen(_CONFIGS.get(rival)):
            with mock.patch.object(launch, "gpu_of", return_value=KNOWN_GPUS[90]), tritonq.use_backend("triton"), tally:
                model(torch.zeros(1, tokens, dtype=torch.int64), use_cache=False)
        figures = {"launches": len(tally.moved), "bytes_per_token": sum(tally.moved) / tokens}
        rows.append(
            {
                "model": name,
                "tokens": tokens,
                "rival": rival,
                **figures,
                "weight_share": totals[rival] / totals["float"],
            }
        )
    return rows


@torch.no_grad()
def host_times(name: str, device: torch.device, dtype: torch.dtype, folder: Path) -> dict[str, float]:
    """Milliseconds for the next token, in a model as deep as `name` and so narrow that its arithmetic takes no time."""
    models = rivals(MODELS["tiny"] | {"num_hidden_layers": MODELS[name]["num_hidden_layers"]}, dtype, device)
    if device.type == "cpu":
        stub_driver.install(folder)
    ids = torch.zeros(1, 1, dtype=torch.int64, device=device)
    replays: dict[str, dict[Any, Any]] = {rival: {} for rival in models}
    caches = {rival: transformers.DynamicCache() for rival in models}

    def step(rival: str) -> None:
        replay.replays = replays[rival]
        models[rival](ids, past_key_values=caches[rival])

    with tritonq.use_backend("triton"), chosen(None):
        for rival in models:  # this records the launches, and the timed calls replay them
            with chosen(_CONFIGS.get(rival)):
                step(rival)
        times = timing.measure({rival: [functools.partial(step, rival)] for rival in models}, device, rounds=101)
    return {rival: time.median_us / 1e3 for rival, time in times.items()}


def main(argv: Sequence[str] | None = None) -> int:
    args, name = results.parser(__doc__).parse_args(argv), "llama-3-8b"
    device, dtype = placement(args)
    rows = work(name, 1, 4096)
    with tempfile.TemporaryDirectory() as folder:
        times = host_times(name, device, dtype, Path(folder))
    described = {"backend": "triton (counted, and launched into a stub driver)"} if device.type == "cpu" else {}
    rows = [row | {"host_ms": times[row["rival"]] if row["tokens"] == 1 else None} for row in rows]
    frame = results.save("blocks", [row | described for row in rows], args, device, dtype)
    print(frame[list(rows[0])].to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
