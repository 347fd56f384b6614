"""Compile the launches of well-known models for real GPUs, and check the code. It needs no GPU and times nothing."""

import argparse
import re
import sys

import pandas as pd
import triton
from tqdm.auto import tqdm

from tests.tools.cases import Case, cases
from tests.tools.offline import Compiled, compile_launches
from tritonq.backends.triton.launch import TRITON
from tritonq.backends.triton.tiling.configs import DECODE_ROWS, GLUON, ONE_TO_AN_SM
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


def in_flight(launch: Compiled) -> int | None:
    """How many steps' wgmmas the K loop leaves running. Machine code comes first, as ptxas can serialize them."""
    pattern = r"IGMMA.*?WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)" if launch.sass else r"wgmma\.wait_group\S*\s+(\d)"
    found = re.search(pattern, launch.sass or launch.ptx, re.DOTALL)
    return None if found is None else int(found[1])


def touches_memory_early(launch: Compiled) -> bool:
    """Whether a dependent launch reads or writes anything before it has waited for the kernel before it."""
    early, has_wait, _ = launch.ptx.partition("griddepcontrol.wait")
    return not has_wait or bool(re.search(r"\b(ld|st|atom|red|cp\.async)\S*\.global", early))


def programs_per_sm(launch: Compiled, gpu: Gpu) -> int:
    by_registers = REGISTER_FILE // (-(-launch.registers // 8) * 8 * 32 * launch.num_warps)
    return min(by_registers, (gpu.shared_memory + 1024) // (launch.shared_memory + 1024))


def faults(launch: Compiled, gpu: Gpu, case: Case) -> list[str]:
    found = []
    if launch.stack:
        found.append(f"spills {launch.stack} bytes")
    if launch.shared_memory > gpu.shared_memory:
        found.append(f"needs {launch.shared_memory} bytes of shared memory, over {gpu.shared_memory}")
    if launch.is_dependent and touches_memory_early(launch):
        found.append("touches memory before it waits for the kernel before it")
    if (
        launch.kernel in ("decode_kernel", "attention_kernel", "norm_kernel")
        and launch.is_dependent != gpu.has_dependent_launch
    ):
        found.append("not a dependent launch")
    if launch.kernel == "quantize_kernel":
        aligned = case.k % 16 == 0  # rows of a ragged input do not start on 16 bytes
        if aligned and loads(launch) != "vector":
            found.append("no 16-byte loads")
        if aligned and launch.shared_memory > 1024:
            found.append("the rotation goes through shared memory")
    elif launch.kernel in ("peaks_kernel", "pixels_kernel", "activation_kernel", "softmax_kernel", "sums_kernel"):
        if "NCHW" not in case.label and loads(launch) != "vector":
            found.append("no 16-byte loads")
    elif launch.kernel == "attention_kernel":
        if not re.search(r"mma\.sync\S*\.bf16\.bf16", launch.ptx):
            found.append("no tensor-core instruction")
        if not re.search(r"cp\.async\.c[ag]" if "int8" in case.label else r"cp\.async\.cg", launch.ptx):
            found.append("no async loads")  # an int8 cache's entries start on 4 bytes, and not on 16
        if "static" in case.label and "__assertfail" not in launch.ptx:
            found.append("does not stop when the cache is full")
    elif launch.kernel in _PRODUCTS:
        if not tensor_core(launch):
            found.append("no int8 tensor-core instruction")
        if gpu.arch == 90 and case.m > DECODE_ROWS and tensor_core(launch) != "wgmma":
            found.append("no wgmma")
        if re.search(r"wgmma\.mma\S*\s+\{[^}]*\},\s*\{", launch.ptx):  # some versions of ptxas corrupt these
            found.append("wgmma reads an operand from registers")
        variant = launch.kernel.removesuffix("_kernel")
        if variant in GLUON and not in_flight(launch):
            found.append("wgmma does not overlap")
        if loads(launch) != (wanted := "tma" if variant in ONE_TO_AN_SM else "async"):
            found.append(f"no {wanted} loads")
        paired = gpu.arch == 90 and variant not in (*ONE_TO_AN_SM, *GLUON) and case.m > DECODE_ROWS
        paired = paired and launch.grid[0] > gpu.sm_count
        paired = paired and case.m * case.n <= 128 * 128 * launch.grid[0]  # a wider tile has its SM alone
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
            "in_flight": in_flight(launch),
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
    columns["in_flight"] = "min"
    print(rows.groupby(["triton", "arch", "kernel"]).agg(columns).to_string())
    bad = rows[rows.faults != ""]
    print(f"\n{bad.to_string(index=False)}\n" if len(bad) else "", f"{len(bad)} of {len(rows)} launches have faults")
    return int(len(bad) > 0)


if __name__ == "__main__":
    sys.exit(main())
