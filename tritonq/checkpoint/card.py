"""A checkpoint's README.md, which the hub shows as its model card."""

from collections import Counter
from pathlib import Path

from torch import nn

from tritonq.checkpoint.companions import MODULES
from tritonq.checkpoint.header import FORMAT
from tritonq.conversion.notes import get_note, get_remarks
from tritonq.conversion.report import fold_numbers
from tritonq.conversion.selection import find_layers
from tritonq.introspect.origin import is_hub_name
from tritonq.nn.layer import Int8Layer

NAME = "README.md"

_USAGE = """\
Its int8 layers run on tritonq. Install tritonq, and import it before you load the model. Without it, loading stops with
an error. Do not get around it with `ignore_mismatched_sizes`: the weights would be random.

```python
import tritonq

{line}
```
"""
_EXPORTS = {
    "compressed-tensors": "It is in the compressed-tensors format, which transformers and `tritonq.load` run. "
    "It is meant for vLLM, whose loader is tested with such exports, though its engine is not.\n",
    "compressed-tensors-rotated": "It is in the compressed-tensors format, with Hadamard transforms. `tritonq.load` "
    "runs it, and transformers cannot. It is meant for vLLM on one GPU, if no rotated layer has a bias. vLLM's loader "
    "is tested with such exports, though its engine is not.\n",
}


def write(model: nn.Module, folder: Path, format: str, has_config: bool) -> None:
    """Write the model card. It names the source model only if that is on the hub."""
    source = str(getattr(model, "name_or_path", "") or "")
    base = [f"base_model: {source}", "base_model_relation: quantized"] if is_hub_name(source) else []
    if (folder / MODULES).exists():
        line = "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(folder)"
    elif has_config:
        line = f"model = tritonq.load(folder)  # or {type(model).__name__}.from_pretrained(folder)"
    else:
        line = f"model = tritonq.load(folder, model)  # into a {type(model).__name__} like the one that was converted"
    lines = [
        *("---", *base, "tags: [tritonq, int8, w8a8]", "---", ""),
        f"# {source if base else type(model).__name__} in int8\n",
        _USAGE.format(line=line) if format == FORMAT else _EXPORTS[format],
        "## Recipe\n",
        *_recipe(model),
    ]
    (folder / NAME).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _recipe(model: nn.Module) -> list[str]:
    counts = Counter((fold_numbers(layer.name), _treatment(layer.module)) for layer in find_layers(model))
    rows = [f"| `{name or type(model).__name__}` | {count} | {how} |" for (name, how), count in counts.items()]
    remarks = [f"\n{remark[:1].upper()}{remark[1:]}." for remark in get_remarks(model)]
    return ["| Layers | Count | Treatment |", "| --- | --- | --- |", *rows, *remarks]


def _treatment(layer: nn.Module) -> str:
    note = get_note(layer)
    if not isinstance(layer, Int8Layer):
        return f"float: {note.reason or 'not converted'}"
    steps = {
        "int8": True,
        "smoothed" if note.alpha is None else f"smoothed (alpha {note.alpha:g})": layer.is_smoothed,
        f"rotated in blocks of {int(layer.rotation)}": layer.is_rotated,
        "dynamic scales" if layer.input_scale is None else "static scale": True,
    }
    return ", ".join(filter(steps.get, steps))
