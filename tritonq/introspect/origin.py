"""Where a model from transformers was loaded from, and that place's files.

A config names the repository or folder, but not the revision, the subfolder or the cache. So `from_pretrained` is
wrapped to note those on the model. It passes its arguments and its result on unchanged.
"""

import functools
import glob
import json
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from tritonq.core.errors import CheckpointError

#: If a repository has one of these, a tokenizer or a processor is not whole without it.
_ESSENTIAL = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "preprocessor_config.json")
TOKENIZER_FILES = (
    *_ESSENTIAL,
    *("*processor_config.json", "tokenizer.model*", "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.spm"),
    *("*piece*.model", "*.tiktoken", "added_tokens.json", "special_tokens_map.json", "chat_template.json"),
    "additional_chat_templates/*.jinja",
)

#: The files to download for a tokenizer.
TOKENIZER_PATTERNS = (*TOKENIZER_FILES, "tokenizer*", "vocab*", "*.model", "*.json", "*.jinja", "*.txt", "*.codes")

_ATTRIBUTE = "_tritonq_origin"


class Origin(NamedTuple):
    name: str  # on the hub, or of a folder
    revision: str | None = None
    subfolder: str = ""
    cache_dir: str | None = None
    checksums: dict[str, int] | None = None  # of a folder's tokenizer files when the model was loaded


#: The origin of the model that this thread is loading. `TritonqConfig` needs it before `from_pretrained` returns.
_loading: ContextVar[Origin | None] = ContextVar("origin", default=None)


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not Path(name).exists()


def fetch(origin: Origin, patterns: Sequence[str], needed: Sequence[str]) -> Path:
    """The model's folder, into which the files that match have been fetched if it is in the hub's cache.

    If the hub cannot give them, the cache will do, unless it lacks one of the repository's files that is `needed`.
    """
    if Path(origin.name).is_dir():
        return Path(origin.name, origin.subfolder)
    if not is_hub_name(origin.name):
        raise CheckpointError(f"there is no folder {origin.name}")

    def download(wanted: Sequence[str], **options: Any) -> Path:
        from huggingface_hub import snapshot_download

        wanted = [Path(glob.escape(origin.subfolder), pattern).as_posix() for pattern in wanted]
        options |= {"revision": origin.revision, "cache_dir": origin.cache_dir, "allow_patterns": wanted}
        return Path(snapshot_download(origin.name, **options), origin.subfolder)

    try:
        return download(patterns)
    except Exception as error:  # the hub and its HTTP client have error types of their own
        with suppress(Exception):
            return download(needed, local_files_only=True)
        cause = " ".join(str(error).split()) or type(error).__name__  # the first line is only the HTTP status
        raise CheckpointError(f"{origin.name} is no folder, and cannot be had from the hub: {cause}") from error


def tokenizer_files(folder: Path) -> dict[str, int]:
    """The checksum of each tokenizer file in `folder`, by its name."""
    paths = sorted({path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()})
    return {path.relative_to(folder).as_posix(): file_checksum(path) for path in paths}


def file_checksum(path: Path) -> int:
    with path.open("rb") as file:
        chunks = iter(functools.partial(file.read, 1 << 20), b"")
        return functools.reduce(lambda checksum, chunk: zlib.crc32(chunk, checksum), chunks, 0)


def tokenizer_folder(origin: Origin) -> Path:
    """The folder with the model's tokenizer. Only a plain local folder may turn out to have none."""
    folder = fetch(origin, TOKENIZER_PATTERNS, _ESSENTIAL)
    checksums = tokenizer_files(folder)
    if origin.checksums and checksums != origin.checksums:
        raise CheckpointError(f"the tokenizer in {folder} has changed since the model was loaded from there")
    if not checksums and (origin.subfolder or is_hub_name(origin.name)):
        raise CheckpointError(f"found no tokenizer's files for {Path(origin.name, origin.subfolder).as_posix()}")
    return folder


def record(model: Any, origin: Origin) -> None:
    """Note the origin on the model and its parts, as plain data, so that a float model unpickles without tritonq."""
    for part in (part for part in model.modules() if hasattr(part, "name_or_path")):
        vars(part)[_ATTRIBUTE] = (str(model.config.name_or_path), tuple(origin))


def pinned(origin: Origin) -> Origin:
    """Pin a folder to its full path and its tokenizer's checksums, and a branch to its cached commit."""
    if Path(origin.name).is_dir():
        checksums = tokenizer_files(Path(origin.name, origin.subfolder))
        return Origin(str(Path(origin.name).absolute()), None, origin.subfolder, None, checksums)
    from huggingface_hub import try_to_load_from_cache

    name = Path(origin.subfolder, "config.json")
    cached = try_to_load_from_cache(origin.name, name.as_posix(), origin.cache_dir, origin.revision)
    return origin._replace(revision=Path(cached).parts[-len(name.parts) - 1]) if isinstance(cached, str) else origin


def follow_save(model: Any, folder: Path) -> None:
    """Update the origin of a model that has been saved over the folder that it came from."""
    _, recorded = getattr(model, _ATTRIBUTE, (None, None))
    if recorded is not None and Path((known := Origin(*recorded)).name, known.subfolder).resolve() == folder.resolve():
        record(model, pinned(known))


def watch(model_class: Any) -> None:
    """Have the `from_pretrained` of transformers' base class record each model's origin."""
    original = model_class.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, *args: Any, **options: Any) -> Any:
        name = str(args[0] if args else options.get("pretrained_model_name_or_path"))
        revision, subfolder, cache_dir = (str(options.get(key) or "") for key in ("revision", "subfolder", "cache_dir"))
        token = _loading.set(origin := Origin(name, revision or None, subfolder, cache_dir or None))
        try:
            result = original(cls, *args, **options)
        finally:
            _loading.reset(token)
        model = result[0] if isinstance(result, tuple) else result
        with suppress(OSError, ValueError):  # a model that has loaded is returned, whatever else its folder holds
            if name == model.config.name_or_path:  # or the options were an adapter's, and not its base model's
                record(model, pinned(origin))
        return result

    model_class.from_pretrained = classmethod(from_pretrained)


def origin_of(model: Any) -> Origin | None:
    """Where the model came from, or None if it does not say. Raises if its name could mean several models."""
    name = str(getattr(model.config, "name_or_path", "") or "")
    recorded_name, recorded = getattr(model, _ATTRIBUTE, (None, None))
    if recorded is not None and name in ("", recorded_name):
        return Origin(*recorded)
    if (loading := _loading.get()) is not None and loading.name == name:
        return loading
    return _search(model, name) if name else None


def _search(model: Any, name: str) -> Origin:
    """Find the origin of a model that was built from a config, or loaded before tritonq was imported."""
    if is_remote := is_hub_name(name):
        from huggingface_hub import constants

        snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        roots = list(snapshots.glob(getattr(model.config, "_commit_hash", None) or "*"))
    elif not (roots := [Path(name)])[0].is_dir():
        raise CheckpointError(f"there is no folder {name}")
    paths = [(root, path) for root in roots for depth in range(3) for path in root.glob("*/" * depth + "config.json")]
    places = [(root, path.parent) for root, path in paths if _model_type(path) == model.config.model_type]
    if not places and not is_remote:
        return Origin(name)
    tokenizers = [tokenizer_files(folder) for _, folder in places]
    if not places or not all(files and files == tokenizers[0] for files in tokenizers[1:]):
        raise CheckpointError(f"the model does not say which revision or subfolder of {name} it is from")
    root, folder = places[0]
    return Origin(name, root.name if is_remote else None, "/".join(folder.relative_to(root).parts))


def _model_type(config: Path) -> Any:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return json.loads(config.read_bytes()).get("model_type")
