"""The `quantization_config` of transformers and diffusers: the options of `convert`, or a checkpoint's header."""

import enum
import inspect
import json
from collections.abc import Iterator
from typing import Any

from tritonq.checkpoint.header import FORMAT
from tritonq.conversion.convert import convert
from tritonq.core.errors import InputError

#: The options that say where the conversion runs. The others are those of `convert`.
_PLACES = ("device", "temp_dir")


class Method(enum.StrEnum):
    """The name of the quantization method. It is an enum because diffusers reads its `value`."""

    TRITONQ = FORMAT


class LoadOptions:
    """Each library's config class is this with the library's own base. diffusers wants both to have one signature."""

    def __init__(self, **options: Any) -> None:
        if "version" not in options:  # which a header has
            known = [*inspect.signature(convert).parameters, *_PLACES][1:]
            if unknown := [name for name in options if name not in (*known, "quant_method")]:
                raise InputError(f"TritonqConfig has no option {unknown[0]!r}; it takes {', '.join(known)}")
        # The libraries copy their configs, which an iterator does not allow.
        lists = {name: list(value) for name, value in options.items() if isinstance(value, Iterator)}
        vars(self).update(options | lists, quant_method=Method.TRITONQ)

    def to_dict(self) -> dict[str, Any]:
        """The options, without the data and the tokenizer, which JSON cannot hold."""
        data = ("calibration", "example_inputs", "tokenizer")
        settings = {name: value for name, value in vars(self).items() if name not in data or isinstance(value, str)}
        settings = {name: value for name, value in settings.items() if name not in _PLACES}
        return json.loads(json.dumps(settings, default=list))

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()
