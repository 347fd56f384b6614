"""Tensors that end, or start, at a page which cannot be read or written. Touching that page kills the process."""

import ctypes
import mmap

import torch


def fenced(tensor, at_end):
    if tensor is None:
        return None
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + 2 * mmap.PAGESIZE)
    offset = mmap.PAGESIZE + (size - tensor.nbytes) * at_end
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    for page in (0, mmap.PAGESIZE + size):
        address = ctypes.c_void_p(flat.data_ptr() - offset + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return flat.as_strided(tensor.shape, torch.empty_like(tensor).stride()).copy_(tensor)


def fence_outputs(monkeypatch, at_end):
    """Each is also filled with a pattern, so that a missed store shows."""
    empty = torch.empty

    def fenced_empty(*args, **options):
        out = empty(*args, **options)
        return fenced(out.fill_(99), at_end) if out.numel() else out

    monkeypatch.setattr(torch, "empty", fenced_empty)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda self, shape, dtype=None: fenced_empty(shape, dtype=dtype or self.dtype)
    )
