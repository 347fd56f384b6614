"""Find the layout of a module that holds its experts as 3-D parameters, by comparing its output with ours.

Such a module has `gate_up_proj` (or `up_proj`) and `down_proj`, perhaps each with a `_bias`, as in transformers. It is
called with the tokens, the experts of each and their weights; or with tokens alone, an equal share for each expert.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.core.reference import slots_by_expert

#: From rows [M, K] and the expert of each slot [S] to [S, N].
Projection = Callable[[Tensor, Tensor], Tensor]


class Layout(NamedTuple):
    kind: Any  # the float module's class, whose gating we call
    up: str  # the name of the first projection
    transposed: bool  # the weights are [E, in, out]
    arguments: tuple[str, ...]  # of its forward
    experts: int

    @property
    def parts(self) -> tuple[str, str]:
        return self.up, "down_proj"

    def weight(self, module: nn.Module, part: str) -> Tensor:
        """[E, out, in]"""
        weight = module.get_parameter(part).detach()
        return weight.mT if self.transposed else weight

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor | None]:
        """A call's input, the expert of each slot, and the slots' weights [tokens, experts for each]."""
        x, *routing = (*args, *(kwargs[name] for name in self.arguments[len(args) :]))
        if routing:  # some routers give more weights than choices, of which the float module reads the first
            index, weights, *_ = routing
            return x, index.reshape(-1).long(), weights.flatten(end_dim=-2)[:, : index.shape[-1]]
        share = x.shape[:-1].numel() // self.experts
        return x, torch.arange(self.experts, device=x.device)[:, None].expand(-1, share).reshape(-1), None

    def hidden(self, module: Any, up: Tensor) -> Tensor:
        """The input of the down projection, from the output of the first."""
        if self.up == "up_proj":
            return module.act_fn(up)
        if hasattr(self.kind, "_apply_gate"):
            return self.kind._apply_gate(module, up)
        gate, up = up.chunk(2, dim=-1)
        return module.act_fn(gate) * up

    def mix(self, module: Any, up: Projection, down: Projection, *args: Any, **kwargs: Any) -> Tensor:
        x, index, weights = self.bind(args, kwargs)
        out = down(self.hidden(module, up(x.flatten(end_dim=-2), index)), index)
        if getattr(module, "has_post_expert_norm", False):
            out = self.kind._apply_post_expert_norm(module, out, index)
        if weights is not None:
            out = (out.unflatten(0, weights.shape) * weights.to(out.dtype)[:, :, None]).sum(dim=1)
        return out.to(x.dtype).unflatten(0, x.shape[:-1])

    def in_float(self, module: nn.Module, part: str) -> Projection:
        weight, bias = self.weight(module, part), getattr(module, f"{part}_bias", None)

        def project(x: Tensor, index: Tensor) -> Tensor:
            out = x.new_zeros((len(index), weight.shape[1]))
            for expert, slots in slots_by_expert(index, self.experts):
                expert_bias = None if bias is None else bias[expert]
                out[slots] = F.linear(x[slots // (len(index) // len(x))], weight[expert], expert_bias).to(out.dtype)
            return out

        return project


def candidates(module: nn.Module) -> Iterator[Layout]:
    """The layouts that the names, shapes and signature of `module` allow."""
    weights = {name: tensor for name, tensor in module.named_parameters(recurse=False) if tensor.dim() == 3}
    for up, transposed in itertools.product(("gate_up_proj", "up_proj"), (False, True)):
        if set(weights) == {up, "down_proj"}:
            arguments = tuple(inspect.signature(type(module).forward).parameters)[1:]
            layout = Layout(type(module), up, transposed, arguments, len(weights[up]))
            (count, wide, hidden), down = (layout.weight(module, part).shape for part in layout.parts)
            if len(arguments) in (1, 3) and down == (count, hidden, wide // 2 if up == "gate_up_proj" else wide):
                yield layout


def copy_gating(module: nn.Module, layout: Layout, target: nn.Module) -> nn.Module:
    """Give `target` all that `module` holds but its projections, for the gating to read."""
    projections = {name for part in layout.parts for name in (part, f"{part}_bias")}
    skipped = {*vars(target), *projections, "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}
    vars(target).update({name: value for name, value in vars(module).items() if name not in skipped})
    for table in ("_parameters", "_buffers", "_modules"):
        kept = {name: item for name, item in vars(module)[table].items() if name not in projections}
        vars(target)[table].update(kept)
    target._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    return target


@torch.no_grad()
def find_layout(module: nn.Module) -> Layout | None:
    """The layout under which `mix` gives what the module does, on small inputs and on large ones that meet a clamp."""
    for layout in candidates(module):
        weight = layout.weight(module, layout.up)
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(2 * layout.experts if len(layout.arguments) == 1 else 4, weight.shape[2], generator=generator)
        x = x.to(weight) / (float(weight[0, :64].float().norm(dim=1).mean()) or 1)
        x[1::2] *= 8
        index = torch.tensor([0, -1, -1, 0, 0, 1, 1, 0], device=x.device).view(4, 2) % layout.experts
        weights = torch.rand(4, 2, generator=generator).add(0.2).to(weight)
        inputs = (x, index[:, : layout.experts], weights[:, : layout.experts])[: len(layout.arguments)]
        projections = (layout.in_float(module, part) for part in layout.parts)
        try:
            ours = layout.mix(copy_gating(module, layout, nn.Module()), *projections, *inputs).float()
            theirs = type(module).forward(module, *inputs).float()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the module takes or returns something else
            continue
        tolerance = max(4 * torch.finfo(weight.dtype).eps, 4e-3)  # a GPU may multiply fp32 as tf32
        if ours.shape == theirs.shape and ((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)).all():
            return layout
    return None
