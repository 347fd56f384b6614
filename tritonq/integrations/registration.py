"""Register with transformers when its quantizers are imported, and no sooner: that takes seconds."""

import importlib.abc
import sys
from typing import Any

from torch import nn

from tritonq.checkpoint import native
from tritonq.conversion import convert
from tritonq.integrations import hub
from tritonq.nn.layer import int8_layers

_MODULE = "transformers.quantizers"


def _register() -> None:
    importlib.import_module("tritonq.integrations.quantizer")


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODULE:
            return None
        others = (each for each in sys.meta_path if hasattr(each, "find_spec") and not isinstance(each, _Watcher))
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                if module.__name__ == _MODULE and hasattr(module, "register_quantizer"):
                    _register()

            spec.loader.exec_module = execute_and_register
        return spec


def attach(model: nn.Module) -> None:
    """Have `save_pretrained` of a converted model write a checkpoint that `from_pretrained` can read."""
    for part in filter(hub.is_pretrained, model.modules()):
        if getattr(part, "hf_quantizer", None) is None and int8_layers(part):
            from tritonq.integrations.quantizer import TritonqConfig, TritonqQuantizer

            vars(part)["hf_quantizer"] = TritonqQuantizer(TritonqConfig(quant_method=native.FORMAT))


def install() -> None:
    convert.afterwards.append(attach)
    if _MODULE not in sys.modules:
        sys.meta_path.insert(0, _Watcher())
    elif hasattr(sys.modules[_MODULE], "register_quantizer"):
        _register()
