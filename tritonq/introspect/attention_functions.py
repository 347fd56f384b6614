"""Find the attention function and the rotary embedding that a model calls, and say what the known ones compute."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq.introspect import fingerprints


class Function(NamedTuple):
    """How a known attention function differs from the others."""

    is_eager: bool  # it adds its mask whatever its dtype, is never causal without one, and returns its weights
    reads: tuple[str, ...] = ()  # which it applies of "softcap", "position_bias" and "s_aux", the sinks
    ignores: tuple[str, ...] = ()

    @property
    def takes(self) -> tuple[str, ...]:
        return self.reads + self.ignores


FUNCTIONS = {
    "sdpa_attention_forward": Function(False, reads=("position_bias",)),
    "sdpa_attention_forward-5.17": Function(False, reads=("position_bias",), ignores=("softcap",)),
    "eager_attention_forward": Function(True),
    "t5.eager_attention_forward": Function(True, reads=("position_bias",)),
    "gemma2.eager_attention_forward": Function(True, reads=("softcap",)),
    "gpt_oss.eager_attention_forward": Function(True, reads=("s_aux",)),
    "eager_paged_attention_forward": Function(True, reads=("s_aux",), ignores=("softcap",)),
}

#: Options that reach the attention function and can be ignored. The known functions take a window from the mask.
_IGNORED = {"position_ids", "use_cache", "cache_position", "return_dict", "sliding_window", "is_causal"}
_IGNORED |= {"output_hidden_states", "output_router_logits"}


class Rotary(NamedTuple):
    turns_pairs: bool
    table: Callable[[Tensor], Tensor]  # expands the model's cosines or sines to one for each channel


_USUAL_ROTARY = Rotary(False, lambda table: table)

#: By the bodies of `apply_rotary_pos_emb` and of the function that it calls.
_ROTARIES = {
    ("apply_rotary_pos_emb", "rotate_half"): _USUAL_ROTARY,
    ("glm.apply_rotary_pos_emb", "glm.rotate_half"): Rotary(
        True, lambda table: table[..., : table.shape[-1] // 2].repeat_interleave(2, dim=-1)
    ),
    ("gpt_oss.apply_rotary_pos_emb", "gpt_oss._apply_rotary_emb"): Rotary(False, lambda table: table.repeat(1, 1, 2)),
}


def function_of(config: Any, modeling_module: ModuleType) -> Callable[..., Any]:
    """The attention function that `config` selects. `modeling_module` defines the attention's forward."""
    name, functions = config._attn_implementation, modeling_module.ALL_ATTENTION_FUNCTIONS
    if hasattr(functions, "get_interface"):
        return functions.get_interface(name, modeling_module.eager_attention_forward)
    return modeling_module.eager_attention_forward if name == "eager" else functions[name]


@fingerprints.constant_when_traced
def name_of(function: Callable[..., Any]) -> str:
    """The name of its body, if that is known. `FUNCTIONS` goes by it."""
    return fingerprints.function_name(function)


def asks_for_more(options: dict[str, Any], known: tuple[str, ...] = ()) -> bool:
    """Whether any of these options for an attention function could change its result, beside the `known` ones."""
    return any(
        options[name] is not None and options[name] is not False for name in options.keys() - _IGNORED - {*known}
    )


def has_usual_rotary(modeling_module: ModuleType, cos: Tensor, x: Tensor) -> bool:
    """Whether our version of Llama's rotary embedding applies. A traced call keeps the model's, for the compiler."""
    return not torch.compiler.is_compiling() and cos.dtype == x.dtype and rotary_of(modeling_module) is _USUAL_ROTARY


def rotary_of(modeling_module: ModuleType) -> Rotary | None:
    name = "_apply_rotary_emb" if hasattr(modeling_module, "_apply_rotary_emb") else "rotate_half"
    helper = getattr(modeling_module, name, None)
    is_whole = callable(modeling_module.apply_rotary_pos_emb) and callable(helper)  # the compiler guards what is read
    return _ROTARIES.get(_rotary_bodies(modeling_module.__name__, helper)) if is_whole else None


@fingerprints.constant_when_traced
def _rotary_bodies(namespace: str, helper: object) -> tuple[str, str]:
    return _bodies(fingerprints.namespace(namespace).apply_rotary_pos_emb, helper)


@functools.lru_cache(maxsize=256)
def _bodies(function: object, helper: object) -> tuple[str, str]:
    if isinstance(function, torch.nn.Module):  # the `kernels` package wraps it in one, so that it can be swapped
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return fingerprints.function_name(function), fingerprints.function_name(helper)
