"""Build the model that a checkpoint's config describes, at a bounded cost and without affecting other threads."""

import itertools
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from tritonq.calibration.randomness import PrivateGenerators
from tritonq.core.errors import CheckpointError
from tritonq.introspect.copies import meta_like

#: Limits, by how a config's key ends. Configs make lists of these lengths before there is any module to count.
_MOST = dict.fromkeys(("layers", "n_layer", "depth", "depths", "attention_types"), 4096) | {"num_labels": 1 << 20}

#: A model may have this many modules, and this many more for each stored tensor.
_MOST_MODULES = 4096
_MOST_MODULES_PER_TENSOR = 8

#: PyTorch's hooks are global, and a thread that is running one fails if a second is added or removed meanwhile.
_ONE_AT_A_TIME = threading.Lock()


def check_sizes(value: object, key: str = "") -> None:
    """Refuse a config, or its entry `key`, with a size over the limit. A list's length and members both count."""
    most = next((most for ending, most in _MOST.items() if key.endswith(ending)), None)
    size = len(value) if isinstance(value, list | tuple) else value
    if most is not None and isinstance(size, int) and size > most:
        raise CheckpointError(f"its config declares {key} of {size}, and the limit is {most}")
    if isinstance(value, Mapping):
        for name, member in value.items():
            check_sizes(member, str(name))
    elif isinstance(value, list | tuple):
        for member in value:
            check_sizes(member, key)


@contextmanager
def without_weights(tensor_count: int) -> Iterator[None]:
    """Modules that this thread builds get their parameters on the meta device. The files hold `tensor_count`."""
    thread, built = threading.get_ident(), itertools.count(1)
    most = _MOST_MODULES + _MOST_MODULES_PER_TENSOR * tensor_count

    def count(*_: object) -> None:
        if threading.get_ident() == thread and next(built) > most:
            raise CheckpointError(f"it has more than {most} modules, and the files hold only {tensor_count} tensors")

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is not None and not parameter.is_meta and threading.get_ident() == thread:
            return meta_like(parameter)
        return None

    with (
        _ONE_AT_A_TIME,
        nn.modules.module.register_module_module_registration_hook(count),
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        PrivateGenerators(),
    ):
        yield
