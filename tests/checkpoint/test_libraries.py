"""Converted models of diffusers and sentence-transformers, through those libraries' own saving and loading."""

import pytest
import torch
import transformers

import tritonq
from tests.checkpoint.test_handover import tokenizer
from tests.checkpoint.test_heads import BERT
from tests.support import run_python
from tritonq import TritonqError
from tritonq.cli import main

diffusers = pytest.importorskip("diffusers")
library = pytest.importorskip("sentence_transformers")

pytestmark = pytest.mark.usefixtures("no_grad")

TEXTS = ["w5 w7 w9", "w11"]


def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = diffusers.UNet2DModel(8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=8, **blocks)
    return model.eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_unet_comes_back(tmp_path, dtype):
    x = torch.randn(2, 3, 8, 8, dtype=dtype)
    model = tritonq.convert(unet().to(dtype), calibration=[(x, 5)])
    model.save_pretrained(tmp_path / "save_pretrained", max_shard_size="100KB")
    tritonq.save(model, tmp_path / "save")
    for folder in list(tmp_path.iterdir()):
        for loaded in (tritonq.load(folder), diffusers.UNet2DModel.from_pretrained(folder, torch_dtype=dtype)):
            assert torch.equal(loaded(x, 5).sample, model(x, 5).sample)
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(tritonq.load(tmp_path / "again")(x, 5).sample, model(x, 5).sample)


def test_a_dequantized_unet_saves_as_a_float_one(tmp_path):
    model, x = tritonq.dequantize(tritonq.convert(unet())), torch.randn(2, 3, 8, 8)
    model.save_pretrained(tmp_path)
    assert "tritonq" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(diffusers.UNet2DModel.from_pretrained(tmp_path)(x, 5).sample, model(x, 5).sample)


def test_a_diffusion_pipeline_comes_back(tmp_path):
    def image(pipeline):
        return pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    pipeline = diffusers.DDPMPipeline(tritonq.convert(unet()), diffusers.DDPMScheduler())
    pipeline.save_pretrained(tmp_path)
    assert (image(diffusers.DDPMPipeline.from_pretrained(tmp_path)) == image(pipeline)).all()


def embedder(folder):
    transformers.BertModel(BERT).save_pretrained(folder / "bert")
    tokenizer().save_pretrained(folder / "bert")
    steps = library.SentenceTransformer(str(folder / "bert"), device="cpu")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    return library.SentenceTransformer(modules=[*steps, modules.Dense(64, 16), modules.Normalize()], device="cpu")


def same_embeddings(one, other):
    return (one.encode(TEXTS) == other.encode(TEXTS)).all()


def test_an_embedder_comes_back(tmp_path):
    model = tritonq.convert(embedder(tmp_path))
    model.save(str(tmp_path / "theirs"), create_model_card=False)
    tritonq.save(model, tmp_path / "ours")
    for folder in (tmp_path / "theirs", tmp_path / "ours"):
        assert same_embeddings(library.SentenceTransformer(str(folder), device="cpu"), model)
        assert same_embeddings(tritonq.load(folder, embedder(tmp_path)), model)
        assert same_embeddings(tritonq.load(folder), model)
        assert main(["report", str(folder)]) == 0


def test_the_transformer_of_an_embedder_is_saved_with_its_pooling(tmp_path):
    (original := embedder(tmp_path)).save(str(tmp_path / "float"), create_model_card=False)
    tritonq.save(tritonq.convert(transformers.AutoModel.from_pretrained(tmp_path / "float")), tmp_path / "int8")
    embeddings = library.SentenceTransformer(str(tmp_path / "int8"), device="cpu").encode(TEXTS)
    assert (embeddings * original.encode(TEXTS)).sum(axis=1) == pytest.approx(1, abs=0.01)
    assert isinstance(tritonq.load(tmp_path / "int8"), transformers.BertModel)


def test_an_int8_dense_module_is_saved_by_tritonq_only(tmp_path):
    model = tritonq.convert(embedder(tmp_path), include="*.linear")
    with pytest.raises(TritonqError, match="cannot read int8 layers in its own modules"):
        model.save_pretrained(str(tmp_path / "theirs"))
    assert not (tmp_path / "theirs").exists()
    tritonq.save(model, tmp_path / "ours")
    assert same_embeddings(tritonq.load(tmp_path / "ours", embedder(tmp_path)), model)


def test_without_tritonq_they_stop(tmp_path):
    tritonq.convert(unet()).save_pretrained(tmp_path / "unet")
    tritonq.convert(embedder(tmp_path)).save(str(tmp_path / "embedder"), create_model_card=False)
    script = f"""
        import diffusers, pytest, sentence_transformers
        with pytest.raises(ValueError, match="tritonq"):
            diffusers.UNet2DModel.from_pretrained("{tmp_path}/unet")
        with pytest.raises(RuntimeError, match="mismatched"):
            sentence_transformers.SentenceTransformer("{tmp_path}/embedder")
    """
    run_python(script)
