"""The one way in which tritonq runs a model to learn from it. A trial leaves the model as it was."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from tritonq.calibration.batches import map_tensors
from tritonq.calibration.modes import temporary_eval_mode
from tritonq.calibration.padding import Padding
from tritonq.calibration.precision import ProductsInFloat32
from tritonq.calibration.randomness import PrivateGenerators
from tritonq.calibration.scratch import scratch_copy
from tritonq.calibration.source import Source
from tritonq.core.errors import InputError, reraised


class Example(NamedTuple):
    """Inputs on which a model can be tried."""

    batches: list[Any]
    label: str = "a calibration batch"  # for errors
    is_dummy: bool = False


class Trial:
    """Runs a model in eval mode, and calls hooks while it does. A model that samples does so alike in every trial."""

    def __init__(self, original: nn.Module, model: Any, stack: ExitStack) -> None:
        self.model, self._stack, self._generators = model, stack, PrivateGenerators()
        #: For each module of the original, the one that runs.
        self.modules = dict(zip(original.modules(), model.modules(), strict=True))
        #: That of the batch which is running.
        self.padding = Padding()
        self._is_running = False  # making the next batch may run the model too

    def source(self, source: Source) -> Source:
        """`source` with the module that runs in place of the original's."""
        running = copy.copy(source)
        running.module = self.modules[source.module]
        return running

    def before(self, module: nn.Module, hook: Callable[..., Any], *fixed: object) -> None:
        """Call `hook(*fixed, args, kwargs)` before each call of a module of the original."""
        register = self.modules[module].register_forward_pre_hook
        self._stack.enter_context(register(self._while_running(hook, fixed), with_kwargs=True))

    def after(self, module: nn.Module, hook: Callable[..., Any], *fixed: object) -> None:
        """Call `hook(*fixed, args, kwargs, out)` after each call. If it has a result, that replaces `out`."""
        register = self.modules[module].register_forward_hook
        self._stack.enter_context(register(self._while_running(hook, fixed), with_kwargs=True, prepend=True))

    def _while_running(self, hook: Callable[..., Any], fixed: tuple[object, ...]) -> Callable[..., Any]:
        return lambda _, *call: hook(*fixed, *call) if self._is_running else None

    def run(self, batch: object, label: str = "a calibration batch", method: str = "__call__") -> Any:
        """Run the model on a copy of `batch` on the model's device. An offloaded model moves its inputs itself."""
        if not isinstance(batch, Tensor | Mapping | list | tuple):
            raise InputError(
                f"{label} is a {type(batch).__name__}, not a tensor, tuple or dict; "
                "text needs a model that takes token ids, and cannot be mixed with tensors"
            )
        device = next(itertools.chain(self.model.parameters(), self.model.buffers())).device
        self.padding, self._is_running = Padding(batch), True
        moved = map_tensors(lambda x: x.to(x.device if device.type == "meta" else device, copy=True), batch)
        function, part = getattr(self.model, method), "" if method == "__call__" else f"'s `{method}`"
        moved = (moved,) if isinstance(moved, Tensor) else moved
        with reraised(InputError, f"the float model{part} fails on {label}"), self._generators:
            out = function(**moved) if isinstance(moved, Mapping) else function(*moved)
        self._is_running = False
        return out


@contextmanager
def trial_of(model: nn.Module, on_copy: bool = False) -> Iterator[Trial]:
    """Made-up inputs run `on_copy`, as some models change to suit their input, and users' hooks are for real data."""
    with ExitStack() as stack:
        subject = stack.enter_context(scratch_copy(model)) if on_copy else model
        stack.enter_context(temporary_eval_mode(subject))
        if on_copy:
            stack.enter_context(ProductsInFloat32())
        yield Trial(model, subject, stack)
