"""Recognise known functions by their syntax trees.

A class's name is not enough: many classes share one function body, and a class may change its body in any release. So
each known body has fingerprints, listed under the name of a class that has it: those of a family in its file in
`blocks/families`, and the rest in `fingerprints.json`. Names, annotations, docstrings, comments and layout do not
count. Any other function is unknown, and runs as it is.
"""

import ast
import functools
import hashlib
import inspect
import json
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

#: The attribute of a fused block's class that holds the original class.
BASE = "_tritonq_base"

#: PyTorch's own modules keep their meaning, so their forwards are known by where they are defined.
_TORCH = {"Sequential", "Identity", "Dropout", "LayerNorm", "RMSNorm", "_BatchNorm"}
_TORCH |= {"ReLU", "Hardtanh", "LeakyReLU", "Tanh", "Sigmoid", "Hardswish", "ELU", "GELU", "SiLU"}

#: Decorators that change no result, without gradients and with today's argument names.
_HARMLESS_WRAPPERS = (
    "deprecate_kwarg.<locals>.wrapper.<locals>.wrapped_func",
    "use_kernelized_func.<locals>.decorator.<locals>.new_forward",
    "GradientCheckpointingLayer.__init_subclass__.<locals>.forward_with_checkpointing",
    "DisableContext.__call__.<locals>._fn",
    # These two only decorate the forward of a whole model, which we call and never replace.
    "merge_with_config_defaults.<locals>.wrapper",
    "capture_outputs.<locals>.wrapped_fn.<locals>.wrapper",
)
_CACHE_NAMES = ("cache", "past_key_values")
_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "type_comment", "type_params", "ctx", "kind")


def constant_when_traced(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True
    return function


def original_class(module: object) -> Any:
    kind = type(module)
    base = getattr(kind, BASE, None)
    return base if base is not None and kind.__bases__[0] is base else kind


def name_of(module: object) -> str:
    """The name of the known body that the forward of the module's class has, or ""."""
    return _method_name(type(module), "forward") if isinstance(module, nn.Module) else ""


def method_name(value: object, method: str) -> str:
    return "" if method in getattr(value, "__dict__", ()) else _method_name(type(value), method)


@constant_when_traced
def _method_name(kind: type, method: str) -> str:
    return function_name(getattr(vars(kind).get(BASE, kind), method, None))


@functools.lru_cache(maxsize=4096)
def function_name(function: object) -> str:
    if not inspect.isfunction(function := unwrapped(function)):
        return ""
    owner = function.__code__.co_qualname.removesuffix(".forward")
    if function.__globals__.get("__name__", "").startswith("torch.nn.modules.") and owner in _TORCH:
        return owner.lstrip("_")
    try:
        return _known().get(fingerprint(inspect.getsource(function.__code__)), "")
    except (OSError, SyntaxError):  # it has no source, or is a lambda within other code
        return ""


def unwrapped(function: Any) -> Any:
    while inspect.isfunction(function) and function.__code__.co_qualname in _HARMLESS_WRAPPERS:
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


def fingerprint(source: str) -> str:
    """A hash of the one function in `source`. It is the same on every version of Python."""
    function = ast.parse(textwrap.dedent(source)).body[0]
    if not isinstance(function, ast.FunctionDef):
        return ""
    body = function.body[ast.get_docstring(function) is not None :]
    return hashlib.sha256(repr(_plain([function.args, body])).encode()).hexdigest()[:16]


def _plain(node: object) -> object:
    if isinstance(node, ast.AST):
        fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
        return type(node).__name__, [(name, _plain(value)) for name, value in fields if value not in (None, [])]
    return [_plain(item) for item in node] if isinstance(node, list) else node


@functools.cache
def _known() -> dict[str, str]:
    table = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return {digest: name for name, fingerprints in table.items() for digest in fingerprints}


def add(name: str, fingerprints: Iterable[str]) -> None:
    _known().update(dict.fromkeys(fingerprints, name))
    function_name.cache_clear()


class Signature(NamedTuple):
    """The arguments of a known forward."""

    names: tuple[str, ...]
    defaults: dict[str, Any]
    takes_others: bool  # it has **kwargs
    cache: str  # the name of its argument for the KV cache, or ""
    namespace: str  # the Python module that defines it

    def cache_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        return next((given[name] for name in _CACHE_NAMES if given.get(name) is not None), None)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Every argument by name. None for a call that the forward itself has to refuse, or to warn of."""
        given = dict(zip(self.names, args, strict=False))
        arguments = {**self.defaults, **given, **kwargs}
        for name in self.names:
            if name not in arguments or (name in given and name in kwargs):
                return None
        is_renamed = self.cache == "cache" and "past_key_values" in kwargs
        is_unknown = len(args) > len(self.names) or (len(arguments) > len(self.names) and not self.takes_others)
        return None if is_renamed or is_unknown else arguments


def signature_of(module: nn.Module) -> Signature:
    names, defaults, takes_others, where = _signature(type(module))
    cache = next((name for name in _CACHE_NAMES if name in names), "")
    return Signature(names, dict(defaults), takes_others, cache, where)


@constant_when_traced
def _signature(kind: type) -> tuple[Any, ...]:
    function = unwrapped(vars(kind).get(BASE, kind).forward)
    spec = inspect.getfullargspec(function)
    defaults = tuple(zip(reversed(spec.args), reversed(spec.defaults or ()), strict=False))
    return tuple(spec.args[1:]), defaults, spec.varkw is not None, function.__globals__["__name__"]


def namespace(name: str) -> ModuleType:
    """The Python module in which a forward looks up the functions that it calls. They may be patched at any time."""
    return sys.modules[name]
