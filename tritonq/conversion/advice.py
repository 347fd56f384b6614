"""The warnings of `convert`. They come before the model changes."""

import warnings
from collections.abc import Iterator

from torch import nn

from tritonq import blocks
from tritonq.conversion.calibrating import Calibration, sources_of
from tritonq.conversion.options import Options
from tritonq.conversion.report import fold_numbers
from tritonq.conversion.selection import Layer, weight_matrices
from tritonq.core.errors import TritonqWarning
from tritonq.nn.layer import int8_layers

#: Layers that we cannot convert earn a warning when they hold this share of the weights. `report` lists them all.
_WARNING_SHARE = 0.05


def warn_of_surprises(model: nn.Module, layers: list[Layer], calibration: Calibration, options: Options) -> None:
    for message in _surprises(model, layers, calibration, options):
        warnings.warn(message, TritonqWarning, stacklevel=3)


def _surprises(model: nn.Module, layers: list[Layer], calibration: Calibration, options: Options) -> Iterator[str]:
    if options.strength is not None and not calibration.smooths:
        yield "alpha has no effect without `calibration` and `smooth`"
    reached = {site.layer for site in calibration.recipes}
    unreached = [name for name in sources_of([layer for layer in layers if not layer.is_table]) if name not in reached]
    if options.calibration is not None and unreached:
        missing = "smoothing or static scales" if options.static else "smoothing"
        yield f"calibration never reached {_brief(unreached)}; converting without {missing}"
    if options.kv_cache is None or not int8_layers(model):
        yield from _float_layers(model, layers)
    if options.fuse and (changed := blocks.changed_classes(model)):
        yield f"the forward of {_brief(changed)} is new to tritonq, so it runs unfused, which is slower"


def _float_layers(model: nn.Module, layers: list[Layer]) -> Iterator[str]:
    def weights(layers: list[Layer]) -> int:
        return sum(matrix.numel() for layer in layers for matrix in weight_matrices(layer.module))

    def with_reasons(layers: list[Layer]) -> str:
        return _brief([f"{layer.name} ({layer.reason})" for layer in layers])

    kept = [layer for layer in layers if layer.source is None]
    declined = sorted((layer for layer in kept if not layer.by_choice), key=lambda layer: -weights([layer]))
    if len(kept) == len(layers):
        cause = with_reasons(kept) if kept else "it has no float linear layer or convolution"
        yield f"nothing to convert in {type(model).__name__}: {cause}"
    elif (share := weights(declined) / max(weights(layers), 1)) >= _WARNING_SHARE:
        yield f"{share:.0%} of the weights cannot be converted and stay float: {with_reasons(declined)}"


def _brief(items: list[str]) -> str:
    distinct = items if len(items) <= 3 else list(dict.fromkeys(map(fold_numbers, items)))
    return ", ".join(distinct[:3]) + (" and more; see tritonq.report" if len(distinct) > 3 else "")
