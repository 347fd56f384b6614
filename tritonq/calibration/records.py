"""The text in a record of a data set, as strings, chats and lists of token ids."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tritonq.core.errors import InputError

_DEEPEST = 32

_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "sentence")
_ALTERNATIVES = ("chosen", "rejected")

#: The fields that hold text, in the order in which they are joined, each with its role in a chat.
_ROLES = {
    **dict.fromkeys(("system", "system_prompt"), "system"),
    **dict.fromkeys(("title", "instruction", "prompt", "context", "question", "query", "problem", "input"), "user"),
    **dict.fromkeys(("inputs", "choices", *_CHATS, *_TEXTS, "article", "document", "body"), "user"),
    **dict.fromkeys(("completion", "response", "reply", "output", "solution", "answer", "answers"), "assistant"),
    **dict.fromkeys(("targets", "summary", "highlights", *_ALTERNATIVES), "assistant"),
}

#: By the last word of their name: fields that only describe a record, and fields that do unless they hold a sentence.
_METADATA = re.compile(
    r"(\b|_)(id|idx|index|uuid|hash|url|path|file|name|dataset|subset|split|meta|metadata|date|time|timestamp|at"
    r"|lang|language|license|author|category|domain|type|tag|model|score)s?$"
)
_LABEL = re.compile(r"(\b|_)(source|topic|subject|task|label)s?$")

#: Five words in a row, or ten characters in a row of a script that has no spaces.
_SENTENCE = re.compile(r"\s[^\W\d](\S{0,30}\s[^\W\d]){3}|[\u0e00-\u0eff\u3040-\u9fff]{10}")
_LETTER = re.compile(r"[^\W\d]")

#: Data sets use these fields for a string or for a chat, which a table writes as a string too.
_STRINGS_OR_CHATS = ("prompt", "completion", *_ALTERNATIVES)
_WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*["'](content["']:|(role|from)["']:\s*["'](system|user|human|assistant))""")

_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "function_call"), "assistant")


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any = None


#: Each is a string, a chat or a list of token ids, with a name for its errors.
Documents = Iterator[tuple[str, str | Chat | list[int]]]


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and (("role" in value and "text" not in value) or {"from", "value"} <= {*value})


def documents_in(record: Any, label: str, fields: Sequence[str] = (), depth: int = 0) -> Documents:
    """Yield at least one document, which may be empty. `fields` overrides the usual names of the text fields."""
    if depth > _DEEPEST:
        raise InputError(f"{label:.200} is nested over {_DEEPEST} levels deep")
    record = [record] if is_message(record) and not fields else _listed(record)
    if isinstance(record, str):
        yield label, record
    elif isinstance(record, Mapping) and fields:
        parts = {name: _cell(name, _named_field(record, name, label), label, is_named=True) for name in fields}
        yield from _joined(parts, None, label, depth)
    elif isinstance(record, Mapping):
        yield from _usual_fields(record, label, depth)
    elif not isinstance(record, list | tuple):
        raise InputError(f"{label} holds {record!r:.40} where a string or a list of chat messages belongs")
    elif _is_chat(record) and not fields:
        yield label, Chat(_messages(record, label))
    elif _is_ids(record):
        yield label, list(record)
    else:
        for number, item in enumerate(record, start=1):
            yield from documents_in(item, f"item {number} in {label}", fields, depth + 1)


def _listed(value: Any) -> Any:
    """A data set may give its lists as arrays or tensors."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and any(map(is_message, value))


def _is_ids(value: object) -> bool:
    return isinstance(value, list | tuple) and all(type(item) is int and 0 <= item < 1 << 63 for item in value)


def _cell(name: str, value: Any, label: str, is_named: bool = False) -> Any:
    """Decode a table's cell: NaN becomes None, and a list written as JSON becomes a list."""
    value = _listed(value)
    if isinstance(value, str):
        is_list = name in (*_CHATS, "input_ids", "attention_mask", "tools") and value.startswith("[")
        if is_list or ((is_named or name in _STRINGS_OR_CHATS) and _WRITTEN_CHAT.match(value)):
            try:
                return json.loads(value)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{name} in {label} is a list that is not written as JSON: {error}") from error
    return None if isinstance(value, float) and value != value else value


def _named_field(record: Mapping[Any, Any], name: str, label: str) -> Any:
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    if not isinstance(record.get(outer), Mapping):
        raise InputError(f"{label} has no field {name!r}; its fields are {list(record)!s:.400}")
    return _named_field(record[outer], inner, label)


def _usual_fields(record: Mapping[Any, Any], label: str, depth: int) -> Documents:
    names = {key: str(key).strip().lower() for key in record}
    names |= {key: f"other {key}" for key, name in names.items() if name != key and name in record}
    values = {name: _cell(name, record[key], label) for key, name in names.items()}
    if (ids := values.get("input_ids")) is not None:
        yield from documents_in(_unpadded(ids, values.get("attention_mask")), label, depth=depth + 1)
        return
    parts = {name: values[name] for name in _ROLES if values.get(name) is not None}
    if (unplaced := _unplaced(values, parts)) or not values.keys() & _ROLES.keys():
        cause = f"text in {unplaced!s:.200} that would be left out" if parts else "text in none of the usual fields"
        raise InputError(
            f"{label} has {cause}; its fields are {list(record)!s:.400}. "
            "Name those to read with `text_fields`, or --text-fields"
        )
    parts = _without_repeats(parts, label)
    for other in _ALTERNATIVES[::-1] if parts.keys() >= set(_ALTERNATIVES) else [None]:
        yield from _joined({name: parts[name] for name in parts if name != other}, values.get("tools"), label, depth)


def _unplaced(values: dict[str, Any], parts: dict[str, Any]) -> list[str]:
    """Fields outside `parts` that hold text. If `parts` is half a pair, such as a prompt, one word counts as text."""
    is_half = parts.keys().isdisjoint(_CHATS + _TEXTS) and len({_ROLES[name] for name in parts} - {"system"}) < 2
    placed = {*parts, "tools"} if any(map(_is_chat, parts.values())) else parts
    others = {name: _strings(value) for name, value in values.items() if name not in placed}
    others = {name: texts for name, texts in others.items() if texts and not _METADATA.search(name)}
    taken = set(_strings(parts) if others else ())

    def has_text(name: str) -> bool:
        pattern = _LETTER if is_half and not _LABEL.search(name) else _SENTENCE
        return any(pattern.search(text[:1000]) and text not in taken for text in others[name])

    return list(filter(has_text, others))


def _strings(value: object) -> list[str]:
    value = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _contains(text: str, pieces: list[str]) -> bool:
    """Whether `text` contains all the `pieces`, in order."""
    at = 0
    return all((at := text.find(piece.strip(), at)) >= 0 for piece in pieces)


def _without_repeats(parts: dict[str, Any], label: str) -> dict[str, Any]:
    """Drop the fields that repeat another, such as the rendering of a chat or the pieces of a text."""
    chats = {name: part for name, part in parts.items() if _is_chat(part)}
    chat_texts = [message["content"] for part in chats.values() for message in _messages(part, label)]
    text = next((name for name in _TEXTS if isinstance(parts.get(name), str)), None)

    def is_repeat(name: str, part: Any) -> bool:
        if name in _ALTERNATIVES:
            return False
        if name in chats:
            return any(part == chats.get(other) for other in _ALTERNATIVES)
        if name == text:
            return bool(chat_texts) and _contains(part, chat_texts)
        if chat_texts or text is None:
            return part in chat_texts
        return isinstance(part, str) and name != "title" and _contains(parts[text], [part])

    return {name: part for name, part in parts.items() if not is_repeat(name, part)}


def _joined(parts: dict[str, Any], tools: Any, label: str, depth: int) -> Documents:
    """Strings become one text, or messages of a chat if a part is one. Any other part is a record of its own."""
    if all(map(_is_ids, parts.values())):
        yield label, [token for part in parts.values() for token in part]
        return
    pieces: dict[str, Any] = {}
    others = {}
    has_string = any(isinstance(part, str) for part in parts.values())
    for name, part in parts.items():
        items = part if isinstance(part, list) else [part]
        if has_string and all(isinstance(item, str | int | float) for item in items):  # such as choices, or a sum
            part = "\n".join(map(str, items))
        is_chat = _is_chat(part) or (name in _CHATS and isinstance(part, list) and dict in map(type, part))
        if is_chat or (isinstance(part, str) and part):
            pieces[name] = _messages(part, label) if is_chat else part
        elif part not in (None, "", []):
            others[name] = part
    if any(isinstance(piece, list) for piece in pieces.values()):
        messages: list[dict[str, Any]] = []
        for name, piece in pieces.items():
            messages += piece if isinstance(piece, list) else [{"role": _ROLES.get(name, "user"), "content": piece}]
        yield label, Chat(messages, tools or None)
    else:  # a completion goes on where its prompt stops, which may be within a word
        texts = (piece if name == "completion" else "\n" + piece for name, piece in pieces.items())
        yield label, "".join(texts).removeprefix("\n")
    for part in others.values():
        yield from documents_in(part, label, depth=depth + 1)


def _unpadded(ids: Any, mask: Any) -> Any:
    """Drop the masked token ids of one text, or of a batch of texts."""
    if not (isinstance(ids, list) and isinstance(mask, list) and len(ids) == len(mask)):
        return ids
    return [_unpadded(item, kept) for item, kept in zip(ids, mask, strict=True) if kept]


def _messages(items: Sequence[Any], label: str) -> list[dict[str, Any]]:
    return [_message(item, f"message {number} in {label}") for number, item in enumerate(items, start=1)]


def _message(item: Any, label: str) -> dict[str, Any]:
    if is_message(item) and "role" not in item:
        item = {"role": _SHAREGPT_ROLES.get(str(item["from"]), item["from"]), "content": item["value"]}
    if not isinstance(item, Mapping) or not isinstance(item.get("role"), str):
        raise InputError(f"{label} has no role")
    content = _listed(item.get("content", item.get("text")))
    if isinstance(content, list) and all(isinstance(part, str | Mapping) for part in content):
        content = "".join(part if isinstance(part, str) else _text_of_part(part, label) for part in content)
    if not isinstance(content, str) and not (content is None and item.get("tool_calls") is not None):
        raise InputError(f"{label} has no text as its content; its fields are {list(item)!s:.400}")
    return {key: _listed(value) for key, value in item.items() if value is not None} | {"content": content or ""}


def _text_of_part(part: Mapping[str, Any], label: str) -> str:
    """The text of one part of a message's content. It is empty for a part such as an image."""
    if not part.get("text") and any(_SENTENCE.search(text[:1000]) for text in _strings(part)):
        raise InputError(f"{label} has a part whose text is not in `text`; its fields are {list(part)!s:.400}")
    return str(part.get("text") or "")
