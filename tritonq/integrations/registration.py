"""Register with transformers and diffusers when their quantizers are imported, and no sooner: that takes seconds."""

import importlib.abc
import sys
from typing import Any

from torch import nn

from tritonq.checkpoint import companions
from tritonq.conversion import convert
from tritonq.integrations import diffusion, hub, origin
from tritonq.nn.layer import int8_layers

#: A library's module, a name that it has once it is complete, and our module that registers with it.
_MODULES = {
    "transformers.quantizers": ("register_quantizer", "tritonq.integrations.quantizer"),
    "diffusers.quantizers": ("DiffusersQuantizer", "tritonq.integrations.diffusion_quantizer"),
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


def attach(model: nn.Module) -> None:
    """Have `save_pretrained` write what `from_pretrained` can read, whether the model is int8 now or float again."""
    for part in (part for part in model.modules() if hub.is_pretrained(part) or diffusion.is_pretrained(part)):
        _, ours = _MODULES["transformers.quantizers" if hub.is_pretrained(part) else "diffusers.quantizers"]
        quantizer = vars(part).get("hf_quantizer")
        if quantizer is None and int8_layers(part):
            importlib.import_module(ours).attach(part)
        elif type(quantizer).__module__ == ours and not int8_layers(part):
            importlib.import_module(ours).detach(part)
    companions.guard(model)


def install() -> None:
    convert.afterwards.append(attach)
    sys.meta_path.insert(0, _Watcher())
    for name in {*_MODULES, _MODELS} & sys.modules.keys():
        _register(sys.modules[name])
