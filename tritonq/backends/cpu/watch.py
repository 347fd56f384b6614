"""Check in one native call that some dicts and tensors are unchanged, through the C APIs of Python and DLPack."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonq.backends.cpu.jobs import Job

#: The place of `dltensor_from_py_object_no_sync` in version 1 of DLPack's table of functions, in words.
_DESCRIBE = 5


@functools.cache
def _describe() -> int | None:
    if (capsule := getattr(Tensor, "__dlpack_c_exchange_api__", None)) is None:
        return None
    unpack = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = unpack(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    is_known = ctypes.c_uint32.from_address(table).value == 1
    return (ctypes.c_void_p * (_DESCRIBE + 1)).from_address(table)[_DESCRIBE] if is_known else None


def watch(
    library: ctypes.CDLL, dicts: Sequence[dict[str, Any]], tensors: Sequence[Tensor], small: Sequence[Tensor]
) -> Callable[[], bool]:
    """A check that the dicts' entries, the tensors' addresses and layouts, and the bytes of `small` are unchanged.

    If this version of torch cannot support it, it returns `bool`, which gives False when it is called.
    """
    if _describe() is None:
        return bool
    tensors = list({id(tensor): tensor for tensor in (*tensors, *small)}.values())  # some are in both
    copies = b"".join(ctypes.string_at(tensor.data_ptr(), tensor.nbytes) for tensor in small)
    job = Job("Watch", dict_count=len(dicts), tensor_count=len(tensors), region_count=len(small))
    functions = ctypes.pythonapi.PyDict_Next, ctypes.pythonapi.PyErr_Clear
    job.fields.next_entry, job.fields.clear_error = (ctypes.cast(function, ctypes.c_void_p) for function in functions)
    job.fields.describe, job.fields.copies = _describe(), ctypes.cast(ctypes.c_char_p(copies), ctypes.c_void_p)
    regions = [word for tensor in small for word in (tensor.data_ptr(), tensor.nbytes)]
    for name, words in (("dicts", [*map(id, dicts)]), ("tensors", [*map(id, tensors)]), ("regions", regions)):
        job.point(name, torch.tensor([*words, 0], dtype=torch.int64, device="cpu"), len(words) + 1, (torch.int64,))
    digest_of = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(("digest_of", library))
    check: Any = functools.partial(digest_of, ctypes.addressof(job.fields))
    check.kept, job.fields.digest = (job, list(dicts), tensors, copies), check()
    return check if job.fields.digest else bool
