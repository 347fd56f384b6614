"""Check how deeply JSON is nested before parsing it. The parser recurses, and can crash a process on a deep text."""

import itertools
import json
import re


def is_too_deep(text: str | bytes, limit: int) -> bool:
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text), "replace")
    outside_strings = "".join(re.sub(r"\\.", "", text).split('"')[::2])
    steps = (1 if bracket in "[{" else -1 for bracket in re.sub(r"[^][{}]+", "", outside_strings))
    return any(depth > limit for depth in itertools.accumulate(steps))
