"""Make a model's attention modules keep their keys and values in int8."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.blocks.layouts import SelfAttention, kind_of, layout_of
from tritonq.blocks.planner import NotFusableError
from tritonq.core.attention import decode, encode
from tritonq.core.errors import InputError
from tritonq.introspect import attention_functions, fingerprints, kv_cache, paged_cache

#: The attribute that turns the int8 cache on for an attention module. Pickles hold it.
_SETTING = "tritonq_kv_cache"
_CACHE_ARGUMENTS = {"cache", "past_key_values", "past_key_value", "layer_past", "cache_params"}
#: A channel counts as constant if the rotary embedding rotates it by less than a radian over this many tokens.
_CONSTANT_OVER = 4096


def is_wanted(module: nn.Module) -> bool:
    return _SETTING in module.__dict__


def is_used_in(model: nn.Module) -> bool:
    return any(map(is_wanted, model.modules()))


def attentions_of(model: nn.Module) -> list[nn.Module]:
    """All the modules that write to a cache. Raises InputError if there are none, or if one of them is unknown."""
    with_cache = {name: module for name, module in model.named_modules() if _takes_a_cache(module)}
    writers = {name: module for name, module in with_cache.items() if sum(map(_takes_a_cache, module.modules())) == 1}
    for name, module in writers.items():
        if not _is_known(module):
            raise InputError(
                f"kv_cache='int8' needs a decoder's attention that tritonq knows, and {name or 'the model'} "
                f"({type(module).__name__}) is none; leave the option out"
            )
    if not writers:
        raise InputError(f"kv_cache='int8' needs a model with a KV cache, and {type(model).__name__} has none")
    return list(writers.values())


def _takes_a_cache(module: nn.Module) -> bool:
    return not _CACHE_ARGUMENTS.isdisjoint(inspect.signature(type(module).forward).parameters)


def _is_known(module: nn.Module) -> bool:
    try:
        return kind_of(module) is SelfAttention and layout_of(module).is_decoder
    except NotFusableError:
        return False


def enable(model: nn.Module) -> None:
    for module in attentions_of(model):
        vars(module)[_SETTING] = "int8"


def forget(module: nn.Module) -> None:
    vars(module).pop(_SETTING, None)


def prepare(module: Any, cache: Any) -> None:
    """Switch the module's layer of `cache` to int8, if it asks for that. Call it before the module writes there."""
    if cache is not None and is_wanted(module):
        layer = kv_cache.layer_for_int8(cache, module.layer_idx)
        if not layer.is_int8:
            layer.make_int8(key_offset(module))


def update(
    module: Any, cache: Any, key: Tensor, value: Tensor, named: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """`kv_cache.update`, in int8 if the module asks for that. A paged cache is handed the entries' bytes as floats."""
    if not (is_wanted(module) and paged_cache.is_from_engine(cache)):
        prepare(module, cache)
        return kv_cache.update(cache, key, value, module.layer_idx, named, kwargs)
    offset, dtype = key_offset(module), key.dtype
    entries = encode(key, offset).view(dtype), encode(value).view(dtype)
    keys, values = (x.view(torch.int8) for x in kv_cache.update(cache, *entries, module.layer_idx, named, kwargs))
    return decode(keys, offset).to(dtype), decode(values).to(dtype)


def key_offset(module: Any) -> Tensor | None:
    """The part of the keys' bias that is the same at every position. A large one would waste the int8 range."""
    layout: SelfAttention = layout_of(module)
    bias, size = getattr(layout.inputs[len(layout.inputs) // 2], "bias", None), layout.size
    if bias is None or bias.is_meta or layout.norms:
        return None
    bias = bias.detach().float() if layout.queries == 0 else bias.detach().float().split(layout.split([len(bias)]))[1]
    is_constant = torch.ones(size, dtype=torch.bool, device=bias.device)
    if layout.has_rotary:
        rope = getattr(module.config, "rope_parameters", None) or {}
        rotary = attention_functions.rotary_of(fingerprints.namespace(fingerprints.signature_of(module).namespace))
        if rotary is None or "rope_theta" not in rope:
            return None
        pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
        is_slow = rope["rope_theta"] ** (torch.arange(pairs, device=bias.device) / pairs) > _CONSTANT_OVER
        is_constant[: 2 * pairs] = is_slow.repeat_interleave(2) if rotary.turns_pairs else is_slow.repeat(2)
    return bias.view(-1, size) * is_constant
