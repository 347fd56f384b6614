import copy
import json

import pytest
import safetensors.torch
import torch
import transformers

import tritonq
from tests import models
from tests.support import sqnr
from tritonq import TritonqError
from tritonq.checkpoint import draft

library = pytest.importorskip("compressed_tensors")

FORMAT = "compressed-tensors"


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def written_by_the_library(folder, **options):
    return compressed_by_the_library(models.causal("llama", attention_bias=True), folder, **options)


def compressed_by_the_library(model, folder, static=False, symmetric=True, symmetric_weights=True):
    """It leaves the choice of scales to its callers."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    inputs = {"strategy": "tensor" if static else "token", "dynamic": not static, "symmetric": symmetric}
    group = {
        "targets": ["Linear"],
        "weights": {"strategy": "channel", "symmetric": symmetric_weights},
        "input_activations": inputs,
    }
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head", "re:.*0.mlp.down"])
    )
    for layer in (module for module in model.modules() if hasattr(module, "quantization_scheme")):
        ranges = {"weight": (*layer.weight.aminmax(dim=1, keepdim=True), layer.quantization_scheme.weights)}
        if static:
            ranges["input"] = (torch.tensor([-3.0]), torch.tensor([4.0]), layer.quantization_scheme.input_activations)
        for name, arguments in ranges.items():
            for key, value in zip(("scale", "zero_point"), calculate_qparams(*arguments), strict=True):
                if hasattr(layer, f"{name}_{key}"):
                    getattr(layer, f"{name}_{key}").copy_(value)
    compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format="int-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return folder


def edit(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def simulated(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "decibels"),
    [({}, 33), ({"static": True}, 80), ({"static": True, "symmetric": False, "symmetric_weights": False}, 80)],
    ids=["dynamic", "static", "asymmetric"],
)
def test_it_runs_the_stored_codes(device, tmp_path, options, decibels):
    """The library's dynamic scale is a maximum over 127.5, where vLLM's and ours is over 127."""
    folder, ids = written_by_the_library(tmp_path, **options), models.tokens(1, 6)
    model, stored = tritonq.load(folder, device=device), safetensors.torch.load_file(folder / "model.safetensors")
    assert sqnr(model(ids.to(device)).logits, simulated(folder)(ids).logits) > decibels
    assert torch.equal(
        model.model.layers[1].mlp.down_proj.codes[:, :160].cpu(), stored["model.layers.1.mlp.down_proj.weight"]
    )
    assert tritonq.report(model).to_frame().query("status == 'float'").name.tolist() == [
        "model.layers.0.mlp.down_proj",
        "lm_head",
    ]
    assert any("share" in line for line in tritonq.report(model).fusions)
    tritonq.save(model, tmp_path / "ours")
    assert torch.equal(
        tritonq.load(tmp_path / "ours", device=device)(ids.to(device)).logits, model(ids.to(device)).logits
    )


def test_an_old_config(tmp_path):
    def age(config):
        config["compression_config"] = config.pop("quantization_config") | {"quantization_status": "frozen"}
        config["compression_config"]["config_groups"] = {"W8A8": ["Linear"]}

    expected = tritonq.load(written_by_the_library(tmp_path))(ids := models.tokens()).logits
    edit(tmp_path, age)
    assert torch.equal(tritonq.load(tmp_path, models.causal("llama", attention_bias=True))(ids).logits, expected)


def group(config):
    return config["quantization_config"]["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: group(c)["weights"].update(num_bits=4), "int4 weights with int8 inputs"),
        (lambda c: group(c)["input_activations"].update(type="float"), "int8 weights with float8 inputs"),
        (lambda c: group(c).update(input_activations=None), "int8 weights with float inputs"),
        (lambda c: group(c)["weights"].update(strategy="group", group_size=32), "weights by group"),
        (lambda c: group(c)["input_activations"].update(symmetric=False), "dynamic asymmetric inputs"),
        (lambda c: group(c)["input_activations"].update(dynamic=False, strategy="tensor"), "needs .*input_scale"),
        (lambda c: group(c).update(format="pack-quantized"), "the format pack-quantized"),
        (lambda c: group(c).update(targets=["re:.*mlp"]), "is not a linear layer that its config targets"),
        (lambda c: c["quantization_config"].update(transform_config={"a": 1}), "transform_config"),
        (lambda c: c["quantization_config"].update(config_groups={"W4A16": ["Linear"]}), "scheme W4A16"),
        (lambda c: c["quantization_config"].update(quant_method="gptq"), "quantized by 'gptq'"),
        (lambda c: c.update(hidden_size=2**30), "there and"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, change, message):
    edit(written_by_the_library(tmp_path), change)
    with pytest.raises(TritonqError, match=message):
        tritonq.load(tmp_path)


def with_outliers(kind):
    model = models.causal(kind, **{"do_layer_norm_before": False} if kind == "opt" else {})
    for name, weight in model.named_parameters():
        if "norm" in name and name.endswith("weight") and kind != "opt":
            weight[3] = 20
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")):
            weight[:, 3] /= 20
    return model


@pytest.mark.parametrize(("kind", "smoothed"), [("llama", 12), ("gemma", 12), ("opt", 0)])
@pytest.mark.parametrize("activations", [None, "dynamic", "static"])
def test_an_export_runs_in_transformers(tmp_path, monkeypatch, kind, smoothed, activations):
    monkeypatch.setattr(draft, "SHARD_BYTES", 2**30 if activations else 60_000)
    model, ids = with_outliers(kind), models.tokens(4, 32)
    expected = model(ids).logits
    tritonq.convert(model, format=FORMAT, **{"calibration": [ids], "activations": activations} if activations else {})
    before = copy.deepcopy(model.state_dict())
    tritonq.save(model, tmp_path, FORMAT)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert tritonq.report(model).to_frame().alpha.count() == smoothed
    theirs = zip(simulated(tmp_path)(ids).logits.flatten(0, 1), expected.flatten(0, 1), strict=True)
    assert torch.tensor([sqnr(*pair) for pair in theirs]).median() > (30 if activations else 20)
    assert sqnr(tritonq.load(tmp_path)(ids).logits, model(ids).logits) > 45


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (models.llama, {}, "is rotated"),
        (models.llama, {"rotate": False, "calibration": [models.tokens()]}, "o_proj' cannot be folded"),
        (models.llama, {"rotate": False, "exclude": "*.k_proj"}, "converted alike"),
        (models.gpt2, {"rotate": False}, "only plain nn.Linear"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_the_way_out(tmp_path, build, options, message):
    with pytest.raises(TritonqError, match=f"{message}.*format='compressed-tensors'"):
        tritonq.save(tritonq.convert(build(), **options), tmp_path / "out", FORMAT)
    assert not (tmp_path / "out").exists()


def test_experts_are_refused(tmp_path):
    with pytest.raises(TritonqError, match="cannot be written as compressed-tensors; save it in tritonq's own"):
        tritonq.save(tritonq.convert(models.causal("mixtral"), rotate=False), tmp_path, FORMAT)
