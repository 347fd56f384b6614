"""Give a converted model its fusions, and keep those under which each owner still computes the same."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.calibration.batches import call, tensors_in, undisturbed
from tritonq.config import cdiv
from tritonq.conversion.damage import typical_error
from tritonq.conversion.dataflow import Flow
from tritonq.conversion.example import Example, made_up
from tritonq.conversion.notes import get_remarks, set_remarks
from tritonq.conversion.patterns import Patterns
from tritonq.errors import TritonqWarning
from tritonq.fusion.kinds import Fusion
from tritonq.fusion.owner import fusions_of, run_fused, set_all
from tritonq.nn.roles import CURRENT
from tritonq.nn.single import SingleLayer

#: A fused norm rounds less than a 16-bit one, so many codes differ by a step. A wrong fusion is off by far more.
_TOLERANCE = 0.1
#: Each try runs the whole owner, which may be the whole model, so many fusions are tried in this many groups.
_TRIES = 12


def fuse(model: nn.Module, example: Example | None, flow: Flow | None, wanted: bool) -> None:
    """In place of the fusions that it had. What is not fused, and why, is left on it for `report`."""
    if wanted and flow is None and any(map(fusions_of, model.modules())):
        return  # an earlier call saw more than this one
    if not wanted or example is None or flow is None:
        set_all(model, {})
        unseen = "nothing is fused, as `convert` could not see the dataflow; pass it `example_inputs`"
        set_remarks(model, [unseen if wanted else "nothing is fused, as `fuse` is False"])
        return
    layers = {name for name, module in model.named_modules() if isinstance(module, SingleLayer)}
    found = Patterns(model, flow, layers.__contains__).fusions()
    kept: dict[str, Sequence[Fusion]] = {}
    try:
        if found:
            with example.subject(model) as subject:
                set_all(subject, found)
                kept = _Examiner(subject).survivors(example)
    except Exception as error:  # the layers are swapped by now, so the conversion stands without its fusions
        set_remarks(model, [message := f"nothing is fused, as the fusions could not be checked: {error}"])
        warnings.warn(message, TritonqWarning, stacklevel=3)
        return
    finally:
        set_all(model, kept)
    dropped = ((owner, fusion) for owner, fusions in found.items() for fusion in fusions if fusion not in kept[owner])
    lines = (
        f"not fused in {owner or type(model).__name__}, as the result changes if {fusion.describe()}"
        for owner, fusion in dropped
    )
    set_remarks(model, lines)


def fuse_loaded(model: nn.Module) -> None:
    """For a model from another tool's checkpoint. What its loading remarked stays."""
    remarks, example = get_remarks(model), made_up(model)
    if example is not None:
        fuse(model, example, example.trace(model, []), True)
        set_remarks(model, get_remarks(model) + remarks)


class _Examiner:
    """Takes each call of an owner: it runs it plainly, and then fused on a copy of the same arguments."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._own = {id(item): item for item in (*model.modules(), *model.parameters())}

    def survivors(self, example: Example) -> dict[str, Sequence[Fusion]]:
        owners = {name: module for name, module in self._model.named_modules() if fusions_of(module)}
        CURRENT.examiner = self
        try:
            with undisturbed(self._model):
                for batch in example.batches:
                    call(self._model, batch, example.label)
        finally:
            CURRENT.examiner = None
        return {name: fusions_of(module) for name, module in owners.items()}

    def __call__(self, owner: Any, args: Any, kwargs: Any) -> Any:
        try:
            before = self._copy((args, kwargs))
        except Exception:  # then it cannot be checked
            vars(owner)["_tritonq_fusions"] = ()
            return owner._own_forward(*args, **kwargs)
        out, fusions = owner._own_forward(*args, **kwargs), fusions_of(owner)
        if not self._holds(owner, fusions, before, out):
            size = cdiv(len(fusions), _TRIES)
            groups = (fusions[start : start + size] for start in range(0, len(fusions), size))
            sound = tuple(fusion for group in groups if self._holds(owner, group, before, out) for fusion in group)
            vars(owner)["_tritonq_fusions"] = sound if self._holds(owner, sound, before, out) else ()
        return out

    def _copy(self, arguments: Any) -> Any:
        """A call may change its arguments, such as a cache."""
        return copy.deepcopy(arguments, dict(self._own))

    def _holds(self, owner: Any, fusions: Sequence[Fusion], before: Any, expected: Any) -> bool:
        CURRENT.examiner = None  # the owners within have been examined, and now run fused
        try:
            actual = _floats(run_fused(owner, fusions, *self._copy(before)))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # its code cannot take a deferred value
            return False
        finally:
            CURRENT.examiner = self
        wanted, inputs = _floats(expected), _floats(before)
        if [tensor.shape for tensor in actual] != [tensor.shape for tensor in wanted]:
            return False
        for ours, theirs in zip(actual, wanted, strict=True):
            # A residual would hide the error of the branch that is added to it.
            bases: list[Any] = [0.0, *(x for x in inputs[:1] if x.shape == theirs.shape)]
            rounding = 4 * torch.finfo(theirs.dtype).eps
            error = max(typical_error(ours.float() - base, theirs.float() - base) for base in bases)
            if not (error <= _TOLERANCE or typical_error(ours, theirs) <= rounding):
                return False
        return True


def _floats(value: Any) -> list[Tensor]:
    return [
        tensor for tensor in tensors_in(value) if tensor.is_floating_point() and tensor.numel() and not tensor.is_nested
    ]
