"""Names from earlier releases that have moved. Programs and pickles still find each where it was."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

from torch import nn

from tritonq.blocks.block import blank
from tritonq.conversion.migration import absorb_fold
from tritonq.core.config import QuantParams

#: A module that has moved, with its submodules.
_MODULES = {
    "errors": "core.errors",
    "config": "core.config",
    "reference": "core.reference",
    "timing": "benchmark.timing",
    "measure": "benchmark",
    "kernels": "backends.triton",
    "tuning": "backends.triton.tiling",
    "tuning.search": "tuner.search",
    "tuning.candidates": "tuner.candidates",
    "ops.backend": "backends",
    "nn.fused_linear": "nn.compat.linear",
    **{f"nn.{name}": f"nn.compat.{name}" for name in ("activation", "bmm", "brevitas", "requantizing")},
    **{f"conversion.{name}": f"conversion.analysis.{name}" for name in ("damage", "dataflow", "example", "portable")},
    "conversion.plot": "conversion.report.plot",
    "conversion.offload": "integrations.offload",
    **{f"checkpoint.{name}": f"integrations.{name}" for name in ("heads", "hub", "quantizer", "registration")},
    "nn.routing": "integrations.experts",
}


class _Fusion(tuple):
    """A pickled fusion. Its owner drops it, and is matched again."""

    def __new__(cls, *fields: Any) -> "_Fusion":
        return super().__new__(cls, fields)


def _folded(kind: type[nn.Module]) -> type[nn.Module]:
    """A pickled BatchNorm that the convolution before it had taken over. It becomes a plain one."""

    def set_state(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = kind
        self.__setstate__(state)
        absorb_fold(self)

    return type(f"Folded{kind.__name__}", (kind,), {"__setstate__": set_state})


#: What a module held that has no place of its own any more.
_NAMES: dict[str, dict[str, Any]] = {
    "config": {"Grid": QuantParams},
    "fusion": {},
    "fusion.kinds": {"Fusion": _Fusion},
    "fusion.owner": {"_blank": blank},
    "nn.batch_norm": {"FoldedBatchNorm1d": _folded(nn.BatchNorm1d), "FoldedBatchNorm2d": _folded(nn.BatchNorm2d)},
}


def _new_name(old: str) -> str | None:
    package, _, module = old.rpartition(".")
    new = _MODULES.get(old) or (package in _MODULES and f"{_MODULES[package]}.{module}")
    return f"tritonq.{new}" if new else None


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        old = name.removeprefix("tritonq.")
        if old == name or (old not in _NAMES and _new_name(old) is None):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        old = module.__name__.removeprefix("tritonq.")
        vars(module).update(_NAMES.get(old, {}))
        if (new := _new_name(old)) is not None:
            names = vars(importlib.import_module(new))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for old in ("errors", "config", "reference"):  # `import tritonq` alone made these its attributes
        importlib.import_module(f"tritonq.{old}")
