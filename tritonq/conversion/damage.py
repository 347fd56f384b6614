"""What int8 costs each layer: its replacement runs beside it, on the inputs that the float model gives it."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from tritonq.calibration.batches import Padding, call, map_tensors, undisturbed
from tritonq.calibration.observe import Site
from tritonq.conversion.recipes import Recipe
from tritonq.conversion.sources import Convertible
from tritonq.reference import absmax

#: A layer is measured until it has had this many rows or calls. Each call quantizes its weights anew, since keeping
#: the codes beside the float model would raise the peak by half.
_ROWS = 1024
_CALLS = 4


class _Meter:
    def __init__(self) -> None:
        self.signal, self.noise, self.rows, self.calls = 0.0, 0.0, 0, 0
        self.peaks: dict[str, tuple[Tensor, Tensor]] = {}

    @property
    def is_done(self) -> bool:
        return self.rows >= _ROWS or self.calls >= _CALLS

    @property
    def sqnr(self) -> float | None:
        if not self.calls:
            return None
        if not self.noise:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal / self.noise > 0 else -math.inf


def measured(
    model: nn.Module,
    sources: Mapping[str, Convertible],
    recipes: Mapping[Site, Recipe],
    batches: Sequence[Any],
    rotate: bool,
) -> dict[Site, Recipe]:
    """`recipes` with each layer's SQNR, and its input's peaks before and after, in their notes."""
    scalings: dict[str, dict[str, Any]] = defaultdict(dict)
    for (name, part), recipe in recipes.items():
        scalings[name][part] = recipe.scaling
    meters, padding = {name: _Meter() for name in scalings}, Padding()

    def hook(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        source, meter = sources[name], meters[name]
        if meter.is_done or (expected := source.output(out, padding)).numel() == 0:
            return
        with source.loaded():
            replacement, device = source.build(scalings[name], rotate), next(iter(source.weights().values())).device
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        actual = source.output(replacement(*args, **kwargs), padding).to(expected.device)
        meter.signal += float(torch.linalg.vector_norm(expected, dtype=torch.float32)) ** 2
        meter.noise += float(torch.linalg.vector_norm(actual - expected, dtype=torch.float32)) ** 2
        meter.rows, meter.calls = meter.rows + len(expected), meter.calls + 1
        for read in source.inputs(args, kwargs, padding):
            if read.rows.numel() and read.expert is None and read.part in scalings[name]:
                rounded = source.transform(read.rows, scalings[name][read.part].multiplier.to(device), rotate)
                before, after = (absmax(rows, dim=0).float().cpu() for rows in (read.rows, rounded))
                earlier = meter.peaks.get(read.part, (before, after))
                meter.peaks[read.part] = torch.maximum(before, earlier[0]), torch.maximum(after, earlier[1])

    with ExitStack() as stack:
        stack.enter_context(undisturbed(model))
        for name in meters:
            tap = functools.partial(hook, name)
            stack.enter_context(sources[name].module.register_forward_hook(tap, prepend=True, with_kwargs=True))
        for batch in stack.enter_context(tqdm(batches, desc="Measuring errors", unit="batch", delay=2, leave=False)):
            padding = Padding(batch)
            call(model, batch, "a calibration batch")
            if all(meter.is_done for meter in meters.values()):
                break
    return {
        site: Recipe(
            scaling, note._replace(sqnr=meters[site.layer].sqnr, peaks=meters[site.layer].peaks.get(site.part))
        )
        for site, (scaling, note) in recipes.items()
    }
