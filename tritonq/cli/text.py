"""A text file as windows of tokens."""

import codecs
import io
from pathlib import Path
from typing import Any

from torch import Tensor

from tritonq.core.errors import InputError

#: Enough text for a token, in any tokenizer. It keeps a huge file from being read whole.
_CHARACTERS_PER_TOKEN = 64
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path, characters: int, encoding: str | None = None) -> str:
    """The start of a file, with any kind of line end as a newline. A byte order mark names the encoding; else UTF-8."""
    try:
        with path.open("rb") as file:
            start = file.peek(4)
            encoding = encoding or next((name for bom, name in _BOMS.items() if start.startswith(bom)), "utf-8")
            text = io.TextIOWrapper(file, encoding).read(characters + 1).removeprefix("\ufeff")[:characters]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise InputError(f"{encoding!r} is not a text encoding") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text; name its encoding with --encoding, such as cp1252") from error
    if "\0" in text:
        raise InputError(f"{path} is not {encoding} text: it has NUL characters; for UTF-16, pass --encoding utf-16-le")
    return text


def read_windows(tokenizer: Any, path: Path, count: int, length: int, encoding: str | None = None) -> list[Tensor]:
    """Up to `count` windows [1, length] of the text's first tokens. The last may be shorter."""
    text = read_text(path, _CHARACTERS_PER_TOKEN * count * length, encoding)
    ids = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][:, : count * length]
    if ids.shape[1] < 2 or not text.strip():
        raise InputError(f"{path} is too short: it takes two tokens of text to predict one")
    return [window for window in ids.split(length, dim=1) if window.shape[1] > 1]
