"""Patches that keep the modules around int8 layers behaving as they did with float weights. Pickles name them."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.nn.layer import Int8Layer


def patch_parameter_accessors(model: nn.Module) -> None:
    """Patch `parameters` and `num_parameters` on the modules that hold int8 layers, and unpatch the others."""
    for module in model.modules():
        state = vars(module)
        for name in [name for name in ("parameters", "num_parameters") if isinstance(state.get(name), _Method)]:
            del state[name]
        if any(isinstance(child, Int8Layer) for child in module.modules()):
            if next(module.parameters(), None) is None:
                state.setdefault("parameters", Parameters(module))
            if hasattr(type(module), "num_parameters"):
                state.setdefault("num_parameters", NumParameters(module))


class _Method:
    """A method set on one module. A bound method would make a reference cycle, and delay freeing the module."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(),)


class Parameters(_Method):
    """`parameters()` that gives an empty tensor if there are none, since callers read its dtype and device."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        # They are kept because callers tell parameters apart by `id`, and a freed tensor's id is reused.
        self._empties: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def __call__(self, recurse: bool = True) -> Iterator[Tensor]:
        module = self._module()
        parameters: list[Tensor] = [parameter for _, parameter in module.named_parameters(recurse=recurse)]
        layers = [child for child in (module.modules() if recurse else [module]) if isinstance(child, Int8Layer)][:1]
        return iter(parameters or [self._empty(layer.float_dtype, layer.compute_device) for layer in layers])

    def _empty(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        empty = torch.empty(0, dtype=dtype, device=device)
        return empty if torch.compiler.is_compiling() else self._empties.setdefault((dtype, device), empty)


class NumParameters(_Method):
    """The `num_parameters` of transformers and diffusers, with the int8 weights counted in."""

    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        module = self._module()
        layers = [child for child in module.modules() if isinstance(child, Int8Layer) and not only_trainable]
        skipped = {layer for layer in layers if exclude_embeddings and isinstance(layer, nn.Embedding)}
        owners = {layer.owner or layer for layer in layers}
        owners -= {layer.owner or layer for layer in skipped}
        floats = type(module).num_parameters(module, only_trainable, exclude_embeddings)
        return floats + sum(math.prod(layer.weight_shape()) for layer in owners)


def undo_rescaling(model: nn.Module) -> None:
    """Undo RWKV's rescaling of its weights before a save, since a loaded model would rescale them again."""
    for module in model.modules():
        if getattr(module, "layers_are_rescaled", False):
            training, module.training = module.training, True
            module._rescale_layers()  # type: ignore[operator]
            module.training = training


def leave_float_fast_path(model: nn.Module) -> None:
    """Turn off nn.TransformerEncoder's nested tensors, and keep the zeros that they give at padded positions."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            module.use_nested_tensor = False
            module.register_forward_hook(zero_the_padding, with_kwargs=True, prepend=True)


def zero_the_padding(
    encoder: nn.TransformerEncoder, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor
) -> Tensor:
    """A forward hook that zeroes the padding in the calls where the float encoder takes its fast path."""
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    padding, first = given.get("src_key_padding_mask"), encoder.layers[0]
    if padding is None or given.get("mask") is not None or first.training or out.is_nested or out.dim() != 3:
        return out
    if out.requires_grad or torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return out
    padding = padding.bool()
    is_at_the_end = (padding[:, 1:] >= padding[:, :-1]).all()
    zeros = torch.zeros_like(out[:1, :1])
    fill = zeros if encoder.norm is None else encoder.norm(zeros)
    return torch.where((padding & is_at_the_end)[..., None], fill, out)
