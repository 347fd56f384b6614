"""Give modules our forwards, run those, and say what they fuse.

A block gets a subclass of its own class, with the same name. No module is replaced or moved.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from tritonq import backends, legacy
from tritonq.blocks import attention, decoder, encoder, int8_cache, layouts, mlp, sequential, stack
from tritonq.blocks.planner import UNKNOWN, Planner, is_int8
from tritonq.blocks.step import Step
from tritonq.core.errors import InputError
from tritonq.core.weight import join
from tritonq.introspect import fingerprints, hooks
from tritonq.nn import plans
from tritonq.ops.checks import is_transformed

Plan = TypeVar("Plan", bound=Callable[..., Callable[..., Any]])

#: By the name of a body: `plan(block, body, planner)` gives a forward, or None if there is nothing to fuse. The forward
#: may answer NotImplemented, before it has done anything, for the block's own to run.
_PLANS: dict[str, Any] = encoder.PLANS | sequential.PLANS
#: The same by the kind of a body's layout.
_PLANS_BY_KIND: dict[Any, Any] = {
    layouts.Block: decoder.plan,
    layouts.SelfAttention: attention.plan,
    layouts.Mlp: mlp.plan,
}

#: The forwards that users have registered, each with its plan.
_registered: list[tuple[Any, Any]] = []


def register_block(block_class: type[nn.Module]) -> Callable[[Plan], Plan]:
    """Decorate `plan(block, step)`, which returns a forward that computes what `block_class.forward` does.

    `step(*layers, norm=None, gate=None, batch_norm=None, residual=False, activation=None)` fuses modules of the block
    into one call. Later conversions and loads give the forward to each module that has this class's own.
    """
    if not (isinstance(block_class, type) and issubclass(block_class, nn.Module)):
        raise InputError(f"register_block takes a subclass of torch.nn.Module, not {block_class!r}")

    def register(plan: Plan) -> Plan:
        def checked(block: nn.Module, body: str, planner: Planner) -> Callable[..., Any]:
            for module in block.modules():  # we cannot tell which of them the plan calls
                if module is not block:
                    planner.bypass(module)
            return plan(block, planner.step)

        _registered.insert(0, (block_class.forward, checked))
        return plan

    return register


def _plan_of(block: nn.Module) -> Any:
    if not torch.compiler.is_compiling() and stack.has_loop(fingerprints.own_class(block)):
        return stack.plan if stack.has_known_blocks(block) else None
    for forward, plan in _registered:
        if getattr(fingerprints.own_class(block), "forward", None) is forward:
            return plan
    return _PLANS.get(fingerprints.name_of(block)) or _PLANS_BY_KIND.get(layouts.kind_of(block))


def _planned(block: nn.Module, ignore_hooks: bool = False) -> tuple[Any, Planner]:
    planner, plan = Planner(ignore_hooks), _plan_of(block)
    if plan is None or (hooks.is_placed(block) and not ignore_hooks):
        planner.obstacles.append((block, UNKNOWN if plan is None else "is placed or offloaded by accelerate"))
        return None, planner
    return planner.attempt(lambda: plan(block, fingerprints.name_of(block), planner)), planner


def _for_keeping(block: nn.Module) -> plans.Made[tuple[Any, list[Any]]]:
    forward, planner = _planned(block)
    return (forward, planner.recorders), planner.inspected, list(planner.facts.values())


def _current_plan(block: nn.Module) -> Any:
    """None if the block's own forward has to run now."""
    if torch.compiler.is_compiling():
        (ours, recorders), _, _ = _for_keeping(block)
    else:
        ours, recorders = plans.plan_for(block, backends.requested(), _for_keeping)
    return None if recorders and any(is_recording() for is_recording in recorders) else ours


@functools.cache
def fused_class(base: Any) -> Any:
    has_loop = stack.has_loop(base)

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (hooks.watches_every_call() or is_transformed()):
            if has_loop:
                out = stack.forward(self, _current_plan, args, kwargs)
            else:
                out = NotImplemented if (ours := _current_plan(self)) is None else ours(self, *args, **kwargs)
            if out is not NotImplemented:
                return out
        if int8_cache.is_wanted(self):
            int8_cache.prepare(self, fingerprints.signature_of(self).cache_in(args, kwargs))
        return base.forward(self, *args, **kwargs)

    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        plans.forget(self)
        base._apply(self, *args, **kwargs)
        _join_groups(self)  # a move leaves each tensor in memory of its own
        return self

    def set_state(self: Any, state: dict[str, Any]) -> None:
        held_fusions = legacy.drop_fusions(state)
        base.__setstate__(self, state)
        if held_fusions or _plan_of(self) is None:
            fuse(self, True)
        _join_groups(self)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank, (base,), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    ours = {"forward": forward, "_apply": apply, "__setstate__": set_state, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (base,), names | ours | {fingerprints.BASE: base})


def blank(base: Any) -> Any:
    """What a pickled block is loaded into."""
    return object.__new__(fused_class(base))


def _join_groups(block: nn.Module) -> None:
    if not hasattr(block, "_modules") or not all(hasattr(module, "_buffers") for module in block._modules.values()):
        return  # a pickle with a cycle in it is still being loaded
    for step in _planned(block, ignore_hooks=True)[1].steps:  # a hook may be gone by the next call
        if len(step.members.layers) > 1:
            join([layer.quantized_weight() for layer in step.members.layers])


def fuse(model: nn.Module, wanted: bool) -> None:
    """Give our forward to every module in `model` that can use one; or take it from all, if none is `wanted`."""
    for module in model.modules():
        plans.forget(module)
        base = fingerprints.own_class(module)
        if not wanted:
            int8_cache.forget(module)
        is_block = wanted and _plan_of(module) is not None
        is_block = is_block and (int8_cache.is_wanted(module) or any(map(is_int8, module.modules())))
        if is_block and fingerprints.name_of(module) == "Sequential":  # most only hold other blocks
            is_block = bool((planner := _planned(module)[1]).steps or planner.obstacles)
        if type(module) is not (kind := fused_class(base) if is_block else base):
            hooks.change_class(module, kind)
        if is_block:
            _join_groups(module)


def is_fused(module: nn.Module) -> bool:
    return fingerprints.own_class(module) is not type(module)


class Fusions(NamedTuple):
    """What one module would fuse in a call without gradients now, and what keeps it from more."""

    path: str
    module: nn.Module
    steps: list[Step]
    remarks: list[str]
    obstacles: list[tuple[Any, str]]


def fusions_in(model: nn.Module) -> Iterator[Fusions]:
    """For the blocks that are called, and for the unknown modules that could fuse several int8 layers."""
    inlined: set[int] = set()
    listed = {id(module) for own in model.modules() if isinstance(own, nn.ModuleList) for module in own}
    for path, module in model.named_modules():
        if id(module) in inlined:
            continue
        if is_fused(module):
            forward, planner = _planned(module)
            if forward is not None:
                used = {id(layer) for step in planner.steps for layer in step.members.layers}
                inlined |= {id(own) for own in planner.inspected if any(id(inner) in used for inner in own.modules())}
            yield Fusions(path, module, planner.steps, planner.remarks * (forward is not None), planner.obstacles)
        elif _plan_of(module) is None and layouts.kind_of(module) is None:
            is_block = id(module) in listed and any("Norm" in type(own).__name__ for own in module.children())
            if sum(map(is_int8, module.modules() if is_block else module.children())) > 1:
                yield Fusions(path, module, [], [], [(module, UNKNOWN)])


def changed_classes(model: nn.Module) -> list[str]:
    """Those of transformers that belong to a family that we know, and have a forward that we do not."""
    kinds = {fingerprints.own_class(module) for module in model.modules() if not fingerprints.name_of(module)}
    names = (kind.__name__ for kind in kinds if kind.__module__.startswith("transformers.models."))
    return sorted(layouts.EXPECTED.intersection(names))
