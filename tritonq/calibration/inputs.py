"""Turn any kind of calibration data into batches that the model's `forward` takes."""

import functools
import inspect
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tritonq.calibration import text
from tritonq.calibration.batches import batches_of, tensors_in
from tritonq.calibration.generated_text import GREEDY, generated_text
from tritonq.calibration.records import is_message
from tritonq.calibration.trial import trial_of
from tritonq.core.errors import InputError
from tritonq.introspect import tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel


#: Text is read up to this many windows of this many tokens, so that a whole data set can be passed.
WINDOWS = 32
LENGTH = 512

#: An encoder-decoder writes up to this many tokens for each input, unless the batch says otherwise.
_NEW_TOKENS = 64

_DECODER_INPUTS = {"decoder_input_ids", "decoder_inputs_embeds", "labels"}


def model_inputs(model: nn.Module, data: Any, tokenizer: Any = None, fields: Sequence[str] = ()) -> Iterable[Any]:
    """Data that is ready for `forward` passes as it is. Any data is read once, as it is needed."""
    if isinstance(data, str) and data == "self":
        return generated_text(model, _Tokenizer(model, tokenizer))
    library = type(data).__module__.partition(".")[0]
    is_table = library == "datasets"
    if library == "pandas" and hasattr(data, "columns"):  # iterating it would give the names of its columns
        names, rows, is_table = list(data.columns), data.itertuples(index=False, name=None), True
        data = (dict(zip(names, row, strict=True)) for row in rows)
    if is_table and isinstance(data, Mapping):
        raise InputError(f"calibration has the splits {list(data)}; pass one of them")
    if isinstance(data, list | tuple) and data and all(map(_is_file, data)):
        raise InputError("calibration is a list of files; pass one path without a list, or the texts themselves")
    if isinstance(data, str | os.PathLike):
        batches = _from_file(model, data, _Tokenizer(model, tokenizer), fields)
    elif fields:
        batches = _from_records(model, batches_of(data), tokenizer, fields)
    elif tokens.text_models(model):
        batches = _text_or_batches(model, batches_of(data), is_table, tokenizer)
    else:
        batches = (_row_as_batch(model, row) for row in data) if is_table else batches_of(data)
    if tokens.is_encoder_decoder(model) and model.can_generate():  # type: ignore[operator]
        return (_with_decoder_inputs(model, batch, number) for number, batch in enumerate(batches, start=1))
    return batches


def _is_file(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and os.path.isfile(item)  # noqa: PTH113, as Path raises for a long text


def _text_or_batches(model: nn.Module, data: Iterable[Any], is_table: bool, tokenizer: Any) -> Iterable[Any]:
    """Tokenize `data` if its first item is text, and otherwise pass it on as batches."""
    items = iter(data)
    first = list(itertools.islice(items, 1))
    all_items = itertools.chain(first, items)
    if first and _is_text(model, first[0], is_table, tokenizer):
        return _from_records(model, [list(all_items)] if is_message(first[0]) else all_items, tokenizer, ())
    return data if isinstance(data, list | tuple) else all_items  # a list keeps its length, for the progress bar


def _is_text(model: nn.Module, item: object, is_table: bool, tokenizer: object) -> bool:
    """Whether `item` is to be tokenized. A custom model may take strings itself, inside a tuple or a dict."""
    if isinstance(item, str):
        return True
    if tokenizer is None and not tokens.is_from_transformers(tokens.text_models(model)[0]):
        return False
    # A data set may give the ids of one text as a tensor, which is no batch.
    return all(is_table and tensor.dim() < 2 for tensor in tensors_in(item))


def _row_as_batch(model: nn.Module, row: Any) -> Any:
    """Make tensors of the lists in a data set's row, such as audio features, if `forward` names them."""
    if not isinstance(row, Mapping) or tensors_in(row):
        return row
    names = row.keys() & _arguments(model)
    return {name: torch.tensor([row[name]], device="cpu") for name in names if isinstance(row[name], list)} or row


def _arguments(model: Any) -> Mapping[str, inspect.Parameter]:
    """The parameters of the model's `forward`, looking through PEFT's wrapper."""
    return inspect.signature((model.get_base_model() if hasattr(model, "get_base_model") else model).forward).parameters


class _Tokenizer:
    """Loads the tokenizer at its first use, since token ids need none."""

    def __init__(self, model: nn.Module, given: Any) -> None:
        self._find = functools.cache(functools.partial(tokens.find_tokenizer, model, given))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._find(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._find()(*args, **kwargs)


def _length(model: nn.Module) -> int:
    if not (readers := tokens.text_models(model)):
        raise InputError(f"{type(model).__name__} takes no token ids, so text cannot calibrate it; pass its inputs")
    return tokens.longest_input(readers[0], LENGTH)


def _from_file(model: nn.Module, path: str | os.PathLike[str], tokenizer: Any, fields: Sequence[str]) -> Iterable[Any]:
    if not os.path.exists(path):  # noqa: PTH110, as Path.exists raises for a long text
        raise InputError(
            f"calibration must be an iterable of model inputs or texts, 'self' or a file, and there is no file "
            f"{os.fspath(path)!r:.200}; to calibrate on one string, put it in a list"
        )
    length = _length(model)
    return list(_batched(model, text.read_windows(tokenizer, Path(path), WINDOWS, length, fields=fields)))


def _from_records(model: nn.Module, records: Iterable[Any], tokenizer: Any, fields: Sequence[str]) -> Iterable[Any]:
    labelled = ((f"calibration item {number}", record) for number, record in enumerate(records, start=1))
    if not (windows := text.windows(_Tokenizer(model, tokenizer), labelled, WINDOWS, _length(model), fields)):
        raise InputError("the calibration texts are too short: none has two tokens")
    return list(_batched(model, windows))


def _batched(model: nn.Module, windows: Iterable[Tensor]) -> Iterator[Any]:
    """Short windows [1, length] share a batch, where the model takes a mask for the padding."""
    reader = tokens.text_models(model)[0]
    windows = sorted(windows, key=lambda window: -window.shape[1])
    if (largest := max(int(window.max()) for window in windows)) >= (size := tokens.vocabulary(reader)):
        raise InputError(f"the text has the token id {largest}, and the model only {size} tokens; check the tokenizer")
    if not tokens.is_from_transformers(reader):
        yield from windows
        return
    while windows:
        count = max(LENGTH // windows[0].shape[1], 1)
        rows, windows = [window[0] for window in windows[:count]], windows[count:]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        yield (batch,) if isinstance(model, nn.Sequential) else batch  # sentence-transformers passes one dict along


def _with_decoder_inputs(model: "PreTrainedModel", batch: Any, number: int) -> Any:
    """Add decoder inputs to a batch that has none, by running the model's `generate` on it."""
    if isinstance(batch, Tensor):
        batch = {model.main_input_name: batch}
    if not isinstance(batch, Mapping) or _DECODER_INPUTS & batch.keys():
        return batch
    positions = getattr(model.config, "max_target_positions", None) or tokens.longest_input(model, 2 * _NEW_TOKENS)
    options = {} if "max_length" in batch else {"max_new_tokens": min(_NEW_TOKENS, positions // 2)}
    options |= {**batch, **GREEDY}
    with trial_of(model) as trial:
        ids = trial.run(options, f"calibration batch {number}", "generate")["sequences"]
    # The first token may be the one that ends a text, and the last is never read.
    ends = torch.tensor(model.generation_config.eos_token_id or -1, device=ids.device)
    mask = nn.functional.pad(torch.isin(ids[:, 1:-1], ends).cumsum(dim=1) == 0, (1, 0), value=True)
    inputs = {key: value for key, value in batch.items() if key in _arguments(model)}
    return inputs | {"decoder_input_ids": ids[:, :-1], "decoder_attention_mask": mask.long()}
