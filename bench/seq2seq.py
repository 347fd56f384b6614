"""Time Whisper on 30 seconds of speech, and flan-t5's decoding, beside float and faster-whisper."""

import difflib
import importlib.util
import io
import subprocess
import sys
import tempfile
import wave
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench import race, results
from tritonq.cli.arguments import placement

_TEXT = (Path(__file__).parent / "texts" / "prose.txt").read_text(encoding="utf-8")
_RATE, _SECONDS, _NEW_TOKENS = 16_000, 30, 64


def speech() -> np.ndarray:
    """The start of our prose, as espeak-ng reads it."""
    spoken = subprocess.run(["espeak-ng", "--stdout", _TEXT], capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(spoken)) as file:
        rate = file.getframerate()
        samples = np.frombuffer(file.readframes(rate * _SECONDS), np.int16) / 2**15
    return np.interp(np.arange(_RATE * _SECONDS) * rate / _RATE, np.arange(len(samples)), samples).astype(np.float32)


def _agreement(rival: str, output: Sequence[Any], expected: Sequence[Any]) -> dict[str, Any]:
    return {"length": len(output), "same": difflib.SequenceMatcher(None, output, expected, autojunk=False).ratio()}


def whisper(name: str, device: torch.device, dtype: torch.dtype, rounds: int) -> list[dict[str, Any]]:
    """From the samples to the words, greedily and without timestamps."""
    processor, sound = transformers.AutoProcessor.from_pretrained(name), speech()

    def transcribing(model: Any) -> Callable[[], list[str]]:
        def run() -> list[str]:
            features = processor(sound, sampling_rate=_RATE, return_tensors="pt").input_features
            ids = model.generate(features.to(device, model.dtype), language="en")
            return processor.decode(ids[0], skip_special_tokens=True).split()

        return run

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    calls = race.named(race.models(model, device, dtype), transcribing)
    if importlib.util.find_spec("faster_whisper"):
        calls["faster-whisper", "int8"] = _faster_whisper(name, sound, device)
    return race.race(calls, _agreement, device, rounds)


def _faster_whisper(name: str, sound: np.ndarray, device: torch.device) -> Callable[[], list[str]]:
    import ctranslate2
    import faster_whisper

    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(name, copy_files=["tokenizer.json"])
        converter.convert(folder, quantization="int8", force=True)
        model = faster_whisper.WhisperModel(
            folder, device.type, compute_type="int8", cpu_threads=torch.get_num_threads()
        )

    def run() -> list[str]:
        segments, _ = model.transcribe(sound, "en", beam_size=1, temperature=0, without_timestamps=True)
        return " ".join(segment.text for segment in segments).split()

    return run


def t5(name: str, device: torch.device, dtype: torch.dtype, rounds: int) -> list[dict[str, Any]]:
    """Only the decoding is timed."""
    prompt = "Translate to German: " + " ".join(_TEXT.splitlines()[:2])
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").to(device)

    def decoding(model: Any) -> Callable[[], list[int]]:
        options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
        options["encoder_outputs"] = model.get_encoder()(**inputs)
        return lambda: model.generate(attention_mask=inputs.attention_mask, **options)[0, 1:].tolist()

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    return race.race(race.named(race.models(model, device, dtype), decoding), _agreement, device, rounds)


_MODELS = {"openai/whisper-small": whisper, "google/flan-t5-base": t5}


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    for name in args.models:
        rows = [{"model": name} | row for row in _MODELS[name](name, device, dtype, args.rounds)]
        print(results.save("seq2seq", rows, args, device, dtype)[list(rows[0])].round(2).to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
