"""Output heads in transformers, and whether a checkpoint fits a model that may have another head, or none."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from tritonq.core.errors import CheckpointError

_WEIGHT_SCALE = re.compile(r"(weight_scale|_scale_inv|scale_weight|proj_scale)$")


def forget_float_ties(model: nn.Module) -> None:
    """Hide the ties of int8 embeddings from `tie_weights`, which would look for their float weights."""
    for part in model.modules():
        for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
            if isinstance(ties := getattr(part, attribute, None), dict):
                modules = part.named_modules(remove_duplicate=False)
                tables = ((name, module) for name, module in modules if isinstance(module, nn.Embedding))
                gone = {f"{name}.weight" for name, table in tables if "codes" in table._buffers}
                if (kept := {target: source for target, source in ties.items() if source not in gone}) != ties:
                    vars(part)[attribute] = kept


def recall_float_ties(model: Any) -> None:
    """Undo `forget_float_ties`, once the embeddings are float again."""
    for part in (part for part in model.modules() if hasattr(type(part), "get_expanded_tied_weights_keys")):
        if type(part)._tied_weights_keys and vars(part).get("_tied_weights_keys") is not None:
            part._tied_weights_keys = type(part)._tied_weights_keys | part._tied_weights_keys
            part.all_tied_weights_keys = part.get_expanded_tied_weights_keys(all_submodels=True)


def _is_saved_class(model: Any) -> bool:
    return type(model).__name__ in (getattr(model.config, "architectures", None) or [type(model).__name__])


def check_complete(model: Any, stored: Collection[str]) -> None:
    """Raise unless `stored` names the model's tensors. Loaders only warn, and leave a missing one random.

    A model of another class than the saved one may have other heads, and other parts of its base such as a pooler.
    """
    state = model.state_dict(keep_vars=True)
    ties = getattr(model, "all_tied_weights_keys", {})
    wanted, present = {name: name for name in state}, set(stored)
    if not _is_saved_class(model):
        prefix = f"{model.base_model_prefix}."
        wanted, in_base = (
            {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}
            or {name: name for name in names}
            for names in (state, stored)
        )
        shared = {name.partition(".")[0] for name in wanted} & {name.partition(".")[0] for name in in_base}
        wanted = {name: full_name for name, full_name in wanted.items() if name.partition(".")[0] in shared}
        present = {name for name in in_base if name.partition(".")[0] in shared}
    filled = {full_name for name, full_name in wanted.items() if name in present}
    filled |= {name for pair in ties.items() if not filled.isdisjoint(pair) for name in pair}
    tensors = {id(state[name]) for name in filled if name in state}
    missing = [name for name in wanted.values() if id(state[name]) not in tensors]
    check_fit(model, missing, sorted(present - wanted.keys()))


def check_fit(model: nn.Module, missing: list[str], unexpected: list[str], misfits: Sequence[str] = ()) -> None:
    kinds = {"it lacks": missing, "the model lacks": unexpected, "sizes or types differ:": misfits}
    faults = [
        f"{what} {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for what, names in kinds.items()
        if names
    ]
    if faults:
        raise CheckpointError(f"it is not a checkpoint of this {type(model).__name__}: {'; '.join(faults)}")


def check_no_scales(unread: Iterable[str]) -> None:
    """Raise if a tensor that was not loaded is a weight's scale. A float loader only warns, and gives noise."""
    if scale := min(filter(_WEIGHT_SCALE.search, unread), default=None):
        raise CheckpointError(f"the checkpoint has scales such as {scale}, which its config does not declare")


def for_head_of(model: Any, structure: Mapping[str, Any], aliases: Mapping[str, str]) -> tuple[Any, Any]:
    """`structure` and `aliases` under the names that `model` has, without the modules that it lacks."""
    if _is_saved_class(model):
        return structure, aliases
    base, modules = model.base_model_prefix, dict(model.named_modules(remove_duplicate=False))
    saved_prefix = base if any(name.startswith(f"{base}.") for name in structure["layers"]) else ""
    model_prefix = base if model.base_model is not model else ""

    def in_base(name: str) -> bool:
        return not saved_prefix or f"{name}.".startswith(f"{saved_prefix}.")

    def in_model(name: str) -> str:
        return f"{model_prefix}.{name.removeprefix(saved_prefix).lstrip('.')}".strip(".") if in_base(name) else name

    layers = {in_model(name): entry for name, entry in structure["layers"].items() if in_model(name) in modules}
    for name, entry in layers.items():
        if "owner" in entry:
            layers[name] = entry | {"owner": in_model(entry["owner"])}

    def renamed(entries: Mapping[str, Any]) -> dict[str, Any]:
        """The entries, renamed, of the modules that `model` has or will have as a layer's projections."""
        moved = {in_model(name): entry for name, entry in entries.items()}
        return {name: entry for name, entry in moved.items() if name in modules or name.rpartition(".")[0] in layers}

    buffers = renamed(structure["buffers"])
    for pair in getattr(model, "all_tied_weights_keys", {}).items():  # a new head shares the codes of its table
        head, table = (name.removesuffix(".weight") for name in pair)
        if head not in layers and isinstance(modules.get(head), nn.Linear) and "factor" in layers.get(table, ()):
            layers[head] = {"kind": "linear", "owner": layers[table].get("owner", table)}
            buffers[head] = buffers[table] | {"bias": modules[head].bias is not None}
    return {
        **structure,
        "layers": layers,
        "buffers": buffers,
        "notes": renamed(structure["notes"]),
        "folded": list(renamed(dict.fromkeys(structure["folded"]))),
    }, {in_model(name): in_model(stored) for name, stored in aliases.items()}
