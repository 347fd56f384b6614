"""What calibration needs to know of a float layer, whatever its kind."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from tritonq.calibration.padding import Padding
from tritonq.core import reference
from tritonq.core.config import BLOCK, Quantizer, round_up


class Input(NamedTuple):
    """What one projection of a layer reads in one call."""

    part: str  # the projection's name within the layer; "" if it is the only one
    rows: Tensor  # [M, K], without padding tokens
    tensor: Tensor | None = None  # as it was handed over, if other layers that get it may share its multiplier
    expert: Tensor | None = None  # [M]: whose row each is, where every expert has a multiplier of its own
    sets: int = 1  # of statistics: the number of those experts


class Source:
    #: Whether its inputs can take a static scale.
    static = True
    #: Whether that scale may leave outliers out, which takes a trial of the layer within the model.
    clips = True
    #: Whether its inputs are wide enough to be rotated.
    rotates = True

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def widens(self) -> bool:
        """Whether it can rotate in wide blocks, and is the kind of layer that gains by them."""
        return False

    def weights(self) -> dict[str, Tensor]:
        """[G, N, K] for each projection, with the input's channels last. It needs `loaded`."""
        raise NotImplementedError

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        """Nothing for a call that the layer is about to reject."""
        raise NotImplementedError

    def output(self, out: Any, padding: Padding) -> Tensor:
        """The part of a call's result that its error is measured on."""
        return padding.rows(out)

    def loaded(self) -> AbstractContextManager[Any]:
        """Within it, the module has its weights, though they may be offloaded otherwise."""
        return nullcontext()

    def transform(self, rows: Tensor, multiplier: Tensor | None, rotate: bool, block: int = BLOCK) -> Tensor:
        """`rows` as the layer's quantizer will round them."""
        multiplier = None if multiplier is None else multiplier.to(rows.device)
        rows = reference.smooth(rows, Quantizer(round_up(rows.shape[1], BLOCK), multiplier=multiplier))
        return reference.rotate(rows, block) if rotate else rows
