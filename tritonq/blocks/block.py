"""Install fused forwards on modules, run them, and report what they fuse.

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

#: A fused forward. It may return NotImplemented, before it has done anything, to have the original forward run.
_Forward = Callable[..., Any]
#: `plan(block, body, planner)` returns the fused forward, or None if there is nothing to fuse.
_PlanFunction = Callable[[nn.Module, str, Planner], _Forward | None]

#: The plan functions, by the name of the known forward (its body).
_PLANS: dict[str, _PlanFunction] = {**encoder.PLANS, **sequential.PLANS}
#: The plan functions for forwards that have a layout, by the type of the layout.
_PLANS_BY_KIND: dict[type | None, _PlanFunction] = {
    layouts.Block: decoder.plan,
    layouts.SelfAttention: attention.plan,
    layouts.Mlp: mlp.plan,
}

#: The forwards that users have registered, each with its plan.
_registered: list[tuple[_Forward, _PlanFunction]] = []


def register_block(block_class: type[nn.Module]) -> Callable[[Plan], Plan]:
    """Decorate `plan(block, step)`, which returns a forward that computes what `block_class.forward` does.

    `step(*layers, norm=None, gate=None, batch_norm=None, residual=False, activation=None)` fuses modules of the block
    into one call. Later conversions and loads install it on each module whose forward is that of this class.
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


def _registered_plan(base: type) -> _PlanFunction | None:
    for forward, plan in _registered:
        if getattr(base, "forward", None) is forward:
            return plan
    return None


def _plan_of(block: nn.Module) -> _PlanFunction | None:
    if (plan := _registered_plan(base := fingerprints.original_class(block))) is not None:
        return plan
    if not torch.compiler.is_compiling() and stack.has_loop(base):
        return stack.plan if stack.has_known_blocks(block) else None
    return _PLANS.get(fingerprints.name_of(block)) or _PLANS_BY_KIND.get(layouts.kind_of(block))


def _make_plan(block: nn.Module, ignore_hooks: bool = False) -> tuple[_Forward | None, Planner]:
    planner, plan = Planner(ignore_hooks), _plan_of(block)
    if plan is None or (hooks.is_placed(block) and not ignore_hooks):
        planner.obstacles.append((block, UNKNOWN if plan is None else "is placed or offloaded by accelerate"))
        return None, planner
    return planner.attempt(lambda: plan(block, fingerprints.name_of(block), planner)), planner


def _make_cacheable_plan(block: nn.Module) -> plans.Made[tuple[_Forward | None, list[Callable[[], bool]]]]:
    forward, planner = _make_plan(block)
    return (forward, planner.recorders), planner.inspected, list(planner.facts.values())


def _current_plan(block: nn.Module) -> _Forward | None:
    """The fused forward, or None if the block's original forward has to run now."""
    if torch.compiler.is_compiling():
        (forward, recorders), _, _ = _make_cacheable_plan(block)
    else:
        forward, recorders = plans.plan_for(block, backends.requested(), _make_cacheable_plan)
    return None if recorders and any(is_recording() for is_recording in recorders) else forward


@functools.cache
def fused_class(base: Any) -> type[nn.Module]:
    has_loop = stack.has_loop(base)

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (hooks.watches_every_call() or is_transformed()):
            if has_loop and _registered_plan(base) is None:
                out = stack.forward(self, _current_plan, args, kwargs)
            else:
                out = NotImplemented if (fused := _current_plan(self)) is None else fused(self, *args, **kwargs)
            if out is not NotImplemented:
                return out
        if int8_cache.is_wanted(self):
            int8_cache.prepare(self, fingerprints.signature_of(self).cache_in(args, kwargs))
        return base.forward(self, *args, **kwargs)

    def apply(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        plans.forget(self)
        base._apply(self, *args, **kwargs)
        _join_groups(self)  # a move leaves each tensor in memory of its own
        return self

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        held_fusions = legacy.drop_fusions(state)
        base.__setstate__(self, state)
        if held_fusions or _plan_of(self) is None:
            fuse(self, True)
        _join_groups(self)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (base,), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    methods = {"forward": forward, "_apply": apply, "__setstate__": set_state, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (base,), names | methods | {fingerprints.BASE: base})


def blank(base: type) -> nn.Module:
    """The empty object that a pickled block is loaded into."""
    return object.__new__(fused_class(base))


def _join_groups(block: nn.Module) -> None:
    if not hasattr(block, "_modules") or not all(hasattr(module, "_buffers") for module in block._modules.values()):
        return  # a pickle with a cycle in it is still being loaded
    for step in _make_plan(block, ignore_hooks=True)[1].steps:  # a hook may be gone by the next call
        if len(step.members.layers) > 1:
            join([layer.quantized_weight() for layer in step.members.layers])


def fuse(model: nn.Module, wanted: bool) -> None:
    """Install a fused forward on every module in `model` that can use one. If not `wanted`, remove them all."""
    for module in model.modules():
        plans.forget(module)
        base = fingerprints.original_class(module)
        if not wanted:
            int8_cache.forget(module)
        is_block = wanted and _plan_of(module) is not None
        is_block = is_block and (int8_cache.is_wanted(module) or any(map(is_int8, module.modules())))
        if is_block and fingerprints.name_of(module) == "Sequential":  # most only hold other blocks
            is_block = bool((planner := _make_plan(module)[1]).steps or planner.obstacles)
        if type(module) is not (kind := fused_class(base) if is_block else base):
            hooks.change_class(module, kind)
        if is_block:
            _join_groups(module)


def is_fused(module: nn.Module) -> bool:
    return fingerprints.original_class(module) is not type(module)


class Fusions(NamedTuple):
    """What one module would fuse now in a call without gradients, and what prevents further fusion."""

    path: str
    module: nn.Module
    steps: list[Step]
    remarks: list[str]
    obstacles: list[tuple[object, str]]


def fusions_in(model: nn.Module) -> Iterator[Fusions]:
    """An entry for each fused block that is called, and each unknown module that could fuse several int8 layers."""
    inlined: set[int] = set()
    listed = {id(module) for parent in model.modules() if isinstance(parent, nn.ModuleList) for module in parent}
    for path, module in model.named_modules():
        if id(module) in inlined:
            continue
        if is_fused(module):
            forward, planner = _make_plan(module)
            if forward is not None:
                used = {id(layer) for step in planner.steps for layer in step.members.layers}
                inlined |= {id(part) for part in planner.inspected if any(id(sub) in used for sub in part.modules())}
            remarks = [] if forward is None else planner.remarks
            yield Fusions(path, module, planner.steps, remarks, planner.obstacles)
        elif _plan_of(module) is None and layouts.kind_of(module) is None:
            is_block = id(module) in listed and any("Norm" in type(child).__name__ for child in module.children())
            if sum(map(is_int8, module.modules() if is_block else module.children())) > 1:
                yield Fusions(path, module, [], [], [(module, UNKNOWN)])


def changed_classes(model: nn.Module) -> list[str]:
    """The names of transformers' classes in `model` that belong to a known family but have an unknown forward."""
    kinds = {fingerprints.original_class(module) for module in model.modules() if not fingerprints.name_of(module)}
    names = (kind.__name__ for kind in kinds if kind.__module__.startswith("transformers.models."))
    return sorted(layouts.EXPECTED.intersection(names))
