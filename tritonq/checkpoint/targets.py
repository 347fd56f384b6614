"""Match modules against the `targets` and `ignore` lists of a compressed-tensors config, at a bounded cost."""

import math
import re
import time
from collections.abc import Sequence

import regex
from torch import nn

from tritonq.core.errors import CheckpointError

#: The time limit for all modules together. One match usually takes microseconds.
MOST_SECONDS = 5.0

#: The longest pattern, with counted repeats such as `a{3}` written out, which is how `regex` compiles it.
_MOST_CHARACTERS = 100_000


class Matcher:
    def __init__(self) -> None:
        self._seconds_left = MOST_SECONDS
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def __call__(self, patterns: Sequence[str], names: Sequence[str], module: nn.Module) -> int:
        """How well `module` matches: 3 by one of its `names`, 2 by a regular expression, 1 by class, else 0."""
        deadline = time.thread_time() + self._seconds_left
        try:
            expressions = (pattern[3:] for pattern in patterns if pattern.startswith("re:"))
            by_expression = any(self._match(expression, name, deadline) for expression in expressions for name in names)
        except TimeoutError as error:
            raise CheckpointError(f"its config has patterns that take over {MOST_SECONDS:g} s to match") from error
        classes, listed = {kind.__name__ for kind in type(module).__mro__}, set(patterns)
        self._seconds_left = deadline - time.thread_time()
        return 3 if listed & set(names) else 2 if by_expression else int(bool(listed & classes))

    def _match(self, pattern: str, name: str, deadline: float) -> bool:
        if pattern not in self._compiled:
            self._compiled[pattern] = _compile(pattern)
        if (left := deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return self._compiled[pattern].match(name, timeout=left) is not None


def _compile(pattern: str) -> "regex.Pattern[str]":
    counts = re.findall(r"\{\s*(\d+)", pattern[:_MOST_CHARACTERS])
    if len(pattern) * math.prod(max(float(count), 1) for count in counts) > _MOST_CHARACTERS:
        raise CheckpointError(f"its config has a pattern of over {_MOST_CHARACTERS} characters, counting its repeats")
    try:
        re.compile(pattern)  # the format takes only what `re` does, so no pattern is recursive
        return regex.compile(pattern)
    except (re.error, regex.error) as error:
        raise CheckpointError(f"its config has a bad pattern: {error}") from error
