"""Hand attention, or a decode step's whole block, to a back end that has its own, where that computes the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq import backends
from tritonq.blocks.parts import Norm
from tritonq.blocks.step import Step
from tritonq.integrations import attention_functions, kv_cache
from tritonq.ops.checks import needs_dispatcher

#: Up to this many sequences, a decode step is bound by the host, and a whole block goes into one native call.
_FEW_SEQUENCES = 16


class Request(NamedTuple):
    """What one call of an attention module asks for, beside its input."""

    module: Any
    home: Any  # the Python module that defines its forward
    rotary: Any
    mask: Any
    cache: Any
    options: dict[str, Any]  # for the attention function


class NativeAttention:
    """Its methods give None, and do nothing, if the input, cache, mask or rotary embedding does not allow them."""

    def __init__(self, backend: backends.Backend, heads: int, kv_heads: int, size: int, norms: Sequence[Norm]) -> None:
        self._backend: Any = backend
        self._heads, self._kv_heads, self._size = heads, kv_heads, size
        self._norms = [(norm.weight, norm.eps, norm.offset) for norm in norms]
        self._steps: Sequence[Step] = ()
        self._attention: backends.Call | None = None
        self._block: backends.Call | None = None

    def take_block(self, steps: Sequence[Step]) -> bool:
        """If they are a decoder block's four: each takes what the one before gives, in one dtype and one buffer."""
        if len(steps) != 4:
            return False
        project, output, up, down = steps
        hidden, middle = project.spec.in_features, down.spec.in_features * (2 if down.spec.gate else 1)
        shapes = [(step.spec.in_features, sum(step.sizes)) for step in (project, output, up)]
        inner = self._heads * self._size
        fits = shapes == [(hidden, inner + 2 * self._kv_heads * self._size), (inner, hidden), (hidden, middle)]
        is_alike = len({(step.spec.out_dtype, step.members.layers[0].compute_device) for step in steps}) == 1
        if fits and is_alike and down.sizes == [hidden] and all(step.as_one_layer() is not None for step in steps):
            self._steps = steps
        return bool(self._steps)

    def whole_block(self, x: Any, request: Request) -> Tensor | None:
        if not self._steps or type(x) is not Tensor or x.is_nested:
            return None
        spec, shape = self._steps[0].spec, x.shape
        if not (
            x.is_cpu and x.dtype == spec.out_dtype and shape[1:] == (1, spec.in_features) and shape[0] <= _FEW_SEQUENCES
        ):
            return None
        if self._block is None:
            self._block = self._bind([step.as_one_layer() for step in self._steps])
        return self._run(self._block, x, request)

    def attention(self, qkv: Tensor, request: Request) -> Tensor | None:
        if qkv.dim() != 3 or not (qkv.shape[1] == 1 or self._backend.attends_prompts):
            return None
        if self._attention is None:
            self._attention = self._bind(())
        return self._run(self._attention, qkv, request)

    def _bind(self, block: Sequence[Any]) -> backends.Call:
        return self._backend.attend(self._heads, self._kv_heads, self._size, self._norms, block)

    def _run(self, call: backends.Call, x: Tensor, request: Request) -> Tensor | None:
        module, home, rotary, mask, cache, options = request
        (batch, tokens, _), dtype = x.shape, x.dtype
        if not (batch and tokens) or needs_dispatcher(x, None):
            return None
        if rotary is not None:
            cos, sin = rotary
            fits = cos.dtype == sin.dtype == dtype and cos.shape[:-1] in ((1, tokens), (batch, tokens))
            if not (fits and attention_functions.has_usual_rotary(home)):
                return None
        layer, length = None, 0
        if cache is not None:
            if (layer := kv_cache.dynamic_layer(cache, module.layer_idx, x, self._kv_heads, self._size)) is None:
                return None
            length = layer.keys.shape[2]
        is_causal = False
        if mask is not None:
            sizes: Any = mask.shape if type(mask) is Tensor and mask.dtype in (torch.bool, dtype) else ()
            if sizes[1:] not in ((1, 1, length + tokens), (1, tokens, length + tokens)) or sizes[0] not in (1, batch):
                return None
        elif tokens > 1:
            is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
            if is_causal and length:  # PyTorch would align the mask with the first key, not the last
                return None
        if layer is None:
            store = x.new_empty((2, batch, self._kv_heads, tokens, self._size))
        else:
            store = kv_cache.extend(layer, tokens)
        scale = self._size**-0.5 if options.get("scaling") is None else options["scaling"]
        return call(x, store, length, scale, rotary, mask, is_causal)
