"""The records at the start of a file of text, JSON, CSV or Parquet, or of a saved data set."""

import gzip
import importlib.util
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tritonq.core.errors import InputError, first_line

if TYPE_CHECKING:
    import pyarrow.parquet


#: The characters in one record of JSON or CSV, and the average bytes in a row of Parquet.
LONGEST_RECORD = 1 << 24

#: This much of a Parquet file or a saved data set is read. Each cell counts for more, as even an empty one takes time.
_TABLE_BYTES = 1 << 30
_CELL_BYTES = 1 << 10

#: pyarrow unpacks a whole page to give one row, so a large row group may be at most this many times its file's size.
_PARQUET_RATIO = 1000

_FORMATS = "plain text, JSON, JSON lines, CSV, TSV and Parquet, gzipped or not"

#: Files that were joined have a byte order mark at each joint.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")

#: Each record comes with a name for its errors.
Records = Iterator[tuple[str, Any]]


def read_records(path: Path, characters: int, encoding: str | None = None) -> Records:
    """Plain text is one record of up to `characters`. JSON and CSV give at least the records that start in as many."""
    characters_of_records = max(characters, LONGEST_RECORD)
    if path.is_dir():
        return _saved_rows(path)
    if _suffix(path) == ".parquet":
        return _parquet_rows(path)
    if _suffix(path) in (".json", ".jsonl", ".ndjson"):
        return _json_values(path, characters_of_records, encoding)
    if _suffix(path) in (".csv", ".tsv"):
        return _csv_rows(path, characters_of_records, encoding)
    return iter([(os.fspath(path), read_text(path, characters, encoding))])


def has_schema(path: Path) -> bool:
    """Whether every record has the fields and the types of the first."""
    return path.is_dir() or _suffix(path) == ".parquet"


def read_text(path: Path, characters: int, encoding: str | None = None) -> str:
    return _decoded(path, characters, encoding).rstrip()


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"to read {path}, run `pip install {str(error.name).partition('.')[0]}`") from error
    except Exception as error:  # gzip, zlib, pyarrow and datasets have error types of their own
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a file that may be gzipped. Its first bytes decide, since browsers unpack downloads and keep the name."""
    with _reading(path), path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def _decoded(path: Path, characters: int, encoding: str | None) -> str:
    """The first `characters` of the file, with every kind of line end turned into a newline."""
    with _opened(path) as file:
        encoding = encoding or json.detect_encoding(file.peek(4)[:4])
        try:
            text = io.TextIOWrapper(file, encoding).read(characters + 1).removeprefix("\ufeff")[:characters]
        except LookupError as error:
            raise InputError(f"{encoding!r} is not a text encoding") from error
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {encoding} text; name its encoding with --encoding, or save it as UTF-8. "
                f"The formats are {_FORMATS}, and the end of a file's name says which it has"
            ) from error
    if "\0" in text:
        raise InputError(f"{path} is not {encoding} text: it has NUL characters. The formats are {_FORMATS}")
    return text


def _malformed(label: str, kind: str, cause: str, is_cut: bool) -> InputError:
    too_long = f", or has over {LONGEST_RECORD:,} characters" if is_cut else ""
    return InputError(f"{label} is not {kind}{too_long}: {cause}")


def _json_values(path: Path, characters: int, encoding: str | None) -> Records:
    """One value, or many in a row, as in JSON lines."""
    text, decoder = _decoded(path, characters + LONGEST_RECORD, encoding), json.JSONDecoder()
    is_cut = len(text) == characters + LONGEST_RECORD
    line, previous, end = 1, 0, 0
    while (start := _BETWEEN_VALUES.match(text, end).end()) < min(len(text), characters):  # type: ignore[union-attr]
        line, previous = line + text.count("\n", previous, start), start
        label = f"line {line} of {path}"
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError as error:
            raise InputError(f"{label} is nested too deeply") from error
        except ValueError as error:
            if not (is_cut and end == 0 and text[start] == "["):
                raise _malformed(label, "one whole JSON value", str(error), is_cut) from error
            end = start + 1  # the file is one array that is too long to read whole, so its items are taken one by one
        else:
            yield label, value


def _csv_rows(path: Path, characters: int, encoding: str | None) -> Records:
    """The first row that is not blank is the header."""
    rows = _csv_cells(path, characters, encoding)
    first, names = next(rows, (1, []))
    names = [name.strip() for name in names]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"line {first} of {path} must name the columns, and has {repeated[0]!r:.40} twice")
    for line, cells in rows:
        label = f"line {line} of {path} (whose header must be line {first})"
        if "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{label} has {len(cells)} cells for the columns {names!s:.200}; "
                "put quotes around a cell that holds the delimiter"
            )
        if [cell.strip().removeprefix("\ufeff") for cell in cells] != names:  # joined files repeat the header
            yield label, {name: cell or None for name, cell in zip(names, cells, strict=False)}


def _csv_cells(path: Path, characters: int, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row that is not blank. The delimiter is the header's most frequent one."""
    text = re.sub(r"\Asep=.\n", "\n", _decoded(path, characters + LONGEST_RECORD, encoding))  # a hint for Excel
    header = re.sub(r'"[^"]*"', "name", text.lstrip("\n ").partition("\n")[0])
    delimiter = max("\0\t,;|", key=header.count)  # the text has no NUL, so a single column is never split
    csv, lines, line = _csv_module(), io.StringIO(text), 1
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in header)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            if lines.tell() >= characters:
                return
            line = reader.line_num + 1
    except csv.Error as error:
        cause = "a cell that starts with a quote must end with one"
        raise _malformed(f"line {line} of {path}", "a row of CSV", cause, len(text) > LONGEST_RECORD) from error


def _csv_module() -> ModuleType:
    """A private copy of `_csv`, so that raising its limit on cell size does not affect the whole process."""
    spec: Any = importlib.util.find_spec("_csv")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(LONGEST_RECORD)
    return module


def _parquet_rows(path: Path) -> Records:
    with _opened(path) as file:
        import pyarrow.parquet

        if isinstance(file, gzip.GzipFile) and file.seek(_TABLE_BYTES + 1) > _TABLE_BYTES:  # its index comes last
            raise InputError(f"{path} unpacks to over {_TABLE_BYTES:,} bytes; unpack it first")
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        _check_row_groups(path, table.metadata)
        yield from _arrow_rows(path, table.iter_batches(batch_size=1, use_threads=False))


def _check_row_groups(path: Path, metadata: "pyarrow.parquet.FileMetaData") -> None:
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        size = max(group.total_byte_size, sum(group.column(number).num_values for number in range(group.num_columns)))
        if size > LONGEST_RECORD * max(group.num_rows, 1):
            raise InputError(f"{path} has rows of over {LONGEST_RECORD:,} bytes or values")
        if size > max(LONGEST_RECORD, _PARQUET_RATIO * path.stat().st_size):
            raise InputError(f"{path} has a row group that unpacks to over {_PARQUET_RATIO:,} times the file's size")


def _saved_rows(path: Path) -> Records:
    with _reading(path):
        if (path / "dataset_dict.json").exists():
            splits = sorted(os.fspath(state.parent) for state in path.glob("*/state.json"))
            raise InputError(f"{path} has the splits {splits}; name one of them")
        if not (path / "state.json").exists():
            raise InputError(f"{path} is a folder, and no data set that `save_to_disk` wrote; name a file in it")
        import datasets

        yield from _arrow_rows(path, datasets.load_from_disk(path.resolve()).data.to_reader(1))


def _arrow_rows(path: Path, batches: "Iterable[pyarrow.RecordBatch]") -> Records:
    """Each batch has one row."""
    left = _TABLE_BYTES
    for number, batch in enumerate(batches, start=1):
        for row in batch.to_pylist():
            yield f"row {number} of {path}", _with_json_parsed(row, batch.to_struct_array().type)
        if (left := left - batch.nbytes - _CELL_BYTES * batch.num_columns) < 0:
            return


def _with_json_parsed(value: Any, kind: "pyarrow.DataType") -> Any:
    """`datasets` stores values of mixed shapes, such as messages with tool calls, in Arrow's type for JSON text."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if isinstance(value, dict):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in kind}
    if isinstance(value, list):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return json.loads(value) if isinstance(value, str) else value
