"""Converted models within diffusers' pipelines, and their LoRAs."""

import copy

import pytest
import torch

import tritonq
from tests import denoisers, models
from tests.denoisers import latents
from tests.support import sqnr
from tritonq import TritonqError

TARGETS = ("x_embedder", "transformer_blocks.0.attn.to_q", "single_transformer_blocks.0.proj_out", "proj_out")


def lora(model, seed, targets=TARGETS, prefix="transformer"):
    generator, state = torch.Generator().manual_seed(seed), {}
    for name in targets:
        outputs, inputs, *window = model.get_submodule(name).weight.shape
        shapes = {"A": (4, inputs, *window), "B": (outputs, 4, *[1] * len(window))}
        for part, shape in shapes.items():
            state[f"{prefix}.{name}.lora_{part}.weight"] = torch.randn(shape, generator=generator) / 6
    return state


def state_of(model):
    return copy.deepcopy(model.state_dict())


def assert_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def pipelines():
    """A float pipeline, and the same with an int8 transformer."""
    model = denoisers.flux()
    return denoisers.pipeline(copy.deepcopy(model)), denoisers.pipeline(tritonq.convert(model, smooth=False))


def test_each_call_does_what_it_does_in_float(pipelines):
    first, second, third = (lora(pipelines[0].transformer, seed) for seed in range(3))
    calls = [
        lambda pipeline: pipeline.load_lora_weights(first, "first"),
        lambda pipeline: pipeline.load_lora_weights(second, "second"),
        lambda pipeline: pipeline.set_adapters(["first", "second"], [0.3, 1.5]),
        lambda pipeline: pipeline.load_lora_weights(third, "second", hotswap=True),
        lambda pipeline: pipeline.disable_lora(),
        lambda pipeline: pipeline.enable_lora(),
        lambda pipeline: pipeline.fuse_lora(lora_scale=0.5, adapter_names=["second"]),
        lambda pipeline: pipeline.fuse_lora(adapter_names=["first"], safe_fusing=True),
        lambda pipeline: (pipeline.unfuse_lora(), pipeline.delete_adapters("second")),
        lambda pipeline: pipeline.unload_lora_weights(),
    ]
    state, start = state_of(pipelines[1].transformer), latents(pipelines[1])
    previous = start
    for number, call in enumerate(calls):
        for pipeline in pipelines:
            call(pipeline)
        expected, actual = map(latents, pipelines)
        assert sqnr(actual, expected) > 33 > 27 > sqnr(previous, expected), number
        previous = actual
    assert_state(pipelines[1].transformer, state)
    assert torch.equal(previous, start)


def test_fusing_and_unfusing_gives_the_very_codes_back(pipelines):
    pipeline = pipelines[1]
    pipeline.load_lora_weights(lora(pipeline.transformer, 0))
    state, expected = state_of(pipeline.transformer), latents(pipeline)
    for _ in range(3):
        pipeline.fuse_lora()
        assert not torch.equal(pipeline.transformer.proj_out.base_layer.codes, state["proj_out.base_layer.codes"])
        pipeline.unfuse_lora()
        assert_state(pipeline.transformer, state)
    assert torch.equal(latents(pipeline), expected)


def test_a_fused_adapter_stays_once_it_is_unloaded_and_only_then_can_be_saved(pipelines, tmp_path):
    pipeline, model = pipelines[1], pipelines[1].transformer
    fusions = tritonq.report(model).fusions
    pipeline.load_lora_weights(lora(model, 0))
    expected = denoisers.output(model)
    pipeline.fuse_lora()
    with pytest.raises(TritonqError, match="merged into the weights and still loaded"):
        tritonq.save(model, tmp_path)
    pipeline.unload_lora_weights()
    assert sqnr(denoisers.output(model), expected) > 33
    assert (tritonq.report(model).coverage, tritonq.report(model).fusions) == (1, fusions)
    tritonq.save(model, tmp_path)
    assert torch.equal(denoisers.output(tritonq.load(tmp_path)), denoisers.output(model))


@pytest.mark.parametrize("is_partly_fused", [False, True])
def test_a_refused_call_changes_nothing(is_partly_fused):
    pipeline = denoisers.pipeline(model := tritonq.convert(denoisers.flux(), exclude="x_embedder", smooth=False))
    plain, broken = state_of(model), lora(model, 1)
    broken["transformer.proj_out.lora_B.weight"][0] = torch.nan  # in the last layer
    pipeline.load_lora_weights(lora(model, 0), "good")
    pipeline.load_lora_weights(broken, "broken")
    pipeline.set_adapters("good")
    if is_partly_fused:
        pipeline.fuse_lora()
    state, expected, scaling = state_of(model), latents(pipeline), dict(model.x_embedder.scaling)
    refused = {
        "proj_out.*holds NaN": lambda: pipeline.fuse_lora(lora_scale=0.5, adapter_names=["broken"]),
        "holds NaN": lambda: model.fuse_lora(lora_scale=0.5, adapter_names=["good", "broken"]),
        "vae is not found": lambda: pipeline.fuse_lora(["transformer", "vae"], lora_scale=0.5),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()
        assert_state(model, state)
        assert (model.x_embedder.scaling, model.proj_out.merged) == (scaling, is_partly_fused)
        assert torch.equal(latents(pipeline), expected)
    pipeline.unfuse_lora()
    assert torch.equal(model.proj_out.base_layer.codes, plain["proj_out.codes"])


def test_a_control_lora_widens_the_input_layer(pipelines):
    state = lora(pipelines[0].transformer, 0)
    state["transformer.x_embedder.lora_A.weight"] = torch.randn(4, 32) / 6
    plain = denoisers.output(pipelines[0].transformer)
    for pipeline in pipelines:
        pipeline.load_lora_weights(state)
    expected, actual = (denoisers.output(pipeline.transformer) for pipeline in pipelines)
    assert sqnr(actual, expected) > 33
    pipelines[1].unload_lora_weights(reset_to_overwritten_params=True)
    assert sqnr(denoisers.output(pipelines[1].transformer), plain) > 33


@pytest.mark.parametrize(
    ("build", "targets"),
    [
        (denoisers.wan, ["blocks.0.attn2.to_v", "blocks.1.ffn.net.2", "condition_embedder.time_embedder.linear_2"]),
        (denoisers.unet, ["mid_block.resnets.0.conv1", "up_blocks.0.attentions.1.proj_out", "conv_out"]),
    ],
)
def test_a_model_on_its_own(build, targets):
    original = build()
    model, plain = tritonq.convert(copy.deepcopy(original), smooth=False), denoisers.output(original)
    for each in (original, model):
        each.load_lora_adapter(lora(each, 0, targets, "model"), prefix="model")
        each.fuse_lora(0.7)
        each.unload_lora()
    expected = denoisers.output(original)
    assert sqnr(denoisers.output(model), expected) > 28 > 22 > sqnr(plain, expected)


def test_a_text_encoder_takes_its_part_of_a_lora(pipelines):
    state = lora(pipelines[0].text_encoder, 0, ["encoder.layers.0.self_attn.out_proj"], "text_encoder")
    ids = torch.arange(8)[None]
    pipelines[1].text_encoder = tritonq.convert(copy.deepcopy(pipelines[0].text_encoder), smooth=False)
    plain = pipelines[1].text_encoder(ids)[0]
    for pipeline in pipelines:
        pipeline.load_lora_weights(state)
        pipeline.fuse_lora(["text_encoder"], lora_scale=2)
        pipeline.unload_lora_weights()
    expected, actual = (pipeline.text_encoder(ids)[0] for pipeline in pipelines)
    assert sqnr(actual, expected) > 30 > 20 > sqnr(plain, expected)


def test_what_a_diffusers_model_wants_in_fp32_stays_float_and_t5s_does_not():
    rows = tritonq.report(model := tritonq.convert(denoisers.wan(), smooth=False)).to_frame()
    kept = rows[rows.reason.str.contains("asks for float32")]
    assert kept.name.tolist() == [f"condition_embedder.time_embedder.linear_{number}" for number in (1, 2)]
    assert set(kept.status) == {"float"}
    tritonq.convert(model, include="*.time_embedder", smooth=False)
    assert isinstance(model.condition_embedder.time_embedder.linear_1, tritonq.nn.Int8Linear)
    rows = tritonq.report(tritonq.convert(models.t5(), smooth=False)).to_frame()
    assert set(rows[rows.name.str.endswith(".wo")].status) == {"int8"}


def test_a_pipeline_is_refused_with_a_hint(tmp_path):
    pipeline = denoisers.pipeline(denoisers.flux())
    for call in (tritonq.convert, lambda pipeline: tritonq.save(pipeline, tmp_path)):
        with pytest.raises(TritonqError, match=r"not FluxPipeline; pass one of its models: .*pipeline\.transformer"):
            call(pipeline)
