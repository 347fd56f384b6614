"""Turn calibration's statistics into each projection's multiplier and scale, and measure their error."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tritonq.calibration import quantization_error, smoothing, static
from tritonq.calibration.heap import trim
from tritonq.calibration.observe import Group, Site
from tritonq.calibration.source import Source
from tritonq.calibration.trial import Example
from tritonq.conversion.notes import Note
from tritonq.core.config import BLOCK, WIDE_BLOCK
from tritonq.nn.scaling import Scaling

#: A static scale is tried with these strengths, and with the multiplier that a dynamic one would get.
_STATIC_ALPHAS = (0.5, 0.7, 0.9)

#: Outliers are clipped only if that takes a third off the error of the model's own output.
_CLIPPING_GAIN = 1.5

#: A group loses its rotation or its multiplier if that cuts its noise by this factor, which is half a decibel.
#: A few rows could show that by chance, so the margin divided by the number of rows is added to the factor.
_DROP_GAIN, _FEW_ROWS_MARGIN = 1.12, 32

#: A layer takes its input as codes if that costs it at most this many dB.
_CHAIN_COST = 3


class Recipe(NamedTuple):
    scaling: Scaling
    note: Note = Note()


Recipes = dict[Site, Recipe]


class Calibrator(NamedTuple):
    model: nn.Module
    sources: Mapping[str, Source]
    groups: Sequence[Group]
    alpha: float | None  # None is "auto"
    rotate: bool
    smoothed: Collection[frozenset[str]] | None = None  # the groups that may be smoothed; None means all
    for_compressed_tensors: bool = False  # the format has no place for padding, nor for a multiplier
    unrotated: Collection[Group] = ()  # the groups whose error the rotation raises
    unsmoothed: Collection[Group] = ()
    with_means: bool = True  # False saves time in a trial that only ranks other choices

    def drop_steps_that_raise_error(self, model: nn.Module, example: Example, groups: Sequence[Group]) -> "Calibrator":
        """Drop a group's rotation, its multiplier or both, where that lowers its error when `model` runs `example`.

        Both spread values evenly over the channels. That harms values which are even, or exactly zero, already.
        """
        options = [(False, False)]  # each is (unrotated, unsmoothed)
        if self.rotate:
            options.append((True, False))
        if self.alpha is None and self.smoothed != set():  # a user who gives `alpha` wants smoothing
            options += [(unrotated, True) for unrotated, _ in options]
        if len(options) == 1:
            return self
        choices, everyone = [], set(groups)
        for unrotated, unsmoothed in options:
            trial = self._replace(unrotated=everyone if unrotated else (), unsmoothed=everyone if unsmoothed else ())
            choices.append(_scalings(trial._replace(groups=groups, with_means=False).dynamic()))
        meters = quantization_error.measure(model, self.sources, choices, example)
        noises = [_noises(groups, its_meters) for its_meters in meters]
        chosen = {}
        for group, usual, *others in zip(groups, *noises, strict=True):
            factor = _DROP_GAIN + _FEW_ROWS_MARGIN / max(meters[0][group.sites[0].layer].rows, 1)
            better = [
                noise for noise in others if factor * noise.total < usual.total and noise.typical <= usual.typical
            ]
            if better:
                chosen[group] = options[1 + others.index(min(better))]
        unrotated_groups, unsmoothed_groups = ({group for group in chosen if chosen[group][i]} for i in (0, 1))
        return self._replace(
            unrotated={*self.unrotated, *unrotated_groups}, unsmoothed={*self.unsmoothed, *unsmoothed_groups}
        )

    def _rotation(self, group: Group) -> Scaling:
        can_widen = len(group.sites) == 1 and self.sources[group.sites[0].layer].widens()
        is_wide = can_widen and not self.for_compressed_tensors
        lacks_padding = self.for_compressed_tensors and group.width % BLOCK
        is_rotated = self.rotate and group not in self.unrotated and not lacks_padding
        return Scaling(rotate=is_rotated, block=WIDE_BLOCK if is_wide else BLOCK, flips=not self.for_compressed_tensors)

    def _may_smooth(self, group: Group) -> bool:
        is_allowed = self.smoothed is None or frozenset(site.layer for site in group.sites) in self.smoothed
        return is_allowed and group not in self.unsmoothed

    def dynamic(self) -> Recipes:
        recipes: Recipes = {}
        for group in self.groups:
            recipes |= self._recipes(group, self._smoothing(group, self._columns(group)))
        return recipes

    def static(self, batches: Sequence[Any]) -> Recipes:
        recipes: Recipes = {}
        candidates = {}
        for group in self.groups:
            weights = self._columns(group)
            usual = self._smoothing(group, weights)
            recipes |= self._recipes(group, usual, remark="dynamic scales: calibration cannot tell its range")
            if all(self.sources[site.layer].static for site in group.sites):
                strengths = _STATIC_ALPHAS if self.alpha is None and self._may_smooth(group) else ()
                others = [smoothing.for_static(group.channels, weights, strength) for strength in strengths]
                candidates[group] = weights, [usual, *others]

        clipping: Recipes = {}
        best = static.choose(self.model, self.sources, candidates, batches, self._rotation)
        for group, (whole, clipped) in best.items():
            recipes |= self._recipes(group, whole.smoothing, whole.scale)
            if clipped is not None and all(self.sources[site.layer].clips for site in group.sites):
                remark = f"its scale clips {clipped.share:.2%} of the calibration tokens"
                clipping |= self._recipes(group, clipped.smoothing, clipped.scale, remark)
        if clipping:
            # A huge token may be the one on which attention rests, which only the model's output can show.
            contested = {site.layer for site in clipping}
            whole_sites = {site: recipe for site, recipe in recipes.items() if site.layer in contested}
            choices = [_scalings(whole_sites), _scalings(whole_sites | clipping)]
            unclipped, clipped_error = quantization_error.at_the_output(self.model, self.sources, choices, batches[0])
            if _CLIPPING_GAIN * clipped_error < unclipped:
                recipes |= clipping
        return recipes

    def measured(self, recipes: Recipes, batches: Sequence[Any], fed: Collection[str] = ()) -> Recipes:
        """`recipes` with each layer's error in its note. Layers in `fed` take int8 input if that adds little error."""
        for group in self.groups:
            group.channels.keep_only_the_range()
        meters = self._measure(recipes, batches)
        chained: Recipes = {}
        for group in (group for group in self.groups if len(group.sites) == 1 and group.sites[0].layer in fed):
            if (grid := static.covering(group.channels)) is not None:
                chained[group.sites[0]] = Recipe(Scaling(None, *grid, rotate=False), Note(group=str(group.sites[0])))
        for name, meter in self._measure(chained, batches).items():
            usual, ratio = meters[name], 10 ** (_CHAIN_COST / 20)
            if meter.noise <= ratio**2 * usual.noise and sum(meter.typical) <= ratio * sum(usual.typical):
                recipes, meters[name] = recipes | {Site(name): chained[Site(name)]}, meter
        noted: Recipes = {}
        for site, (scaling, note) in recipes.items():
            meter = meters[site.layer]
            noted[site] = Recipe(scaling, note._replace(sqnr=meter.sqnr, peaks=meter.peaks.get(site.part)))
        return noted

    def _measure(self, recipes: Recipes, batches: Sequence[Any]) -> dict[str, quantization_error.Meter]:
        return quantization_error.measure(self.model, self.sources, [_scalings(recipes)], Example(list(batches)))[0]

    def _columns(self, group: Group) -> smoothing.Columns:
        members = []
        trim()
        for layer, part in group.sites:
            with self.sources[layer].loaded():
                members.append(smoothing.columns(self.sources[layer].weights()[part], len(group.channels.peaks)))
        return smoothing.joined(members)

    def _smoothing(self, group: Group, weights: smoothing.Columns) -> smoothing.Smoothing:
        if not self._may_smooth(group):
            return smoothing.Smoothing(torch.ones_like(weights.peaks), 0.0)
        if self.alpha is None and self._rotation(group).rotate and self.sources[group.sites[0].layer].rotates:
            return smoothing.by_levels(group.channels, weights)
        return smoothing.by_peaks(group.channels, weights, 0.5 if self.alpha is None else self.alpha)

    def _recipes(
        self, group: Group, chosen: smoothing.Smoothing, scale: float | None = None, remark: str = ""
    ) -> Recipes:
        scaling = self._rotation(group)._replace(input_scale=scale)
        if self.with_means:
            scaling = scaling._replace(input_mean=group.channels.mean())
        dropped = {"rotated": self.unrotated, "smoothed": self.unsmoothed}
        steps = [name for name, groups in dropped.items() if group in groups]
        harm = f"not {' or '.join(steps)}: that raised its error in a trial" if steps else ""
        remark = "; ".join(filter(None, (harm, remark)))
        if not self._may_smooth(group):
            has_no_place = self.for_compressed_tensors and group not in self.unsmoothed
            cause = "not smoothed: the format has no place for its multiplier" if has_no_place else ""
            note = Note("; ".join(filter(None, (cause, remark))))
            return dict.fromkeys(group.sites, Recipe(scaling, note))
        idle = int((group.channels.rows == 0).sum())
        remarks = [f"{idle} experts not smoothed: calibration never reached them" if idle else "", remark]
        note = Note("; ".join(filter(None, remarks)), chosen.alpha, str(group.sites[0]))
        return dict.fromkeys(group.sites, Recipe(scaling._replace(multiplier=chosen.multiplier.squeeze(0)), note))


class _Noise(NamedTuple):
    """Noise relative to the signal, summed over a group's layers."""

    total: float  # which a few huge rows can decide
    typical: float


def _noises(groups: Sequence[Group], meters: Mapping[str, quantization_error.Meter]) -> list[_Noise]:
    noises = []
    for group in groups:
        members = [meters[site.layer] for site in group.sites]
        total = sum(meter.noise / meter.signal for meter in members if meter.signal)
        noises.append(_Noise(total, sum(sum(meter.typical) for meter in members)))
    return noises


def _scalings(recipes: Recipes) -> dict[Site, Scaling]:
    return {site: recipe.scaling for site, recipe in recipes.items()}
