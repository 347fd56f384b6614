"""Write the files beside the weights, without overwriting a tokenizer or a README of the user's."""

import functools
import zlib
from contextlib import suppress
from pathlib import Path

from torch import nn

from tritonq.checkpoint import card, companions, files
from tritonq.checkpoint.draft import Draft
from tritonq.core.errors import CheckpointError

#: The checksum of each such file that `save` has written. A file is ours while it still matches.
LIST = "tritonq.extras.json"


def write(model: nn.Module, draft: Draft, format: str, has_config: bool) -> list[Path]:
    """Returns the files that an earlier `save` wrote for its model, and that are to go."""
    core, ours = companions.core_of(model), _ours_in(draft.folder)
    is_complete = has_config and companions.write(model, draft.path)
    card.write(core, draft.path, format, has_config)
    # The steps of one of sentence-transformers' models are the model itself, so they replace what is there.
    for name in draft.names() if core is model else [card.NAME]:
        if name not in ours and (draft.folder / name).exists():
            (draft.path / name).unlink()
    new = {name: zlib.crc32((draft.path / name).read_bytes()) for name in draft.names()}
    draft.write_json(LIST, new if is_complete else ours | new)
    return [draft.folder / name for name in ours] if is_complete else []


def _ours_in(folder: Path) -> dict[str, int]:
    found = {}
    with suppress(CheckpointError):
        for name, checksum in files.read_json(folder / LIST).items():
            path = functools.reduce(files.inside, name.split("/"), folder)
            if path.is_file() and zlib.crc32(path.read_bytes()) == checksum:
                found[name] = checksum
    return found
