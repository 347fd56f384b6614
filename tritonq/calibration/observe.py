"""The first pass: run the calibration data through the float model, and record what each projection reads."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from tqdm.auto import tqdm

from tritonq.calibration.channels import Channels
from tritonq.calibration.heap import trim
from tritonq.calibration.sample import Sample
from tritonq.calibration.source import Input, Source
from tritonq.calibration.trial import Trial
from tritonq.core.errors import InputError
from tritonq.core.reference import slots_by_expert


class Site(NamedTuple):
    """A projection of a layer."""

    layer: str
    part: str = ""

    def __str__(self) -> str:
        return f"{self.layer}.{self.part}" if self.part else self.layer


@dataclass(eq=False)
class Group:
    """Projections that read one tensor, and so share a multiplier and a static scale."""

    sites: list[Site]
    channels: Channels

    @property
    def width(self) -> int:
        return self.channels.peaks.shape[1]


def tap_inputs(trial: Trial, sources: Mapping[str, Source], tap: Callable[[Site, Input], None]) -> None:
    """Pass the input of each projection that the trial runs to `tap`."""

    def hook(name: str, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        trim()
        for read in source.inputs(args, kwargs, trial.padding):
            if read.rows.numel():
                tap(Site(name, read.part), read)

    for name, source in sources.items():
        if source.module in trial.modules:
            trial.before(source.module, hook, name, trial.source(source))


def observe(
    trial: Trial, sources: Mapping[str, Source], data: Iterable[Any], label: str = ""
) -> tuple[list[Group], Sample]:
    """Statistics for the projections that `data` reaches. Memory does not grow with the data.

    `label` names, for errors, data that is not the user's. Such data has no progress bar.
    """
    recorder, sample = _Recorder(), Sample()
    tap_inputs(trial, sources, recorder)
    with tqdm(data, desc="Calibrating", unit="batch", disable=bool(label)) as batches:
        for batch in batches:
            reached = len(recorder.groups)
            recorder.start_batch(label or f"calibration batch {recorder.batches + 1}")
            trial.run(batch, recorder.label)
            sample.offer(batch, len(recorder.groups) > reached)
    if recorder.batches == 0:
        raise InputError("calibration is empty; if it is an iterator, it may be used up already")
    if not recorder.groups:
        raise InputError("no calibration data reached any of the layers to convert")
    return list(dict.fromkeys(recorder.groups.values())), sample


class _Recorder:
    def __init__(self) -> None:
        self.batches, self.label = 0, ""
        self.groups: dict[Site, Group] = {}
        # The first site to read each tensor of this batch. Python reuses ids, so the weak reference confirms a match.
        self._readers: dict[int, tuple[weakref.ref[Tensor], Site]] = {}

    def start_batch(self, label: str) -> None:
        self.batches, self.label = self.batches + 1, label
        self._readers.clear()

    def __call__(self, site: Site, read: Input) -> None:
        if site not in self.groups:
            self.groups[site] = Group([site], Channels(read.sets, read.rows.shape[1]))
        group = self.groups[site]
        shares = [(0, slice(None))] if read.expert is None else slots_by_expert(read.expert, read.sets)
        if not all(group.channels.add(read.rows[slots], number) for number, slots in shares):
            raise InputError(f"{self.label} gives layer {str(site)!r} an input with NaN or infinity")
        if read.tensor is not None:
            tensor, first = self._readers.get(id(read.tensor), (None, site))
            if tensor is not None and tensor() is read.tensor:
                self._merge(self.groups[first], group)
            else:
                self._readers[id(read.tensor)] = (weakref.ref(read.tensor), site)

    def _merge(self, group: Group, other: Group) -> None:
        if group is not other and group.channels.peaks.shape == other.channels.peaks.shape:
            group.sites += other.sites
            group.channels.merge(other.channels)
            self.groups.update(dict.fromkeys(other.sites, group))
