"""transformers' server, on a model that we load. Importing this takes transformers 5.27 and its `serving` extra.

The server answers HTTP in this process, and spawns another for the model, which gets a pickle of the loader.
"""

import gc
import math
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import TopPLogitsWarper
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import prompt_length
from transformers.generation.continuous_batching import cache, cb_logits_processors, model_runner

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


#: Continuous batching always samples. At this temperature, sampling picks the likeliest token.
_MIN_TEMPERATURE = 1e-6
_multinomial = torch.multinomial

#: The settings that each request of a batch may have for itself.
_PER_REQUEST = {"max_new_tokens", "eos_token_id", "do_sample", "temperature", "top_k", "top_p", "seed"}
_API_NAMES = {"stop_strings": "stop", "repetition_penalty": "frequency_penalty", "sequence_bias": "logit_bias"}


def batching_obstacle(config: "PreTrainedConfig") -> str | None:
    """Why the paged cache cannot hold this model's state, as with Mamba's layers."""
    try:
        cache.group_layers_by_attn_type(config.get_text_config())
    except ValueError as error:
        return str(error)
    return None


def serve(
    name: str,
    load_model: "Callable[[], PreTrainedModel]",
    tokenizer: "PreTrainedTokenizerBase",
    listener: socket.socket,
    on_ready: Callable[[], None],
    source: dict[str, Any],
    **options: Any,
) -> None:
    """Answer for `name` alone, until a signal comes. `load_model` must pickle, and `options` are those of `Serve`."""

    class Engine(_Engine):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.start()
            on_ready()

    class Server(Serve):
        def run(self) -> None:
            self.loader = _Loader(name, load_model, tokenizer, source, options["continuous_batching"])
            with mock.patch.object(model_manager, "EngineClient", Engine):
                super().run(listener)

    try:
        Server(name, **options)
    finally:
        gc.unfreeze()  # a signal skips the server's own call, and Triton would then report leaks at exit


class _Loader(model_manager.ModelLoader):
    def __init__(
        self,
        name: str,
        load_model: "Callable[[], PreTrainedModel]",
        tokenizer: "PreTrainedTokenizerBase",
        source: dict[str, Any],
        is_batched: bool,
    ) -> None:
        super().__init__(trust_remote_code=source["trust_remote_code"])
        self._load, self._tokenizer, self._is_batched = load_model, tokenizer, is_batched
        self._id = name if Path(name).exists() else f"{name}@{source['revision'] or 'main'}"

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        config, generation = super().load_config(self._id)
        if not generation.do_sample:
            generation.temperature = 0.0
        return config, generation

    def load_processor(self, model_id: str) -> "PreTrainedTokenizerBase":
        return self._tokenizer

    def _load_model(self, model_id: str, **_: Any) -> "PreTrainedModel":
        tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which a stopped process would leave behind
        model = self._load()
        if self._is_batched:  # a batch ignores a request's temperature and top-p unless the model's config sets them
            generation = model.generation_config
            generation.top_k = generation.top_k or 0
            generation.do_sample, generation.temperature, generation.top_p = True, 0.5, 0.5
            cb_logits_processors.CLASSIC_TO_CB_PROCESSORS_MAP[TopPLogitsWarper] = _TopP
            runner: Any = model_runner.ModelRunner
            runner._sample = mock.patch.object(torch, "multinomial", _draw)(runner._sample)
        return model


def _draw(probabilities: Tensor, num_samples: int) -> Tensor:
    """A faster `torch.multinomial` for CPUs, where its random number for every token takes a millisecond."""
    if not (probabilities.is_cpu and (sums := probabilities.cumsum(1, dtype=torch.float64))[:, -1].isfinite().all()):
        return _multinomial(probabilities, num_samples)
    return torch.searchsorted(sums, (1 - torch.rand(len(sums), num_samples, dtype=sums.dtype)) * sums[:, -1:])


class _TopP(cb_logits_processors.ContinuousBatchingTopPLogitsWarper):
    """Top-p that skips its sort on a CPU when every request has `top_p` 1. The sort takes milliseconds."""

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        if scores.is_cpu and (tensor_arg[: len(scores)].view(torch.float32) == 1).all():
            return scores
        return super().__call__(scores, tensor_arg)


class _Engine(model_manager.EngineClient):
    """Checks each request's settings. The server answers a `ValueError` with status 400 and its text."""

    async def generate_non_streaming(self, inputs: dict[str, Any], settings: dict[str, Any]) -> Any:
        self._prepare_settings(inputs, settings)
        return await super().generate_non_streaming(inputs, settings)

    def generate_streaming(self, inputs: dict[str, Any], settings: dict[str, Any], **options: Any) -> Any:
        self._prepare_settings(inputs, settings)
        return super().generate_streaming(inputs, settings, **options)

    def _prepare_settings(self, inputs: dict[str, Any], settings: dict[str, Any]) -> None:
        """Refuse what would be ignored, or would stop the whole batch. The handler reads `settings` afterwards."""
        temperature, top_p = (1.0 if settings[key] is None else settings[key] for key in ("temperature", "top_p"))
        if not (0 <= temperature < math.inf and 0 <= top_p <= 1 and settings["max_new_tokens"] > 0):
            raise ValueError("temperature must be 0 or more, top_p from 0 to 1, and max_tokens 1 or more")
        if prompt_length(inputs) == 0:
            raise ValueError("the prompt has no tokens")
        if (context := self.generation_state.context_length(self.model_config)) is not None:
            settings["max_new_tokens"] = min(settings["max_new_tokens"], context - prompt_length(inputs))
        is_greedy = temperature <= _MIN_TEMPERATURE
        if not self.use_cb:
            if biases := settings.get("sequence_bias"):  # clients send whole numbers, which `generate` refuses
                settings["sequence_bias"] = {tokens: float(bias) for tokens, bias in biases.items()}
            settings.update(do_sample=not is_greedy, temperature=None if is_greedy else temperature)
            return
        for key in settings.keys() - _PER_REQUEST:
            if settings[key] and (key, settings[key]) != ("repetition_penalty", 1):
                raise ValueError(
                    f"continuous batching cannot apply `{_API_NAMES.get(key, key)}`; "
                    "leave it out, or start the server with --sequential"
                )
        settings.update(
            do_sample=True, temperature=max(temperature, _MIN_TEMPERATURE), top_p=1.0 if is_greedy else top_p
        )
