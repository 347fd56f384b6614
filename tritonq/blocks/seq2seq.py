"""The blocks of encoder-decoder models: self-attention, in a decoder a cross-attention, and an MLP."""

from typing import Any

from torch import Tensor, nn

from tritonq.blocks.decoder import FusedHalf
from tritonq.blocks.layouts import Arguments, Branch, without
from tritonq.blocks.native import Native
from tritonq.blocks.planner import Planner
from tritonq.introspect import fingerprints, kv_cache


class Seq2SeqBlock:
    """The fused forward of such a block. It keeps no reference to the block."""

    def __init__(self, block: nn.Module, planner: Planner, attentions: list[Branch], mlp: Branch) -> None:
        self._signature, self._is_decoder = fingerprints.signature_of(block), len(attentions) > 1
        self._cache_name = self._signature.cache or fingerprints.signature_of(attentions[0].module).cache
        self._halves = [FusedHalf(branch, 1.0, planner, self._cache_name) for branch in attentions]
        self._halves.append(FusedHalf(mlp, 1.0, planner, None))
        self.native = Native.joined([half.native for half in self._halves])
        if self.native is not None:
            planner.remarks.append(f"the whole block is one native call{self.native.limits()}")

    def calls(self, x: Tensor, arguments: Arguments) -> list[Arguments] | None:
        """The arguments of each attention. None if the block would take a branch that this class does not implement."""
        cache, states = arguments.get(self._cache_name), arguments.get("encoder_hidden_states")
        shared, is_pair = without(arguments, *self._signature.names), kv_cache.is_pair(cache)
        if (states is not None) != self._is_decoder or "key_value_states" in shared:
            return None
        own_cache = cache.self_attention_cache if is_pair else cache  # type: ignore[union-attr]
        mixer = shared | {"attention_mask": arguments["attention_mask"], self._cache_name: own_cache}
        if not self._is_decoder:
            return [mixer]
        cross = {"attention_mask": arguments["encoder_attention_mask"], "key_value_states": states}
        return [mixer, shared | cross | {self._cache_name: cache}] if is_pair or cache is None else None

    def result(self, x: Tensor, calls: list[Arguments]) -> Any:
        """What the block returns."""
        return x

    def __call__(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (bound := self._bind(args, kwargs)) is None:
            return NotImplemented
        x, calls = bound
        if self.native is not None and (out := self.native(x, calls)) is not None:
            return self.result(out, calls)
        for half, arguments in zip(self._halves, [*calls, {}], strict=True):
            x = half(x, arguments)
        return self.result(x, calls)

    def run_all(self, native: Native, *args: Any, **kwargs: Any) -> Any:
        """Given the arguments of this block, run all those in `native`, of which it is the first."""
        if (bound := self._bind(args, kwargs)) is None:
            return NotImplemented
        x, calls = bound
        out = native(x, calls * (len(native.attentions) // len(calls)))
        return NotImplemented if out is None else self.result(out, calls)

    def _bind(self, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Tensor, list[Arguments]] | None:
        if (arguments := self._signature.bind(args, kwargs)) is None:
            return None
        calls = self.calls(x := arguments["hidden_states"], arguments)
        return None if calls is None else (x, calls)
