"""Modules that run one after another: nn.Sequential, and the blocks of ResNets, which also add a residual.

Each int8 layer is fused with the norm before it, and the BatchNorm and activation after it. With static scales, it
passes int8 codes to the next layer.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from tritonq.blocks import parts
from tritonq.blocks.planner import Planner, is_int8, unary
from tritonq.blocks.step import Members
from tritonq.introspect import fingerprints, hooks

#: The children that each known forward calls, in order.
_PATHS = {
    "ResNetConvLayer": ("convolution", "normalization", "activation"),
    "ResNetShortCut": ("convolution", "normalization"),
}
#: The same for the main path of a residual block, then its shortcut and its last activation.
_RESIDUAL_PATHS = {
    "ResNetBasicLayer": (("layer",), "shortcut", "activation"),
    "BasicBlock": (("conv1", "bn1", "relu", "conv2", "bn2"), "downsample", "relu"),
    "Bottleneck": (("conv1", "bn1", "relu", "conv2", "bn2", "relu", "conv3", "bn3"), "downsample", "relu"),
}


def _children(module: Any) -> list[nn.Module] | None:
    body = fingerprints.name_of(module)
    if body == "Sequential" and type(module).__iter__ is nn.Sequential.__iter__:
        return list(module)
    names = _RESIDUAL_PATHS[body][0] if body in _RESIDUAL_PATHS else _PATHS.get(body)
    return None if names is None else [getattr(module, name) for name in names]


def _flattened(modules: Sequence[nn.Module], planner: Planner) -> list[nn.Module]:
    """The modules with nested sequences expanded, and without those that do nothing."""
    flat: list[nn.Module] = []
    for module in modules:
        body = fingerprints.name_of(module)
        if body in ("Sequential", "Dropout", "Identity", *_PATHS):
            planner.inspected.append(module)
            inner = [] if parts.does_nothing(module) else _children(module)
            if inner is not None and hooks.recorders_on(module) == []:
                flat += _flattened(inner, planner)
                continue
        flat.append(module)
    return flat


def _grouped(modules: list[nn.Module], is_layer: Callable[[nn.Module], bool], planner: Planner) -> list[Any]:
    """The modules, with each layer and the neighbours that it can fuse replaced by the `Members` of a step."""

    def can_bypass(module: object) -> bool:
        return planner.attempt(lambda: planner.bypass(module) or True) is not None  # type: ignore[func-returns-value]

    items: list[Any] = []
    for module in modules:
        last = items[-1] if items else None
        is_open = isinstance(last, Members) and last.activation is None
        if fingerprints.name_of(module):  # a change to one of its settings may let it join a step
            planner.inspected.append(module)
        if is_layer(module) and can_bypass(module):
            width = module.in_features if isinstance(module, nn.Linear) else 0
            has_norm = width and parts.norm_in(last, width) is not None and can_bypass(last)
            items.append(Members(items.pop() if has_norm else None, None, (module,), None, False, None))
        elif is_open and last.batch_norm is None and parts.is_batch_norm(module, last.layers[0]) and can_bypass(module):  # type: ignore[union-attr]
            items[-1] = last._replace(batch_norm=module)  # type: ignore[union-attr]
        elif is_open and parts.activation_in(module) is not None and can_bypass(module):
            items[-1] = last._replace(activation=module)  # type: ignore[union-attr]
        else:
            items.append(module)
    return items


def _follows(item: object, previous: object) -> bool:
    """Whether the layer of `item` reads the output of the step before it, and is of the same kind."""
    if not (isinstance(item, Members) and isinstance(previous, Members)) or item.norm is not None:
        return False
    pair = (item.layers[0], previous.layers[0])
    return any(all(isinstance(layer, kind) for layer in pair) for kind in (nn.Linear, nn.Conv1d, nn.Conv2d))


def _passes_codes(previous: Any, item: Any) -> bool:
    if not _follows(item, previous) or item.layers[0].input_params() is None:
        return False
    first, second = previous.layers[0], item.layers[0]
    return (first.float_dtype, first.compute_device) == (second.float_dtype, second.compute_device)


def _calls(items: list[Any], planner: Planner) -> list[Callable[..., Any]]:
    calls: list[Callable[..., Any]] = []
    for i, item in enumerate(items):
        if not isinstance(item, Members):
            calls.append(item)
            continue
        takes_codes = i > 0 and _passes_codes(items[i - 1], item)
        feeds = items[i + 1].layers[0] if i + 1 < len(items) and _passes_codes(item, items[i + 1]) else None
        is_alone = item.norm is None and item.batch_norm is None and item.activation is None and not item.residual
        if is_alone and not takes_codes and feeds is None:
            calls.append(item.layers[0])
        else:
            calls.append(planner.step_of(item, takes_codes, feeds))
    return calls


def _call_in_order(calls: Sequence[Callable[..., Any]], x: Any) -> Any:
    for call in calls:
        x = call(x)
    return x


def sequence(block: nn.Module, body: str, planner: Planner) -> Callable[..., Any] | None:
    calls = _calls(_grouped(_flattened(_children(block) or [], planner), is_int8, planner), planner)
    return unary(functools.partial(_call_in_order, calls)) if planner.steps else None


def residual_block(block: nn.Module, body: str, planner: Planner) -> Callable[..., Any] | None:
    _, shortcut, activation = _RESIDUAL_PATHS[body]
    items = _grouped(_flattened(_children(block) or [], planner), is_int8, planner)
    if not items or not isinstance(items[-1], Members) or items[-1].activation is not None:
        return None
    items[-1] = items[-1]._replace(residual=True, activation=getattr(block, activation))
    *calls, last = _calls(items, planner)
    shortcuts = [] if getattr(block, shortcut) is None else [getattr(block, shortcut)]
    shortcut_calls = _calls(_grouped(_flattened(shortcuts, planner), is_int8, planner), planner)
    return unary(lambda x: last(_call_in_order(calls, x), _call_in_order(shortcut_calls, x)))


def chained_layers(model: nn.Module, layers: Sequence[nn.Module]) -> set[nn.Module]:
    """Those of the float `layers` that will be able to take their input as codes, wherever a block calls them."""
    converting, chained = set(layers), set()
    for module in model.modules():
        planner = Planner()
        items = _grouped(_flattened(_children(module) or [], planner), converting.__contains__, planner)
        chained |= {item.layers[0] for previous, item in itertools.pairwise(items) if _follows(item, previous)}
    return chained


PLANS = dict.fromkeys(("Sequential", *_PATHS), sequence) | dict.fromkeys(_RESIDUAL_PATHS, residual_block)
