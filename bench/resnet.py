"""KL divergence of ResNet-50 from its float self, on crops of a folder of photographs."""

import copy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import tritonq
from bench import photos, results
from tritonq.cli.arguments import placement

MODEL = "microsoft/resnet-50"

_MEAN, _DEVIATION = (torch.tensor(values).view(3, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photographs; other crops of them calibrate")
    parser.set_defaults(dtype="float32")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    scored, data = (
        ((photos.crops(args.photos, squares) - _MEAN) / _DEVIATION).to(device, dtype)
        for squares in (photos.SCORED, photos.CALIBRATED_ON)
    )
    original = transformers.AutoModelForImageClassification.from_pretrained(MODEL, dtype=dtype).to(device).eval()
    theirs, calibrated = original(scored).logits.float().log_softmax(-1), {"calibration": data.split(4)}
    recipes: dict[str, dict[str, Any]] = {"no rotation": {"rotate": False}, "no data": {}, "calibrated": calibrated}
    rows = []
    for recipe, options in (recipes | {"static": {**calibrated, "activations": "static"}}).items():
        model = tritonq.convert(copy.deepcopy(original), **options)
        ours, report = model(scored).logits.float().log_softmax(-1), tritonq.report(model)
        rows.append(
            {
                "model": MODEL,
                "recipe": recipe,
                "kl": float((theirs.exp() * (theirs - ours)).sum(-1).mean()),
                "crops": len(scored),
                "same_top1": int((ours.argmax(-1) == theirs.argmax(-1)).sum()),
                "coverage": report.coverage,
                "folded": int(report.to_frame().fusions.str.contains("batch_norm").sum()),
                "chained": sum(" hands " in line for line in report.fusions),
            }
        )
    print(results.save("resnet", rows, args, device, dtype)[list(rows[0])].to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
