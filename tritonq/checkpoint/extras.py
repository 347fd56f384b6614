"""The steps of a save that all formats share: writing the companion files, and the commit."""

import json
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from tritonq.checkpoint import card, commit, companions, files, ownership
from tritonq.checkpoint.draft import Draft
from tritonq.checkpoint.tokenizer import keep_user_tokenizer
from tritonq.core.errors import TritonqWarning
from tritonq.introspect import libraries, origin

#: The key in `ownership.EXTRAS` for the saved model's `_vocabulary_id`. No file has this name.
_VOCABULARY = ":vocabulary"


@contextmanager
def saving(model: nn.Module, folder: Path, format: str, tokenizer: object, reserved: Sequence[str]) -> Iterator[Draft]:
    """The block writes the weights and configs into the draft, which then replaces the folder's checkpoint.

    `reserved` are the names of the files that readers would take for this checkpoint's.
    """
    ownership.check_early(folder, reserved)
    with commit.drafting(folder) as draft:
        ours = ownership.files_in(folder)
        ownership.check_free(folder, reserved, ours)
        ours, fault = _write(model, draft, format, tokenizer, ours, files.CONFIG in reserved)
        yield draft
        ownership.check_draft(draft, ours)
        commit.commit(draft, ours)
    origin.follow_save(companions.core_of(model), folder)
    if fault and not origin.tokenizer_files(folder):
        message = f"no tokenizer or processor is saved with the model, so pass yours as `tokenizer`: {fault}"
        warnings.warn(message, TritonqWarning, stacklevel=5)


def _write(
    model: nn.Module, draft: Draft, format: str, tokenizer: object, ours: set[str], has_config: bool
) -> tuple[set[str], str | None]:
    """Returns the folder's files to replace, and why the model may have to go without a tokenizer."""
    core, folder = companions.core_of(model), draft.folder
    fault = companions.write(model if has_config else core, draft.path, tokenizer)
    card.write(core, draft.path, format, has_config)
    vocabulary = _vocabulary_id(core, draft)
    if tokenizer is not None or libraries.is_transformers_model(core):
        is_for_model = not ours or ownership.recorded_in(folder).get(_VOCABULARY) == vocabulary
        ours = keep_user_tokenizer(draft, ours, may_differ=tokenizer is None and is_for_model)
    if fault is None and not ours.isdisjoint(origin.tokenizer_files(folder)):
        fault = "the model has none, and the one in the folder was the earlier model's"
    for path in [path for pattern in (card.NAME, *companions.LICENCES) for path in draft.path.glob(pattern)]:
        if path.name not in ours and (folder / path.name).exists():
            path.unlink()
    names = [name for name in draft.names() if name in ours or not (folder / name).exists()]
    checksums = {name: origin.file_checksum(draft.path / name) for name in names}
    draft.write_json(ownership.EXTRAS, checksums | {_VOCABULARY: vocabulary})
    return ours, fault


def _vocabulary_id(model: nn.Module, draft: Draft) -> int:
    """A checksum of the tokenizer's files or, if there are none, of the first weight (the embeddings)."""
    if checksums := origin.tokenizer_files(draft.path):
        return zlib.crc32(json.dumps(checksums).encode())
    return files.checksum(next(iter(model.state_dict().values()))) if libraries.is_transformers_model(model) else 0
