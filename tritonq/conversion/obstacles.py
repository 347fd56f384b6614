"""Whether an int8 layer would behave as a float module does."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.calibration.modes import temporary_eval_mode
from tritonq.calibration.source import Source
from tritonq.conversion import parallel
from tritonq.conversion.sources import AttentionSource, ConvSource, ExpertsSource, LinearSource, TableSource
from tritonq.core.config import BLOCK, FLOAT_DTYPES, round_up
from tritonq.introspect import experts, offload, tensor_parallel
from tritonq.introspect.copies import shallow_copy
from tritonq.introspect.fingerprints import original_class
from tritonq.nn.layer import MAX_IN_FEATURES
from tritonq.nn.linear import is_conv1d
from tritonq.nn.sharded import is_dtensor, is_sharded

_SOURCES: dict[Any, Any] = {nn.Linear: LinearSource, nn.MultiheadAttention: AttentionSource}
_SOURCES |= {nn.Conv1d: ConvSource, nn.Conv2d: ConvSource}

_ATTENTION_WEIGHTS = {f"{part}_proj_weight" for part in ("in", "q", "k", "v")}
_ATTENTION_WEIGHTS |= {"in_proj_bias", "bias_k", "bias_v", "out_proj.weight", "out_proj.bias"}

_EXPERTS_HINT = (
    "; experts convert if each is made of nn.Linear layers, or if they are the 3-D parameters gate_up_proj and "
    "down_proj, called as Mixtral's are"
)

_HARMLESS_METHODS = {"forward", "reset_parameters", "extra_repr"}
_PLAIN_ARITHMETIC = {"weight", "bias", "T", "t", "torch", "nn", "functional", "F", "linear", "matmul"}
#: All that the `forward` of a subclass may name, if it is to do no more than scale what it looks up.
_SCALING_NAMES = {"super", "forward", "embed_scale", "scalar_embed_scale", "to", "weight", "dtype"}


def source_of(module: nn.Module) -> Source | str:
    """How `module` converts, or why an int8 layer would not behave as it does."""
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "the weight of a reparametrized layer; remove_parametrizations lets that convert"
    if isinstance(module, nn.Embedding):
        return _table_source(module)
    kind = original_class(module)
    base = next((known for known in _SOURCES if isinstance(module, known)), kind if is_conv1d(module) else None)
    layout = None if base else next(experts.candidates(module), None)
    if base is None and layout is None:
        hint = _EXPERTS_HINT if "expert" in kind.__name__.lower() else ""
        return f"no int8 version of {kind.__name__}{hint}"
    subclass = base is not None and kind is not base
    differs = f"{kind.__name__} is a subclass of {getattr(base, '__name__', '')}, and may compute something else"
    if subclass and not (base is nn.Linear and _adds_nothing(kind)):
        return differs
    has_known_forward = "forward" not in vars(module) or tensor_parallel.wrapped_forward(module) is not None
    if kind is nn.Linear and is_dtensor(module.weight) and has_known_forward:
        return _weight_obstacle(module.get_parameter("weight"), False) or parallel.ShardedSource(module)
    if offload.has_user_forward(module):
        return "its forward is patched on the instance"
    if "_conv_forward" in vars(module):
        return "its _conv_forward is patched on the instance"
    if not _is_plain(module, layout):
        return "it holds something other than a plain weight and bias (pruned, reparametrized or sharded)"
    if offload.is_on_disk(module) or (base is nn.MultiheadAttention and offload.is_offloaded(module)):
        return "accelerate has offloaded it out of reach; convert first, then offload"
    source = _SOURCES.get(base, LinearSource)(module) if layout is None else ExpertsSource(module, layout)
    for weight in source.weights().values():
        if (obstacle := _weight_obstacle(weight, offload.is_offloaded(module))) is not None:
            return obstacle
    if source.depth() > MAX_IN_FEATURES:
        return f"more than {MAX_IN_FEATURES} products in a sum could overflow int32"
    if not (subclass or layout):
        return source
    with source.loaded(), temporary_eval_mode(module):
        if subclass:
            return source if _computes_linear(module) else differs
        layout = experts.find_layout(module)
    if layout is None:
        return f"{kind.__name__} applies its experts in a way of its own{_EXPERTS_HINT}"
    return ExpertsSource(module, layout)


def _table_source(table: nn.Embedding) -> TableSource | str:
    if offload.has_user_forward(table):
        return "its forward is patched on the instance"
    if {name: type(parameter) for name, parameter in table.named_parameters()} != {"weight": nn.Parameter}:
        return "it holds something other than a plain weight (pruned, reparametrized or sharded)"
    if (obstacle := _weight_obstacle(table.weight, offload.is_offloaded(table))) is not None:
        return obstacle
    if table.max_norm is not None:
        return "`max_norm` rewrites its rows as it looks them up"
    if offload.is_offloaded(table):
        return "accelerate has offloaded it; convert first, then offload"
    if round_up(table.embedding_dim, BLOCK) >= 2 * table.embedding_dim:
        return "its rows are too short for int8 to save memory"
    if (factor := _factor_of(table)) is None:
        return f"{type(table).__name__} is a subclass of Embedding, and may compute something else"
    return TableSource(table, factor)


def _factor_of(table: nn.Embedding) -> float | None:
    """The factor by which the table scales its rows, found by a test lookup. None if it may do anything more."""
    forward = type(table).forward
    if forward is nn.Embedding.forward:
        return 1.0
    if not _names_only(forward, _SCALING_NAMES):
        return None
    probe, rows = shallow_copy(table), table.weight.new_tensor([[0.0], [1.0], [2.0]])
    probe.weight, probe.padding_idx = nn.Parameter(rows, requires_grad=False), None
    out = forward(probe, torch.arange(3, device=rows.device))
    return float(out[1]) if out.shape == rows.shape and torch.equal(out, rows * out[1]) else None


def _names_only(forward: Callable[..., Any], names: set[str]) -> bool:
    """Whether `forward` has one input and no constant, and uses no other names. Then no state can change it."""
    if (code := getattr(forward, "__code__", None)) is None or len(inspect.signature(forward).parameters) != 2:
        return False
    return set(code.co_names) <= names and all(value is None or value is forward.__doc__ for value in code.co_consts)


def _is_plain(module: Any, layout: experts.Layout | None) -> bool:
    plain = {name for name, tensor in module.named_parameters() if type(tensor) is nn.Parameter}
    if layout is not None:
        return plain >= set(layout.parts)
    if isinstance(module, nn.MultiheadAttention):
        return plain == dict(module.named_parameters()).keys() <= _ATTENTION_WEIGHTS and not list(module.buffers())
    plain -= {"_bias"} if is_sharded(module) else set()  # transformers' hook adds it after the ranks' sum
    return plain == ({"weight"} if module.bias is None else {"bias", "weight"}) and not list(module.buffers())


def _weight_obstacle(weight: Tensor, meta_ok: bool) -> str | None:
    if weight.is_meta and not meta_ok:
        return "its weight is on the meta device"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    if weight.numel() == 0:
        return "its weight is empty"
    return None


def _adds_nothing(kind: type[nn.Module]) -> bool:
    """Whether a subclass of Linear has no more than its own initialisation, and a forward that can only multiply."""
    added = {name for base in kind.__mro__ if base not in nn.Linear.__mro__ for name in vars(base)}
    plain = {"__module__", "__doc__", "__init__", "__annotations__", "__firstlineno__", "__static_attributes__"}
    is_plain = added <= _HARMLESS_METHODS | plain and _names_only(kind.forward, _PLAIN_ARITHMETIC)
    return is_plain and not kind.forward.__code__.co_freevars


def _computes_linear(module: Any) -> bool:
    x = torch.randn(3, module.in_features, generator=torch.Generator().manual_seed(0), device="cpu").to(module.weight)
    expected = F.linear(x, module.weight, module.bias).float()
    try:
        error = type(module).forward(module, x).float() - expected
    except RuntimeError:
        return False
    return bool(error.norm() <= max(2 * torch.finfo(x.dtype).eps, 2e-3) * expected.norm())
