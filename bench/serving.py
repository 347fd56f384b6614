"""`tritonq serve` beside `transformers serve` of the float model, with the same batching, through OpenAI's client."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import openai

from bench import results
from tritonq.cli.arguments import placement
from tritonq.cli.serve import engine_environment, engine_options
from tritonq.core.config import dtype_name

_TOPICS = ("rivers", "bread", "chess", "volcanoes", "printing", "bees", "glass", "railways")
_LOADING_SECONDS = 1800


@contextmanager
def _server(command: list[str], environment: dict[str, str]) -> Iterator[tuple[openai.OpenAI, Callable[[], None]]]:
    """A client, and a function that waits until the server answers it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def wait() -> None:
        for _ in range(_LOADING_SECONDS):
            try:
                client.models.list()
                return
            except openai.APIConnectionError:
                if process.poll() is not None:
                    break
                time.sleep(1)
        log.seek(0)
        raise RuntimeError(f"{' '.join(command)} did not start:\n{log.read()}")

    with (
        client,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as process,
    ):
        try:
            yield client, wait
        finally:
            process.terminate()


def _round(client: openai.OpenAI, model: str, users: int, tokens: int) -> tuple[float, float]:
    """All users ask at once. Their new tokens per second, and the median seconds to the first token."""

    def ask(user: int) -> tuple[int, float]:
        chat: Any = [{"role": "user", "content": f"Write a long essay on the history of {_TOPICS[user % 8]}."}]
        options: Any = {"max_tokens": tokens, "temperature": 0, "stream_options": {"include_usage": True}}
        count, arrivals = 0, []
        for chunk in client.chat.completions.create(model=model, messages=chat, stream=True, **options):
            if chunk.choices and chunk.choices[0].delta.content:
                arrivals.append(time.perf_counter() - start)
            count = chunk.usage.completion_tokens if chunk.usage else count
        if count != tokens:
            raise RuntimeError(f"an answer ended after {count} of {tokens} tokens, so the rates would not compare")
        return count, arrivals[0]

    with ThreadPoolExecutor(users) as pool:
        start = time.perf_counter()
        counts, waits = zip(*pool.map(ask, range(users)), strict=True)
        return sum(counts) / (time.perf_counter() - start), statistics.median(waits)


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--floats", nargs="+", default=["float32", "bfloat16"], help="a float server for each dtype")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--cache-tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    batching = engine_options(device, None, args.cache_tokens)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in batching.items() if name.startswith("cb_")]
    shared = ["serve", args.model, "--device", str(device), "--dtype"]
    commands = {"tritonq": ["tritonq", *shared, dtype_name(dtype), "--cache-tokens", str(args.cache_tokens)]}
    for name in args.floats:
        commands[name] = ["transformers.cli.transformers", *shared, name, "--continuous-batching", *flags]

    measured: dict[tuple[int, str], list[tuple[float, float]]] = {}
    with ExitStack() as stack:
        environment = engine_environment(device)
        servers = {rival: stack.enter_context(_server(own, environment)) for rival, own in commands.items()}
        for client, wait in servers.values():
            wait()
            _round(client, args.model, max(args.users), 2)
        for users in args.users * args.rounds:
            for rival, (client, _) in servers.items():
                measured.setdefault((users, rival), []).append(_round(client, args.model, users, args.tokens))
    rows = []
    for (users, rival), rounds in measured.items():
        rates, waits = zip(*rounds, strict=True)
        row = {"model": args.model, "users": users, "new_tokens": args.tokens, "rival": rival}
        row |= {"tokens_per_second": statistics.median(rates), "lowest": min(rates), "highest": max(rates)}
        rows.append(row | {"first_token_ms": 1e3 * statistics.median(waits)})
    print(results.save("serving", rows, args, device, dtype)[list(rows[0])].round(1).to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
