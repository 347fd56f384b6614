"""Run a module's fusions during its `forward`.

An owner, a norm or an activation gets a subclass of its own class, with the same name. Hooks could not skip a norm's
forward nor close after an interruption, and a patched instance would not survive DataParallel.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.fusion.kinds import Fusion, Roles
from tritonq.nn.deferred import real
from tritonq.nn.roles import CURRENT, role_of
from tritonq.nn.single import SingleLayer


def fusions_of(module: nn.Module) -> tuple[Fusion, ...]:
    return vars(module).get("_tritonq_fusions", ())


def set_all(model: nn.Module, fusions: Mapping[str, Sequence[Fusion]]) -> None:
    """`fusions`, by the name of their owner, in place of all that `model` had."""
    for module in model.modules():
        if own_class(module) is not type(module):
            module.__class__ = own_class(module)
        for name in ("_tritonq_fusions", "_is_fused"):
            vars(module).pop(name, None)
    for name, own in fusions.items():
        owner = model.get_submodule(name)
        for member in (owner.get_submodule(path) for fusion in own for path in fusion.members):
            if isinstance(member, SingleLayer):
                member._is_fused = True
            else:
                _take_part(member)
        if own:
            _take_part(owner)
            # A gate's role comes first, as it calls on the sharing one.
            vars(owner)["_tritonq_fusions"] = tuple(sorted(own, key=lambda fusion: fusion.kind != "gate"))


def own_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_tritonq_base", type(module))


def is_hooked(module: nn.Module) -> bool:
    """A hook, or a patch such as accelerate's, would see a deferred value or be skipped."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return "forward" in module.__dict__ and getattr(module.forward, "__func__", None) is not type(module).forward


def members_of(owner: nn.Module, fusion: Fusion) -> list[nn.Module] | None:
    """None if one is hooked or gone. It runs on every call of the owner."""
    members = []
    for path in fusion.members + fusion.through:
        module: Any = owner
        for name in path.split("."):
            if (module := module._modules.get(name)) is None:
                return None
        if module._forward_hooks or module._forward_pre_hooks or ("forward" in module.__dict__ and is_hooked(module)):
            return None
        if path in fusion.members:
            if not (isinstance(module, SingleLayer) or hasattr(module, "_own_forward")):
                return None  # it has been wrapped or replaced, and would not know its role
            members.append(module)
    return members


def run_fused(owner: Any, fusions: Sequence[Fusion], args: Any, kwargs: Any) -> Any:
    roles: Roles = []
    for fusion in fusions:
        if (members := members_of(owner, fusion)) is not None:
            roles += fusion.roles(members) or ()
    outer = CURRENT.roles
    CURRENT.roles = (*roles, *outer)
    try:
        out = owner._own_forward(*args, **kwargs)
    finally:
        CURRENT.roles = outer
    return out if outer or isinstance(out, Tensor) else real(out)


def _forward(module: Any, args: Any, kwargs: Any) -> Any:
    if module._tritonq_fusions:
        everywhere = torch.nn.modules.module
        if CURRENT.examiner is not None:
            return CURRENT.examiner(module, args, kwargs)
        if not (torch.is_grad_enabled() or everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks):
            return run_fused(module, module._tritonq_fusions, args, kwargs)
    elif len(args) == 1 and not kwargs and (role := role_of(module)) is not None:
        return role(module, args[0])
    return module._own_forward(*args, **kwargs)


@functools.cache
def _subclass(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, args, kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base,), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    ours = {"forward": forward, "__reduce_ex__": reduce, "_own_forward": base.forward}
    return type(base)(base.__name__, (base,), names | ours | {"_tritonq_base": base, "_tritonq_fusions": ()})


def _blank(base: Any) -> Any:
    return object.__new__(_subclass(base))


def _take_part(module: nn.Module) -> None:
    if not is_hooked(module):
        vars(module).pop("forward", None)  # what accelerate leaves behind, bound to the class's own
    module.__class__ = _subclass(own_class(module))


def members_in_force(owner: nn.Module, fusion: Fusion) -> list[nn.Module] | None:
    """None if a call of `owner` would now run without the fusion."""
    members = members_of(owner, fusion)
    return None if members is None or fusion.roles(members) is None or "_hf_hook" in vars(owner) else members
