"""From calibration data to each projection's multiplier and scale."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from tritonq.calibration import smoothing, static
from tritonq.calibration.observe import Group, Site
from tritonq.conversion.notes import Note
from tritonq.conversion.sources import Convertible, Scaling

#: A static scale is tried with these strengths, and with the multiplier that a dynamic one would get.
_STATIC_ALPHAS = (0.5, 0.7, 0.9)


class Recipe(NamedTuple):
    scaling: Scaling = Scaling()
    note: Note = Note()


def recipes(
    model: nn.Module,
    sources: Mapping[str, Convertible],
    groups: Sequence[Group],
    alpha: float | None,
    rotate: bool,
    static_batches: Sequence[Any] | None,
) -> dict[Site, Recipe]:
    """For every site in `groups`. `alpha` None is "auto". With `static_batches`, scales are calibrated on them."""
    weights = {group: _columns(group, sources) for group in groups}
    chosen = {group: static.Static(_dynamic(group, weights[group], alpha, rotate), 0, 0) for group in groups}
    if static_batches is not None:
        candidates = {}
        for group in (group for group in groups if all(sources[site.layer].static for site in group.sites)):
            strengths = _STATIC_ALPHAS if alpha is None else ()
            others = [smoothing.for_static(group.channels, weights[group], strength) for strength in strengths]
            candidates[group] = weights[group], [chosen[group].smoothing, *others]
        chosen |= static.choose(model, sources, candidates, static_batches, rotate)

    result: dict[Site, Recipe] = {}
    for group, ((multiplier, strength), scale, clipped) in chosen.items():
        remarks = []
        if idle := int((group.channels.rows == 0).sum()):
            remarks.append(f"{idle} experts not smoothed: calibration never reached them")
        if static_batches is not None and not scale:
            remarks.append("dynamic scales: calibration cannot tell its range")
        if clipped:
            remarks.append(f"its scale clips {clipped:.2%} of the calibration tokens")
        note = Note("; ".join(remarks), strength, str(group.sites[0]))
        result |= dict.fromkeys(group.sites, Recipe(Scaling(multiplier.squeeze(0), scale or None), note))
    return result


def _columns(group: Group, sources: Mapping[str, Convertible]) -> smoothing.Columns:
    members = []
    for layer, part in group.sites:
        with sources[layer].loaded():
            members.append(smoothing.columns(sources[layer].weights()[part], len(group.channels.peaks)))
    return smoothing.joined(members)


def _dynamic(group: Group, weights: smoothing.Columns, alpha: float | None, rotate: bool) -> smoothing.Smoothing:
    if alpha is None and rotate:
        return smoothing.by_levels(group.channels, weights)
    return smoothing.by_peaks(group.channels, weights, 0.5 if alpha is None else alpha)
