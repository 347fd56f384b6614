"""Compile the launches of well-known models for real GPUs, and check the code. It needs no GPU and times nothing."""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd
import torch
import triton
from tqdm.auto import tqdm

from bench.offline import Compiled, compile_launches
from bench.shapes import distinct_shapes
from tritonq import use_backend
from tritonq.config import Epilogue
from tritonq.kernels.launch import TRITON
from tritonq.kernels.matmul import matmul
from tritonq.ops.experts import experts
from tritonq.ops.linear import linear
from tritonq.tuning import rules
from tritonq.tuning.configs import DECODE_ROWS, MatmulConfig
from tritonq.tuning.gpu import KNOWN_GPUS, REGISTER_FILE, Gpu

ROWS = (1, 16, 128, 4096)


class Case(NamedTuple):
    label: str
    m: int
    n: int
    k: int
    call: Callable[[], object]


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def layer_case(m: int, n: int, k: int, smoothed: bool) -> Case:
    """The launches of a converted bf16 layer, by the path that its forward takes."""

    def call() -> None:
        x, weight = _empty(m, k, dtype=torch.bfloat16), _empty(n, k, dtype=torch.int8)
        with use_backend("triton"):
            linear(x, weight, _empty(n), None, _empty(k) if smoothed else None, True, torch.bfloat16)

    return Case("smoothed layer" if smoothed else "layer", m, n, k, call)


def matmul_case(gpu: Gpu, m: int, n: int, k: int, persistent: bool = False, heavy: bool = False) -> Case:
    """A matmul alone. The heavy epilogue has every step, so it needs the most registers."""

    def call() -> None:
        epilogue = Epilogue(torch.bfloat16, _empty(m), _empty(n))
        if heavy:
            integers = functools.partial(_empty, dtype=torch.int32)
            zero_points = (integers(m), integers(n), integers(n), integers(m))
            epilogue = Epilogue(
                torch.int8, _empty(m), _empty(n), _empty(n), *zero_points, _empty(1), integers(1), "gelu"
            )
        config = _persistent(gpu, m, n, k) if persistent else None
        matmul(_empty(m, k, dtype=torch.int8), _empty(n, k, dtype=torch.int8), epilogue, config)

    return Case("full epilogue" if heavy else "matmul", m, n, k, call)


def experts_case(tokens: int, top_k: int, count: int, n: int, k: int, down: bool) -> Case:
    """A projection of a mixture of experts. The down projection has a row, and a multiplier, for each slot."""

    def call() -> None:
        x = _empty(tokens * top_k if down else tokens, k, dtype=torch.bfloat16)
        weight, index = _empty(count, n, k, dtype=torch.int8), _empty(tokens * top_k, dtype=torch.int64)
        with use_backend("triton"):
            experts(x, weight, _empty(count, n), None, _empty(count, k) if down else None, index, True, torch.bfloat16)

    return Case(f"{count} experts", tokens * top_k // count, n, k, call)


def _persistent(gpu: Gpu, m: int, n: int, k: int) -> MatmulConfig | None:
    """The rule's tile on the persistent kernel, which only the tuner chooses. Large problems get the largest tile."""
    config = rules.matmul_config(gpu, m, n, k)._replace(variant="persistent", block_k=128, num_stages=4)
    if m >= 4096:
        config = config._replace(block_m=128, block_n=256, num_warps=8)
    return rules.deepest_pipeline(config, gpu, gpu.shared_memory)


def cases(gpu: Gpu) -> Iterator[Case]:
    for m in ROWS:
        for n, k in distinct_shapes("llama-3-8b"):
            yield layer_case(m, n, k, smoothed=False)
            if n == 4096:  # the multiplier changes only the quantize launch, which N does not
                yield layer_case(m, n, k, smoothed=True)
            if gpu.has_tma and m > DECODE_ROWS:
                yield matmul_case(gpu, m, n, k, persistent=True)
    for tokens in (1, 32, 4096):  # Mixtral-8x7B and Qwen3-30B-A3B
        for top_k, count, hidden, mlp in ((2, 8, 4096, 14336), (8, 128, 2048, 768)):
            yield experts_case(tokens, top_k, count, 2 * mlp, hidden, down=False)
            yield experts_case(tokens, top_k, count, hidden, mlp, down=True)
    for m in (16, 64, 4096):
        yield matmul_case(gpu, m, 4096, 4096, heavy=True)
    yield matmul_case(gpu, 16, 256, 32768)  # so few tiles that K is split
    yield layer_case(4096, 4100, 4095, smoothed=False)  # padding must save the async loads of a ragged K


def tensor_core(launch: Compiled) -> str:
    patterns = {
        "tcgen05": r"tcgen05\.mma\S*kind::i8",
        "wgmma": r"wgmma\.mma\S*\.s8\.s8",
        "mma": r"mma\.sync\S*\.s8\.s8",
    }
    return next((name for name, pattern in patterns.items() if re.search(pattern, launch.ptx)), "")


def loads(launch: Compiled) -> str:
    """The best kind of global load in the kernel."""
    patterns = {"tma": r"cp\.async\.bulk\.tensor", "async": r"cp\.async\.cg", "vector": r"ld\.global\S*\.v4\."}
    return next((name for name, pattern in patterns.items() if re.search(pattern, launch.ptx)), "scalar")


def programs_per_sm(launch: Compiled, gpu: Gpu) -> int:
    by_registers = REGISTER_FILE // (-(-launch.registers // 8) * 8 * 32 * launch.num_warps)
    return min(by_registers, (gpu.shared_memory + 1024) // (launch.shared_memory + 1024))


def faults(launch: Compiled, gpu: Gpu, case: Case) -> list[str]:
    found = []
    if launch.stack:
        found.append(f"spills {launch.stack} bytes")
    if launch.shared_memory > gpu.shared_memory:
        found.append(f"needs {launch.shared_memory} bytes of shared memory, over {gpu.shared_memory}")
    if launch.kernel == "quantize_kernel":
        aligned = case.k % 16 == 0  # rows of a ragged input do not start on 16 bytes
        if aligned and loads(launch) != "vector":
            found.append("no 16-byte loads")
        if aligned and launch.shared_memory > 1024:
            found.append("the rotation goes through shared memory")
    elif launch.kernel not in ("reduce_kernel", "sort_kernel"):
        if not tensor_core(launch):
            found.append("no int8 tensor-core instruction")
        if gpu.arch == 90 and case.m > DECODE_ROWS and tensor_core(launch) != "wgmma":
            found.append("no wgmma")
        if loads(launch) != (wanted := "tma" if launch.kernel == "persistent_kernel" else "async"):
            found.append(f"no {wanted} loads")
        paired = gpu.arch == 90 and launch.kernel != "persistent_kernel" and case.m > DECODE_ROWS
        paired = paired and launch.grid[0] > gpu.sm_count
        if paired and programs_per_sm(launch, gpu) < 2:
            found.append("two programs do not fit on an SM")
    return found


def audit(gpu: Gpu) -> pd.DataFrame:
    """A row for each launch."""
    return pd.DataFrame(
        {
            "triton": triton.__version__,
            "arch": gpu.arch,
            "case": case.label,
            "m": case.m,
            "n": case.n,
            "k": case.k,
            "kernel": launch.kernel.removesuffix("_kernel"),
            "warps": launch.num_warps,
            "registers": launch.registers,
            "stack": launch.stack,
            "shared_memory": launch.shared_memory,
            "tensor_core": tensor_core(launch),
            "loads": loads(launch),
            "faults": "; ".join(faults(launch, gpu, case)),
        }
        for case in tqdm(list(cases(gpu)), desc=f"sm_{gpu.arch}", unit="case", disable=None)
        for launch in compile_launches(gpu, case.call)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", choices=KNOWN_GPUS, default=list(KNOWN_GPUS))
    parser.add_argument("--csv", help="also write every launch's row to this file")
    args = parser.parse_args()
    rows = pd.concat([audit(KNOWN_GPUS[arch]._replace(triton=TRITON)) for arch in args.arch])
    if args.csv:
        rows.to_csv(args.csv, index=False)

    def kinds(column: pd.Series) -> str:
        return "/".join(sorted(set(column)))

    columns: dict = {"registers": "max", "stack": "max", "shared_memory": "max", "tensor_core": kinds, "loads": kinds}
    print(rows.groupby(["triton", "arch", "kernel"]).agg(columns).to_string())
    bad = rows[rows.faults != ""]
    print(f"\n{bad.to_string(index=False)}\n" if len(bad) else "", f"{len(bad)} of {len(rows)} launches have faults")
    return int(len(bad) > 0)


if __name__ == "__main__":
    sys.exit(main())
