"""Run a model to see what it does with its layers, beyond calling them."""

import copy
import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tritonq.calibration.batches import call, undisturbed
from tritonq.nn.weight import flatten, reads_values


class _Watcher(TorchFunctionMode):
    """Notes each layer whose weight is used while the layer itself is not running."""

    def __init__(self, model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.read: set[str] = set()
        self._running: set[int] = set()
        # An offloaded layer's weight is a new tensor on each call. Holding the old one keeps its id from being reused.
        self._weights = {name: list(layer.parameters(recurse=False)) for name, layer in layers.items()}
        holders = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
        self._owners = {
            id(weight): name
            for name, own in self._weights.items()
            for weight in own
            if weight.dim() > 1 and holders[id(weight)] == 1  # a tied one stays behind for its other holder
        }

    def mark(self, running: bool, name: str, *_: Any) -> None:
        (self._running.update if running else self._running.difference_update)(map(id, self._weights[name]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for value in flatten((*args, *kwargs.values())):
            if id(value) in self._owners and id(value) not in self._running and reads_values(func, args, value):
                self.read.add(self._owners[id(value)])
        return func(*args, **kwargs)


def direct_reads(model: nn.Module, layers: Mapping[str, nn.Module], batches: Iterable[Any], label: str) -> set[str]:
    """The names of the layers whose weights the model computes with itself, when it runs on `batches`."""
    watcher = _Watcher(model, layers)
    with ExitStack() as stack:
        stack.enter_context(undisturbed(model))
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(watcher.mark, True, name)))
            stack.enter_context(layer.register_forward_hook(functools.partial(watcher.mark, False, name), prepend=True))
        with watcher:
            for batch in batches:
                call(model, batch, label)
    return watcher.read


def direct_reads_unaided(model: nn.Module, layers: Mapping[str, nn.Module]) -> set[str]:
    """`direct_reads` on a made-up input, for a transformers model. Nothing, if none can be made up.

    Some models reconfigure themselves to suit their input, so it runs on a twin that shares only the tensors.
    """
    if (batch := _made_up_input(model)) is None:
        return set()
    modules = list(model.modules())
    shared = itertools.chain(model.parameters(), model.buffers(), (vars(each).get("_hf_hook") for each in modules))
    memo: dict[int, Any] = {id(item): item for item in shared}
    for module in modules:  # the user's hooks are for real data
        memo |= {id(hooks): type(hooks)() for hooks in (module._forward_pre_hooks, module._forward_hooks)}
    try:
        with warnings.catch_warnings(action="ignore"):
            twin = copy.deepcopy(model, memo)
            return direct_reads(twin, {name: memo[id(layer)] for name, layer in layers.items()}, [batch], "")
    except Exception:  # it wants other inputs. A direct read still warns when it happens.
        return set()
    finally:
        for module in modules:  # reference cycles would keep the float weights alive
            if id(module) in memo:
                vars(memo[id(module)]).clear()


def _made_up_input(model: Any) -> dict[str, Tensor] | None:
    config, name = getattr(model, "config", None), getattr(model, "main_input_name", None)
    if config is None:
        return None
    ids, dtype = torch.zeros(1, 2, dtype=torch.int64), next(model.parameters()).dtype
    batch: dict[str, Tensor]
    if name == "input_ids":
        batch = {name: ids, "attention_mask": torch.ones_like(ids)}
    elif name == "pixel_values":
        size = getattr(config, "image_size", 224)
        size = size if isinstance(size, list | tuple) else (size, size)
        batch = {name: torch.zeros(1, getattr(config, "num_channels", 3), *size, dtype=dtype)}
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        batch = {name: torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)}
    elif name == "input_values":
        batch = {name: torch.zeros(1, 4000, dtype=dtype)}
    else:
        return None
    return batch | ({"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {})
