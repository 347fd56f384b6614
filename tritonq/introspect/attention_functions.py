"""Find the attention function and the rotary embedding that a model calls, and say what the known ones compute."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq.introspect import fingerprints


class Function(NamedTuple):
    """How a known attention function differs from the others."""

    is_eager: bool  # it adds its mask whatever its dtype, is never causal without one, and returns its weights
    reads: tuple[str, ...] = ()  # which of the options "softcap" and "s_aux", the sinks, it applies
    ignores: tuple[str, ...] = ()

    @property
    def takes(self) -> tuple[str, ...]:
        return self.reads + self.ignores


FUNCTIONS = {
    "sdpa_attention_forward": Function(False),
    "sdpa_attention_forward-5.17": Function(False, ignores=("softcap",)),
    "eager_attention_forward": Function(True),
    "gemma2.eager_attention_forward": Function(True, reads=("softcap",)),
    "gpt_oss.eager_attention_forward": Function(True, reads=("s_aux",)),
    "eager_paged_attention_forward": Function(True, reads=("s_aux",), ignores=("softcap",)),
}

#: Options that reach the attention function, and need nothing of us. These functions take a window from the mask.
_IGNORED = {"position_ids", "use_cache", "cache_position", "return_dict", "sliding_window", "is_causal"}
_IGNORED |= {"output_hidden_states", "output_router_logits"}


class Rotary(NamedTuple):
    turns_pairs: bool
    table: Callable[[Tensor], Tensor]  # from the model's cosines or sines to one for each channel


_USUAL_ROTARY = Rotary(False, lambda table: table)

#: By the bodies of `apply_rotary_pos_emb` and of the function that it calls.
_ROTARIES = {
    ("apply_rotary_pos_emb", "rotate_half"): _USUAL_ROTARY,
    ("glm.apply_rotary_pos_emb", "glm.rotate_half"): Rotary(
        True, lambda table: table[..., : table.shape[-1] // 2].repeat_interleave(2, dim=-1)
    ),
    ("gpt_oss.apply_rotary_pos_emb", "gpt_oss._apply_rotary_emb"): Rotary(False, lambda table: table.repeat(1, 1, 2)),
}


def function_of(config: Any, home: Any) -> Callable[..., Any]:
    """`home` is the Python module that defines the attention's forward."""
    name, functions = config._attn_implementation, home.ALL_ATTENTION_FUNCTIONS
    if hasattr(functions, "get_interface"):
        return functions.get_interface(name, home.eager_attention_forward)
    return home.eager_attention_forward if name == "eager" else functions[name]


def asks_for_more(options: dict[str, Any], known: tuple[str, ...] = ()) -> bool:
    """Whether any of these options for an attention function could change its result, beside the `known` ones."""
    return any(
        options[name] is not None and options[name] is not False for name in options.keys() - _IGNORED - {*known}
    )


def has_usual_rotary(home: Any, cos: Tensor, x: Tensor) -> bool:
    """A traced call uses the model's own, which the compiler fuses."""
    return not torch.compiler.is_compiling() and cos.dtype == x.dtype and rotary_of(home) is _USUAL_ROTARY


def rotary_of(home: Any) -> Rotary | None:
    return _rotary(home.apply_rotary_pos_emb, vars(home).get("_apply_rotary_emb") or vars(home).get("rotate_half"))


@functools.lru_cache(maxsize=256)
def _rotary(function: Any, helper: Any) -> Rotary | None:
    if isinstance(function, torch.nn.Module):  # the `kernels` package wraps it in one, so that it can be swapped
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return _ROTARIES.get((fingerprints.function_name(function), fingerprints.function_name(helper)))
