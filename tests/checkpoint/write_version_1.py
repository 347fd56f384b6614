"""Wrote the folders in version-1-transformers/. Run it by its path, with a checkout of 5c3ac58 as PYTHONPATH."""

from pathlib import Path

import safetensors.torch
import torch
import transformers

import tritonq

FOLDER = Path(__file__).parent / "version-1-transformers"
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
CASES = {
    "llama": ({"tie_word_embeddings": True}, {"activations": "static"}),
    "mixtral": ({"num_local_experts": 2, "num_key_value_heads": 1}, {"include": "*", "exclude": "*.gate"}),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    expected = {"ids": torch.randint(3, 32, (2, 12))}
    for kind, (settings, options) in CASES.items():
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        tritonq.convert(model, calibration=[expected["ids"]], **options)
        model.generation_config.max_new_tokens = 7
        tritonq.save(model, FOLDER / f"{kind}-save")
        model.save_pretrained(FOLDER / f"{kind}-save_pretrained")
        expected[kind] = model(expected["ids"]).logits.detach()
    safetensors.torch.save_file(expected, FOLDER / "expected.safetensors")
