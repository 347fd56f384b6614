"""Inputs on which `convert` can watch a model: the user's, or one made up for a transformers model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq.conversion.analysis import dataflow
from tritonq.conversion.analysis.twin import twin_of


class Example(NamedTuple):
    batches: list[Any]
    label: str  # for errors
    is_dummy: bool = False

    def subject(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        """The model to run the batches on.

        Some models reconfigure themselves to suit their input, and the user's hooks are for real data. So a made-up
        input runs on a copy.
        """
        return twin_of(model) if self.is_dummy else nullcontext(model)

    def trace(self, model: nn.Module, layers: list[str]) -> dataflow.Flow | None:
        """Trace the model on the batches. None if it fails on a dummy input."""
        try:
            with self.subject(model) as subject:
                return dataflow.trace(subject, layers, self.batches, self.label)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or not self.is_dummy:
                raise
            return None


def dummy_inputs(model: nn.Module) -> Example | None:
    config, name = getattr(model, "config", None), getattr(model, "main_input_name", None)
    if config is None:
        return None
    ids, dtype = torch.arange(4, device="cpu")[None], getattr(model, "dtype", torch.float32)

    def noise(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)

    def image() -> dict[str, Tensor]:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(vision, "image_size", None) or 224
        sides = size if isinstance(size, list | tuple) else (size,) * 2
        return {"pixel_values": noise(getattr(vision, "num_channels", 3), *sides)}

    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batch: dict[str, Any]
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):  # two towers, as in CLIP
        batch = text | image()
    elif name == "input_ids":
        batch = text
    elif name == "pixel_values":
        batch = image()
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        batch = {name: noise(config.num_mel_bins, 2 * config.max_source_positions)}
    elif name == "input_values":
        batch = {name: noise(4000)}
    else:
        return None
    decoder = {"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {}
    return Example([batch | decoder], "a made-up input", is_dummy=True)
