"""All the blocks of a model as one check and one native call.

The model's own forward still makes the masks and the rotary embedding. It runs on a proxy of the model, whose
blocks only record their arguments, and whose last norm then runs them all.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq.blocks.decoder import Decoder
from tritonq.blocks.layouts import Arguments, Block, kind_of
from tritonq.blocks.native import Native
from tritonq.blocks.planner import Planner
from tritonq.introspect import fingerprints

#: A longer prompt goes block by block, which is as fast, and can be interrupted.
_MAX_ROWS = 64

#: A loop that hands each block's output to the next and does nothing else, and a norm straight after it. It may have
#: one more step that an optional argument turns on.
_LOOP = re.compile(
    r"\n    for (?:\w+, )?(?P<block>\w+) in (?:enumerate\()?self\.(?P<blocks>\w+)(?:\[:self\.config\.\w+\])?\)?:"
    r"\n        (?P<out>\w+) = (?P=block)\((?P<x>\w+), (?P<arguments>.*)\)"
    r"(?P<renames>\n        (?P=x) = (?P=out))?"
    r"(?:\n        if (?P<unless>\w+) is not None and .*:(?:\n            .*)+)?"
    r"\n    (?P=x) = self\.(?P<norm>\w+)\((?P=x)\)\n"
)


#: The positional and keyword arguments of a block's call, without its input.
_Call = tuple[tuple[Any, ...], Arguments]


class _Loop(NamedTuple):
    blocks: str
    norm: str
    unless: str | None  # the argument of the forward that must be None


@functools.cache
def _loop_in(forward: object) -> _Loop | None:
    forward = fingerprints.unwrapped(forward)
    if not (inspect.isfunction(forward) and str(forward.__module__).startswith("transformers.")):
        return None
    try:
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(forward.__code__))))
    except (OSError, SyntaxError):
        return None
    if (match := _LOOP.search(source)) is None or bool(match["renames"]) == (match["out"] == match["x"]):
        return None
    loop = _Loop(match["blocks"], match["norm"], match["unless"])
    is_pure = not re.search(rf"\w\(|\b({match['x']}|{match['out']}|{match['block']})\b", match["arguments"])
    is_alone = all(len(re.findall(rf"\bself\.{name}\b", source)) == 1 for name in loop[:2])
    is_argument = loop.unless is None or (loop.unless in _none_defaults(forward) and f"{loop.unless} = " not in source)
    return loop if is_pure and is_alone and is_argument else None


def _none_defaults(function: Callable[..., Any]) -> list[str]:
    return [name for name, parameter in inspect.signature(function).parameters.items() if parameter.default is None]


def has_loop(kind: type) -> bool:
    return _loop_in(getattr(kind, "forward", None)) is not None


def has_known_blocks(model: nn.Module) -> bool:
    loop: Any = _loop_in(fingerprints.original_class(model).forward)
    blocks = getattr(model, loop.blocks, None)
    return type(blocks) is nn.ModuleList and {kind_of(block) for block in blocks} == {Block}


@functools.cache
def _proxy_class(base: Any, loop: _Loop) -> type[nn.Module]:
    """It has the name of `base`, because transformers looks up by that name which outputs it can record."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base)(base.__name__, (base,), names | {"__slots__": loop[:2]})


def forward(
    model: nn.Module, current_plan: Callable[[nn.Module], Any], args: tuple[Any, ...], kwargs: Arguments
) -> Any:
    """Run the model on a proxy. The plan is checked just before the blocks run, as transformers may hook them first."""
    base, calls = fingerprints.original_class(model), []
    if torch.compiler.is_compiling() or (loop := _loop_in(base.forward)) is None:
        return NotImplemented
    if loop.unless is not None and (len(args) > 1 or kwargs.get(loop.unless) is not None):
        return NotImplemented
    blocks = getattr(model, loop.blocks)

    def record(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        calls.append((args, kwargs))
        return x

    def run(x: Tensor) -> Tensor:
        stack = current_plan(model) if x.shape[:-1].numel() <= _MAX_ROWS else None
        if stack is not None and (out := stack(x, calls)) is not None:
            return getattr(model, loop.norm)(out)
        for block, (args, kwargs) in zip(blocks, calls, strict=False):
            x = block(x, *args, **kwargs)
        return getattr(model, loop.norm)(x)

    proxy = object.__new__(_proxy_class(base, loop))
    for name, value in (("__dict__", model.__dict__), (loop.blocks, [record] * len(blocks)), (loop.norm, run)):
        object.__setattr__(proxy, name, value)
    return base.forward(proxy, *args, **kwargs)


class _Stack:
    def __init__(self, decoders: list[Decoder], native: Native) -> None:
        self._decoders, self._native = decoders, native

    def __call__(self, x: Tensor, calls: list[_Call]) -> Tensor | None:
        bound = self._bound(x, calls) if len(calls) == len(self._decoders) else None
        return None if bound is None else self._native(x, bound)

    def _bound(self, x: Tensor, calls: list[_Call]) -> list[Arguments] | None:
        """The arguments of each block by name. Blocks of one kind that were called alike get the same dict."""
        seen: dict[tuple[object, ...], Arguments] = {}
        bound = []
        for decoder, (args, kwargs) in zip(self._decoders, calls, strict=True):
            key = (decoder.kind, *map(id, args), *map(id, kwargs.values()))
            if (arguments := seen.get(key)) is None:
                if (arguments := decoder.bind((x, *args), kwargs)) is None:
                    return None
                del arguments["hidden_states"]
                seen[key] = arguments
            bound.append(arguments)
        return bound


def plan(model: nn.Module, body: str, planner: Planner) -> Callable[..., Any] | None:
    if planner.ignores_hooks:
        return None
    loop: Any = _loop_in(fingerprints.original_class(model).forward)
    blocks, decoders = getattr(model, loop.blocks), []
    planner.inspected.append(blocks)
    planners = [Planner() for _ in blocks]
    for block, block_planner in zip(blocks, planners, strict=True):
        decoder = block_planner.attempt(functools.partial(_decoder, block, block_planner))
        if decoder is None or decoder.native is None or decoder.returns_tuple:
            planner.add_dependencies_of(block_planner)  # no change to another block could help
            return None
        decoders.append(decoder)
    for block_planner in planners:
        planner.add_dependencies_of(block_planner)
    if (native := Native.joined([decoder.native for decoder in decoders])) is None:
        return None
    planner.remarks.append(f"for a step of a few tokens, all {len(blocks)} blocks are one native call")
    return _Stack(decoders, native)


def _decoder(block: nn.Module, planner: Planner) -> Decoder:
    return Decoder(block, planner.read(block, Block), planner)
