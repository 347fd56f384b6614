"""Register with transformers, diffusers and PEFT when they are imported, and no sooner: that takes seconds."""

import importlib.abc
import sys
from typing import Any

from tritonq.introspect import origin

#: A library's module, a name that it has once it is complete, and our module that registers with it.
_MODULES = {
    "transformers.quantizers": ("register_quantizer", "tritonq.plugins.transformers_quantizer"),
    "diffusers.quantizers": ("DiffusersQuantizer", "tritonq.plugins.diffusers_quantizer"),
    "diffusers.loaders.peft": ("PeftAdapterMixin", "tritonq.plugins.diffusers_lora"),
    "peft": ("__all__", "tritonq.plugins.peft"),
}
_MODELS = "transformers.modeling_utils"


def _register(module: Any) -> None:
    if module.__name__ == _MODELS and hasattr(module, "PreTrainedModel"):
        origin.watch(module.PreTrainedModel)
    if module.__name__ in _MODULES and hasattr(module, _MODULES[module.__name__][0]):
        importlib.import_module(_MODULES[module.__name__][1])


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in (*_MODULES, _MODELS):
            return None
        others = (each for each in sys.meta_path if hasattr(each, "find_spec") and not isinstance(each, _Watcher))
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Watcher())
    for name in {*_MODULES, _MODELS} & sys.modules.keys():
        _register(sys.modules[name])
