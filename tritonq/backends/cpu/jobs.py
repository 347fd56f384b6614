"""Fill in jobs, the structs that the kernels take. The kernels trust them, so the size of every tensor is checked."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonq.backends.cpu.library import DTYPES, job_type
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.errors import InputError

FLOAT32, INT8, INT32 = (torch.float32,), (torch.int8,), (torch.int32,)
FLOATS_OR_CODES = (*FLOAT_DTYPES, torch.int8)

#: An entry point of the C library. It returns non-zero if it ran out of memory.
Kernel = Callable[[ctypes.Structure], int]


class Job:
    """A struct of jobs.h, in `fields`. It keeps what it points to alive."""

    def __init__(self, kind: str, /, **numbers: float) -> None:
        self.fields: Any = job_type(kind)(**numbers)
        self._kept: list[object] = []

    def point(
        self, name: str, tensor: Tensor | None, count: int, dtypes: Sequence[torch.dtype], dtype_field: str = ""
    ) -> None:
        """Give the field `name` the address of `count` adjacent values."""
        if tensor is None:
            return
        self._kept.append(tensor := tensor.detach().contiguous())  # an alias, whose memory no `.data =` can free
        if not (tensor.is_cpu and tensor.dtype in dtypes and tensor.numel() == count and tensor.data_ptr()):
            raise mismatch_error(name, tensor, f"{count} values of {' or '.join(map(str, dtypes))}")
        setattr(self.fields, name, tensor.data_ptr())
        if dtype_field:
            setattr(self.fields, dtype_field, DTYPES[tensor.dtype])

    def point_alike(self, tensors: dict[str, Tensor | None], count: int, dtype_field: str) -> None:
        """`point` for float vectors that the kernels read in one dtype. If their dtypes differ, all become fp32."""
        mixed = len({tensor.dtype for tensor in tensors.values() if tensor is not None}) > 1
        for name, tensor in tensors.items():
            vector = tensor.float() if mixed and tensor is not None else tensor
            self.point(name, vector, count, FLOAT_DTYPES, dtype_field)

    def refer_to(self, **jobs: "Job | None") -> None:
        for name, job in jobs.items():
            self._kept.append(job)
            setattr(self.fields, name, None if job is None else ctypes.addressof(job.fields))

    def refer_to_array(self, name: str, jobs: Sequence["Job"]) -> None:
        structs = (type(jobs[0].fields) * len(jobs))(*(job.fields for job in jobs))
        self._kept += (jobs, structs)
        setattr(self.fields, name, ctypes.addressof(structs))

    def run(self, function: Kernel) -> None:
        run(function, self.fields)


def run(function: Kernel, fields: ctypes.Structure) -> None:
    fields.threads = torch.get_num_threads()
    if function(fields):
        raise out_of_memory()


def mismatch_error(name: str, tensor: Tensor, wanted: str) -> InputError:
    actual = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
    return InputError(f"a layer's {name.replace('_', ' ')} is {actual}; it must hold {wanted}, in the CPU's memory")


def out_of_memory() -> Exception:
    return torch.OutOfMemoryError("the CPU kernels could get no memory for their scratch or their output")
