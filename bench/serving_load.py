"""Hold many clients on the server, half of whom hang up, and print its memory after each round."""

import argparse
import sys
from collections.abc import Sequence

import psutil

import tritonq
from bench import clients
from bench.serving import PROSE, client_process, serving
from tritonq.cli import arguments, loading


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments.add_placement_arguments(parser)
    parser.add_argument("--model", default=arguments.DEFAULT_MODEL)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=4, help="of each client in a round")
    parser.add_argument("--cache-tokens", type=int, default=4096, help="by default, too few for all the clients")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args(argv)
    model = tritonq.convert(loading.load_model(args.model, *arguments.placement(args)), embeddings=True)
    words = PROSE.read_text(encoding="utf-8").split()
    with client_process() as process, serving(model, loading.load_tokenizer(args.model), args.cache_tokens) as url:
        for seed in range(args.rounds):
            ends = process.submit(clients.crowd, url, words, args.clients, args.requests, seed).result()
            counts = ", ".join(f"{count} {end}" for end, count in sorted(ends.items()))
            print(f"round {seed + 1}: {psutil.Process().memory_info().rss / 1e6:.1f} MB; {counts}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
