"""What every module that takes the place of a float one can do, so that loading and dequantizing need no cases."""

from collections.abc import Collection
from typing import Any, Self

from torch import nn

from tritonq.introspect import hooks

OPTIONAL = ("multiplier", "input_scale", "input_zero_point", "weight_sum", "weight_zero_point")
#: What only an int8 module holds.
_BUFFERS = ("codes", "weight_scale", "rotation", "_like", "_layout", "_hadamard", *OPTIONAL)
_ATTRIBUTES = (
    "_label _layout _static_params _tritonq_note _width _window _bias_is_folded _is_hf_initialized block factor "
    "_has_adapter _stamp input_key int8_attention is_read_directly is_rotated owner"
).split()


class Replacement(nn.Module):
    #: Its name in checkpoints. None if `convert` does not make such a module, so a model must have it already.
    stored_kind: str | None = None

    @classmethod
    def empty(cls, module: Any, **options: Any) -> Self:
        """One in the shape of the float `module`, with its tensors on the meta device for a checkpoint to fill."""
        raise NotImplementedError

    def stored_options(self) -> dict[str, Any]:
        """The options that `empty` needs."""
        return {}

    def to_float(self) -> None:
        """Turn into a float module, with the weights that the codes stand for. It keeps its identity and its hooks."""
        raise NotImplementedError

    def _become(self, kind: type[nn.Module], parameters: dict[str, Any], dropped: Collection[str] = ()) -> None:
        state = vars(self)
        state["_parameters"] = parameters
        state["_buffers"] = {name: buffer for name, buffer in self._buffers.items() if name not in _BUFFERS}
        state["_modules"] = {name: child for name, child in self._modules.items() if name not in dropped}
        state["_non_persistent_buffers_set"] = self._non_persistent_buffers_set - set(_BUFFERS)
        for name in _ATTRIBUTES:
            state.pop(name, None)
        hooks.change_class(self, kind)
