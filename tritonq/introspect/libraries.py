"""Tell which library a model is from, and make that library's own save methods work with int8 layers."""

import importlib
import sys
from typing import Any

from torch import nn

from tritonq.core.config import FORMATS
from tritonq.core.errors import InputError


def is_transformers_model(model: object) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def is_diffusers_model(model: object) -> bool:
    module = sys.modules.get("diffusers.models.modeling_utils")
    return module is not None and isinstance(model, module.ModelMixin) and hasattr(model, "_internal_dict")


def is_sentence_transformer(model: nn.Module) -> bool:
    """Whether it is one of sentence-transformers' models, each a sequence of steps."""
    is_theirs = any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__)
    return is_theirs and isinstance(model, nn.Sequential)


def check_not_pipeline(taker: str, given: object) -> None:
    """A pipeline of diffusers or transformers is no module, but holds some."""
    attributes = {} if isinstance(given, nn.Module) else getattr(given, "__dict__", {})
    if models := [f"pipeline.{name}" for name, value in attributes.items() if isinstance(value, nn.Module)]:
        raise InputError(
            f"{taker} takes a torch.nn.Module, not {type(given).__name__}; pass one of its models: {', '.join(models)}"
        )


def plugin_for(model: nn.Module) -> Any:
    """The quantizer class that we have registered with the model's library. It knows that library's internals."""
    library = "transformers" if is_transformers_model(model) else "diffusers"
    return importlib.import_module(f"{library}.quantizers.auto").AUTO_QUANTIZER_MAPPING[FORMATS[0]]


def attach_quantizers(model: nn.Module, int8_layers: set[nn.Module]) -> None:
    """Attach the quantizer that `save_pretrained` needs to each part with int8 layers, and detach it from others."""
    for part in model.modules():
        if is_transformers_model(part) or is_diffusers_model(part):
            quantizer_class = plugin_for(part)
            quantizer, is_int8 = vars(part).get("hf_quantizer"), not int8_layers.isdisjoint(part.modules())
            if quantizer is None and is_int8:
                quantizer_class.attach(part)
            elif isinstance(quantizer, quantizer_class) and not is_int8:
                quantizer_class.detach(part)
        elif is_sentence_transformer(part):
            _guard_saving(part, int8_layers.intersection(part.modules()))


def _guard_saving(model: nn.Module, int8_layers: set[nn.Module]) -> None:
    """sentence-transformers reads int8 layers only through transformers. Have it refuse to save any others."""
    readable = {layer for part in filter(is_transformers_model, model.modules()) for layer in part.modules()}
    if vars(model).get("save") is refuse_to_save:
        del vars(model)["save"]
    if int8_layers - readable:
        vars(model)["save"] = refuse_to_save


def refuse_to_save(*_: object, **__: object) -> None:
    raise InputError(
        "sentence-transformers cannot read int8 layers in its own modules, such as Dense; "
        "keep them float with convert(exclude=...), or use tritonq.save and tritonq.load(path, model)"
    )
