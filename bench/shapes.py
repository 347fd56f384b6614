"""The sizes of some well-known models, so that a machine without a network can build them with random weights."""

from typing import Any, NamedTuple

import torch

from tritonq.cli.loading import random_model


def _sizes(kind: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": kind,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
    }


#: Arguments for transformers' `AutoConfig.for_model`.
MODELS = {
    "llama-3-8b": _sizes("llama", 4096, 14336, 32, 32, 8, 128_256),
    "llama-3-70b": _sizes("llama", 8192, 28672, 80, 64, 8, 128_256),
    "qwen2.5-7b": _sizes("qwen2", 3584, 18944, 28, 28, 4, 152_064),
    "smollm2-135m": _sizes("llama", 576, 1536, 30, 9, 3, 49_152) | {"tie_word_embeddings": True},
    "smollm2-360m": _sizes("llama", 960, 2560, 32, 15, 5, 49_152) | {"tie_word_embeddings": True},
    "smollm2-1.7b": _sizes("llama", 2048, 8192, 24, 32, 32, 49_152) | {"tie_word_embeddings": True},
    "tiny": _sizes("llama", 64, 128, 2, 4, 2, 256),
}


def one_block_model(model: str, device: torch.device, dtype: torch.dtype) -> Any:
    """It makes all the launches of the whole model's blocks."""
    import transformers

    sizes = MODELS[model] | {"num_hidden_layers": 1, "vocab_size": 256}
    return random_model(transformers.AutoConfig.for_model(**sizes), device, dtype)


def distinct_shapes(model: str) -> dict[tuple[int, int], list[str]]:
    """Each (N, K) among the seven projections of a block, with the projections that have it."""
    sizes = MODELS[model]
    hidden, mlp = sizes["hidden_size"], sizes["intermediate_size"]
    kv = hidden // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    return {
        (hidden, hidden): ["q", "o"],
        (kv, hidden): ["k", "v"],
        (mlp, hidden): ["gate", "up"],
        (hidden, mlp): ["down"],
    }


def merged_shapes(model: str) -> dict[tuple[int, int], list[str]]:
    """The four matmuls of a block in which the projections with one input are one, as `convert` and servers make it."""
    sizes = MODELS[model]
    hidden, mlp = sizes["hidden_size"], sizes["intermediate_size"]
    kv = hidden // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    return {
        (hidden + 2 * kv, hidden): ["qkv"],
        (hidden, hidden): ["o"],
        (2 * mlp, hidden): ["gate_up"],
        (hidden, mlp): ["down"],
    }


class Convolution(NamedTuple):
    """A 3x3 convolution with a padding of 1, on square images."""

    batch: int
    side: int  # of the input
    channels: int
    n: int
    stride: int = 1


def _convolutions(batch: int, *shapes: tuple[int, ...]) -> list[Convolution]:
    return [Convolution(batch, *shape) for shape in shapes]


#: Each distinct 3x3 shape. SDXL's UNet is at 1024x1024 with guidance, without its 4-channel first and last layers.
CONVOLUTIONS = {
    "resnet-50": _convolutions(
        64,
        (56, 64, 64),
        (56, 128, 128, 2),
        (28, 128, 128),
        (28, 256, 256, 2),
        (14, 256, 256),
        (14, 512, 512, 2),
        (7, 512, 512),
    ),
    "sdxl": _convolutions(
        2,
        *((128, channels, 320) for channels in (320, 640, 960)),
        *((64, channels, 640) for channels in (320, 640, 960, 1280, 1920)),
        *((32, channels, 1280) for channels in (640, 1280, 1920, 2560)),
        *((128, 320, 320, 2), (64, 640, 640, 2), (64, 1280, 1280), (128, 640, 640)),
    ),
    "tiny": _convolutions(1, (8, 64, 16), (8, 16, 16, 2)),
}
