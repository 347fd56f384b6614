"""The replies of /v1/chat/completions and /v1/completions."""

import abc
import itertools
import json
from collections.abc import AsyncIterator

from tritonq.plugins.server.answers import Call, Delta, Logprob
from tritonq.plugins.server.errors import ApiError, Json
from tritonq.plugins.server.schema import ChatRequest, CompletionRequest
from tritonq.plugins.server.service import Generation, Service


class _Choices(abc.ABC):
    """A reply that is a list of choices."""

    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, generation: Generation, include_usage: bool) -> None:
        self.generation, self._include_usage = generation, include_usage

    @abc.abstractmethod
    def _choice(self, index: int, delta: Delta, is_chunk: bool) -> Json:
        """The fields of a choice that hold its text. The calls for one index come in order."""

    async def whole(self) -> Json:
        choices = [self._entry(index, delta, False) for index, delta in enumerate(await self.generation.wholes())]
        return self._envelope(self.kind, choices) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        try:
            for index in range(len(self.generation.choices)):
                yield _event(self._envelope(self.chunk_kind, [self._entry(index, Delta(), True)]))
            async for index, delta in self.generation.deltas():
                yield _event(self._envelope(self.chunk_kind, [self._entry(index, delta, True)]))
            if self._include_usage:
                yield _event(self._envelope(self.chunk_kind, []) | {"usage": self._usage()})
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    def _entry(self, index: int, delta: Delta, is_chunk: bool) -> Json:
        return {"index": index, "finish_reason": delta.finish} | self._choice(index, delta, is_chunk)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        generation = self.generation
        header = {"id": f"{self.prefix}-{generation.id}", "created": generation.created, "model": generation.model}
        return header | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        prompt, new = self.generation.prompt_tokens, self.generation.new_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


class Chat(_Choices):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(service.chat(request), request.stream_options.include_usage)
        self._has_logprobs = request.logprobs

    def _choice(self, index: int, delta: Delta, is_chunk: bool) -> Json:
        message: Json = {"role": "assistant"} if not is_chunk or delta == Delta() else {}
        if delta.content or message:
            message["content"] = delta.content
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [_tool_call(call, is_chunk) for call in delta.calls]
        entries = [_logprob(token) | {"top_logprobs": list(map(_logprob, token.top))} for token in delta.logprobs]
        logprobs = {"content": entries} if self._has_logprobs else None
        return {"delta" if is_chunk else "message": message, "logprobs": logprobs}


def _tool_call(call: Call, is_chunk: bool) -> Json:
    fields: Json = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return fields | {"index": call.number} if is_chunk else fields


def _logprob(token: Logprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": token.utf8}


class Completion(_Choices):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        super().__init__(service.complete(request), request.stream_options.include_usage)
        texts = [text if isinstance(text, str) else service.tokenizer.decode(text) for text in request.prompt]
        texts = [text for text in texts for _ in range(request.n)]
        self._echoes = dict(enumerate(texts)) if request.echo else {}
        self._offsets = list(map(len, texts))  # where the next token of each choice starts
        self._has_logprobs = request.logprobs is not None

    def _choice(self, index: int, delta: Delta, is_chunk: bool) -> Json:
        logprobs = self._logprobs(index, delta.logprobs) if self._has_logprobs else None
        return {"text": self._echoes.pop(index, "") + delta.content, "logprobs": logprobs}

    def _logprobs(self, index: int, tokens: list[Logprob]) -> Json:
        lengths = (len(token.text) for token in tokens)
        *offsets, self._offsets[index] = itertools.accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{other.text: other.logprob for other in (*token.top, token)} for token in tokens],
            "text_offset": offsets,
        }
