"""What smoothing on made-up token ids does for several kinds of model, on several kinds of text."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import tritonq
from bench import accuracy, results
from tritonq.benchmark.accuracy import divergence
from tritonq.calibration.text import read_windows
from tritonq.cli.arguments import placement
from tritonq.introspect.copies import sharing_tensors

TEXTS = [Path(__file__).parent / "texts" / name for name in ("prose.txt", "code.txt", "chat.jsonl", "german.txt")]

#: Each with the end of its auto class's name. The embedder has none.
MODELS = dict.fromkeys([*accuracy.MODELS, "ibm-granite/granite-3.1-1b-a400m-instruct"], "ForCausalLM") | {
    "google/flan-t5-small": "ForSeq2SeqLM",
    "google-bert/bert-base-uncased": "ForMaskedLM",
    "sentence-transformers/all-MiniLM-L6-v2": "",
}

_LENGTH = 384
_SENTENCE = 32
_PLAIN_CHAT = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


def _outputs(model: Any, kind: str, tokenizer: Any, ids: Tensor) -> Tensor:
    """A row of log probabilities for each token; or a unit vector for each piece of the text."""
    if kind == "ForSeq2SeqLM":  # it is to repeat the text
        return model(ids, labels=ids).logits[0].float().log_softmax(-1)
    if kind == "ForMaskedLM":  # every seventh token is hidden
        ids = ids.index_fill(1, torch.arange(3, ids.shape[1], 7, device=ids.device), tokenizer.mask_token_id)
    if kind:
        return model(ids).logits[0].float().log_softmax(-1)
    pieces = [tokenizer(tokenizer.decode(own), return_tensors="pt") for own in ids[0].split(_SENTENCE)]
    vectors = torch.cat([model(**piece.to(ids.device))[0].float().mean(dim=1) for piece in pieces])
    return torch.nn.functional.normalize(vectors)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.set_defaults(dtype="float32")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    for name in args.models:
        kind, tokenizer = MODELS[name], transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_CHAT
        original = getattr(transformers, f"AutoModel{kind}").from_pretrained(name, dtype=dtype).to(device).eval()
        texts = {path.stem: read_windows(tokenizer, path, 1, _LENGTH)[0].to(device) for path in TEXTS}
        expected = {text: _outputs(original, kind, tokenizer, ids) for text, ids in texts.items()}
        rows = []
        for smooth in (False, True):
            model = tritonq.convert(sharing_tensors(original), smooth=smooth)
            for text, ids in texts.items():
                actual = _outputs(model, kind, tokenizer, ids)
                errors = divergence(actual, expected[text]) if kind else 1 - (actual * expected[text]).sum(dim=1)
                figures = {"metric": "KL" if kind else "1 - cosine", "error": float(errors.mean())}
                rows.append({"model": name, "text": text, "smooth": smooth} | figures | {"worst": float(errors.max())})
            del model
        print(results.save("no_data", rows, args, device, dtype)[list(rows[0])].to_string(index=False), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
