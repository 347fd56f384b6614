"""Layers that could convert, and stay float by default because of what they are for."""

from collections.abc import Iterator

from torch import nn

from tritonq.introspect import libraries, tokens

#: What transformers calls the small layers that users train for a task, and that PEFT saves whole.
_TASK_HEADS = ("classifier", "pre_classifier", "classification_head", "score", "qa_outputs", "multiple_choice_head")


def float_by_default(model: nn.Module) -> dict[int, str]:
    """The reason for each such module, by its id. `include` overrides it."""
    reasons = dict.fromkeys(output_heads(model), "output head")
    for module in model.modules():
        if type(module).__name__ == "Dense" and type(module).__module__.startswith("sentence_transformers."):
            reasons[id(module.linear)] = "sentence-transformers loads it in float"
        if isinstance(module, nn.Conv1d | nn.Conv2d) and not isinstance(module, nn.modules.lazy.LazyModuleMixin):
            if module.groups == module.in_channels > 1:
                reasons[id(module)] = "depthwise, so tensor cores cannot speed it up"
            elif module.in_channels <= 3:
                reasons[id(module)] = "a stem, with too few channels for tensor cores"
        reasons |= dict.fromkeys(map(id, _routers(module)), "router")
        if tokens.is_from_transformers(module):
            heads = (head for name, head in module.named_children() if name in _TASK_HEADS)
            for layer in (part for head in heads for part in head.modules()):
                reasons.setdefault(id(layer), "task head")
        if libraries.is_diffusers_model(module):  # T5 asks for it too, but only so that fp16 does not overflow
            is_kept = libraries.plugin_for(module).kept_in_fp32
            kept = (id(layer) for name, layer in module.named_modules() if is_kept(module, name))
            reasons |= dict.fromkeys(kept, "the model asks for float32 here")
    return reasons


def output_heads(model: nn.Module) -> set[int]:
    """Ids of the layers that give a language model's logits."""
    heads = set()
    for path, module in model.named_modules():
        if path.rpartition(".")[2] == "lm_head":
            heads.add(id(module))
        if callable(getter := getattr(module, "get_output_embeddings", None)):
            heads.add(id(getter()))
    return heads


def adapters(model: nn.Module) -> set[int]:
    """Ids of the modules within PEFT's adapters. They are small, may be trained, and PEFT reads their weights."""
    ids: set[int] = set()
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapter := getattr(module, name, None), nn.Module):
                ids.update(map(id, adapter.modules()))
            base = getattr(module, "base_layer", None)
            if isinstance(base, nn.MultiheadAttention) or hasattr(module, "parameter_name"):
                ids.add(id(base))  # these adapters write into the weight on every call
    return ids


def _routers(block: nn.Module) -> Iterator[nn.Module]:
    """The routers of a mixture of experts: layers beside the experts that score each one, or a shared one."""
    children = dict(block.named_children())
    counts = {_count(child) for name, child in children.items() if "expert" in name.lower() or _stacked(child)} - {0}
    if not counts:
        return
    for name, child in children.items():
        if _count(child) and "expert" in name.lower():
            continue
        named = "rout" in name.lower() or "gat" in name.lower()
        for module in child.modules() if named else (child,):
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() == 2:
                if "rout" in name.lower() or len(weight) in counts or (named and len(weight) == 1):
                    yield module


def _stacked(module: nn.Module) -> int:
    """The number of experts in a module that holds them as 3-D parameters, or 0."""
    if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
        return 0
    tensors = (*module.parameters(recurse=False), *(getattr(child, "codes", None) for child in module.children()))
    real = (tensor for tensor in tensors if tensor is not None and not nn.parameter.is_lazy(tensor))
    return next((len(tensor) for tensor in real if tensor.dim() == 3 and len(tensor) > 1), 0)


def _count(experts: nn.Module) -> int:
    return len(experts) if isinstance(experts, nn.ModuleList | nn.ModuleDict) else _stacked(experts)
