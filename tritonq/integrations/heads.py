"""transformers loads a checkpoint into a model with another head, or none. Its structure has to follow."""

from collections.abc import Mapping
from typing import Any


def for_head_of(model: Any, structure: Mapping[str, Any]) -> Mapping[str, Any]:
    """`structure` under the names that `model` has, without the modules that it lacks."""
    if type(model).__name__ in (model.config.architectures or [type(model).__name__]):
        return structure
    base, modules = model.base_model_prefix, dict(model.named_modules(remove_duplicate=False))
    theirs = base if any(name.startswith(f"{base}.") for name in structure["layers"]) else ""
    ours = base if model.base_model is not model else ""

    def in_base(name: str) -> bool:
        return not theirs or f"{name}.".startswith(f"{theirs}.")

    def here(name: str) -> str:
        return f"{ours}.{name.removeprefix(theirs).lstrip('.')}".strip(".") if in_base(name) else name

    layers = {here(name): entry for name, entry in structure["layers"].items() if here(name) in modules}

    def renamed(entries: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the modules that `model` has, or will have as a layer's projections."""
        moved = {here(name): entry for name, entry in entries.items()}
        return {name: entry for name, entry in moved.items() if name in modules or name.rpartition(".")[0] in layers}

    return {
        **structure,
        "layers": layers,
        "buffers": renamed(structure["buffers"]),
        "notes": renamed(structure["notes"]),
        "folded": list(renamed(dict.fromkeys(structure["folded"]))),
    }
