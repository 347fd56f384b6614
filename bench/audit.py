"""Compile the launches of well-known models for real GPUs, and check the code. It needs no GPU and times nothing."""

import argparse
import re
import sys

import pandas as pd
import triton
from tqdm.auto import tqdm

from bench.cases import Case, cases
from bench.offline import Compiled, compile_launches
from tritonq.backends.triton.launch import TRITON
from tritonq.backends.triton.tiling.configs import DECODE_ROWS
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS, REGISTER_FILE, Gpu

_PRODUCTS = {
    f"{name}_kernel"
    for name in ("grouped", "persistent", "overlapped", "specialized", "decode", "experts", "bmm", "conv")
}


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
    elif launch.kernel in ("peaks_kernel", "pixels_kernel", "activation_kernel", "softmax_kernel"):
        if "NCHW" not in case.label and loads(launch) != "vector":
            found.append("no 16-byte loads")
    elif launch.kernel in _PRODUCTS:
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
