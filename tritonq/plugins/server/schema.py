"""The requests that the server takes. A field that is not declared here is refused by name, unless it is null.

A field that allows only the value which asks for nothing is declared because clients send that value by default.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tritonq.core.nesting import is_too_deep
from tritonq.plugins.server.errors import ApiError, Json

MAX_DEPTH = 64
MAX_CHOICES = 16

_T = TypeVar("_T")
_Items = Annotated[list[_T], Field(fail_fast=True)]
_Empty = Annotated[list[Any], Field(max_length=0)]
_Positive = Annotated[int, Field(ge=1)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]


def read_json(text: str | bytes) -> Json:
    """A JSON object of limited depth. Raises ValueError with the cause."""
    if is_too_deep(text, MAX_DEPTH):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    value = pydantic_core.from_json(text, allow_inf_nan=False)
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _or_string(wrap: Callable[[str], object]) -> BeforeValidator:
    """Let a string stand for the list that holds `wrap(string)`."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class TextPart(_Object):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str
    annotations: _Empty = []
    logprobs: _Empty = []


_Text = Annotated[_Items[TextPart], _or_string(lambda text: {"type": "text", "text": text})]
_Arguments = Annotated[Json, BeforeValidator(lambda text: read_json(text or "{}") if isinstance(text, str) else text)]


class Function(_Object):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: Literal[False] = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class FunctionCall(_Object):
    name: str
    arguments: _Arguments


class ToolCall(_Object):
    type: Literal["function"] = "function"
    id: str | None = None
    index: int | None = None  # a client that has put a stream together sends it back
    function: FunctionCall


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Text = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _Items[ToolCall] = []
    tool_call_id: str | None = None
    annotations: _Empty = []


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class TextFormat(_Object):
    type: Literal["text"]


class TemplateOptions(_Object):
    enable_thinking: bool | None = None


class Request(_Object):
    """What all the routes take. For a setting that is None, the model's generation config counts."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 turn it off
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16), _or_string(str)
    ] = []


class Conversation(Request):
    """What the routes that use the chat template take."""

    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False


class ChatRequest(Conversation):
    messages: Annotated[_Items[Message], Field(min_length=1)]
    tools: _Items[Tool] = []
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    reasoning_effort: _Effort | None = None
    response_format: TextFormat | None = None
    modalities: _Items[Literal["text"]] = []


def _as_prompts(prompt: Any) -> Any:
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    return [prompt] if is_one else prompt


class CompletionRequest(Request):
    prompt: Annotated[
        list[str | _Items[int]], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_as_prompts)
    ]
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Positive | None = None
    logprobs: _TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class _Item(_Object):
    """An item of an earlier response comes back with its id and status."""

    id: str | None = None
    status: Literal["in_progress", "completed", "incomplete"] | None = None


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: _Text = []
    summary: _Empty = []


class CallItem(_Item, FunctionCall):
    type: Literal["function_call"]
    call_id: str


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Text


def _with_type(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem, Field(discriminator="type"), BeforeValidator(_with_type)
]


class FunctionTool(Function):
    type: Literal["function"]


class TextOptions(_Object):
    format: TextFormat | None = None


class ReasoningOptions(_Object):
    effort: _Effort | None = None


class ResponseRequest(Conversation):
    input: Annotated[_Items[InputItem], Field(min_length=1), _or_string(lambda text: {"role": "user", "content": text})]
    instructions: str | None = None
    tools: _Items[FunctionTool] = []
    max_output_tokens: _Positive | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | None = None
    background: Literal[False] = False
    include: _Empty = []
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"


AnyRequest = TypeVar("AnyRequest", bound=Request)


def parse(kind: type[AnyRequest], body: bytes) -> AnyRequest:
    try:
        fields = read_json(body)
    except ValueError as error:
        raise ApiError(f"the body cannot be read: {error}") from error
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise ApiError("this server does not support it", param, code="unsupported_parameter") from error
        raise ApiError(first["msg"], param, code="invalid_value") from error
