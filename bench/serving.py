"""The server with an int8 model, beside `generate` and beside the same server with the float model."""

import gc
import logging
import multiprocessing
import os
import socket
import statistics
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest import mock

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import tritonq
from bench import clients, results
from tritonq.benchmark.generation import timed_generate
from tritonq.cli import loading
from tritonq.cli.arguments import placement
from tritonq.plugins.server import app, engines, guards
from tritonq.plugins.server.service import Service

PROSE = Path(__file__).parent / "texts" / "prose.txt"
_TOPICS = ("rivers", "bread", "chess", "volcanoes", "printing", "bees", "glass", "railways")
_QUESTIONS = [f"Write a long essay on the history of {topic}." for topic in _TOPICS]


@contextmanager
def serving(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, cache_tokens: int) -> Iterator[str]:
    """Serve the model from a thread, on loopback, and give the URL."""
    with (
        closing(engines.Batching(model, cache_tokens=cache_tokens)) as engine,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = app.server(Service(clients.MODEL, model, tokenizer, engine), guards.Access())
        logging.getLogger("uvicorn.access").setLevel(logging.WARNING)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


def client_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _usual_floats(device: torch.device) -> list[str]:
    """Without instructions for it, bf16 is far slower than fp32."""
    has_bf16 = device.type != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16")
    return ["float32", "bfloat16"] if has_bf16 else ["float32"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--floats", nargs="+", help="a server for each dtype (default: float32, and a fast bfloat16)")
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--prompt-tokens", type=int, default=1500, help="in the turn before a follow-up")
    parser.add_argument("--cache-tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    (device, dtype), tokenizer = placement(args), loading.load_tokenizer(args.model)
    models = {"tritonq": tritonq.convert(loading.load_model(args.model, device, dtype), embeddings=True)}
    for name in args.floats or _usual_floats(device):
        models[name] = loading.load_model(args.model, device, getattr(torch, name))
    for model in models.values():
        model.generation_config.eos_token_id = None  # so that every answer has the same length

    chats = [[_QUESTIONS[user % len(_QUESTIONS)]] for user in range(args.users)]
    question = [{"role": "user", "content": _QUESTIONS[0]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").input_ids
    prose = tokenizer(PROSE.read_text(encoding="utf-8"), add_special_tokens=False).input_ids
    one_user, users = "One user's decoding, tokens per second", f"{args.users} users, tokens per second"
    follow_up = f"A follow-up to {args.prompt_tokens:,} tokens, ms to the first token"
    measured: dict[tuple[str, str], list[float]] = defaultdict(list)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, engines.environment(device)))
        process = stack.enter_context(client_process())
        urls = {
            name: stack.enter_context(serving(model, tokenizer, args.cache_tokens)) for name, model in models.items()
        }

        def ask(name: str, chats: list[list[str]], tokens: int = args.tokens) -> list[clients.Timed]:
            return process.submit(clients.ask, urls[name], chats, tokens).result()

        for name in urls:
            ask(name, chats[:2], 2)
        timed_generate(models["tritonq"], prompt, 2)
        gc.freeze()  # as `tritonq serve` does
        stack.callback(gc.unfreeze)
        for turn in range(args.rounds):
            for _ in range(3):  # these are short, and their ratio is near 1
                (alone,) = ask("tritonq", chats[:1])
                measured[one_user, "tritonq"].append((args.tokens - 1) / (alone.last - alone.first))
                times = timed_generate(models["tritonq"], prompt, args.tokens).times
                measured[one_user, "generate"].append((args.tokens - 1) / (times[-1] - times[1]))
            for name in urls:
                measured[users, name].append(args.users * args.tokens / max(own.last for own in ask(name, chats)))
            # Each round's text starts at another token, so that none of it is in the cache.
            text = tokenizer.decode([prose[(turn + i) % len(prose)] for i in range(args.prompt_tokens)])
            (first,) = ask("tritonq", [[text]])
            (second,) = ask("tritonq", [[text, first.text, "Now say that in one short sentence."]], 1)
            measured[follow_up, "tritonq"].append(1e3 * second.first)
            measured[follow_up, "the first turn"].append(1e3 * first.first)

    rows = [
        {"model": args.model, "measure": measure, "rival": rival, "median": statistics.median(values)}
        | {"lowest": min(values), "highest": max(values)}
        for (measure, rival), values in measured.items()
    ]
    print(results.save("serving", rows, args, device, dtype)[list(rows[0])].round(1).to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
