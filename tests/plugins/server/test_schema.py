"""No field of a request is ignored, and no request harms the server."""

import logging

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import chat as chat_types
from openai.types import completion_create_params, responses, shared_params

from tests.plugins.server.conftest import CONTEXT, answer
from tritonq.plugins.server import schema

MESSAGES = [{"role": "user", "content": "w5 w6"}]
ROUTES = {
    "/v1/chat/completions": (schema.ChatRequest, {"messages": MESSAGES, "max_tokens": 24}),
    "/v1/completions": (schema.CompletionRequest, {"prompt": "w5 w6", "max_tokens": 24}),
    "/v1/responses": (schema.ResponseRequest, {"input": "w5 w6", "max_output_tokens": 24}),
}
OPENAIS = {
    "/v1/chat/completions": chat_types.completion_create_params.CompletionCreateParamsStreaming,
    "/v1/completions": completion_create_params.CompletionCreateParamsStreaming,
    "/v1/responses": responses.response_create_params.ResponseCreateParamsStreaming,
}

#: For a field, a value that asks for something. Any other field is tried with `1`.
VALUES = {
    "messages": [{"role": "user", "content": "w7"}],
    "prompt": "w7",
    "input": "w7",
    "instructions": "w7",
    "stop": "w",
    "logit_bias": {"7": 100},
    "stream": True,
    "stream_options": {"include_obfuscation": True},
    "echo": True,
    "store": True,
    "background": True,
    "service_tier": "flex",
    "truncation": "auto",
    "tool_choice": "required",
    "modalities": ["audio"],
    "include": ["message.output_text.logprobs"],
    "response_format": {"type": "json_object"},
    "text": {"format": {"type": "json_object"}},
    "reasoning_effort": "low",
    "metadata": {"a": "label"},
    "top_p": 0.1,
    "temperature": 0,
}
VALUES |= dict.fromkeys(("n", "best_of", "seed", "frequency_penalty", "presence_penalty"), 2)
VALUES |= dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), "label")
#: These need a model that calls tools, which test_answers.py has.
TESTED_ELSEWHERE = {"tools", "parallel_tool_calls"}


def outcome(reply):
    """What a reply says, without its ids, times, and what it only repeats of the request."""
    if reply.headers["content-type"].startswith("text/event-stream"):
        return "a stream"
    body = reply.json()
    return body.get("choices") or [item["content"] for item in body["output"]]


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_of_openais_request_is_honoured_or_refused_by_name(server, path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("uvicorn.error"), "handlers", [caplog.handler])
    usual = ROUTES[path][1] | {"temperature": 1, "seed": 1}
    plain, names = outcome(server.http.post(path, json=usual)), OPENAIS[path].__annotations__.keys()
    assert len(names) > 15
    for name in names - TESTED_ELSEWHERE:
        caplog.clear()
        value = True if (name, path) == ("logprobs", "/v1/chat/completions") else VALUES.get(name, 1)
        reply = server.http.post(path, json=usual | {name: value})
        if reply.status_code != 200:
            assert (reply.status_code, reply.json()["error"]["param"].split(".")[0]) == (400, name)
        elif "label" in str(value):
            assert f"'{name}': {value!r}" in caplog.text
        else:
            assert outcome(reply) != plain, name


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (chat_types.ChatCompletionAssistantMessageParam, schema.Message),
        (chat_types.ChatCompletionContentPartTextParam, schema.TextPart),
        (shared_params.Reasoning, schema.ReasoningOptions),
        (responses.FunctionToolParam, schema.FunctionTool),
        (responses.EasyInputMessageParam, schema.MessageItem),
        (responses.ResponseFunctionToolCallParam, schema.CallItem),
        (responses.ResponseReasoningItemParam, schema.ReasoningItem),
        (responses.ResponseTextConfigParam, schema.TextOptions),
    ],
)
def test_so_are_the_fields_within_them(theirs, ours):
    others = theirs.__annotations__.keys() - ours.model_fields.keys()
    with pytest.raises(pydantic.ValidationError) as caught:
        ours.model_validate(dict.fromkeys(others, 1))
    assert {error["loc"][0] for error in caught.value.errors() if error["type"] == "extra_forbidden"} == others


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"messages": [{"role": "user", "content": "w5 " * CONTEXT}]}, "messages", f"has {CONTEXT + 1} tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type", "'text'"),
        ({"generation_config": '{"top_k": 2147483648}'}, "generation_config", "not support"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "not support"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template", "not support"),
        ({"chat_template_kwargs": {"padding": True}}, "chat_template_kwargs.padding", "not support"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "enable_thinking", "no use for it"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "no use for it"),
        ({"logit_bias": {"96": 1}}, "logit_bias", "from 0 to 95"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
    ],
    ids=range(11),
)
def test_a_refusal_names_the_field_and_the_cause(server, fields, param, message):
    reply = server.http.post("/v1/chat/completions", json={"messages": MESSAGES} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert message in reply.json()["error"]["message"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


def from_schema(node, definitions):
    """Values that mostly fit a JSON schema."""
    if "$ref" in node:
        return from_schema(definitions[node["$ref"].rpartition("/")[2]], definitions)
    if options := node.get("anyOf") or node.get("oneOf"):
        return st.one_of([from_schema(option, definitions) for option in options])
    if "const" in node or "enum" in node:
        return st.sampled_from(node.get("enum") or [node["const"]])
    if "properties" in node:
        fields = {name: from_schema(field, definitions) for name, field in node["properties"].items()}
        required = {name: fields.pop(name) for name in node.get("required", ())}
        some = st.sets(st.sampled_from(sorted(fields)), max_size=4) if fields else st.just(())
        return some.flatmap(lambda names: st.fixed_dictionaries(required | {name: fields[name] for name in names}))
    least, most = node.get("minimum"), node.get("maximum")
    match node.get("type"):
        case "array":
            items, sizes = from_schema(node["items"], definitions), (node.get("minItems", 0), node.get("maxItems", 3))
            return st.lists(items, min_size=sizes[0], max_size=min(sizes[1], 3))
        case "object":
            return st.dictionaries(st.integers(0, 99).map(str), st.integers(-100, 100), max_size=3)
        case "integer":
            return st.integers(least, most) | st.integers(least or 0, most or 99)
        case "number":
            return st.floats(least, most)
        case "string":
            return st.sampled_from(["w5", "w7 w8", "w"]) | st.text(max_size=4)
    return {"boolean": st.booleans(), "null": st.none()}.get(node.get("type"), JSON)


@pytest.mark.parametrize("path", ROUTES)
def test_no_request_gets_status_500_and_the_next_client_is_answered(server, tiny, path):
    kind, usual = ROUTES[path]
    description, limit = kind.model_json_schema(), list(usual)[1]
    statuses, expected = [], tiny.expected(tokens=1)
    damage = st.just({}) | st.dictionaries(st.sampled_from(sorted(kind.model_fields)), JSON, max_size=1)

    @settings(max_examples=60)
    @given(from_schema(description, description["$defs"]), damage, st.integers(1, 3))
    def check(fields, damage, tokens):
        body = fields | damage | {limit: tokens, "max_completion_tokens": None, "model": None}
        statuses.append((reply := server.http.post(path, json=body)).status_code)
        assert reply.status_code in (200, 400), reply.text
        assert "server_error" not in reply.text
        assert answer(server, max_tokens=1) == expected

    check()
    assert min(statuses.count(200), statuses.count(400)) >= 5
