"""Made-up inputs, on which `convert` watches a model when it has no data.

A model's huge channels belong to the model and not to its input, so random tokens and noise show them.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.calibration.batches import map_tensors
from tritonq.calibration.trial import Example
from tritonq.introspect import libraries, tokens
from tritonq.nn.sharded import is_sharded

TOKEN_IDS = "made-up token ids"
NOISE = "made-up inputs"
#: Many short texts, because the hugest values are those of a text's first token.
_TEXTS = 4
_LENGTH = 16
_BATCHES = 2
#: Each batch of a denoiser has a sample for each of these, as shares of the whole schedule.
_TIMES = ((0.02, 0.3, 0.6, 0.9), (0.1, 0.45, 0.75, 0.99))
#: The side of a denoiser's sample. A transformer's is smaller, as it has far more weights for each pixel.
_UNET_SIDE, _TRANSFORMER_SIDE = 32, 16
#: What denoisers' configs call the width of the prompt's embedding. The first that a config has counts.
_PROMPT_WIDTHS = "caption_channels encoder_hid_dim joint_attention_dim text_dim text_embed_dim cross_attention_dim"


def examples_for(model: nn.Module, given: Any = None) -> Iterator[tuple[nn.Module, Example]]:
    """Parts of the model, each with inputs for it, the best first. `given` is the user's example for the whole."""
    for reader in filter(_needs_only_ids, tokens.text_models(model)):
        # Tensor parallelism works through hooks, which a copy would lack.
        yield reader, Example([_token_ids(reader)], TOKEN_IDS, not any(map(is_sharded, reader.modules())))
    if not any(map(is_sharded, model.modules())):
        yield from _parts_with_noise(model)
        if given is not None:
            yield model, Example([_with_noise(given)], NOISE, is_dummy=True)


def dummy_inputs(model: nn.Module) -> Example | None:
    """One small batch for the whole model, if its config tells what it takes."""
    if batches := _from_config(model, [(0.5,)]):
        return Example(batches[:1], NOISE, is_dummy=True)
    if tokens.is_from_transformers(model) and model.main_input_name == "input_ids":
        return Example([_text(model, torch.arange(4, device="cpu")[None])], TOKEN_IDS, is_dummy=True)
    return None


def _needs_only_ids(model: nn.Module) -> bool:
    arguments = inspect.signature(model.forward).parameters.values()
    required = [arg for arg in arguments if arg.default is arg.empty and arg.kind is arg.POSITIONAL_OR_KEYWORD]
    return tokens.is_from_transformers(model) or len(required) == 1


def _token_ids(model: nn.Module) -> Any:
    ids = _Random(model).integers(tokens.vocabulary(model), _TEXTS, tokens.longest_input(model, _LENGTH))
    return _text(model, ids) if tokens.is_from_transformers(model) else ids


def _text(model: nn.Module, ids: Tensor) -> dict[str, Tensor]:
    decoder = {"decoder_input_ids": ids.roll(1, dims=0)} if tokens.is_encoder_decoder(model) else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | decoder


class _Random:
    """Seeded random tensors on the CPU, in the model's dtype."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._generator = torch.Generator().manual_seed(0)

    @property
    def _dtype(self) -> torch.dtype:
        if isinstance(dtype := getattr(self._model, "dtype", None), torch.dtype):
            return dtype
        return next((weight.dtype for weight in self._model.parameters() if weight.is_floating_point()), torch.float32)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self._dtype)

    def image(self, channels: int, *sides: int) -> Tensor:
        """Noise like a photograph: its amplitude falls as 1 / frequency, and its colours mostly move together."""
        noise = self.noise(1, channels, *sides).float() + 2 * self.noise(1, 1, *sides).float()
        rows, columns = (torch.fft.fftfreq(side, device="cpu") for side in sides)
        frequency = torch.hypot(rows[:, None], columns).clamp(min=1 / max(sides))
        image = torch.fft.ifft2(torch.fft.fft2(noise) / frequency).real
        return (image / image.std()).to(self._dtype)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, device="cpu")


def _with_noise(given: Any) -> Any:
    """The user's example, with noise in place of each placeholder, such as a tensor of zeros."""
    generator = torch.Generator().manual_seed(0)

    def fill(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.dim() < 2 or x.numel() < 2 or 0 < float(x.detach().std()) < math.inf:
            return x
        return torch.randn(x.shape, generator=generator, device="cpu").to(x)

    if isinstance(given, Mapping):
        return {name: value if "mask" in name else map_tensors(fill, value) for name, value in given.items()}
    return map_tensors(fill, given)


def _parts_with_noise(module: nn.Module) -> Iterator[tuple[nn.Module, Example]]:
    """The outermost modules whose config tells their inputs, such as a language model's vision tower."""
    if batches := _from_config(module):
        yield module, Example(batches, NOISE, is_dummy=True)
    else:
        for child in module.children():
            yield from _parts_with_noise(child)


def _from_config(model: Any, schedule: Sequence[tuple[float, ...]] = _TIMES) -> list[Any]:
    random = _Random(model)
    if libraries.is_diffusers_model(model):
        return [batch for times in schedule if (batch := _for_diffusers(model, random, times))]
    if tokens.is_from_transformers(model):
        return [batch for _ in range(_BATCHES) if (batch := _image_or_sound(model, random))]
    if isinstance(settings := getattr(model, "pretrained_cfg", None), Mapping) and "input_size" in settings:  # timm
        return [random.image(*settings["input_size"]) for _ in range(_BATCHES)]
    return []


def _image_or_sound(model: Any, random: _Random) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    has_two_towers = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")  # as in CLIP
    if name == "pixel_values" or has_two_towers:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(vision, "image_size", None) or 224
        sides = size if isinstance(size, list | tuple) else (size, size)
        batch = {"pixel_values": random.image(getattr(vision, "num_channels", 3), *sides[-2:])}
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        batch = {name: random.noise(1, config.num_mel_bins, 2 * config.max_source_positions)}
    elif name == "input_values":
        batch = {name: random.noise(1, 16_000)}
    else:
        return {}
    takes = inspect.signature(model.forward).parameters
    if has_two_towers or (tokens.is_encoder_decoder(model) and "decoder_input_ids" in takes):
        size = getattr(config.get_text_config(decoder=True), "vocab_size", 4)
        ids = random.integers(size, 1, tokens.longest_input(model, _LENGTH))
        batch |= _text(model, ids) if has_two_towers else {"decoder_input_ids": ids}
    return batch


def _for_diffusers(model: Any, random: _Random, times: tuple[float, ...]) -> dict[str, Any]:
    """Noise, time steps and conditioning for a denoiser, or noise alone for an autoencoder."""
    config, takes, count = model.config, list(inspect.signature(model.forward).parameters), len(times)
    if not isinstance(channels := config.get("in_channels"), int) or takes[:1] not in (["sample"], ["hidden_states"]):
        return {}
    side, patch = _UNET_SIDE if takes[0] == "sample" else _TRANSFORMER_SIDE, config.get("patch_size")
    if "block_out_channels" in config:  # each level halves the sample
        side = max(side, 2 << len(config["block_out_channels"]))
    batch: dict[str, Any] = {"timestep": 1000 * torch.tensor(times, device="cpu")}
    if "img_ids" in takes:  # as in Flux, whose patches come as tokens with their places, and whose time ends at 1
        places = torch.cartesian_prod(*(torch.arange(size, device="cpu") for size in (1, side // 2, side // 2)))
        batch = {"timestep": batch["timestep"] / 1000, "img_ids": places, "txt_ids": places.new_zeros(_LENGTH, 3)}
        shape: tuple[int, ...] = (len(places), channels)
    else:
        is_video = any(isinstance(module, nn.Conv3d) for module in model.modules())
        frames = (patch[0] if isinstance(patch, list | tuple) else config.get("patch_size_t") or 1,)
        shape = (channels, *(frames if is_video else ()), side, side)
    batch[takes[0]] = random.noise(count, *shape)
    if isinstance(width := next(filter(None, map(config.get, _PROMPT_WIDTHS.split())), None), int):
        batch["encoder_hidden_states"] = random.noise(count, _LENGTH, width)
    if width := config.get("pooled_projection_dim"):
        batch["pooled_projections"] = random.noise(count, width)
    if config.get("guidance_embeds"):
        batch["guidance"] = torch.full((count,), 3.5, device="cpu")
    if classes := config.get("num_class_embeds") or (
        "encoder_hidden_states" not in batch and config.get("num_embeds_ada_norm")
    ):
        batch["class_labels"] = random.integers(classes, count)
    if config.get("addition_embed_type") == "text_time":  # as in SDXL: a pooled prompt, and six sizes and offsets
        width = config["projection_class_embeddings_input_dim"] - 6 * config["addition_time_embed_dim"]
        sizes = torch.tensor([[1024, 1024, 0, 0, 1024, 1024]] * count, device="cpu")
        batch["added_cond_kwargs"] = {"text_embeds": random.noise(count, max(width, 1)), "time_ids": sizes}
    return {name: value for name, value in batch.items() if name in takes}
