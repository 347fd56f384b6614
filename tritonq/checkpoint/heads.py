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

    def within(name: str) -> str | None:
        """A module's name here, if it is part of the base model."""
        rest = f"{name}.".removeprefix(f"{theirs}.")
        return None if theirs and rest == f"{name}." else f"{ours}.{rest}".strip(".")

    def renamed(entries: Mapping[str, Any], is_whole: Any) -> dict[str, Any]:
        pairs = ((name if within(name) is None else within(name), entry) for name, entry in entries.items())
        return {name: entry for name, entry in pairs if name is not None and is_whole(name)}

    layers = renamed(structure["layers"], modules.__contains__)

    def exists(name: str) -> bool:
        return name in modules or name.rpartition(".")[0] in layers  # or it will, as a layer's projection

    # What a head fuses was seen in its own `forward`.
    fusions = renamed({name: own for name, own in structure["fusions"].items() if within(name) is not None}, exists)
    return {
        **structure,
        "layers": layers,
        "buffers": renamed(structure["buffers"], exists),
        "notes": renamed(structure["notes"], exists),
        "folded": list(renamed(dict.fromkeys(structure["folded"]), exists)),
        "fusions": {
            name: [each for each in own if all(f"{name}.{path}".lstrip(".") in modules for path in each["members"])]
            for name, own in fusions.items()
        },
    }
