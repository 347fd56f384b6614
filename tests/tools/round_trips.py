"""Save a converted model in every way and load it in every way. `python -m tests.tools.sweep --round-trips` runs it."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

import tritonq
from tritonq.calibration.batches import tensors_in
from tritonq.calibration.dummy import dummy_inputs
from tritonq.calibration.trial import trial_of
from tritonq.core.errors import first_line


def _outputs(model: Any) -> list[Any]:
    """Nothing, for a model that wants other inputs than the made-up one."""
    example = dummy_inputs(model)
    torch.manual_seed(0)
    try:
        with trial_of(model) as trial:
            return tensors_in(trial.run(example.batches[0])) if example else []
    except tritonq.TritonqError:
        return []


def _difference(loaded: Any, model: Any) -> str | None:
    """A float product may round otherwise on weights that are mapped from a file, which are aligned otherwise."""
    try:
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(_outputs(loaded), _outputs(model), rtol=1e-4, atol=1e-5, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())[-160:]
    return None


def _stops_a_float_loader(kind: Any, folder: Path) -> bool:
    """Without its quantization_config, transformers reads the folder as it does without tritonq."""
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    try:
        kind.from_pretrained(folder)
    except RuntimeError:
        return True
    return False


def _fault(model: Any, scratch: Path) -> str | None:
    tritonq.save(model, scratch / "save")
    model.save_pretrained(scratch / "save_pretrained")
    for writer in ("save", "save_pretrained"):
        for load in (tritonq.load, type(model).from_pretrained):
            if difference := _difference(load(scratch / writer), model):
                return f"{writer}, then {load.__name__}: {difference}"
    return None if _stops_a_float_loader(type(model), scratch / "save_pretrained") else "it loads as a float model"


def round_trip(original: Any) -> tuple[str, str]:
    """The outcome, and what there is to say about it."""
    with tempfile.TemporaryDirectory() as name:
        scratch, model = Path(name), copy.deepcopy(original)
        try:
            if not tritonq.report(tritonq.convert(model)).coverage:
                return "nothing to convert", ""
            fault = _fault(model, scratch)
        except Exception as error:
            fault = f"{type(error).__name__}: {first_line(error).replace(name, '')[:200]}"
        if fault is None:
            return "same" if _outputs(model) else "same tensors, not run", ""
        try:
            original.save_pretrained(scratch / "float")
            is_sound = not _difference(type(original).from_pretrained(scratch / "float"), original)
        except Exception:
            is_sound = False
        return "FAILED" if is_sound else "differs in float too", fault
