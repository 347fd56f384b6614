"""/v1/responses: its request as a chat, and its reply. Nothing is stored, so a client sends the whole conversation."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator

from tritonq.plugins.server import prompts, schema
from tritonq.plugins.server.answers import Call
from tritonq.plugins.server.errors import ApiError, Json
from tritonq.plugins.server.service import Service

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "tool_choice"}
_ECHOED |= {"tools", "top_p", "truncation", "user", "safety_identifier", "prompt_cache_key"}

#: For each kind of item that holds text: the start of its id, the type of its text, and its other fields.
_TEXT_ITEMS: dict[str, tuple[str, str, Json]] = {
    "message": ("msg", "output_text", {"role": "assistant"}),
    "reasoning": ("rs", "reasoning_text", {"summary": []}),
}


def as_chat(request: schema.ResponseRequest) -> schema.ChatRequest:
    shared = {name: getattr(request, name) for name in schema.Conversation.model_fields}
    instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
    tools = [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in request.tools]
    fields = {"messages": instructions + _messages(request.input), "tools": tools}
    options = {"max_tokens": request.max_output_tokens, "reasoning_effort": request.reasoning.effort}
    return schema.ChatRequest.model_validate(shared | fields | options)


def _messages(items: list[schema.InputItem]) -> list[Json]:
    """In a chat, the reasoning, the text and the calls of one turn are one message."""
    messages: list[Json] = []

    def turn(*later_fields: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, later_fields)):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    for item in items:
        if isinstance(item, schema.ReasoningItem):
            turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = prompts.text_of(item.content)
        elif isinstance(item, schema.CallItem):
            function = {"name": item.name, "arguments": item.arguments}
            turn()["tool_calls"].append({"id": item.call_id, "function": function})
        elif isinstance(item, schema.CallOutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.role == "assistant":
            turn("content", "tool_calls")["content"] = item.content
        else:
            messages.append({"role": item.role, "content": item.content})
    return messages


class Response:
    """The whole reply is that of the stream's last event."""

    def __init__(self, service: Service, request: schema.ResponseRequest) -> None:
        self.generation = generation = service.chat(as_chat(request), "input")
        header = {"id": f"resp_{generation.id}", "object": "response", "created_at": generation.created}
        self._header = header | {"model": generation.model} | request.model_dump(include=_ECHOED)
        self._output: list[Json] = []
        self._open: Json | None = None  # the item whose text is being written

    async def whole(self) -> Json:
        async for event in self._events():
            last = event
        return last["response"]

    async def events(self) -> AsyncIterator[str]:
        number = 0
        try:
            async for event in self._events():
                yield _encode(event, number)
                number += 1
        except ApiError as error:
            failed = self._response("failed", error={"code": "server_error", "message": str(error)})
            yield _encode({"type": "response.failed", "response": failed}, number)

    async def _events(self) -> AsyncIterator[Json]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}
        async for _, delta in self.generation.deltas():
            for kind, text in (("reasoning", delta.reasoning), ("message", delta.content)):
                for event in self._write(kind, text) if text else ():
                    yield event
            for call in delta.calls:
                for event in self._call(call):
                    yield event
        for event in self._finish():
            yield event

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        prefix, text_type, fields = _TEXT_ITEMS[kind]
        if self._open is None or self._open["type"] != kind:
            yield from self._add({"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "content": []} | fields)
            self._open = self._output[-1]
            part: Json = {"type": text_type, "text": ""} | ({"annotations": []} if kind == "message" else {})
            self._open["content"].append(part)
            yield self._text_event("content_part.added", part=part)
        self._open["content"][0]["text"] += text
        yield self._text_event(f"{text_type}.delta", delta=text, logprobs=[])

    def _call(self, call: Call) -> Iterator[Json]:
        item = {"id": f"fc_{call.id}", "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        yield from self._add(item)
        item["arguments"] = call.arguments
        yield self._event("function_call_arguments.delta", item_id=item["id"], delta=call.arguments)
        yield self._event("function_call_arguments.done", item_id=item["id"], arguments=call.arguments, name=call.name)
        yield self._done("completed")

    def _finish(self) -> Iterator[Json]:
        is_cut = self.generation.choices[0].answer.whole.finish == "length"
        status, details = ("incomplete", {"reason": "max_output_tokens"}) if is_cut else ("completed", None)
        if not self._output:
            yield from self._write("message", "")
        yield from self._close(status)
        prompt, new = self.generation.prompt_tokens, self.generation.new_tokens
        usage: Json = {"input_tokens": prompt, "output_tokens": new, "total_tokens": prompt + new}
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": self.generation.choices[0].answer.reasoning_tokens}
        response = self._response(status, incomplete_details=details, usage=usage)
        yield {"type": f"response.{status}", "response": response}

    def _add(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        item["status"] = "in_progress"
        self._output.append(item)
        yield self._event("output_item.added", item=item)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is not None:
            (part,), self._open = self._open["content"], None
            yield self._text_event(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._text_event("content_part.done", part=part)
            yield self._done(status)

    def _done(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return self._event("output_item.done", item=self._output[-1])

    def _text_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], content_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        """An event of the last item. It shares that item, so it must be encoded before the next is made."""
        return {"type": f"response.{kind}", "output_index": len(self._output) - 1} | fields

    def _response(self, status: str, **fields: object) -> Json:
        return self._header | {"status": status, "output": self._output} | fields


def _encode(event: Json, number: int) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': number})}\n\n"
