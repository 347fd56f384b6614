"""Text, reasoning and tool calls, from an engine that writes what a test tells it to, a byte at a time."""

import json
from types import SimpleNamespace

import openai
import pydantic
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from tests.plugins.server.conftest import NAME, chat, serving
from tritonq.plugins.server.answers import Decoder, StopStrings
from tritonq.plugins.server.sampling import Token

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ reasoning_effort }}{{ enable_thinking }}{% for message in messages %}"
    "{{ raise_exception('no turn can be empty') if not (message.content or message.tool_calls) }}"
    "<{{ message.role }}>{{ message.reasoning_content }}|{{ message.content }}"
    "{% for call in message.tool_calls %}|{{ call.function.arguments.city }}{% endfor %}"
    "{% endfor %}<|im_start|>assistant\n"
)
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '\n<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
SCRIPT = "<think>\nWhere?</think>\n\nI’ll look." + CALL % "Oslo" + CALL % "Köln"  # noqa: RUF001


class Script:
    context, text, prompt = 1000, "", ""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer

    def submit(self, job):
        self.prompt = self._tokenizer.decode(job.prompt)
        for token in self._tokenizer(self.text + "<|im_end|>").input_ids[: job.max_tokens]:
            job.deliver(Token(token))

    def release(self, job=None):
        pass

    close = release


@pytest.fixture(scope="module")
def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>", chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def running(tokenizer):
    defaults = transformers.GenerationConfig(eos_token_id=tokenizer.eos_token_id, stop_strings="STOP")
    model = SimpleNamespace(config=transformers.Qwen3Config(vocab_size=len(tokenizer)), generation_config=defaults)
    with serving(model, tokenizer, Script(tokenizer)) as server:
        yield server


@pytest.fixture
def server(running):
    running.engine.text = SCRIPT
    return running


def choice(server, stream=False, **options):
    if not stream:
        return chat(server, **{"max_tokens": None, "tools": TOOLS} | options).choices[0]
    with server.client.chat.completions.stream(model=NAME, messages=[{"role": "user", "content": "?"}]) as events:
        return events.get_final_completion().choices[0]


def cities(calls):
    return [json.loads(call.arguments)["city"] for call in calls]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_has_reasoning_text_and_calls_and_can_be_sent_back(server, stream):
    message = (first := choice(server, stream)).message
    assert (message.reasoning_content, message.content) == ("Where?", "I’ll look.")  # noqa: RUF001
    assert cities(call.function for call in message.tool_calls) == ["Oslo", "Köln"]
    assert first.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    choice(server, messages=[{"role": "developer", "content": "Hi"}, message.model_dump(), result])
    tools, _, rest = server.engine.prompt.partition("<")
    assert json.loads(tools) == TOOLS
    assert rest.startswith(f"system>|Hi<assistant>Where?|{message.content}|Oslo|Köln<tool>|rain")


def test_the_options_for_tools_and_for_the_template(server):
    assert cities(call.function for call in choice(server, parallel_tool_calls=False).message.tool_calls) == ["Oslo"]
    options = {"reasoning_effort": "low", "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    message = choice(server, tool_choice="none", **options).message
    assert message.tool_calls is None
    assert message.content.endswith(SCRIPT.partition("look")[2])
    assert server.engine.prompt.startswith("lowFalse<user>")
    with pytest.raises(openai.BadRequestError, match="chat template cannot take this: no turn can be empty"):
        chat(server, "")


@pytest.mark.parametrize(
    "text", ["<tool_call>{oops}</tool_call> and so on", "<tool_call>[]</tool_call>", "<tool_call>{"]
)
def test_a_broken_call_stays_in_the_text(server, text):
    server.engine.text = f"So{text}"
    reply = choice(server)
    assert (reply.message.content, reply.message.tool_calls, reply.finish_reason) == (f"So{text}", None, "stop")


def test_the_models_own_stop_strings_count_too(server):
    server.engine.text = "<think>STOP</think>Go, STOP, go"
    reply = choice(server, stop="never")
    assert (reply.message.reasoning_content, reply.message.content, reply.finish_reason) == ("STOP", "Go, ", "stop")


def test_a_response_has_openais_items_and_events_and_can_be_sent_back(server):
    body = {"input": "Hi", "tools": [{"type": "function"} | FUNCTION]}
    whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (whole.status, whole.output_text, whole.usage.output_tokens_details.reasoning_tokens) == (
        ("completed", "I’ll look.", 6)  # noqa: RUF001
    )
    assert cities(whole.output[2:]) == ["Oslo", "Köln"]

    lines = server.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    with server.client.responses.stream(model=NAME, input="Hi") as stream:
        assert stream.get_final_response().output_text == whole.output_text

    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "rain"}
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, *whole.output, result]
    cut = server.client.responses.create(model=NAME, input=items, instructions="Be kind", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    turn = f"<assistant>Where?|{whole.output_text}|Oslo|Köln"
    assert server.engine.prompt.startswith(f"<system>|Be kind<user>|Hi{turn}<tool>|rain")


@settings(max_examples=50)
@given(st.lists(st.integers(0, 256), max_size=15))
def test_text_that_is_decoded_token_by_token_is_the_whole_text(tokenizer, ids):
    decoder = Decoder(tokenizer)
    assert "".join(map(decoder.feed, ids)) + decoder.flush() == tokenizer.decode(ids, skip_special_tokens=True)


@settings(max_examples=200)
@given(st.lists(st.text("ab", max_size=3), max_size=6), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_a_text_is_cut_at_its_first_stop_string_however_it_arrives(pieces, strings):
    stop, shown, text = StopStrings(strings), "", "".join(pieces)
    for piece in pieces:
        shown += "" if stop.is_found else stop.feed(piece)
    shown += "" if stop.is_found else stop.feed("", is_last=True)
    for end in range(len(text) + 1):
        if lengths := [len(string) for string in strings if text[:end].endswith(string)]:
            text = text[: end - max(lengths)]
            break
    assert shown == text
