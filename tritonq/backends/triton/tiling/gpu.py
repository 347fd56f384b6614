"""What the tile rules know about a GPU."""

from typing import NamedTuple

#: 32-bit registers in one SM, on every supported architecture.
REGISTER_FILE = 65_536


class Gpu(NamedTuple):
    """A GPU, as one version of Triton can use it."""

    name: str
    arch: int  # compute capability: 90 for sm_90
    sm_count: int
    shared_memory: int  # bytes that one program may use
    triton: tuple[int, int] = (3, 9)

    @property
    def triton_version(self) -> str:
        return "{}.{}".format(*self.triton)

    @property
    def has_tma(self) -> bool:
        """On sm_120, Triton 3.6 makes each TMA load a function call, with a stack frame."""
        return self.arch >= 90 and (self.arch < 120 or self.triton >= (3, 9))

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= 90 and self != INTERPRETER

    @property
    def has_gluon_wgmma(self) -> bool:
        """Gluon has no interpreter."""
        return self.arch == 90 and self != INTERPRETER

    @property
    def mma_reads_shared_memory(self) -> bool:
        """wgmma and tcgen05 do; mma.sync goes through registers. Triton 3.6 has no int8 tcgen05, nor has sm_103."""
        return self.arch == 90 or (self.arch == 100 and self.triton >= (3, 9))


#: One card of each supported architecture, for the compile audit and the tests.
KNOWN_GPUS = {
    80: Gpu("A100", 80, 108, 166_912),
    89: Gpu("L40S", 89, 142, 101_376),
    90: Gpu("H100", 90, 132, 232_448),
    100: Gpu("B200", 100, 148, 232_448),
    120: Gpu("RTX 5090", 120, 170, 101_376),
}

#: Triton's interpreter runs one program at a time and pays for every operation, so it wants few, large tiles.
INTERPRETER = Gpu("Triton interpreter", 90, 3, 2**30)
