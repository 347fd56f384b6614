"""What `convert` needs to know of a float layer, whatever its kind."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn

from tritonq.calibration.batches import map_tensors
from tritonq.calibration.heap import trim
from tritonq.calibration.padding import Padding
from tritonq.core import reference
from tritonq.core.config import BLOCK, Quantizer, round_up
from tritonq.introspect import offload
from tritonq.introspect.tensor_parallel import is_shard
from tritonq.nn.scaling import Scaling


class Input(NamedTuple):
    """What one projection of a layer reads in one call."""

    part: str  # the projection's name within the layer; "" if it is the only one
    rows: Tensor  # [M, K], without padding tokens
    tensor: Tensor | None = None  # the original argument, if other layers that read it may share the multiplier
    expert: Tensor | None = None  # [M]: the expert of each row, if every expert has a separate multiplier
    sets: int = 1  # the number of sets of statistics: one for each such expert


class Source:
    #: Whether its inputs can take a static scale.
    static = True
    #: Whether that scale may leave outliers out, which takes a trial of the layer within the model.
    clips = True
    #: Whether its inputs are wide enough to be rotated.
    rotates = True
    #: Whether the float module itself becomes the replacement, because others hold on to it.
    in_place = False

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        if is_shard(module):  # a trial on some ranks only would wait for the others for ever
            self.clips = False

    def widens(self) -> bool:
        """Whether the layer can be rotated in wide blocks, and gains accuracy from them."""
        return False

    def weights(self) -> dict[str, Tensor]:
        """[G, N, K] for each projection, with the input's channels last. Call it inside `loaded()`."""
        return {"": self.module.weight.detach()[None]}

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        """What each projection reads in this call. It yields nothing if the layer will reject the call."""
        return iter(())

    def output(self, out: Any, padding: Padding) -> Tensor:
        """The part of a call's result that its error is measured on."""
        return padding.rows(out)

    def loaded(self) -> AbstractContextManager[object]:
        """A context in which the module's weights are in memory, even if it is offloaded."""
        return offload.loaded(self.module)

    def transform(self, rows: Tensor, scaling: Scaling) -> Tensor:
        """`rows` as the layer's quantizer will round them."""
        multiplier = scaling.signed(rows.shape[1], rows.device)
        rows = reference.smooth(rows, Quantizer(round_up(rows.shape[1], BLOCK), multiplier=multiplier))
        return reference.rotate(rows, scaling.block) if scaling.rotate else rows

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        """Build the int8 layer from each projection's scaling. Call it inside `loaded()`. The module is unchanged."""
        raise NotImplementedError

    def in_int8(
        self, scalings: Mapping[str, Scaling], args: tuple[Any, ...], kwargs: dict[str, Any], *_: object
    ) -> Any:
        """What a call of the float layer would give in int8."""
        with self.loaded():
            replacement, device = self.build(scalings), next(self.module.parameters()).device
        trim()
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        return replacement(*args, **kwargs)

    def compare(
        self, scalings: Mapping[str, Scaling], args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, padding: Padding
    ) -> tuple[Tensor, Tensor]:
        """The rows of the result in int8, and of the float result `out`."""
        expected = self.output(out, padding)
        return self.output(self.in_int8(scalings, args, kwargs), padding).to(expected.device), expected

    def depth(self) -> int:
        """The most products in one sum."""
        return max(weight.shape[2] for weight in self.weights().values())
