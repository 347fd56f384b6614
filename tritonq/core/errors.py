"""The errors and the warning that tritonq raises."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class TritonqError(Exception):
    """Base of every tritonq error. Each one is also the built-in error that fits it."""


class InputError(TritonqError, ValueError):
    """An option, tensor, model or data set cannot be used as given."""


class BackendError(TritonqError, RuntimeError):
    """The back end that was asked for cannot run here."""


class TableError(TritonqError, RuntimeError):
    """A tuning table cannot be read or written."""


class CheckpointError(TritonqError, ValueError):
    """A checkpoint cannot be read or written, or does not fit the model."""


class TritonqWarning(UserWarning):
    """The work was done, but with less int8 or less speed than the caller may expect."""


def first_line(error: Exception) -> str:
    """The first line of another library's error, to quote in one of ours. If it ends in a colon, all the lines."""
    first, *rest = (str(error).strip() or type(error).__name__).splitlines()
    return " ".join([first, *rest]) if first.rstrip().endswith(":") else first


@contextmanager
def reraised(kind: type[TritonqError], start: str) -> Iterator[None]:
    """Turn any error of a model or a library into `kind`, whose message is `start` and then the cause."""
    try:
        yield
    except (kind, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise kind(f"{start}: {first_line(error)}") from error
