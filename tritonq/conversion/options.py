"""The options of `convert`, checked. Its docstring says what each means."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from typing import Any

from tritonq.core.config import FORMATS
from tritonq.core.errors import InputError


@dataclasses.dataclass(frozen=True)
class Options:
    calibration: Any
    activations: str
    alpha: float | str
    rotate: bool
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    min_sqnr: float | None
    fuse: bool
    example_inputs: Any
    format: str
    smooth: bool
    embeddings: bool
    tokenizer: Any
    text_fields: str | Iterable[str] | None
    kv_cache: str | None
    field_names: list[str] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()
        object.__setattr__(self, "field_names", _field_names(self.text_fields))

    @property
    def static(self) -> bool:
        return self.activations == "static"

    @property
    def strength(self) -> float | None:
        """SmoothQuant's alpha, or None for "auto"."""
        return None if isinstance(self.alpha, str) else float(self.alpha)

    @property
    def rotates(self) -> bool:
        return self.rotate and self.format != "compressed-tensors"

    @property
    def for_compressed_tensors(self) -> bool:
        """If so, every multiplier must be able to move into the module before it."""
        return self.format != "tritonq"

    def _check_values(self) -> None:
        for name in ("rotate", "fuse", "smooth", "embeddings"):
            if not isinstance(flag := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {flag!r}")
        if not _is_among(self.activations, "dynamic", "static"):
            raise InputError(f"activations must be 'dynamic' or 'static', not {self.activations!r}")
        if not (_is_among(self.alpha, "auto") or _is_number(self.alpha, 0, 1)):
            raise InputError(f"alpha must be 'auto' or a number from 0 to 1, not {self.alpha!r}")
        if not (self.min_sqnr is None or _is_number(self.min_sqnr, -math.inf, math.inf)):
            raise InputError(f"min_sqnr must be a number of decibels, not {self.min_sqnr!r}")
        if not _is_among(self.format, *FORMATS):
            raise InputError(f"format must be one of {', '.join(map(repr, FORMATS))}, not {self.format!r}")
        if not (self.kv_cache is None or _is_among(self.kv_cache, "int8")):
            raise InputError(f"kv_cache must be 'int8' or None, not {self.kv_cache!r}")

    def _check_combinations(self) -> None:
        need_data = {
            "activations='static'": self.static,
            "min_sqnr": self.min_sqnr is not None,
            "text_fields": self.text_fields is not None,
        }
        for option, is_given in need_data.items():
            if is_given and self.calibration is None:
                raise InputError(f"{option} needs `calibration`")
        if self.for_compressed_tensors and self.embeddings:
            raise InputError(f"{self.format} cannot hold int8 embedding tables; leave `embeddings` out")
        if self.kv_cache is not None and (self.for_compressed_tensors or not self.fuse):
            other = f"format={self.format!r}" if self.fuse else "fuse=False"
            raise InputError(f"kv_cache='int8' cannot go with {other}")


def _is_among(value: object, *choices: str) -> bool:
    return isinstance(value, str) and value in choices


def _is_number(value: object, least: float, most: float) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and least <= float(value) <= most


def _field_names(fields: str | Iterable[str] | None) -> list[str]:
    if fields is None:
        return []
    names = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"text_fields must be a name or a list of names, not {fields!r}")
    return names
