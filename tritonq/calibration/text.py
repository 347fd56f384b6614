"""Strings, chats, files of them and rows of a data set, as windows of token ids."""

import collections
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tritonq.calibration import files
from tritonq.calibration.records import Chat, Documents, documents_in
from tritonq.core.errors import InputError, reraised

#: Enough text for a token, in any tokenizer. It keeps a huge file from being read whole.
_CHARACTERS_PER_TOKEN = 64
_MOST_CHARACTERS = 1 << 28

#: No more records than this are read, unless more tokens are wanted. It ends an endless run of empty ones.
_MOST_RECORDS = 50_000

#: To see whether a template writes the messages of a role, the whole chat is rendered again.
_CHECKED_ROLES = 8


def read_windows(
    tokenizer: Any, path: Path, count: int, length: int, encoding: str | None = None, fields: Sequence[str] = ()
) -> list[Tensor]:
    """Windows [1, up to `length`] from the start of a file, with up to `count * length` tokens in all."""
    records = files.read_records(path, min(_CHARACTERS_PER_TOKEN * count * length, _MOST_CHARACTERS), encoding)
    documents = _documents(records, fields, count * length)
    token_windows = list(_windows(tokenizer, documents, count * length, length))
    if not files.has_schema(path):
        collections.deque(documents, maxlen=0)  # a malformed record is an error even where the windows need less
    if not token_windows:
        raise InputError(f"{path} is too short: it takes two tokens of text to predict one")
    return token_windows


def windows(
    tokenizer: Any, records: Iterable[tuple[str, Any]], count: int, length: int, fields: Sequence[str] = ()
) -> list[Tensor]:
    """Like `read_windows`, for (label, record) pairs. It reads no more records than it needs."""
    return list(_windows(tokenizer, _documents(records, fields, count * length), count * length, length))


def start_tokens(tokenizer: Any) -> list[int]:
    """The tokens that the tokenizer puts before every text."""
    with reraised(InputError, "the tokenizer cannot take a word"):
        full = list(tokenizer("a", add_special_tokens=True, verbose=False)["input_ids"])
        bare = list(tokenizer("a", add_special_tokens=False, verbose=False)["input_ids"])
    return next((full[:at] for at in range(len(full)) if full[at : at + len(bare)] == bare), [])


def known_start_tokens(tokenizer: Any) -> list[int]:
    """Like `start_tokens`, but empty if there is no usable tokenizer."""
    try:
        return start_tokens(tokenizer)
    except InputError:
        return []


def _documents(records: Iterable[tuple[str, Any]], fields: Sequence[str], tokens: int) -> Documents:
    def read() -> Documents:
        for label, record in records:
            try:
                yield from documents_in(record, label, fields)
            except RecursionError as error:
                raise InputError(f"{label} is nested too deeply") from error

    return itertools.islice(read(), max(_MOST_RECORDS, min(tokens, sys.maxsize)))


def _windows(tokenizer: Any, documents: Documents, left: int, length: int) -> Iterator[Tensor]:
    """Each document starts a new window, and each window has the tokenizer's start tokens once."""
    known_start = functools.cache(functools.partial(known_start_tokens, tokenizer))
    for label, document in documents:
        if isinstance(document, list):  # token ids are only split into windows, and keep any start tokens they have
            ids, start = document, known_start() if len(document) > length else []
            start = start if ids[: len(start)] == start else []
        else:
            ids = _token_ids(tokenizer, document, label, left)
            start = known_start() if ids else []
        if len(start) >= length:
            raise InputError(f"a window of {length} tokens has no room for text after its {len(start)} start tokens")
        at = 0
        while left > max(len(start), 1):
            while start and ids[at : at + len(start)] == start:
                at += len(start)
            if not (piece := ids[at : at + min(length, left) - len(start)]):
                break
            at += len(piece)
            if len(window := start + piece) > 1:
                left -= len(window)
                yield torch.tensor([window], dtype=torch.int64, device="cpu")
        else:
            return


def _token_ids(tokenizer: Any, document: str | Chat, label: str, most: int) -> list[int]:
    with reraised(InputError, f"the tokenizer cannot take {label}"):
        text = document if isinstance(document, str) else _rendered(tokenizer, document, label)
        if not (text := text[: _CHARACTERS_PER_TOKEN * most]).strip():
            return []
        # A template writes the special tokens itself.
        return list(tokenizer(text, add_special_tokens=isinstance(document, str), verbose=False)["input_ids"])


def _rendered(tokenizer: Any, chat: Chat, label: str) -> str:
    """Apply the chat template. A system message that it refuses or skips is merged into the next message."""
    if getattr(tokenizer, "chat_template", None) is None:
        raise InputError(f"{label} is a chat, and the tokenizer has no chat template; use plain text for this model")
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False, tools=chat.tools)
    first, *rest = chat.messages
    try:
        text = render(chat.messages)
        roles = {turn["role"] for turn in chat.messages if turn["content"].strip()} - {"user", "assistant"}
        for role in sorted(roles)[:_CHECKED_ROLES]:
            marked = [
                turn | {"content": turn["content"] + "?"} if turn["role"] == role else dict(turn)
                for turn in chat.messages
            ]
            if render(marked) == text:
                raise InputError(f"{label} has a message with the role {role!r}, which the chat template leaves out")
    except Exception:
        if first["role"] != "system" or not rest or rest[0]["role"] == "system":
            raise
        merged = rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}
        return _rendered(tokenizer, chat._replace(messages=[merged, *rest[1:]]), label)
    return text
