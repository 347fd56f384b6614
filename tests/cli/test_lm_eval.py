"""The recipe in docs/cli.md, with a small task of our own in place of the published one."""

import pytest
import torch

import tritonq
from tests.support import code_blocks
from tritonq.cli import main


def test_the_recipe_scores_the_int8_model(model_folder, tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    assert main(["convert", model_folder, "smollm2-int8"]) == 0
    questions = [{"text": f"w{5 + i} w9", "choices": ["w30", "w40", "w50"], "label": i % 3} for i in range(6)]
    task = {"task": "words", "test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    task["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(questions)}
    (recipe,) = code_blocks("docs/cli.md", "python")
    exec(recipe.replace('"hellaswag"', "task"), scope := {"task": task})

    with torch.no_grad():
        logits = tritonq.load("smollm2-int8")(torch.tensor([[5 + i, 9] for i in range(6)])).logits
    expected = logits[:, -1].log_softmax(-1)[:, [30, 40, 50]]
    scored = [[score for score, _ in sample["filtered_resps"]] for sample in scope["results"]["samples"]["words"]]
    torch.testing.assert_close(torch.tensor(scored), expected, atol=1e-5, rtol=0)
    right = (expected.argmax(1) == torch.arange(6) % 3).float().mean()
    assert scope["results"]["results"]["words"]["acc,none"] == pytest.approx(float(right))
