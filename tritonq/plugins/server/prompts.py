"""Turn a conversation into tokens, with the model's own chat template."""

import functools
import re

from transformers import PreTrainedTokenizerBase

from tritonq.core.errors import first_line
from tritonq.plugins.server.errors import ApiError, Json
from tritonq.plugins.server.schema import ChatRequest, Message, TextPart


def text_of(parts: list[TextPart]) -> str:
    return " ".join(part.text for part in parts)


def tools_of(request: ChatRequest) -> list[Json] | None:
    """The tools that the model is shown."""
    tools = [tool.model_dump(exclude={"function": {"strict"}}, exclude_none=True) for tool in request.tools]
    return tools if tools and request.tool_choice == "auto" else None


def encode_chat(tokenizer: PreTrainedTokenizerBase, request: ChatRequest, param: str) -> list[int]:
    """`param` is the field that holds the messages. What the template would leave out is refused."""
    if not tokenizer.chat_template:
        raise ApiError("the model has no chat template, so it answers only at /v1/completions", param)
    tools = tools_of(request)
    words = _words_in(tokenizer.get_chat_template(tools=tools))
    options = request.chat_template_kwargs.model_dump() | {"reasoning_effort": request.reasoning_effort}
    calls = any(message.tool_calls for message in request.messages)
    for name, value in (options | {"tools": tools, "tool_calls": calls}).items():
        if value and name not in words:
            raise ApiError("the model's chat template has no use for it", name, code="unsupported_parameter")
    chat = [_message(message, "developer" in words) for message in request.messages]
    options = {name: value for name, value in options.items() if value is not None}
    try:
        return tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True, return_dict=False, **options)
    except Exception as error:  # a template is a program, and can raise anything
        raise ApiError(f"the model's chat template cannot take this: {first_line(error)}", param) from error


@functools.cache
def _words_in(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))


def _message(message: Message, knows_developer: bool) -> Json:
    fields = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if message.tool_calls:
        fields["tool_calls"] = [call.model_dump(exclude={"index"}, exclude_none=True) for call in message.tool_calls]
    role = "system" if message.role == "developer" and not knows_developer else message.role
    return {"role": role, "content": text_of(message.content)} | fields
