"""Silence the warnings of one thread. `warnings.catch_warnings` swaps the filters of the whole process."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def no_warnings() -> Iterator[None]:
    thread = threading.current_thread()

    class InThisThread(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return threading.current_thread() is thread

    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", None, InThisThread("Silenced", (Warning,), {}), None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):  # somebody has reset the filters
            filters.remove(entry)
