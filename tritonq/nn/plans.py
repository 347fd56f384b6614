"""Cache what a module prepares for its calls (its plan), until something that the plan depends on changes.

A plan may hold the addresses of weights and the values of settings. So before each use, every public attribute, hook,
class and tensor of the modules that it was made from is compared with what it was, in a few calls into C.
"""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter, call, getitem, is_
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tritonq import backends
from tritonq.introspect.fingerprints import original_class

Value = TypeVar("Value")

_KEY = "_tritonq_plan"
_SIZED_DICTS = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_FORWARD, _BYTES, _VERSION = attrgetter("forward"), attrgetter("nbytes"), attrgetter("_version")


class Fact(NamedTuple):
    """A condition that a plan depends on: `function(*args)` still returns `result`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    result: Any


#: A value to cache, which must not refer to its module; then the other modules and the facts that it depends on.
Made = tuple[Value, Iterable[nn.Module], Sequence[Fact]]


def plan_for(module: nn.Module, key: Hashable, make: Callable[..., Made[Value]], *args: Any) -> Value:
    """The value of `make(module, *args)`, cached on the module under `key`."""
    if torch._C._is_torch_function_mode_enabled():  # a tracer would record our checks as uses of the tensors
        with torch._C.DisableTorchFunction():
            return plan_for(module, key, make, *args)
    cached = module.__dict__.get(_KEY)
    if type(cached) is _Plan and cached.key == key and cached.is_current(module):
        return cached.value
    value, others, facts = make(module, *args)
    modules = [module, *dict.fromkeys(other for other in others if other is not module)]
    # An offloaded module has new tensors for each call, which a plan must not keep alive. So only a second call with
    # the same ones makes a plan.
    if type(cached) is _FirstCall and all(storage() is not None for storage in cached.storages):
        module.__dict__[_KEY] = _Plan(key, value, modules, facts)
    else:
        module.__dict__[_KEY] = _FirstCall(modules)
    return value


def forget(module: nn.Module) -> None:
    module.__dict__.pop(_KEY, None)


def _entries(modules: list[nn.Module]) -> list[tuple[dict[str, Any], str]]:
    return [(table, name) for module in modules for table in (module._parameters, module._buffers) for name in table]


def _stored(modules: list[nn.Module]) -> list[Tensor]:
    """The tensors whose memory a back end can be reading."""
    tensors = (table[name] for table, name in _entries(modules) if not name.startswith("_"))
    plain = (tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter))
    return [tensor for tensor in plain if tensor.dim() and not (tensor.is_sparse or _is_wrapper(tensor))]


def _is_wrapper(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:  # one of torch.func's, which has no memory of its own
        return True
    return False


class _Transient:
    """A base for cached objects, which become None when their module is copied or pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Stamp(_Transient):
    """A snapshot of some tensors, which tells whether they have been replaced or written to.

    PyTorch counts writes, but not those through `.data` or in inference mode. So the bytes of scales and other small
    tensors on the CPU are compared too. Reading those on another device would synchronise with it.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        small = list(filter(_is_small, tensors))
        self._tensors = list(map(weakref.ref, tensors))
        self._memory = [tensor.untyped_storage() for tensor in small]
        self._views = [(ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) for tensor in small]
        self._addresses, self._bytes = list(map(Tensor.data_ptr, tensors)), b"".join(self._views)
        self._has_version = [not tensor.is_inference() for tensor in tensors]
        self._versions = list(map(_VERSION, itertools.compress(tensors, self._has_version)))

    def matches(self, tensors: list[Tensor]) -> bool:
        are_same = len(tensors) == len(self._tensors) and all(map(is_, tensors, map(call, self._tensors)))
        return are_same and self.is_current(tensors)

    def is_current(self, tensors: list[Tensor]) -> bool:
        """Whether they are unchanged. `tensors` must be the ones that the stamp was made from."""
        return (
            self._addresses == list(map(Tensor.data_ptr, tensors))  # or the views may have no memory
            and self._versions == list(map(_VERSION, itertools.compress(tensors, self._has_version)))
            and self._bytes == b"".join(self._views)
        )


def _is_small(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype != torch.int8 and tensor.is_contiguous()


class _FirstCall(_Transient):
    def __init__(self, modules: list[nn.Module]) -> None:
        self.storages = [weakref.ref(tensor.untyped_storage()) for tensor in _stored(modules)]


class _Plan(_Transient):
    """A cached value, with a snapshot of all that it depends on.

    Decoding evicts the snapshot from the CPU's caches between calls, so a check costs more for each object it touches.
    """

    def __init__(self, key: Hashable, value: Any, modules: list[nn.Module], facts: Sequence[Fact]) -> None:
        self._facts = facts
        self.key, self.value, self._owner, self._others = key, value, weakref.ref(modules[0]), modules[1:]
        self._owner_names = _watched_attributes(modules[0])  # holding its dict would make a reference cycle
        self._owner_values = list(map(vars(modules[0]).get, self._owner_names))
        self._owner_size = len(vars(modules[0]))
        for module in self._others:  # so that a plan of its own, later, does not count as a new attribute
            vars(module).setdefault(_KEY, None)
        entries = _entries(modules)
        entries += [
            (vars(module)[name], key) for module in modules for name in _SIZED_DICTS for key in vars(module)[name]
        ]
        entries += [(vars(module), name) for module in self._others for name in _watched_attributes(module)]
        self._dicts, self._names = [table for table, _ in entries], [name for _, name in entries]
        self._values = list(map(getitem, self._dicts, self._names))
        self._sized_dicts = list(map(vars, self._others))
        self._sized_dicts += [vars(module)[name] for module in modules for name in _SIZED_DICTS]
        self._sizes, self._types = list(map(len, self._sized_dicts)), list(map(type, self._others))
        self._classes = list({kind for module in modules for kind in (type(module), original_class(module))})
        self._forwards = list(map(_FORWARD, self._classes))
        self._tensors = _stored(modules)
        self._addresses, self._bytes = list(map(Tensor.data_ptr, self._tensors)), list(map(_BYTES, self._tensors))
        self._memory = [tensor.untyped_storage() for tensor in self._tensors]  # so that no address is used again
        layers: list[Any] = [module for module in modules if "input_key" in vars(module)]
        self._watched = [tensor for layer in layers for tensor in layer.watched()]
        self._stamp = Stamp(self._watched)
        tensor_dicts = [table for module in modules for table in (module._parameters, module._buffers)]
        self._dicts_to_watch = self._sized_dicts + tensor_dicts
        self._native_check = self._watch()

    def _watch(self) -> Callable[[], bool]:
        """A native check that passes only if `_has_same_parts` would. For a whole model it takes a third of the time.

        Where there is none, it returns `bool`, which gives False when it is called.
        """
        is_plain = all(tensor.is_cpu and tensor.is_contiguous() for tensor in self._tensors)
        if not (self._tensors and is_plain and all(map(_is_small, self._watched))):
            return bool
        watch = backends.select(self._tensors[0].device).watch
        return bool if watch is None else watch(self._dicts_to_watch, self._tensors, self._watched)

    def is_current(self, module: nn.Module) -> bool:
        if not (
            self._owner() is module
            and self._owner_size == len(module.__dict__)
            and all(map(is_, map(module.__dict__.get, self._owner_names), self._owner_values))
            and (not self._others or self._types == list(map(type, self._others)))
            and self._forwards == list(map(_FORWARD, self._classes))
            and (not self._facts or all(function(*args) is result for function, args, result in self._facts))
        ):
            return False
        if self._native_check():
            return True
        if (is_same := self._has_same_parts()) and self._native_check is not bool:
            self._native_check = self._watch()  # only something private has changed
        return is_same

    def _has_same_parts(self) -> bool:
        try:
            return (
                all(map(is_, map(getitem, self._dicts, self._names), self._values))
                and self._sizes == list(map(len, self._sized_dicts))
                and self._addresses == list(map(Tensor.data_ptr, self._tensors))
                and self._bytes == list(map(_BYTES, self._tensors))
                and self._stamp.is_current(self._watched)
                and all(map(Tensor.is_contiguous, self._tensors))  # or a back end is reading a copy
            )
        except KeyError:
            return False


def _watched_attributes(module: nn.Module) -> list[str]:
    """Attributes to watch. For an int8 layer, `input_key` covers them all."""
    if "input_key" in vars(module):
        return ["input_key"]
    return [name for name in vars(module) if not name.startswith("_") or name in ("_modules", "_forward_hooks")]
