"""Turn the tokens of an answer, as they come, into its text, its reasoning and its tool calls."""

import dataclasses
import uuid
from collections.abc import Sequence
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.utils import ReasoningText, ToolCall, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

from tritonq.plugins.server.sampling import Token

#: What a tokenizer writes for bytes that are not a whole character.
_BROKEN = "\ufffd"
#: How many tokens a character can be spread over, with room to spare.
_WINDOW = 16


class Call(NamedTuple):
    number: int  # among the calls of its answer
    id: str
    name: str
    arguments: str


class Logprob(NamedTuple):
    text: str
    logprob: float
    top: tuple["Logprob", ...]

    @property
    def utf8(self) -> list[int] | None:
        return None if _BROKEN in self.text else list(self.text.encode())


@dataclasses.dataclass
class Delta:
    """A part of an answer, or all of it."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = dataclasses.field(default_factory=list)
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = None

    def extend(self, other: "Delta") -> None:
        self.reasoning += other.reasoning
        self.content += other.content
        self.calls += other.calls
        self.logprobs += other.logprobs
        self.finish = other.finish


class Decoder:
    """A token's text depends on those before it, such as the `context`, and a character can take several tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context: Sequence[int] = ()) -> None:
        self._tokenizer, self._done = tokenizer, list(context[-_WINDOW:])
        self._pending: list[int] = []

    def feed(self, token: int) -> str:
        self._pending.append(token)
        text = self._after_done(self._pending)
        if (not text or text.endswith(_BROKEN)) and len(self._pending) < _WINDOW:
            return ""
        self._done, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        return self._after_done(self._pending)

    def logprob(self, token: Token) -> Logprob:
        """Describe a token that may come next."""
        text = self._after_done([token.id], skip_special_tokens=False)
        return Logprob(text, token.logprob or 0.0, tuple(map(self.logprob, token.top)))

    def _after_done(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        before, whole = (self._tokenizer.decode(tokens, **options) for tokens in (self._done, self._done + ids))
        return whole[len(before) :]


class StopStrings:
    """Cuts a text at its first stop string. It holds back an ending that may yet become one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held, self.is_found = strings, "", False

    def feed(self, text: str, is_last: bool = False) -> str:
        text = self._held + text
        if found := [(start + len(stop), start) for stop in self._strings if (start := text.find(stop)) >= 0]:
            self.is_found = True
            return text[: min(found)[1]]
        lengths = (n for stop in self._strings for n in range(min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
        end = len(text) if is_last else len(text) - max(lengths, default=0)
        self._held = text[end:]
        return text[:end]


@dataclasses.dataclass
class Answer:
    """Feed it tokens until `whole.finish` is set. Without a `parser`, all that the model writes is content."""

    decoder: Decoder
    stop: StopStrings
    max_tokens: int
    end_tokens: list[int]
    parser: ResponseParser | None = None
    takes_calls: bool = True
    ends_at_first_call: bool = False
    whole: Delta = dataclasses.field(default_factory=Delta)
    tokens: int = 0
    reasoning_tokens: int = 0
    _unparsed: str = ""  # what the parser has read since it last gave anything

    def feed(self, token: Token) -> Delta:
        self.tokens += 1
        delta, is_end = Delta(), token.id in self.end_tokens
        is_last = is_end or self.tokens == self.max_tokens
        if token.logprob is not None and not is_end:
            delta.logprobs.append(self.decoder.logprob(token))
        for piece in self._pieces([] if is_end else [token.id], is_last):
            self._add(delta, piece)
        delta.content = self.stop.feed(delta.content, is_last or self._has_its_call(delta))
        if is_end or self.stop.is_found or self._has_its_call(delta):
            delta.finish = "tool_calls" if self.whole.calls or delta.calls else "stop"
        elif is_last:
            delta.finish = "length"
        self.reasoning_tokens += bool(delta.reasoning)
        self.whole.extend(delta)
        return delta

    def _has_its_call(self, delta: Delta) -> bool:
        return self.ends_at_first_call and bool(delta.calls)

    def _pieces(self, ids: list[int], is_last: bool) -> list[str | ToolCall]:
        self._unparsed += "".join(map(self.decoder.feed, ids)) + (self.decoder.flush() if is_last else "")
        pieces = None if self.parser is None else self._parse(self.parser, ids, is_last)
        if pieces is None:
            self.parser, pieces = None, [self._unparsed]
        if pieces:
            self._unparsed = ""
        return pieces

    def _parse(self, parser: ResponseParser, ids: list[int], is_last: bool) -> list[str | ToolCall] | None:
        """None if the model has written a call that is broken or unwanted. It then stays in the text."""
        try:
            pieces = response_events_to_chunks(parser.feed(ids) + (parser.finalize()[1] if is_last else []))
        except (ValueError, LookupError, TypeError, RuntimeError):
            return None
        calls = [piece for piece in pieces if isinstance(piece, ToolCall)]
        return pieces if all(self.takes_calls and isinstance(call.name, str) for call in calls) else None

    def _add(self, delta: Delta, piece: str | ToolCall) -> None:
        """The blank lines with which a model starts its reasoning, or its text after that, are left out."""
        if isinstance(piece, ToolCall):
            if not self._has_its_call(delta):
                number = len(self.whole.calls) + len(delta.calls)
                delta.calls.append(Call(number, uuid.uuid4().hex[:9], piece.name, piece.arguments))
        elif isinstance(piece, ReasoningText):
            delta.reasoning += piece if self.whole.reasoning or delta.reasoning else piece.lstrip()
        else:
            delta.content += piece if self.whole.content or delta.content or not self.parser else piece.lstrip()
