"""Strings, chats, files of them and rows of a data set, as windows of token ids."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tritonq.calibration import files
from tritonq.core.errors import InputError, first_line

#: Enough text for a token, in any tokenizer. It keeps a huge file from being read whole.
_CHARACTERS_PER_TOKEN = 64

#: This much of a file of JSON lines is checked, even where the windows need less.
_CHECKED_CHARACTERS = 1 << 24

#: The fields that a record's text may be in. The first set that it has counts, and the fields of a set are joined.
_FIELDS = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("text",),
    ("prompt", "completion"),
    ("prompt",),
    ("content",),
    ("sentence",),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_windows(tokenizer: Any, path: Path, count: int, length: int, encoding: str | None = None) -> list[Tensor]:
    """Windows [1, up to `length`] of a file's first `count * length` tokens. Each JSON line starts a new one."""
    characters = _CHARACTERS_PER_TOKEN * count * length
    if path.suffix.lower() in files.JSON_SUFFIXES:
        lines = files.read_json_lines(path, max(characters, _CHECKED_CHARACTERS), encoding)
        records = [(label, document) for label, value in lines for document in documents_in(value, label)]
    else:
        records = [(os.fspath(path), files.read_text(path, characters, encoding))]
    if not (found := list(windows(tokenizer, records, count, length))):
        raise InputError(f"{path} is too short: it takes two tokens of text to predict one")
    return found


def windows(tokenizer: Any, documents: Iterable[tuple[str, Any]], count: int, length: int) -> Iterator[Tensor]:
    """Of what `documents_in` gives, each with a name for its errors. It reads no more of them than it needs."""
    left = count * length
    for label, document in documents:
        ids = torch.tensor([_token_ids(tokenizer, document, label, left)[:left]], dtype=torch.int64, device="cpu")
        yield from (window for window in ids.split(length, dim=1) if window.shape[1] > 1)
        if (left := left - ids.shape[1]) == 0:
            return


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def documents_in(record: Any, label: str) -> list[Any]:
    """Each is a string, a list of chat messages or a list of token ids."""
    if isinstance(record, Mapping) and not is_message(record):
        record = _field_of(record, label)
    record = [record] if is_message(record) else _listed(record)
    if isinstance(record, str):
        return [record]
    if not isinstance(record, list | tuple):
        raise InputError(f"{label} holds {record!r:.40} where a string or a list of chat messages belongs")
    if any(is_message(item) or (isinstance(item, Mapping) and "content" in item) for item in record):
        return [[_message(item, f"message {number} in {label}") for number, item in enumerate(record, start=1)]]
    if all(type(item) is int and item >= 0 for item in record):
        return [list(record)]
    return [document for item in record for document in documents_in(item, label)]


def _listed(value: Any) -> Any:
    """A data set may give its lists as arrays or tensors."""
    return value.tolist() if hasattr(value, "tolist") else value


def _field_of(record: Mapping[str, Any], label: str) -> Any:
    fields = next((own for own in _FIELDS if all(record.get(name) is not None for name in own)), None)
    if fields is None:
        known = ", ".join(dict.fromkeys(own[0] for own in _FIELDS))
        raise InputError(f"{label} has text in none of the fields {known}; its fields are {list(record)}")
    first, *rest = (_listed(record[name]) for name in fields)
    if fields == ("input_ids",) and isinstance(mask := _listed(record.get("attention_mask")), list):
        return _unpadded(first, mask)
    if rest and (type(rest[0]) is not type(first) or not isinstance(first, str | list)):
        raise InputError(f"{label} must have two strings or two lists of messages as {' and '.join(fields)}")
    return first + rest[0] if rest else first


def _unpadded(ids: Any, mask: Any) -> Any:
    """Of one text, or of a batch of them."""
    if not (isinstance(ids, list) and isinstance(mask, list) and len(ids) == len(mask)):
        return ids
    return [_unpadded(own, kept) for own, kept in zip(ids, mask, strict=True) if kept]


def _message(item: Any, label: str) -> dict[str, Any]:
    if is_message(item) and "role" not in item:
        item = {"role": _SHAREGPT_ROLES.get(str(item["from"]), item["from"]), "content": item["value"]}
    if not is_message(item) or not isinstance(item["role"], str):
        raise InputError(f"{label} has no role")
    content = item.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content = "".join(str(part.get("text") or "") for part in content)  # parts such as images have none
    if not isinstance(content, str) and not (content is None and item.get("tool_calls")):
        raise InputError(f"{label} has no text as its content")
    return {key: value for key, value in item.items() if value is not None} | {"content": content or ""}


def _token_ids(tokenizer: Any, document: Any, label: str, most: int) -> list[int]:
    is_chat = not isinstance(document, str)
    if is_chat and not any(map(is_message, document)):
        return document
    if is_chat and getattr(tokenizer, "chat_template", None) is None:
        raise InputError(f"{label} is a chat, and the tokenizer has no chat template; use plain text for this model")
    try:
        text = tokenizer.apply_chat_template(document, tokenize=False) if is_chat else document
        text = text[: _CHARACTERS_PER_TOKEN * most]
        # A template writes the special tokens itself.
        return tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"] if text.strip() else []
    except InputError:
        raise
    except Exception as error:  # a template raises whatever its author chose
        raise InputError(f"the tokenizer cannot take {label}: {first_line(error)}") from error
