"""Wrap a function of another library."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def patch(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Have a function, method or class method call `replacement(original, *args, **kwargs)`, if `owner` has it.

    It keeps its signature, which diffusers reads to tell what PEFT can do.
    """
    if (member := inspect.getattr_static(owner, name, None)) is None:
        return
    original = member.__func__ if isinstance(member, classmethod) else member

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, classmethod(patched) if isinstance(member, classmethod) else patched)
