"""Launch configurations: everything about a launch that changes its speed and not its result.

Tuning tables store these fields by name, so a new field needs a default and an old one keeps its meaning.
"""

from typing import Literal, NamedTuple

from tritonq.backends.triton.tiling.gpu import INTERPRETER, REGISTER_FILE, Gpu
from tritonq.core.config import BLOCK, cdiv

#: Up to this many rows a matmul is bound by reading its weights, and takes the decode kernel.
DECODE_ROWS = 64

#: Shared memory left for barriers and the compiler's own use.
RESERVED_MEMORY = 1024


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
    variant: Literal["grouped", "persistent", "decode"]
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1  # decode only
    group_m: int = 8  # rows of tiles that sweep the weights together; not for decode

    def is_well_formed(self) -> bool:
        tile = ((self.block_m, 1, 256), (self.block_n, 1, 256), (self.block_k, 32, 1024))
        rest = (
            (self.num_warps, 1, 16),
            (self.split_k, 1, 32 if self.variant == "decode" else 1),
            (self.group_m, 1, 64),
        )
        known = self.variant in ("grouped", "persistent", "decode")
        return known and _powers_of_2(*tile, *rest) and type(self.num_stages) is int and 2 <= self.num_stages <= 16

    def fits(self, gpu: Gpu, m: int, k: int) -> bool:
        """Whether it can serve up to `m` rows on `gpu`."""
        if self.variant == "decode" and m > min(self.block_m, DECODE_ROWS):
            return False
        if self.variant == "persistent" and not (gpu.has_tma and self.block_k <= 256):
            return False
        accumulators = self.block_m * self.block_n // (32 * self.num_warps)
        return accumulators <= 128 and self.shared_memory(gpu) <= gpu.shared_memory - RESERVED_MEMORY

    def shared_memory(self, gpu: Gpu) -> int:
        """Bytes of buffers. Where operands pass through registers, those hold the last stage."""
        buffers = self.num_stages if gpu.mma_reads_shared_memory else self.num_stages - 1
        # A persistent program's next loads overlap its epilogue, so the two cannot share their memory.
        epilogue = self.block_m * self.block_n if self.variant == "persistent" else 0
        return buffers * (self.block_m + self.block_n) * self.block_k + epilogue

    def max_registers(self, gpu: Gpu) -> int:
        """The budget for each thread: room for two programs on an SM if their buffers and accumulators allow it.

        Left to itself, ptxas spills a few registers to reach an occupancy that shared memory rules out anyway.
        """
        two_fit = 2 * self.shared_memory(gpu) <= gpu.shared_memory and 4 * self.block_m * self.block_n <= REGISTER_FILE
        programs = 2 if two_fit and self.variant != "persistent" else 1
        return min(REGISTER_FILE // (programs * 32 * self.num_warps), 255)


Config = QuantizeConfig | MatmulConfig

CONFIG_TYPES: dict[str, type[Config]] = {"quantize": QuantizeConfig}
CONFIG_TYPES |= dict.fromkeys(("matmul", "shared", "experts", "bmm", "conv"), MatmulConfig)


def _powers_of_2(*sizes: tuple[int, int, int]) -> bool:
    """Whether each (value, least, most) has a power of two within its bounds."""
    return all(type(value) is int and least <= value <= most and value.bit_count() == 1 for value, least, most in sizes)
