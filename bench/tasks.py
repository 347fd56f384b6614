"""Real models of several kinds, converted with no data: do they still give the float model's answers?"""

import copy
import sys
import wave
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import tritonq
from bench import photos, results
from tritonq.cli.arguments import DEFAULT_MODEL, placement

_QUESTIONS = ["What is the capital of France?", "What is 2 + 3?", "Name the largest ocean.", "Who wrote Hamlet?"]
_OPENINGS = ["One, two, three, four,", "Monday, Tuesday, Wednesday,", "The United States of", "Thank you very"]
_ORDERS = [
    "Translate to German: The house is small.",
    "Translate to French: I like green apples.",
    "Is this review good or bad? The film was a joy from start to end.",
    "Answer the question: what colour is grass?",
]
_REVIEWS = [
    "A warm, clever film that earns its ending.",
    "Two hours that I will never get back.",
    "The cast does its best with a thin script.",
    "Not perfect, but I left smiling.",
]
_SENTENCES = ["The ferry from Dover reaches Calais at noon.", "UNESCO is based in Paris, and the WHO in Geneva."]

#: From a model and its name to its answers.
Task = Callable[[Any, str], list[str]]


def _generating(prompts: list[str], tokens: int) -> Task:
    def task(model: Any, name: str) -> list[str]:
        tokenizer, answers = transformers.AutoTokenizer.from_pretrained(name), []
        for prompt in prompts:
            if tokenizer.chat_template:
                chat = [{"role": "user", "content": prompt}]
                prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
            ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id)
            start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            answers.append(tokenizer.decode(ids[0, start:], skip_special_tokens=True))
        return answers

    return task


def _labelling(texts: list[str]) -> Task:
    def task(model: Any, name: str) -> list[str]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        labels = (model(**tokenizer(text, return_tensors="pt").to(model.device)).logits.argmax(-1) for text in texts)
        return [" ".join(model.config.id2label[label] for label in each.flatten().tolist()) for each in labels]

    return task


def _looking(folder: Path) -> Task:
    def task(model: Any, name: str) -> list[str]:
        pixels = 2 * photos.crops(folder, photos.SCORED).to(model.device, model.dtype) - 1
        return [model.config.id2label[label] for label in model(pixels).logits.argmax(-1).tolist()]

    return task


def features_of(path: Path, processor: Any) -> torch.Tensor:
    """Whisper's input for a WAV file."""
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth()) != (1, 2):
            sys.exit(f"{path} must be 16-bit mono")
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
        sound = F.interpolate(samples[None, None], scale_factor=16_000 / file.getframerate(), mode="linear")
    return processor(sound[0, 0].numpy(), sampling_rate=16_000, return_tensors="pt").input_features


def _listening(paths: list[Path]) -> Task:
    def task(model: Any, name: str) -> list[str]:
        processor, answers = transformers.AutoProcessor.from_pretrained(name), []
        for path in paths:
            ids = model.generate(features_of(path, processor).to(model.device, model.dtype), language="en")
            answers.append(processor.decode(ids[0], skip_special_tokens=True))
        return answers

    return task


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photographs")
    parser.add_argument("speech", type=Path, nargs="+", help="WAV files of English speech, 16-bit mono")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    sentiment = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tasks = {
        DEFAULT_MODEL: ("CausalLM", "answers of 12 tokens", _generating(_QUESTIONS, 12)),
        "openai-community/gpt2": ("CausalLM", "continuations of 4 tokens", _generating(_OPENINGS, 4)),
        "google/flan-t5-small": ("Seq2SeqLM", "answers", _generating(_ORDERS, 24)),
        sentiment: ("SequenceClassification", "labels", _labelling(_REVIEWS)),
        "dslim/bert-base-NER": ("TokenClassification", "tagged sentences", _labelling(_SENTENCES)),
        "google/vit-base-patch16-224": ("ImageClassification", "labels", _looking(args.photos)),
        "openai/whisper-tiny": ("SpeechSeq2Seq", "transcripts", _listening(args.speech)),
    }
    rows = []
    for name, (kind, output, task) in tasks.items():
        original = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=dtype).to(device).eval()
        model = tritonq.convert(copy.deepcopy(original))
        pairs = list(zip(task(original, name), task(model, name), strict=True))
        for expected, actual in pairs:
            print(f"{name}: {expected!r}" + ("" if actual == expected else f", but in int8 {actual!r}"))
        counts = {"outputs": len(pairs), "same": sum(expected == actual for expected, actual in pairs)}
        rows.append({"model": name, "output": output, "coverage": tritonq.report(model).coverage} | counts)
    print(results.save("tasks", rows, args, device, dtype)[list(rows[0])].to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
