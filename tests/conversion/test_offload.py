import copy
import weakref

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_submodules

import tritonq
from tests import models

CPU = torch.device("cpu")


@pytest.fixture(params=["llama", "gpt_oss"])
def model(request):
    with torch.no_grad():
        yield models.causal(request.param)


@pytest.mark.parametrize("buffers", [False, True])
def test_a_converted_model_can_be_offloaded_and_brought_back(model, buffers):
    ids = models.tokens()
    unfused = tritonq.convert(copy.deepcopy(model), calibration=[ids], fuse=False)(ids).logits
    expected, table = tritonq.convert(model, calibration=[ids])(ids).logits, tritonq.report(model).to_frame()
    for _ in range(2):
        accelerate.cpu_offload(model, CPU, offload_buffers=buffers)
        assert model.model.layers[0].self_attn.q_proj.codes.is_meta == buffers
        assert torch.equal(model(ids).logits, unfused)
        assert tritonq.report(model).to_frame().drop(columns="fusions").equals(table.drop(columns="fusions"))
        remove_hook_from_submodules(model)
        assert torch.equal(model(ids).logits, expected)


def spread(model):
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)


def once_offloaded(model):
    remove_hook_from_submodules(accelerate.cpu_offload(model, CPU))


@pytest.mark.parametrize("place", [spread, once_offloaded, lambda model: accelerate.cpu_offload(model, CPU)])
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_model_that_accelerate_has_placed_converts_to_the_same(model, place, calibrated):
    ids = models.tokens()
    options = {"calibration": [ids], "activations": "static"} if calibrated else {}
    expected, unfused = (tritonq.convert(copy.deepcopy(model), fuse=on, **options)(ids).logits for on in (True, False))
    place(model)
    layer = model.model.layers[0].self_attn.q_proj
    before = (hasattr(layer, "_hf_hook"), layer.weight.is_meta)
    layer = tritonq.convert(model, **options).model.layers[0].self_attn.q_proj
    assert torch.equal(model(ids).logits, expected if place is once_offloaded else unfused)
    assert (hasattr(layer, "_hf_hook"), layer.codes.is_meta) == before
    remove_hook_from_submodules(model)
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize("place", [spread, lambda model: accelerate.cpu_offload(model, CPU)])
def test_its_float_weights_are_freed_at_once(model, place):
    storage = weakref.ref(model.model.layers[0].self_attn.q_proj.weight.untyped_storage())
    place(model)
    assert storage() is not None
    tritonq.convert(model)
    assert storage() is None


def test_layers_on_disk_stay_float_with_the_way_out(model, tmp_path):
    ids = models.tokens()
    expected = model(ids).logits
    accelerate.disk_offload(model, tmp_path, CPU)
    with pytest.warns(tritonq.TritonqWarning, match="nothing to convert.*convert first, then offload"):
        tritonq.convert(model)
    assert torch.equal(model(ids).logits, expected)


@torch.no_grad()
def test_no_weights_stay_loaded_where_a_parent_fetches_and_drops_those_of_its_layers():
    model, loaded = tritonq.convert(models.causal("llama"), include="*"), []
    stored = {layer: layer.codes for layer in (model.lm_head, model.model.layers[0].mlp.down_proj)}
    for _ in range(3):
        for layer, codes in stored.items():
            layer._buffers["codes"] = codes.clone()
            loaded.append(weakref.ref(layer.codes.untyped_storage()))
        model(models.tokens())
        for layer, codes in stored.items():
            layer._buffers["codes"] = codes.to("meta")
        assert [storage() for storage in loaded] == [None] * len(loaded)
