"""Load a checkpoint into a model. If it does not fit, the model is left unchanged."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq import legacy
from tritonq.checkpoint import structure as structures
from tritonq.core.errors import CheckpointError
from tritonq.introspect.copies import on_meta
from tritonq.introspect.heads import check_fit
from tritonq.nn.layer import Int8Layer

#: The prefix of the stored names of buffers that a state dict leaves out, and that a model on the meta device lacks.
TRANSIENT = "_transient."


class Contents(NamedTuple):
    """A checkpoint of any format, in the terms of ours."""

    structure: dict[str, Any]
    tensors: dict[str, Tensor]


def transient_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name in module._non_persistent_buffers_set and not isinstance(module, Int8Layer)
    }


@contextmanager
def named(path: Path) -> Iterator[None]:
    """Turn the errors that a malformed checkpoint causes into a `CheckpointError` that names `path`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, IndexError, RuntimeError) as error:
        if isinstance(error, CheckpointError):
            cause = str(error)
        else:
            cause = f"it is malformed ({type(error).__name__}: {error})"
        raise CheckpointError(cause if str(path) in cause else f"cannot load {path}: {cause}") from error


def dry_run_load(model: nn.Module, contents: Contents) -> nn.Module:
    """Load into a copy on the meta device, which raises whatever loading into `model` would."""
    meta_model = on_meta(model)
    _fill(meta_model, contents, None)
    return meta_model


def restore(model: nn.Module, contents: Contents, device: torch.device | None) -> None:
    """Load `contents`. The model's tensors keep their device and dtype; meta tensors become the checkpoint's."""
    dry_run_load(model, contents)
    for name, buffer in transient_buffers(model).items():
        if buffer.is_meta and TRANSIENT + name not in contents.tensors:
            raise CheckpointError(
                f"the model's buffer {name!r} is on the meta device, and checkpoints like it lack that"
            )
    _fill(model, contents, device)
    if device is not None:
        model.to(device)


@torch.no_grad()
def _fill(model: nn.Module, contents: Contents, device: torch.device | None) -> None:
    places = _places(model, contents.structure["layers"])
    structures.rebuild(model, contents.structure)
    state = _checked(model, contents.tensors)

    replacements: dict[int, Tensor] = {}  # by the tensor that each replaces, so that ties hold
    replaced = []
    for path, module in model.named_modules(remove_duplicate=False):
        place = places.get(path) or (places.get(path.rpartition(".")[0]) if isinstance(module, Int8Layer) else None)
        for table in (module._parameters, module._buffers):
            for name, current in table.items():
                key = f"{path}.{name}".lstrip(".")
                if (
                    current is not None
                    and current.is_meta
                    and (value := state.get(key, contents.tensors.get(TRANSIENT + key))) is not None
                ):
                    value = value if place is None else value.to(place[0], place[1] if name == "bias" else None)
                    wrapped = nn.Parameter(value, current.requires_grad) if isinstance(current, nn.Parameter) else value
                    replaced.append(current)
                    table[name] = state[key] = replacements.setdefault(id(current), wrapped)  # type: ignore[assignment]
        if isinstance(module, Int8Layer) and place is not None:
            module.float_dtype = place[1]
    for name in contents.structure["folded"]:  # `finish` unfolds it, once the tensors are in place
        model.get_submodule(name)._load_state_dict_pre_hooks.pop(legacy.HOOK_KEY, None)  # type: ignore[call-overload]
    model.load_state_dict({key: state[key] for key in model.state_dict()})
    structures.finish(model, contents.structure)


def _places(model: nn.Module, names: Container[str]) -> dict[str, tuple[torch.device, torch.dtype]]:
    """The device and dtype of each named layer that is float and has values."""
    floats = (
        (name, layer) for name, layer in model.named_modules() if name in names and not isinstance(layer, Int8Layer)
    )
    weights = ((name, next(layer.parameters(), None)) for name, layer in floats)
    return {name: (weight.device, weight.dtype) for name, weight in weights if not (weight is None or weight.is_meta)}


def _checked(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor for each entry of the model's state dict. A tied one may be stored under any one of its names."""
    expected = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for key, tensor in expected.items():
        names.setdefault(id(tensor), []).append(key)
    state: dict[str, Tensor] = {}
    missing = []
    for keys in names.values():
        stored = [tensors[key] for key in keys if key in tensors]
        if not stored:
            missing.append(keys[0])
        elif not all(other is stored[0] or torch.equal(other, stored[0]) for other in stored):
            raise CheckpointError(
                f"the model ties {' to '.join(keys[:2])}, and the checkpoint has two different tensors"
            )
        if stored:
            state |= dict.fromkeys(keys, stored[0])
    unexpected = [key for key in tensors if key not in expected and not key.startswith(TRANSIENT)]
    misfits = [
        f"{key} is {list(tensor.shape)} there and {list(expected[key].shape)} here"
        for key, tensor in state.items()
        if tensor.shape != expected[key].shape
    ]
    for path, layer in model.named_modules():
        if not isinstance(layer, Int8Layer):
            continue
        for name, buffer in layer.named_buffers():
            if (key := f"{path}.{name}".lstrip(".")) in state and state[key].dtype != buffer.dtype:
                misfits.append(f"{key} is {state[key].dtype}, not {buffer.dtype}")
    check_fit(model, missing, unexpected, misfits)
    return state
