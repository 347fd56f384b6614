"""The start of a text file, or of a file of JSON lines."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tritonq.core.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """With any kind of line end as a newline. A byte order mark names the encoding; else it is UTF-8."""
    try:
        with path.open("rb") as file:
            start = file.peek(4)
            encoding = encoding or next((name for bom, name in _BOMS.items() if start.startswith(bom)), "utf-8")
            yield io.TextIOWrapper(file, encoding)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise InputError(f"{encoding!r} is not a text encoding") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text; name its encoding with --encoding, such as cp1252") from error


def read_text(path: Path, characters: int, encoding: str | None = None) -> str:
    with _opened(path, encoding) as file:
        text = file.read(characters + 1).removeprefix("\ufeff")[:characters]
    if "\0" in text:
        raise InputError(
            f"{path} is not {file.encoding} text: it has NUL characters; for UTF-16, pass --encoding utf-16-le"
        )
    return text.rstrip()


def read_json_lines(path: Path, characters: int, encoding: str | None = None) -> Iterator[tuple[str, Any]]:
    """The value of each line that starts within the first `characters`, with a name for that line."""
    with _opened(path, encoding) as file:
        lines = file.readlines(characters)
    for number, line in enumerate(lines, start=1):
        if line := line.removeprefix("\ufeff").rstrip():  # files that were joined have a mark at each joint
            label = f"line {number} of {path}"
            try:
                yield label, json.loads(line)
            except json.JSONDecodeError as error:
                cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                raise InputError(f"{label} is not one whole JSON value: {cause}") from error
