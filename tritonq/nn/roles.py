"""What the members of a fusion do in place of their own `forward`, while their owner is running in this thread."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

#: From a module and its input to its output.
Role = Callable[[Any, Any], Any]


class _Current(threading.local):
    def __init__(self) -> None:
        self.roles: tuple[tuple[nn.Module, Role], ...] = ()
        self.examiner: Any = None  # while `convert` checks fusions, it runs each owner's call


CURRENT = _Current()


def role_of(module: nn.Module, but: Role | None = None) -> Role | None:
    """The first that `module` has."""
    for member, role in CURRENT.roles:
        if member is module and role is not but:
            return role
    return None
