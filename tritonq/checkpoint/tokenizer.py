"""Load a tokenizer or processor to save with a model, and decide what becomes of one that is in the folder."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tritonq.checkpoint import files
from tritonq.checkpoint.draft import Draft
from tritonq.core.errors import CheckpointError, InputError, reraised
from tritonq.introspect import origin, tokens

#: Keys of its JSON files that tell how it was loaded or last called.
_INCIDENTAL = ("is_local", "local_files_only", "truncation", "padding")


def load(folder: Path, trust_remote_code: bool = False) -> Any:
    """The folder's tokenizer or processor, or None if it has none."""
    if not origin.tokenizer_files(folder):
        return None
    with reraised(CheckpointError, f"cannot load the tokenizer in {folder}"):
        import transformers

        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if tokens.is_blank(getattr(processor, "tokenizer", processor)):
        raise CheckpointError(f"the tokenizer in {folder} lacks its vocabulary")
    return processor


def given(tokenizer: Any) -> Any:
    """`save`'s argument as an object, or None."""
    if isinstance(tokenizer, str | os.PathLike):
        if (loaded := load(origin.tokenizer_folder(origin.Origin(os.fspath(tokenizer))))) is None:
            raise InputError(f"{tokenizer} has no tokenizer's files")
        return loaded
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise InputError(f"tokenizer must be a tokenizer, a processor or a name, not {type(tokenizer).__name__}")
    return tokenizer


def keep_user_tokenizer(draft: Draft, ours: Collection[str], may_differ: bool) -> set[str]:
    """Keep a tokenizer that the user saved in the folder whole, and return the files to replace.

    Unless `may_differ`, it has to be the draft's: it can neither be replaced nor be left beside another model.
    """
    present, drafted = origin.tokenizer_files(draft.folder), origin.tokenizer_files(draft.path)
    theirs = [name for name in present if name not in ours]
    if _same(draft.folder, draft.path, theirs):  # they match this model's, so they join the checkpoint
        for name in theirs:
            shutil.copyfile(draft.folder / name, draft.path / name)
        return {*ours, *theirs}
    if not (may_differ or _loads_as_drafted(draft)):
        raise CheckpointError(
            f"{draft.folder} holds a tokenizer that tritonq did not write ({', '.join(theirs)}), and that is not known "
            "to be this model's; delete it, choose another folder, or pass the same one as `tokenizer`"
        )
    is_whole = "tokenizer_config.json" in present
    for name in drafted:
        if name in present or (is_whole and not name.endswith("processor_config.json")):
            (draft.path / name).unlink()
    return set(ours) - set(present)


def _loads_as_drafted(draft: Draft) -> bool:
    """Whether the folder's tokenizer equals the draft's when saved again. Its files can take several forms."""
    with suppress(CheckpointError), tempfile.TemporaryDirectory(dir=draft.path) as scratch:
        load(draft.folder).save_pretrained(scratch)
        names = origin.tokenizer_files(Path(scratch)) | origin.tokenizer_files(draft.path)
        return _same(Path(scratch), draft.path, names)
    return False


def _same(one: Path, other: Path, names: Iterable[str]) -> bool:
    def content(path: Path) -> bytes | dict[str, Any]:
        if path.suffix != ".json":
            return path.read_bytes()
        return {key: value for key, value in files.read_json(path).items() if key not in _INCIDENTAL}

    with suppress(OSError, CheckpointError):
        return all(content(one / name) == content(other / name) for name in names)
    return False
