"""Start the answers to a request, and pass on their parts as the engine makes them."""

import asyncio
import dataclasses
import functools
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cli.serving.utils import build_response_parser

from tritonq.core.errors import first_line
from tritonq.plugins.server import prompts, sampling
from tritonq.plugins.server.answers import Answer, Decoder, Delta, StopStrings
from tritonq.plugins.server.engines import Engine, Job
from tritonq.plugins.server.errors import ApiError
from tritonq.plugins.server.schema import MAX_CHOICES, ChatRequest, CompletionRequest, Request

_USUAL_MAX_TOKENS = 1024


class Choice(NamedTuple):
    prompt: list[int]
    sampler: sampling.Sampler
    answer: Answer


@dataclasses.dataclass
class Generation:
    """The answers to one request. They are made within `with generation.running()`."""

    model: str
    engine: Engine
    choices: list[Choice]
    prompt_tokens: int
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))

    @property
    def new_tokens(self) -> int:
        return sum(choice.answer.tokens for choice in self.choices)

    @contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, sampling.Token | Exception]] = asyncio.Queue()

        def deliver(index: int, token: sampling.Token | Exception) -> None:
            loop.call_soon_threadsafe(self._queue.put_nowait, (index, token))

        self._jobs = {
            index: Job(prompt, answer.max_tokens, answer.end_tokens, sampler, functools.partial(deliver, index))
            for index, (prompt, sampler, answer) in enumerate(self.choices)
        }
        try:
            for job in self._jobs.values():
                self.engine.submit(job)
            yield
        finally:
            for job in self._jobs.values():
                self.engine.release(job)

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Each new part, with the index of its choice."""
        while self._jobs:
            index, token = await self._queue.get()
            if index not in self._jobs:  # the engine may be a few tokens past a stop string
                continue
            if isinstance(token, Exception):
                raise ApiError(f"the model failed: {first_line(token)}", status=500)
            delta = self.choices[index].answer.feed(token)
            if delta.finish:
                self.engine.release(self._jobs.pop(index))
            if delta != Delta():
                yield index, delta

    async def wholes(self) -> list[Delta]:
        async for _ in self.deltas():
            pass
        return [choice.answer.whole for choice in self.choices]


class Service:
    """One model under one name. Its methods tokenize, so they are not for the event loop's thread."""

    def __init__(self, name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, engine: Engine) -> None:
        self.name, self.tokenizer, self.engine, self.created = name, tokenizer, engine, int(time.time())
        self._config, self._vocabulary = model.config, model.config.get_text_config().vocab_size
        self._defaults: GenerationConfig = model.generation_config
        sampling.warn_of_unapplied_settings(self._defaults)
        tokenizer("")  # its first call resets its truncation and padding, which two threads cannot do at once

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"this server has only the model {self.name!r}", "model", 404, "model_not_found")

    def chat(self, request: ChatRequest, param: str = "messages") -> Generation:
        """`param` is the field that errors name for the messages."""
        if request.top_logprobs and not request.logprobs:
            raise ApiError("it needs `logprobs` to be true", "top_logprobs")
        prompt = prompts.encode_chat(self.tokenizer, request, param)

        def answer(prompt: list[int]) -> Answer:
            return Answer(
                Decoder(self.tokenizer),
                self._stop(request),
                self._max_tokens(prompt, request.max_completion_tokens or request.max_tokens),
                sampling.end_tokens(self._defaults),
                build_response_parser(self.tokenizer, self._config, prompt, prompts.tools_of(request)),
                takes_calls=request.tool_choice == "auto",
                ends_at_first_call=not request.parallel_tool_calls,
            )

        top = request.top_logprobs if request.logprobs else None
        return self._generation(request, [prompt], param, answer, top)

    def complete(self, request: CompletionRequest) -> Generation:
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise ApiError(f"a request can have at most {MAX_CHOICES} answers, over all its prompts", "n")
        if request.echo and request.logprobs is not None:
            raise ApiError("it cannot be combined with `logprobs`, since the prompt's tokens are not scored", "echo")
        ids = [self.tokenizer(text).input_ids if isinstance(text, str) else text for text in request.prompt]

        def answer(prompt: list[int]) -> Answer:
            max_tokens, ends = self._max_tokens(prompt, request.max_tokens), sampling.end_tokens(self._defaults)
            return Answer(Decoder(self.tokenizer, prompt), self._stop(request), max_tokens, ends)

        return self._generation(request, ids, "prompt", answer, request.logprobs)

    def _generation(
        self,
        request: ChatRequest | CompletionRequest,
        ids: list[list[int]],
        param: str,
        answer: Callable[[list[int]], Answer],
        top: int | None,
    ) -> Generation:
        self._check_ids(list(map(int, request.logit_bias)), "logit_bias")
        for prompt in ids:
            self._check_prompt(prompt, param)
        choices = [
            Choice(prompt, sampling.Sampler(request, self._defaults, prompt, index, top), answer(prompt))
            for prompt in ids
            for index in range(request.n)
        ]
        return Generation(self.name, self.engine, choices, sum(map(len, ids)))

    def _check_prompt(self, prompt: list[int], param: str) -> None:
        if not prompt:
            raise ApiError("the prompt has no tokens", param)
        if len(prompt) >= (most := self.engine.context):
            message = f"the prompt has {len(prompt)} tokens, but the model takes at most {most}, with the answer"
            raise ApiError(message, param, code="context_length_exceeded")
        self._check_ids(prompt, param)

    def _check_ids(self, ids: list[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise ApiError(f"the model's token ids go from 0 to {self._vocabulary - 1}", param)

    def _max_tokens(self, prompt: list[int], wanted: int | None) -> int:
        return min(wanted or self._defaults.max_new_tokens or _USUAL_MAX_TOKENS, self.engine.context - len(prompt))

    def _stop(self, request: Request) -> StopStrings:
        usual = self._defaults.stop_strings or []
        return StopStrings(request.stop + ([usual] if isinstance(usual, str) else list(usual)))
