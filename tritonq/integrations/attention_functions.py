"""Find the attention function and rotary embedding that a model calls, and tell whether they are the usual ones."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from tritonq.integrations import bodies

#: Arguments that reach the attention function, and that `sdpa_attention_forward` does not read.
_IGNORED = {"position_ids", "use_cache", "cache_position", "return_dict", "scaling", "sliding_window", "is_causal"}
_IGNORED |= {"output_hidden_states", "output_router_logits"}


def function_of(module: Any, home: Any) -> Callable[..., Any]:
    """`home` is the Python module that defines the forward of `module`."""
    name, functions = module.config._attn_implementation, home.ALL_ATTENTION_FUNCTIONS
    if hasattr(functions, "get_interface"):
        return functions.get_interface(name, home.eager_attention_forward)
    return home.eager_attention_forward if name == "eager" else functions[name]


def is_plain(function: Any, options: dict[str, Any]) -> bool:
    """Whether `function(..., **options)` is scaled dot-product attention and no more."""
    for name in options.keys() - _IGNORED:
        if options[name] is not None and options[name] is not False:
            return False
    return bodies.function_name(function) == "sdpa_attention_forward"


def has_usual_rotary(home: Any) -> bool:
    """A traced call uses the model's own, which the compiler fuses."""
    return not torch.compiler.is_compiling() and _is_usual_rotary(home.apply_rotary_pos_emb, home.rotate_half)


@functools.lru_cache(maxsize=256)
def _is_usual_rotary(function: Any, rotate_half: Any) -> bool:
    if isinstance(function, torch.nn.Module):  # the `kernels` package wraps it in one, so that it can be swapped
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    names = bodies.function_name(function), bodies.function_name(rotate_half)
    return names == ("apply_rotary_pos_emb", "rotate_half")


def unknown_function(home: Any) -> str | None:
    """One that keeps a back end's own attention from ever standing in for this version of transformers."""
    caches, sdpa = (sys.modules.get(f"transformers.{name}") for name in ("cache_utils", "integrations.sdpa_attention"))
    functions = {
        f"{kind}.update": getattr(getattr(caches, kind, None), "update", None) for kind in ("Cache", "DynamicLayer")
    }
    functions["sdpa_attention_forward"] = getattr(sdpa, "sdpa_attention_forward", None)
    if home is not None and not has_usual_rotary(home):
        return "apply_rotary_pos_emb"
    return next((name for name, function in functions.items() if bodies.function_name(function) != name), None)
