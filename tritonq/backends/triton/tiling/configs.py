"""Launch configurations: everything about a launch that changes its speed and not its result.

Tuning tables store these fields by name, so a new field needs a default and an old one keeps its meaning.
"""

from typing import Literal, NamedTuple, get_args

from tritonq import legacy
from tritonq.backends.triton.tiling.gpu import INTERPRETER, REGISTER_FILE, Gpu
from tritonq.core.config import BLOCK, cdiv

#: Up to this many rows a matmul is bound by reading its weights, and takes the decode kernel.
DECODE_ROWS = 64

#: Up to this many rows K may be split. Beyond it, the partial sums would take too much memory.
SPLIT_ROWS = 256

#: Shared memory left for barriers and the compiler's own use.
RESERVED_MEMORY = 1024

#: The largest count that a kernel's atomic counters can hold.
MOST_COUNTED = 0xFFFF

Variant = Literal["grouped", "persistent", "overlapped", "specialized", "decode", "quantizing"]

FEW_ROWS = ("decode", "quantizing")
GLUON: tuple[Variant, ...] = ("overlapped", "specialized")
ONE_TO_AN_SM = ("persistent", "specialized")  # their programs loop over tiles, and load by TMA

#: These could hang or crash a GPU in ways that no check without one shows. They first run in a process of their own,
#: and no rule chooses them.
RISKY = ("persistent", "overlapped", "specialized", "quantizing")


class QuantizeConfig(NamedTuple):
    block_m: int  # rows per program
    block_k: int  # a row is handled in chunks of this many channels
    num_warps: int
    resident: bool = True  # keep the row in registers; otherwise read it twice

    def is_well_formed(self) -> bool:
        sizes = ((self.block_m, 1, 256), (self.block_k, BLOCK, 32_768), (self.num_warps, 1, 32))
        return _powers_of_2(*sizes) and type(self.resident) is bool

    def fits(self, gpu: Gpu, m: int, k: int) -> bool:
        """Whether the values that a program holds take at most half of its registers."""
        held = self.block_m * self.block_k * (cdiv(k, self.block_k) if self.resident else 1)
        return gpu == INTERPRETER or held <= min(64 * 32 * self.num_warps, REGISTER_FILE // 2)


class MatmulConfig(NamedTuple):
    variant: Variant
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1  # programs for each tile; only for few rows and for a "grouped" matmul
    group_m: int = 8  # rows of tiles that sweep the weights together; not for few rows

    @property
    def area(self) -> int:
        return self.block_m * self.block_n

    def is_well_formed(self) -> bool:
        tile = ((self.block_m, 1, 256), (self.block_n, 1, 256), (self.block_k, 32, 1024))
        rest = ((self.num_warps, 1, 16), (self.group_m, 1, 64))
        counts = ((self.num_stages, 2, 16), (self.split_k, 1, 32 if self.variant in (*FEW_ROWS, "grouped") else 1))
        return self.variant in get_args(Variant) and _powers_of_2(*tile, *rest) and _integers(*counts)

    def fits(self, gpu: Gpu, m: int, k: int) -> bool:
        """Whether it can serve up to `m` rows on `gpu`."""
        if self.variant in FEW_ROWS and m > min(self.block_m, DECODE_ROWS):
            return False
        if self.split_k > 1 and m > SPLIT_ROWS:
            return False
        if self.variant in ONE_TO_AN_SM and not (gpu.has_tma and self.block_k <= 256):
            return False
        if self.variant in GLUON:
            whole_rows = self.num_warps in (4, 8) and self.block_m >= 16 * self.num_warps and self.block_n >= 32
            if not (gpu.has_gluon_wgmma and whole_rows and self.block_k <= 256 and self.num_stages >= 3):
                return False
        accumulators = self.area // (32 * self.num_warps)
        return accumulators <= 128 and self.shared_memory(gpu) <= gpu.shared_memory - RESERVED_MEMORY

    def shared_memory(self, gpu: Gpu) -> int:
        """Bytes of buffers. Where operands pass through registers, those hold the last stage."""
        buffers = self.num_stages if gpu.mma_reads_shared_memory else self.num_stages - 1
        # A persistent program's next loads overlap its epilogue, so the two cannot share their memory.
        epilogue = self.area if self.variant in ONE_TO_AN_SM else 0
        return buffers * (self.block_m + self.block_n) * self.block_k + epilogue

    def max_registers(self, gpu: Gpu) -> int:
        """The budget for each thread: room for two programs on an SM if their buffers and accumulators allow it.

        Left to itself, ptxas spills a few registers to reach an occupancy that shared memory rules out anyway.
        """
        two_fit = 2 * self.shared_memory(gpu) <= gpu.shared_memory and 4 * self.area <= REGISTER_FILE
        programs = 2 if two_fit and self.variant not in ONE_TO_AN_SM else 1
        if self.variant == "specialized":  # the loader is a warp group, which hands on the registers that it spares
            return min(REGISTER_FILE // (32 * (self.num_warps + 4)), 255) // 8 * 8
        return min(REGISTER_FILE // (programs * 32 * self.num_warps), 255)


Config = QuantizeConfig | MatmulConfig

#: What any product falls back on: small tiles on mma.sync, with no atomics and no dependent launch.
PLAIN = MatmulConfig("grouped", 32, 32, 64, 4, 2)

CONFIG_TYPES: dict[str, type[Config]] = {"quantize": QuantizeConfig}
CONFIG_TYPES |= dict.fromkeys(("matmul", "linear", "experts", "bmm", "conv", legacy.SHARED_OP), MatmulConfig)


def _powers_of_2(*sizes: tuple[int, int, int]) -> bool:
    """Whether each (value, least, most) has a power of two within its bounds."""
    return _integers(*sizes) and all(value.bit_count() == 1 for value, _, _ in sizes)


def _integers(*sizes: tuple[int, int, int]) -> bool:
    return all(type(value) is int and least <= value <= most for value, least, most in sizes)
