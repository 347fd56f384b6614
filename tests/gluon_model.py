"""Run the Gluon kernels in Triton's interpreter, on a model of Hopper's asynchronous parts.

The model grants only what the hardware promises. A copy can be read after its wait, a fence and a barrier, or after its
mbarrier. A buffer is in use until its wgmma has been waited for and a barrier has followed. The loading warp always
runs as far ahead as it may. Whatever breaks these rules fails an assertion. Layouts are not modelled.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tritonq.backends.triton import interpreter
from tritonq.backends.triton.kernels import hopper

_interpret = interpreter.run


def run(kernel, grid, *args, **options):
    """In place of `interpreter.run`."""
    if not kernel.is_gluon():
        return _interpret(kernel, grid, *args, **options)
    with mock.patch.multiple(hopper, **Sm().names()), mock.patch.object(tl.block_type, "layout", None, create=True):
        return _interpret(kernel, grid, *args, **options)


def number(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


def nothing(*args, **options):
    return None


class Slot:
    """A buffer, or an mbarrier."""

    def __init__(self, shape):
        self.shape, self.state, self.readers = shape, "empty", 0

    def permute(self, order):
        assert order == (1, 0)
        return self

    def fill(self, data):
        assert not self.readers, "a copy overwrites a buffer that a wgmma may still read"
        assert list(data.shape) == self.shape
        self.data, self.state = data, "copying"


class Ring:
    def __init__(self, dtype, shape, layout):
        self.shape = [number(size) for size in shape]
        self.slots = [Slot(self.shape[1:]) for _ in range(self.shape[0])]

    def index(self, at):
        return self.slots[number(at)]

    def _keep_alive(self):
        assert not any(slot.readers or slot.state == "copying" for slot in self.slots), "its memory is still in use"


class Sm:
    def __init__(self):
        self.copies, self.groups, self.in_flight, self.finished, self.slots = [], [], [], [], set()
        self.turn, self.loader_can_go = threading.Condition(), lambda: False

    def names(self):
        same = ("program_id", "num_programs", "static_range", "split", "permute", "reshape", "store")
        gl = {name: lambda *args, name=name: getattr(tl, name)(*args) for name in same}
        gl |= dict.fromkeys(("NVMMADistributedLayout", "NVMMASharedLayout", "BlockedLayout", "SliceLayout"), nothing)
        gl |= {"arange": lambda start, end, _: tl.arange(start, number(end)), "convert_layout": lambda value, _: value}
        gl |= {"zeros": lambda shape, *_: np.zeros(shape, np.int32), "num_warps": lambda: 4}
        wgmma = {"warpgroup_mma": self.multiply, "warpgroup_mma_wait": self.wait_for_wgmma}
        return {
            "gl": SimpleNamespace(**gl, allocate_shared_memory=Ring, warp_specialize=self.specialize),
            "hopper": SimpleNamespace(**wgmma, warpgroup_mma_init=lambda acc: acc, fence_async_shared=self.fence),
            "async_copy": SimpleNamespace(commit_group=self.commit, wait_group=self.wait_for_copies),
            "mbarrier": SimpleNamespace(
                MBarrierLayout=nothing, init=self.init, expect=self.expect, arrive=self.arrive, wait=self.wait
            ),
            "_barrier": self.barrier,
            "_copy": self.copy,
            "_tma_copy": self.tma_copy,
        }

    def copy(self, slot, pointers, mask):
        slot.fill(tl.load(pointers, mask, 0).handle.data)
        self.copies.append(slot)
        self.slots.add(slot)

    def commit(self):
        self.groups.append(self.copies)
        self.copies = []

    def wait_for_copies(self, left):
        while len(self.groups) > number(left):
            for slot in self.groups.pop(0):
                slot.state = "landed"

    def fence(self):
        self.advance("landed", "fenced")

    def barrier(self):
        self.advance("fenced", "ready")
        while self.finished:
            self.finished.pop().readers -= 1

    def advance(self, old, new):
        for slot in self.slots:
            slot.state = new if slot.state == old else slot.state

    def multiply(self, x, weight, acc, is_async):
        assert (x.state, weight.state) == ("ready", "ready"), "a wgmma reads a buffer whose copy may not have landed"
        x.readers, weight.readers = x.readers + 1, weight.readers + 1
        self.in_flight.append((x, weight))
        return acc + (x.data.astype(np.float64) @ weight.data.T).astype(np.int32)

    def wait_for_wgmma(self, left, deps):
        """Only a wait for all of them gives a tensor that the epilogue can use."""
        while len(self.in_flight) > left:
            self.finished += self.in_flight.pop(0)
        (acc,) = deps
        return acc if left else tl.tensor(TensorHandle(acc, tl.int32), tl.block_type(tl.int32, list(acc.shape)))

    def init(self, barrier, count):
        assert count == 1
        barrier.phase, barrier.bytes, barrier.buffers = 0, 0, []

    def expect(self, barrier, count):
        assert not barrier.bytes
        barrier.bytes = number(count)

    def tma_copy(self, descriptor, corner, barrier, slot):
        (top, left), (height, depth) = map(number, corner), descriptor.block_shape
        part = descriptor.base.numpy()[top : top + height, left : left + depth]
        slot.fill(np.pad(part, [(0, height - part.shape[0]), (0, depth - part.shape[1])]))
        barrier.buffers.append(slot)
        barrier.bytes -= height * depth
        barrier.phase += barrier.bytes == 0

    def arrive(self, barrier, pred=True):
        barrier.phase += number(pred)
        self.let_the_loader_run()

    def wait(self, barrier, parity):
        def is_past():
            return barrier.phase % 2 != number(parity)

        if threading.current_thread() is not self.main:
            self.loader_can_go = is_past
            self.turn.notify_all()
            self.turn.wait_for(lambda: self.is_over or is_past())
        assert is_past(), "this would hang"
        while barrier.buffers:
            barrier.buffers.pop().state = "ready"

    def let_the_loader_run(self):
        self.turn.notify_all()
        self.turn.wait_for(lambda: not self.loader_can_go())

    def specialize(self, partitions, warps, registers):
        (multiply, its_args), (load, loader_args) = partitions
        self.main, self.is_over, self.loader_can_go = threading.current_thread(), False, lambda: True

        def loader():
            with self.turn:
                try:
                    load(*loader_args)
                finally:
                    self.loader_can_go = lambda: False
                    self.turn.notify_all()

        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(loader)
            try:
                with self.turn:
                    self.let_the_loader_run()
                    multiply(*its_args)
            finally:
                with self.turn:
                    self.is_over = True
                    self.turn.notify_all()
                loading.result()
