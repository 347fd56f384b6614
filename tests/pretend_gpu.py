"""Two pretend GPUs on a CPU build of torch, so that tests which need a GPU run without one.

    pytest -p tests.pretend_gpu -m cuda

A storage remembers the device that it pretends to be on. Mixing devices, launching on the wrong one and waiting during
graph capture raise, as they do on CUDA. Kernels are interpreted, replays too; a graph runs its recorded work again.
There are no streams, no races, no fake tensors, no autocast and no `torch.compile`.
"""

import contextlib
import ctypes
import functools
import hashlib
import threading
import time
from types import SimpleNamespace

import torch
import torch._dynamo  # before the patches, as it keeps a table of torch's functions
import triton
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from tests import support
from tritonq.backends.triton import interpreter, launch, sandbox
from tritonq.benchmark import timing

CPU, aten, Base = torch.device("cpu"), torch.ops.aten, torch._C.TensorBase
PROPERTIES = SimpleNamespace(major=9, minor=0, total_memory=80 << 30, memory_clock_rate=2619000, memory_bus_width=5120)
FROM_DATA = (torch.tensor, torch.as_tensor)
TAKE_ANY_DEVICE = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
TAKE_ANY_DEVICE |= {aten._has_compatible_shallow_copy_type, aten.is_same_size}


class State(threading.local):
    is_pretending, index, graph, is_moving = True, 0, None, False


state = State()


@contextlib.contextmanager
def changed(**values):
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


@contextlib.contextmanager
def on_the_cpu():
    with changed(is_pretending=False), _disable_current_modes():
        yield


def gpu_of(tensor):
    with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
        return getattr(Base.untyped_storage(tensor), "gpu", None) if state.is_pretending else None
    return None


def placed(value, gpu):
    for tensor in tensors_in(value) if gpu else ():
        Base.untyped_storage(tensor).gpu = gpu
    return value


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if type(leaf) in (Tensor, torch.nn.Parameter) and not leaf.is_meta]


def resolved(device):
    device = torch.device(device)
    return torch.device("cuda", state.index) if device == torch.device("cuda") else device


def forbid_in_capture(what="a wait for the GPU"):
    if state.graph is not None:
        raise RuntimeError(f"{what} is not permitted during graph capture")


class Devices(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), func.overloadpacket
        if set(types) - {Tensor, torch.nn.Parameter}:
            return NotImplemented
        if func.namespace == "tritonq":
            with self:
                defaults = [kwargs.get(own.name, own.default_value) for own in func._schema.arguments[len(args) :]]
                return OPDEFS[func._name]._init_fn(*args, *defaults)
        inputs = tensors_in((args, kwargs))
        gpu = next(filter(None, map(gpu_of, inputs)), None)
        if gpu and op not in TAKE_ANY_DEVICE and any(gpu_of(own) != gpu for own in inputs if own.dim()):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        target = gpu_of(args[0]) if op is aten.copy_ else gpu
        if (asked := kwargs.get("device")) is not None and (asked.type == "cuda" or state.is_moving):
            target, kwargs["device"] = (resolved(asked), CPU) if asked.type == "cuda" else (None, asked)
        if (gpu and op in (aten._local_scalar_dense, aten.nonzero, aten.equal)) or (inputs and target != gpu):
            forbid_in_capture(func)
        if state.graph is not None and target and func._schema.is_mutable:
            state.graph.work.append(lambda: func(*args, **kwargs))
            return kwargs.get("out", args[0]) if func._schema.returns else None
        out = func(*args, **kwargs)
        if state.graph is not None and target and not func.is_view:
            pairs = functools.partial(zip, tensors_in(out), strict=True)
            state.graph.work.append(lambda: [old.copy_(new) for old, new in pairs(tensors_in(func(*args, **kwargs)))])
        return placed(out, target)


class Graph:
    def capture_begin(self, pool=None):
        self.work, state.graph = [], self

    def capture_end(self):
        state.graph = None

    def replay(self):
        with on_the_cpu(), torch.inference_mode():
            for piece in self.work:
                piece()


@contextlib.contextmanager
def capture(graph):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


class Event(SimpleNamespace):
    synchronize = staticmethod(forbid_in_capture)

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


def run_kernel(kernel, *args, grid, warmup, **options):
    """In place of Triton's launch. What it returns takes raw addresses, as a compiled kernel's launcher does.

    Its hash tells apart what Triton would compile apart.
    """
    _, specialization, _ = kernel.device_caches[0][-1](*args, **options)
    name = hashlib.sha256(repr((kernel.fn.__name__, specialization, sorted(options.items()))).encode()).hexdigest()
    if warmup:
        return SimpleNamespace(hash=name, run=None)
    if any(gpu_of(own) != resolved("cuda") for own in tensors_in(args)):
        raise ValueError("Pointer argument cannot be accessed from Triton")

    def interpret(grid, args):
        if state.graph is not None:
            return state.graph.work.append(functools.partial(interpreter.run, kernel, grid, *args))
        with on_the_cpu():
            return interpreter.run(kernel, grid, *args)

    interpret(grid, args)
    if any(hasattr(own, "block_shape") for own in args):
        return None
    rebuild = rebuilder(args)
    return SimpleNamespace(
        hash=name, function=0, packed_metadata=0, run=lambda *call: interpret(call[:3], rebuild(call[9:]))
    )


def rebuilder(recorded):
    """A function from a replay's argument to one like `recorded`, which it does not keep alive."""
    if isinstance(recorded, tuple):
        make, parts = getattr(type(recorded), "_make", tuple), [*map(rebuilder, recorded)]
        return lambda values: make(part(value) for part, value in zip(parts, values, strict=True))
    if not isinstance(recorded, Tensor):
        return lambda value: value
    dtype, memory = recorded.dtype, ctypes.c_char * recorded.itemsize  # kernels use only its address
    return lambda address: torch.frombuffer(memory.from_address(address), dtype=dtype)


def to(tensor, *args, copy=False, **options):
    if not state.is_pretending or not tensors_in(tensor):
        return Base.to(tensor, *args, copy=copy, **options)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **options)
    rest = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
    if device is None or resolved(device) == tensor.device:
        return Base.to(tensor, copy=copy, **rest)
    with changed(is_moving=True):
        return aten._to_copy(tensor, device=resolved(device), **rest)


def default_device():
    """`torch.get_default_device` would call `torch.tensor`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), CPU)


def made_on_the_cpu(function):
    """For what bypasses the dispatcher."""

    def make(source, *args, **options):
        gpu = gpu_of(source) if isinstance(source, Tensor) else None
        device = resolved(options.get("device") or default_device()) if function in FROM_DATA else CPU
        if device.type == "cuda":
            gpu, options["device"] = device, CPU
            forbid_in_capture("a copy from the host")
        if gpu is None:
            return function(source, *args, **options)
        with on_the_cpu(), CPU:
            return placed(function(source, *args, **options), gpu)

    return make


class Named(property):
    __name__ = "device"  # which a TorchFunctionMode may ask for


class AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)

    def __call__(cls, device=None):
        return torch._C.Generator()


def install():
    _device_constructors()  # it must cache torch's own functions
    torch._C._ensureCUDADeviceGuardSet()
    Tensor.device = Named(lambda tensor: gpu_of(tensor) or Base.device.__get__(tensor))
    Tensor.is_cuda, Tensor.is_cpu = (property(lambda own, on=on: own.device.type == on) for on in ("cuda", "cpu"))
    Tensor.to, Tensor.cpu, Tensor.cuda = to, lambda own: own.to(CPU), lambda own, index=0: own.to(f"cuda:{index}")
    Tensor.__deepcopy__ = made_on_the_cpu(Tensor.__deepcopy__)
    torch.tensor, torch.as_tensor = made_on_the_cpu(torch.tensor), made_on_the_cpu(torch.as_tensor)
    torch.nn.functional.one_hot = made_on_the_cpu(torch.nn.functional.one_hot)
    torch.Generator = AnyGenerator("Generator", (), {})

    vars(torch.cuda).update(
        {name: lambda *_: None for name in ("_lazy_init", "get_rng_state", "set_rng_state", "graph_pool_handle")},
        Stream=type("Stream", (), {"__init__": lambda *_: None}),
        CUDAGraph=Graph,
        Event=Event,
        current_device=lambda: state.index,
        device=lambda own: changed(index=own if isinstance(own, int) else resolved(own).index),
        device_count=lambda: 2,
        get_device_capability=lambda device=None: (9, 0),
        get_device_name=lambda device=None: "Pretend GPU",
        get_device_properties=lambda device=None: PROPERTIES,
        graph=capture,
        is_current_stream_capturing=lambda: state.graph is not None,
        stream=contextlib.nullcontext,
        synchronize=lambda device=None: forbid_in_capture(),
    )
    driver = {"get_current_device": lambda: state.index, "get_current_stream": lambda index: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    triton.JITFunction.run = run_kernel

    launch.gpu_of, timing.cold_copies = lambda device: launch.INTERPRETER, lambda nbytes, device: 1
    sandbox._START = f"import {__name__}; {sandbox._START}"
    support.HAS_GPU, support.IS_PRETEND, support.KERNEL_DEVICE = True, True, torch.device("cuda", 0)

    def run_thread(thread, run=threading.Thread.run):
        with Devices():
            run(thread)

    threading.Thread.run = run_thread
    Devices().__enter__()


install()
