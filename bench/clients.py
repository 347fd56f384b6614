"""Clients of a server. They run in a process of their own, so that they do not hold the server's interpreter lock."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import openai

MODEL = "model"


class Timed(NamedTuple):
    text: str
    first: float  # the seconds from the request to its first token
    last: float


def _client(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0)


def _chat(turns: list[str]) -> Any:
    return [{"role": "assistant" if i % 2 else "user", "content": turn} for i, turn in enumerate(turns)]


def ask(url: str, chats: list[list[str]], tokens: int) -> list[Timed]:
    """Stream a greedy answer to each chat, all at once."""

    def one(turns: list[str]) -> Timed:
        options: Any = {"max_tokens": tokens, "temperature": 0, "stream": True}
        chunks = create(model=MODEL, messages=_chat(turns), **options)
        _, *arrivals = ((chunk.choices[0].delta.content or "", time.perf_counter() - start) for chunk in chunks)
        return Timed("".join(text for text, _ in arrivals), arrivals[0][1], arrivals[-1][1])

    with _client(url) as client, ThreadPoolExecutor(len(chats)) as pool:
        create: Any = client.chat.completions.create
        start = time.perf_counter()
        return list(pool.map(one, chats))


def crowd(url: str, words: list[str], clients: int, requests: int, seed: int) -> Counter[str]:
    """Each client sends some requests, and hangs up on half of them. It counts how they end."""

    def one(number: int) -> str:
        draw = random.Random(f"{seed} {number}")
        chat = _chat([" ".join(draw.choices(words, k=draw.randint(1, 200)))])
        options: Any = {"model": MODEL, "messages": chat, "temperature": 1, "frequency_penalty": 0.5}
        if number % 2:
            client.chat.completions.create(max_tokens=draw.randint(1, 32), **options)
            return "answered"
        if number % 4:
            with client.chat.completions.create(stream=True, **options) as chunks:
                list(zip(range(draw.randint(0, 8)), chunks, strict=False))
            return "left a stream"
        try:
            client.chat.completions.create(timeout=draw.uniform(0.01, 0.2), **options)
        except openai.APITimeoutError:
            return "left while waiting"
        return "answered"

    with _client(url) as client, ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(one, range(clients * requests)))
