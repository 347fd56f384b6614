"""A mixture of experts, with its router and its shared expert, as a record for a back end."""

from torch import nn

from tritonq.blocks import mlp
from tritonq.blocks.layouts import Mixture, Mlp
from tritonq.blocks.planner import UNKNOWN, NotFusableError, Planner
from tritonq.core.decoder import Half, Projection, Router
from tritonq.core.spec import NO_NORMS, LayerSpec
from tritonq.introspect import fingerprints
from tritonq.nn.experts import ExpertsProjection, Int8Experts

_FORWARDS = (Int8Experts.forward, ExpertsProjection.forward, nn.Linear.forward)  # before anyone patches them


def half_of(module: nn.Module, planner: Planner) -> Half:
    """The `Half` of a mixture of experts. The caller adds its norms and its scale."""
    layout: Mixture = planner.read(module, Mixture)
    if layout.is_random:
        raise NotFusableError(module, "is in training mode")
    router, experts = _router(layout, planner), layout.experts
    _bypass(experts, Int8Experts, planner)
    if experts.layout.up != "gate_up_proj" or getattr(experts, "has_post_expert_norm", False):
        raise NotFusableError(experts, "has no gate, or has a norm of its own")
    first, second = (_projection(getattr(experts, part), planner) for part in experts.layout.parts)
    gate = planner.rely_on(getattr, experts.layout.kind, "_apply_gate", None)
    if (body := fingerprints.function_name(gate)) == "GptOssExperts._apply_gate" and experts.limit > 0:
        return Half(first, second, router=router._replace(gate_limit=experts.limit, gate_slope=experts.alpha))
    if gate is not None and body != "_default_apply_gate":
        raise NotFusableError(experts, "has a gate that tritonq does not know")
    name, param = planner.activation(experts.act_fn)
    return Half(first, second._replace(spec=second.spec._replace(gate=name, gate_param=param)), router=router)


def _router(layout: Mixture, planner: Planner) -> Router:
    module, gate = layout.router, layout.shared_gate
    router: Router = planner.read(module, Router)._replace(weighs_input=layout.weighs_input)
    experts, features = router.weight.shape
    planner.tensor(module, router.weight, (experts, features))
    planner.tensor(module, router.bias, (experts,), router.weight.dtype)
    planner.tensor(module, router.choice_bias, (experts,))
    if layout.shared is not None:
        steps = mlp.steps(planner.read(layout.shared, Mlp), planner)
        router = router._replace(shared=tuple(map(planner.projection, steps)))
    if gate is not None:
        _bypass(gate, nn.Linear, planner)
        if gate.bias is not None:
            raise NotFusableError(gate, "has a bias")
        router = router._replace(shared_gate=planner.tensor(gate, gate.weight, (1, features)))
    return router


def _projection(layer: ExpertsProjection, planner: Planner) -> Projection:
    _bypass(layer, ExpertsProjection, planner)
    if "bias" not in layer._parameters:
        raise NotFusableError(layer, "is reparametrized")
    layer.follow_edits()
    return Projection(LayerSpec(layer.in_features, layer.dtype, layer.is_rotated), layer.quantized_weight(), NO_NORMS)


def _bypass(module: nn.Module, kind: type[nn.Module], planner: Planner) -> None:
    planner.bypass(module)
    if not (isinstance(module, kind) and type(module).forward in _FORWARDS):
        raise NotFusableError(module, "is float, patched or wrapped by an adapter" if kind is Int8Experts else UNKNOWN)
