"""Load a model with its blocks left on disk, and convert it from there."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tritonq.cli import loading
from tritonq.conversion.blockwise import convert_offloaded, places

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def convert_blockwise(
    name: str,
    skeleton: "PreTrainedModel",
    dtype: torch.dtype | str,
    device: torch.device,
    scratch: Path,
    format: str,
    source: Mapping[str, Any] | None = None,
    **options: Any,
) -> "PreTrainedModel":
    """`scratch` takes blocks that have to be rearranged. `source` is for `from_pretrained`, `options` for `convert`."""
    with _quiet("accelerate.big_modeling"):
        placement = {"device_map": places(skeleton), "offload_folder": scratch}
        model = loading.load_float(type(skeleton), name, skeleton.config, dtype=dtype, **placement, **source or {})
    return convert_offloaded(model, device, format=format, **options)


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    """Hide a logger's warnings. accelerate would report offloading that is ours and temporary."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
