"""Output heads in transformers: how they are tied, and checkpoints that load under another head, or none."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def forget_float_ties(model: nn.Module) -> None:
    """`tie_weights` would look for the float weights of int8 tables, whose layers keep their ties themselves."""
    for part in model.modules():
        for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
            if isinstance(ties := getattr(part, attribute, None), dict):
                tables = (own for own in part.named_modules(remove_duplicate=False) if isinstance(own[1], nn.Embedding))
                gone = {f"{name}.weight" for name, table in tables if "codes" in table._buffers}
                if (kept := {target: source for target, source in ties.items() if source not in gone}) != ties:
                    vars(part)[attribute] = kept


def recall_float_ties(model: Any) -> None:
    """Once the tables are float again."""
    for part in (part for part in model.modules() if hasattr(type(part), "get_expanded_tied_weights_keys")):
        if type(part)._tied_weights_keys and vars(part).get("_tied_weights_keys") is not None:
            part._tied_weights_keys = type(part)._tied_weights_keys | part._tied_weights_keys
            part.all_tied_weights_keys = part.get_expanded_tied_weights_keys(all_submodels=True)


def for_head_of(model: Any, structure: Mapping[str, Any], aliases: Mapping[str, str]) -> tuple[Any, Any]:
    """`structure` and `aliases` under the names that `model` has, without the modules that it lacks."""
    if type(model).__name__ in (model.config.architectures or [type(model).__name__]):
        return structure, aliases
    base, modules = model.base_model_prefix, dict(model.named_modules(remove_duplicate=False))
    theirs = base if any(name.startswith(f"{base}.") for name in structure["layers"]) else ""
    ours = base if model.base_model is not model else ""

    def in_base(name: str) -> bool:
        return not theirs or f"{name}.".startswith(f"{theirs}.")

    def here(name: str) -> str:
        return f"{ours}.{name.removeprefix(theirs).lstrip('.')}".strip(".") if in_base(name) else name

    layers = {here(name): entry for name, entry in structure["layers"].items() if here(name) in modules}

    layers = {name: own | {key: here(own[key]) for key in own.keys() & {"owner"}} for name, own in layers.items()}

    def renamed(entries: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the modules that `model` has, or will have as a layer's projections."""
        moved = {here(name): entry for name, entry in entries.items()}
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
    }, {here(name): here(stored) for name, stored in aliases.items()}
