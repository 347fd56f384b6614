"""Wrote the files in version-2/. Run it by its path, with a checkout of 42ade19 as PYTHONPATH."""

from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import nn

import tritonq

FOLDER = Path(__file__).parent / "version-2"
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def decoder():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **SIZES))
    return tritonq.convert(model.eval(), embeddings=True)


def mixture():
    config = transformers.MixtralConfig(num_local_experts=2, num_key_value_heads=1, **SIZES)
    return tritonq.convert(transformers.MixtralForCausalLM(config).eval())


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config).eval()
    return tritonq.convert(model, calibration=[inputs("resnet")], activations="static")


def torch_ao():
    linear = tritonq.nn.LinearReLU(16, 8)
    linear.set_weight_bias(tritonq.QTensor.quantize(torch.randn(8, 16), 0.03, 0), torch.randn(8))
    linear.scale, linear.zero_point = 0.05, -100
    return nn.Sequential(linear, tritonq.nn.Hardswish(0.05, -90), tritonq.nn.Sigmoid(1 / 256, -128))


def inputs(name):
    generator = torch.Generator().manual_seed(0)
    if name == "torch_ao":
        return tritonq.QTensor.quantize(torch.randn(4, 16, generator=generator), 0.03, 3)
    return torch.randn(2, 3, 16, 16, generator=generator) if name == "resnet" else torch.arange(3, 19).view(2, 8)


@torch.no_grad()
def outputs(name, model):
    out = model(inputs(name))
    return out.dequantize() if name == "torch_ao" else out.logits


MODELS = {make.__name__: make for make in (decoder, mixture, resnet, torch_ao)}

if __name__ == "__main__":
    torch.manual_seed(0)
    expected = {}
    for name, make in MODELS.items():
        tritonq.save(model := make(), FOLDER / name)
        torch.save(model.state_dict(), FOLDER / f"{name}-state.pt")
        torch.save(model, FOLDER / f"{name}.pt")
        expected[name] = outputs(name, model)
    safetensors.torch.save_file(expected, FOLDER / "expected.safetensors")
