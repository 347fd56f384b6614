"""A transformer block as two halves, each of which fuses on its own.

The halves are the attention and the MLP. Each runs in the first of three ways that can take its input: as one native
call; as int8 calls around its attention; or through its original modules.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tritonq.backends import Backend
from tritonq.blocks import mixture, mlp
from tritonq.blocks.attention import Attention
from tritonq.blocks.layouts import (
    Arguments,
    Block,
    Branch,
    Mixture,
    Mlp,
    SelfAttention,
    call_mixer,
    call_mlp,
    kind_of,
    layout_of,
)
from tritonq.blocks.native import Native, Shape
from tritonq.blocks.planner import UNKNOWN, NotFusableError, Planner
from tritonq.blocks.step import Step
from tritonq.core.decoder import Half
from tritonq.introspect import fingerprints
from tritonq.nn.layer import Int8Layer


class FusedHalf:
    def __init__(self, branch: Branch, scale: float, planner: Planner, cache_name: str | None) -> None:
        """`cache_name` is the block's argument for the KV cache if this half is the token mixer, and None if not."""
        if branch.dropout is not None:
            planner.skip(branch.dropout)
        self._branch, self._scale, self._fuses_residual = branch, scale, branch.after is None and scale == 1
        self._call = branch.call or (call_mlp if cache_name is None else call_mixer)
        self.attention: Attention | None = None
        self._steps: tuple[Step, ...] = ()
        self.native: Native | None = None
        self._norm: Native | None = None
        is_mixture = cache_name is None and kind_of(branch.module) is Mixture
        if not is_mixture:
            planner.attempt(lambda: self._plan_steps(planner, cache_name))
        layer = next((module for module in branch.module.modules() if isinstance(module, Int8Layer)), None)
        backend = None if layer is None else planner.backend(layer)
        routes = backend is not None and backend.stack is not None and backend.routes
        if is_mixture and not routes:
            planner.obstacles.append((branch.module, "routes in PyTorch on this back end"))
        if layer is None or backend is None or backend.stack is None:
            return
        if (is_mixture and routes) or (self._steps and (self.attention is None or self.attention.native is not None)):
            self.native = planner.attempt(lambda: self._plan_native(planner, layer, backend))
        if self.native is None and not self._steps and branch.before is not None:
            self._norm = _lone_norm(branch.before, layer, planner, backend)

    def _plan_steps(self, planner: Planner, cache_name: str | None) -> None:
        module, before = self._branch.module, self._branch.before
        layout: Any = self._branch.layout or planner.read(module, Mlp if cache_name is None else SelfAttention)
        if cache_name is None:
            self._steps = mlp.steps(layout, planner, before, self._fuses_residual)
            return
        attention = Attention(module, layout, planner, before, self._fuses_residual)
        if attention.signature.cache != cache_name or attention.output is None:  # of another version or family
            raise NotFusableError(module, UNKNOWN)
        self.attention, self._steps = attention, (attention.project, attention.output)

    def _plan_native(self, planner: Planner, layer: Int8Layer, backend: Backend) -> Native:
        module, before, after = self._branch[:3]
        attentions: Any = [] if self.attention is None else [self.attention.native]
        if self._steps:
            first, second = map(planner.projection, self._steps)
            half, before = Half(first, second, attentions[0].spec if attentions else None), None
        else:
            half = mixture.half_of(module, planner)
        features = half.projections[0].inputs
        pre, post = (None if norm is None else planner.norm(norm, features, layer) for norm in (before, after))
        kinds = {(projection.spec.out_dtype, projection.weight.codes.device) for projection in half.projections}
        is_alike = kinds == {(layer.float_dtype, layer.compute_device)}
        if not (is_alike and isinstance(self._scale, int | float) and half.fits(features)):
            raise NotFusableError(module, "has layers whose sizes, dtypes or devices do not fit each other")
        half = half._replace(before=pre, after=post, scale=self._scale)
        return Native(backend, Shape(features, *kinds.pop()), [half], attentions)

    def __call__(self, x: Tensor, arguments: Arguments) -> Tensor:
        if self.native is not None and (out := self.native(x, [arguments])) is not None:
            return out
        module, before, after = self._branch[:3]
        residual = x if self._fuses_residual else None
        if self.attention is not None:
            y, _ = self.attention(module, x, residual, arguments)
        elif self._steps:
            y = self._steps[1](self._steps[0](x), residual)
        else:
            normed = None if self._norm is None else self._norm(x)
            y = self._call(module, (x if before is None else before(x)) if normed is None else normed, arguments)
        if self._steps and self._fuses_residual:
            return y
        y = y if after is None else after(y)
        return x + (y if self._scale == 1 else y * self._scale)


def _lone_norm(module: nn.Module, layer: Int8Layer, planner: Planner, backend: Backend) -> Native | None:
    """A separate native call for a norm, whose input has the dtype and device of `layer`."""
    weight = getattr(module, "weight", None)
    width = weight.shape[0] if isinstance(weight, Tensor) and weight.dim() else 0
    if (norm := planner.attempt(lambda: planner.norm(module, width, layer))) is None:
        return None
    return Native(backend, Shape(width, layer.float_dtype, layer.compute_device), [Half(before=norm)])


class Decoder:
    """The fused forward of a transformer block. It keeps no reference to the block."""

    def __init__(self, block: nn.Module, layout: Block, planner: Planner) -> None:
        self._signature, self.returns_tuple = fingerprints.signature_of(block), layout.returns_tuple
        self.mixer = FusedHalf(layout.mixer, layout.scale, planner, self._signature.cache)
        self.mlp = FusedHalf(layout.mlp, layout.scale, planner, None)
        self.native = Native.joined([self.mixer.native, self.mlp.native])
        attention = None if self.mixer.attention is None else self.mixer.attention.native
        self.kind = (type(block), attention and attention.kind)  # blocks of one kind bind a call alike

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        """The arguments by name. None if the block's forward would take a branch that this class does not implement."""
        if (arguments := self._signature.bind(args, kwargs)) is None:
            return None
        is_unsupported = arguments.get("encoder_hidden_states") is not None
        is_unsupported |= self.returns_tuple and bool(arguments.get("output_attentions"))
        attention = self.mixer.attention
        return None if is_unsupported or not (attention is None or attention.can_take(arguments)) else arguments

    def __call__(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (arguments := self.bind(args, kwargs)) is None:
            return NotImplemented
        x = arguments.pop("hidden_states")
        out = None if self.native is None else self.native(x, [arguments])
        out = self.mlp(self.mixer(x, arguments), arguments) if out is None else out
        return (out,) if self.returns_tuple else out


def plan(block: nn.Module, body: str, planner: Planner) -> Callable[..., Any]:
    decoder = Decoder(block, layout_of(block), planner)
    mixer, attention = decoder.mixer, decoder.mixer.attention
    if decoder.native is not None:
        planner.remarks.append(f"the whole block is one native call{decoder.native.limits()}")
    elif mixer.native is not None:
        planner.remarks.append(f"the attention half is one native call{mixer.native.limits()}")
    elif attention is not None and attention.native is not None:
        planner.remarks.append("attention is one native call")
    if decoder.native is None and decoder.mlp.native is not None:
        planner.remarks.append(f"the feed-forward half is one native call{decoder.mlp.native.limits()}")
    return decoder
