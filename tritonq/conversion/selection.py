"""Which layers `convert` takes, and why it leaves the others. Nothing here changes the model."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from tritonq.calibration.source import Source
from tritonq.conversion import defaults, parallel
from tritonq.conversion.notes import get_note
from tritonq.conversion.obstacles import source_of
from tritonq.conversion.sources import AttentionSource, LinearSource, TableSource
from tritonq.core.errors import InputError, TritonqWarning
from tritonq.nn.layer import Int8Layer
from tritonq.nn.linear import is_conv1d
from tritonq.nn.sharded import ShardedLinear

#: In the first call, `include` would leave out every layer that it does not name.
_HINT = "; a second `convert` with its name as `include` converts it"


@dataclass
class Layer:
    """A module that holds matrix or convolution weights of its own."""

    module: nn.Module
    paths: list[str]  # every name that the model reaches it by
    source: Source | None = None  # if it is to convert
    parts: tuple[str, ...] = ()  # the source's projections
    reason: str | None = None  # if it is to stay float
    by_choice: bool = False  # an option or a default keeps it float, not a limit of ours
    tie: object = None  # the same for the tables and heads that are to share their codes

    @property
    def name(self) -> str:
        return self.paths[0] or type(self.module).__name__

    @property
    def is_table(self) -> bool:
        return isinstance(self.module, nn.Embedding)

    def keep_float(self, reason: str, by_choice: bool = False) -> None:
        self.source, self.reason, self.by_choice = None, reason, by_choice


def weight_matrices(module: nn.Module) -> list[Tensor]:
    """The float matrix and convolution weights that `module` holds directly, without embeddings or class tokens."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | Int8Layer):
        return []
    return [
        tensor
        for name, tensor in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(tensor)
        and (name == "weight" or tensor.squeeze().dim() >= 2)
        and tensor.dim() >= 2
        and "embed" not in name
        and "bias" not in name
    ]


def find_layers(model: nn.Module, tables: bool = False) -> list[Layer]:
    """Float embedding tables count if `tables` is set, or if `convert` has said why it left them."""
    layers: dict[int, Layer] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        is_table = isinstance(module, nn.Embedding) and (tables or bool(get_note(module).reason))
        has_weights = is_table or isinstance(module, Int8Layer | nn.Linear) or weight_matrices(module)
        if has_weights and not isinstance(module, ShardedLinear):
            layers.setdefault(id(module), Layer(module, [])).paths.append(path)
    return list(layers.values())


def select_layers(
    model: nn.Module,
    include: Iterable[str] | None,
    exclude: Iterable[str] | None,
    for_compressed_tensors: bool = False,
    embeddings: bool = False,
) -> list[Layer]:
    """Every layer that is still float, with a reason if it is to stay so."""
    layers = [layer for layer in find_layers(model, embeddings) if embeddings or not layer.is_table]
    included = None if include is None else _matching(layers, "include", include)
    excluded = set() if exclude is None else _matching(layers, "exclude", exclude)
    by_default, adapters = defaults.float_by_default(model), defaults.adapters(model)
    attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
    never_called = {id(attention.out_proj) for attention in attentions}
    holders = defaultdict(list)
    for path, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            holders[_storage(parameter)].append(path)

    layers = [layer for layer in layers if not isinstance(layer.module, Int8Layer)]
    heads = defaults.output_heads(model) if embeddings else set()
    for layer in layers:
        module = layer.module
        sharing = (path for weight in weight_matrices(module) for path in holders[_storage(weight)])
        tied = [path for path in sharing if path not in layer.paths]
        is_named = id(module) in (included or ()) or id(module) in heads or layer.is_table
        if id(module) in excluded or (isinstance(module, nn.MultiheadAttention) and id(module.out_proj) in excluded):
            layer.keep_float("matches `exclude`", by_choice=True)
        elif included is not None and not is_named:
            layer.keep_float("does not match `include`", by_choice=True)
        elif id(module) in adapters:
            layer.keep_float("part of an adapter", by_choice=True)
        elif not is_named and id(module) in by_default:
            hint = _HINT if type(module) in (nn.Linear, nn.Conv1d, nn.Conv2d) else ""
            layer.keep_float(by_default[id(module)] + hint, by_choice=True)
        elif id(module) in never_called:
            layer.keep_float("its MultiheadAttention computes with its weight directly")
        elif isinstance(source := source_of(module), str):
            layer.keep_float(source)
        elif not is_named and tied:
            layer.keep_float(f"its weight is tied to {tied[0]}{_HINT} as a copy")
        elif for_compressed_tensors and (type(source) is not LinearSource or is_conv1d(module)):
            layer.keep_float("the format holds only nn.Linear layers in int8")
        elif isinstance(source, parallel.ShardedSource):
            parallel.check_placement(layer.name, module, model)
            layer.source, layer.parts = source, ("",)
        else:
            layer.source, layer.parts = source, tuple(source.weights())
    return layers


def tie_tables(model: nn.Module, layers: list[Layer]) -> None:
    """Mark the tables and heads that are to share one copy of their codes.

    A table whose weight another module keeps in float stays float too, since codes would only add to it.
    """
    converting = {layer.module: layer for layer in layers if isinstance(layer.source, TableSource | LinearSource)}
    weights = (module.get_parameter("weight") for module, layer in converting.items() if layer.is_table)
    tables = {_storage(weight): weight for weight in weights}
    holders = defaultdict(list)
    for path, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            if (weight := tables.get(key := _storage(parameter))) is not None:
                is_alike = (parameter.shape, parameter.stride()) == (weight.shape, weight.stride())
                holders[key].append((path, converting.get(module) if is_alike and not is_conv1d(module) else None))
    for key, members in holders.items():
        in_float = [path for path, layer in members if layer is None]
        for layer in (layer for _, layer in members if layer is not None):
            if not in_float:
                layer.tie = key
            elif layer.is_table:
                layer.keep_float(f"its weight is tied to {in_float[0]}, which keeps it in float")


def absorbed(layers: list[Layer]) -> set[int]:
    """Ids of the modules that convert as part of their parent."""
    return {id(layer.module.out_proj) for layer in layers if isinstance(layer.source, AttentionSource)}


def _storage(parameter: Tensor) -> object:
    """A key that is equal for parameters that start at one address, such as a weight and its transpose."""
    real = type(parameter) is nn.Parameter and not parameter.is_meta and parameter.layout == torch.strided
    return (parameter.device, parameter.data_ptr()) if real and parameter.numel() else id(parameter)


def _matching(layers: list[Layer], option: str, patterns: Iterable[str]) -> set[int]:
    """Ids of the modules whose name, or a parent's, matches one of the glob `patterns`."""
    globs = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    matched = set()
    for glob in globs:
        if not isinstance(glob, str):
            raise InputError(f"`{option}` takes layer names or glob patterns, not {glob!r}")
        hits = {
            id(layer.module)
            for layer in layers
            if any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*") for path in layer.paths)
        }
        if not hits:
            example = f", such as {layers[0].name!r}" if layers else ""
            message = f"`{option}` pattern {glob!r} matches no layer; patterns match whole names{example}"
            if option == "include":
                raise InputError(message)
            warnings.warn(message, TritonqWarning, stacklevel=4)
        matched |= hits
    return matched


def settle_selection(model: nn.Module, layers: list[Layer]) -> list[Layer]:
    """Tie the tables, and drop the layers that convert with their parent. Call it after calibration."""
    tie_tables(model, layers)
    within = absorbed(layers)
    return [layer for layer in layers if id(layer.module) not in within]
