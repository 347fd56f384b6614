"""Measure quantization error, by running int8 layers on the inputs that the float layers get."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from tritonq.calibration.batches import tensors_in
from tritonq.calibration.heap import trim
from tritonq.calibration.observe import Site
from tritonq.calibration.padding import Padding
from tritonq.calibration.source import Source
from tritonq.calibration.trial import Example, trial_of
from tritonq.core.config import cdiv
from tritonq.core.reference import absmax
from tritonq.nn.scaling import Scaling

#: A layer is measured until it has had this many rows or calls. Each call quantizes its weights anew, since keeping
#: the codes beside the float model would raise the peak by half.
_ROWS = 1024
_CALLS = 4

#: Of the model's output, only this many rows are kept and compared. Logits can be its largest tensor by far.
_OUTPUT_ROWS = 64


def typical_error(actual: Tensor, expected: Tensor) -> float:
    """The median, over rows (the last dimension), of the error's norm divided by the expected row's norm."""
    actual, expected = (torch.atleast_1d(tensor.float()).nan_to_num(0, 0, 0) for tensor in (actual, expected))
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.nanmedian().nan_to_num(0, math.inf))


class Meter:
    def __init__(self) -> None:
        self.signal, self.noise, self.rows = 0.0, 0.0, 0
        self.typical: list[float] = []  # for each call
        self.peaks: dict[str, tuple[Tensor, Tensor]] = {}  # of each part's input, before and after

    @property
    def is_done(self) -> bool:
        return self.rows >= _ROWS or len(self.typical) >= _CALLS

    @property
    def sqnr(self) -> float | None:
        if not self.typical:
            return None
        if not self.noise:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal / self.noise > 0 else -math.inf


def _by_layer(scalings: Mapping[Site, Scaling]) -> dict[str, dict[str, Scaling]]:
    layers: dict[str, dict[str, Scaling]] = defaultdict(dict)
    for (name, part), scaling in scalings.items():
        layers[name][part] = scaling
    return layers


def measure(
    model: nn.Module, sources: Mapping[str, Source], choices: Sequence[Mapping[Site, Scaling]], example: Example
) -> list[dict[str, Meter]]:
    """For each choice of scalings, the error of each layer with all the others in float. One pass serves them all."""
    layers = list(map(_by_layer, choices))
    meters = [{name: Meter() for name in choice} for choice in layers]

    def hook(source: Source, scalings: Mapping[str, Scaling], meter: Meter, *call: Any) -> None:
        if meter.is_done:
            return
        trim()
        args, kwargs, out = call
        actual, expected = source.compare(scalings, args, kwargs, out, trial.padding)
        if expected.numel() == 0:
            return
        meter.signal += float(torch.linalg.vector_norm(expected, dtype=torch.float32)) ** 2
        meter.noise += float(torch.linalg.vector_norm(actual - expected, dtype=torch.float32)) ** 2
        meter.rows += len(expected)
        meter.typical.append(typical_error(actual, expected))
        if len(choices) > 1:  # only the final choice is plotted
            return
        for read in source.inputs(args, kwargs, trial.padding):
            if read.rows.numel() and read.expert is None and (scaling := scalings.get(read.part)) is not None:
                rounded = source.transform(read.rows, scaling)
                before, after = (absmax(rows, dim=0).float().cpu() for rows in (read.rows, rounded))
                earlier = meter.peaks.get(read.part, (before, after))
                meter.peaks[read.part] = torch.maximum(before, earlier[0]), torch.maximum(after, earlier[1])

    bar = tqdm(example.batches, desc="Measuring errors", unit="batch", delay=2, leave=False)
    with trial_of(model, example.is_dummy) as trial, bar:
        for choice, its_meters in zip(layers, meters, strict=True):
            for name, scalings in choice.items():
                trial.after(sources[name].module, hook, trial.source(sources[name]), scalings, its_meters[name])
        for batch in bar:
            if all(meter.is_done for its_meters in meters for meter in its_meters.values()):
                break
            trial.run(batch, example.label)
    return meters


def at_the_output(
    model: nn.Module, sources: Mapping[str, Source], choices: Sequence[Mapping[Site, Scaling]], batch: Any
) -> list[float]:
    """The typical error of the model's output, with the layers of each choice in int8. NaN if it has no such output."""

    def output(choice: Mapping[Site, Scaling]) -> Tensor | None:
        with trial_of(model) as trial:
            for name, scalings in _by_layer(choice).items():
                trial.after(sources[name].module, sources[name].in_int8, scalings)
            outputs = tensors_in(trial.run(batch))
        out = next((tensor for tensor in outputs if tensor.is_floating_point() and tensor.dim() > 1), None)
        if out is None:
            return None
        rows = Padding().rows(out)
        real = torch.arange(len(rows), device=out.device)[Padding(batch).real_rows(out)]
        return rows[real[:: cdiv(len(real), _OUTPUT_ROWS) or 1]]

    expected = output({})
    return [
        math.nan if expected is None or (out := output(choice)) is None else typical_error(out, expected)
        for choice in choices
    ]
