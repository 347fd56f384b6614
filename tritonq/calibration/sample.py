"""The few batches that are kept for the passes after the first."""

import random
from typing import Any

from tritonq.calibration.batches import map_tensors, tensors_in

_MOST_BATCHES = 32
_MOST_BYTES = 64 << 20


class Sample:
    """A bounded random sample of the batches, copied so that the data is read only once."""

    def __init__(self) -> None:
        self.firsts: list[Any] = []  # the first batch to reach each layer, which is never dropped
        self._others: list[Any] = []
        self._seen = 0
        self._random = random.Random(0)

    def offer(self, batch: object, reaches_new_layer: bool) -> None:
        def copy() -> Any:
            return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), batch)

        if reaches_new_layer:
            self.firsts.append(copy())
            return
        self._seen += 1
        size = sum(tensor.nbytes for tensor in tensors_in([batch, *self._others]))
        if len(self._others) + 1 < _MOST_BATCHES and size <= _MOST_BYTES:
            self._others.append(copy())
        elif (place := self._random.randrange(self._seen)) < len(self._others):
            self._others[place] = copy()

    @property
    def batches(self) -> list[Any]:
        return self.firsts + self._others
