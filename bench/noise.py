"""KL divergence of an image model and a speech model from their float selves, with and without smoothing on noise."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import tritonq
from bench import photos, results
from bench.tasks import features_of
from tritonq.benchmark.accuracy import divergence
from tritonq.introspect.copies import sharing_tensors

VIT, WHISPER = "google/vit-base-patch16-224", "openai/whisper-base"


def _log_probabilities(model: Any, batches: list[dict[str, Tensor]]) -> Tensor:
    return torch.cat([model(**batch).logits.flatten(end_dim=-2) for batch in batches]).log_softmax(-1)


def _with_transcript(model: Any, path: Path) -> dict[str, Tensor]:
    """The float model's transcript is the decoder's input, so that every token of it is scored."""
    features = features_of(path, transformers.AutoProcessor.from_pretrained(WHISPER))
    ids = model.generate(features, language="en", return_dict_in_generate=True).sequences
    return {"input_features": features, "decoder_input_ids": ids[:, :-1]}


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photographs")
    parser.add_argument("speech", type=Path, nargs="+", help="WAV files of English speech, 16-bit mono")
    args = parser.parse_args(argv)
    vit = transformers.AutoModelForImageClassification.from_pretrained(VIT)
    whisper = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    cases = {
        VIT: (vit, [{"pixel_values": 2 * photos.crops(args.photos, photos.SCORED[::2]) - 1}]),
        WHISPER: (whisper, [_with_transcript(whisper, path) for path in args.speech]),
    }
    rows = []
    for name, (original, batches) in cases.items():
        expected = _log_probabilities(original, batches)
        for recipe, smooth in (("rotation alone", False), ("no data", True)):
            errors = divergence(
                _log_probabilities(tritonq.convert(sharing_tensors(original), smooth=smooth), batches), expected
            )
            rows.append({"model": name, "recipe": recipe, "kl": float(errors.mean()), "outputs": len(errors)})
    print(results.save("noise", rows, args, torch.device("cpu"), torch.float32)[list(rows[0])].to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
