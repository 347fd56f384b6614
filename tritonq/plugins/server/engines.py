"""Run the model in a thread of its own, on many jobs at once or on one at a time.

transformers runs the model and keeps its cache. It is set to take the likeliest token, and is handed scores in which
that is the token that the job's sampler has chosen.
"""

import dataclasses
import logging
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
    ContinuousBatchingLogitsProcessorList,
)
from transformers.generation.continuous_batching.requests import FutureRequestState

from tritonq.blocks import int8_cache
from tritonq.core.errors import first_line
from tritonq.plugins.server.sampling import Token

#: transformers would fill 60% of the host's memory with the cache, and let one long prompt stall every stream.
_CPU_CACHE_TOKENS = 16384
_CPU_BATCH_TOKENS = 512
#: A follow-up turn reuses whole pages only, so they are small. On a GPU, flash attention needs 256 tokens.
_CPU_PAGE_TOKENS = 64
_GPU_PAGE_TOKENS = 256
#: The longest request to a model that states no limit.
_USUAL_CONTEXT = 16384

_logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Job:
    """One answer. The engine's thread calls `deliver` with each token, or with the error that ends the job."""

    prompt: list[int]
    max_tokens: int
    end_tokens: list[int]
    sample: Callable[[Tensor], Token]
    deliver: Callable[[Token | Exception], object]
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    is_cancelled: bool = False

    def choose(self, scores: Tensor) -> None:
        """Deliver the next token, and overwrite `scores` so that it is the likeliest."""
        try:
            token = self.sample(scores)
        except Exception as error:  # it must not stop the other jobs of a batch
            _logger.exception("Sampling failed")
            self.fail(error)
        else:
            self.deliver(token)
            scores.zero_()[token.id] = 1

    def fail(self, error: Exception) -> None:
        self.is_cancelled = True
        self.deliver(error)


class Engine(Protocol):
    context: int  # the most tokens in a prompt and its answer

    def submit(self, job: Job) -> None: ...

    def release(self, job: Job) -> None:
        """Forget the job, and stop it if it has not ended. Every job that was submitted must be released."""

    def close(self) -> None: ...


class NotBatchableError(Exception):
    """Its text says why."""


def environment(device: torch.device) -> dict[str, str]:
    """A CPU's attention reads shared keys where they are, so transformers need not copy them for each head."""
    return {"TRANSFORMERS_SDPA_FORCE_GQA": "1"} if device.type == "cpu" else {}


def _context(model: PreTrainedModel, limit: int | None) -> int:
    return limit or getattr(model.config.get_text_config(), "max_position_embeddings", None) or _USUAL_CONTEXT


class Sequential:
    """One job at a time, through `generate`."""

    def __init__(self, model: PreTrainedModel, max_tokens: int | None = None) -> None:
        self.context = _context(model, max_tokens)
        self._model, self._thread = model, ThreadPoolExecutor(1)
        self._jobs: dict[str, Job] = {}

    def submit(self, job: Job) -> None:
        self._jobs[job.id] = job
        self._thread.submit(self._run, job.id)

    def release(self, job: Job) -> None:
        job.is_cancelled = True
        self._jobs.pop(job.id, None)

    def close(self) -> None:
        for job in list(self._jobs.values()):
            self.release(job)
        self._thread.shutdown()

    def _run(self, job_id: str) -> None:
        if (job := self._jobs.get(job_id)) is None:
            return

        def choose(ids: Tensor, scores: Tensor) -> Tensor:
            job.choose(scores[0])
            return scores

        def is_done(ids: Tensor, scores: Tensor, **_: object) -> Tensor:
            return torch.tensor([job.is_cancelled or int(ids[0, -1]) in job.end_tokens], device=ids.device)

        # `generate` takes every setting that it is not given from the model's config, which the sampler applies.
        config, self._model.generation_config = self._model.generation_config, GenerationConfig()
        try:
            ids = torch.tensor([job.prompt], device=self._model.device)
            options = {"logits_processor": [choose], "stopping_criteria": [is_done], "max_new_tokens": job.max_tokens}
            self._model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        except Exception as error:
            _logger.exception("The model failed")
            job.fail(error)
        finally:
            self._model.generation_config = config


class _Chooser(ContinuousBatchingLogitsProcessor):
    """Passes each row of a batch's logits to `choose`, with the id of its job."""

    supported_kwargs: dict[str, type] = {}  # noqa: RUF012
    ignored_kwargs = ()

    def __init__(self, choose: Callable[[str, Tensor], None]) -> None:
        self._choose = choose
        self._ids: list[str] = []

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[FutureRequestState]) -> Tensor:
        self._ids = [request.state.request_id for request in requests_with_new_token]
        return torch.empty(0, dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        for job_id, row in zip(self._ids, scores, strict=False):  # a prompt that is only partly read has a spare row
            self._choose(job_id, row)
        return scores


class Batching:
    """Many jobs at once, through transformers' continuous batching. Raises NotBatchableError if that cannot be."""

    def __init__(self, model: PreTrainedModel, max_tokens: int | None = None, cache_tokens: int | None = None) -> None:
        cache_tokens = cache_tokens or (_CPU_CACHE_TOKENS if model.device.type == "cpu" else None)
        self.context = min(_context(model, max_tokens), cache_tokens or sys.maxsize)
        self._jobs: dict[str, Job] = {}
        self._closed, self._restarting = threading.Event(), threading.Lock()
        _check_rotary(model, self.context)
        attention = model.config._attn_implementation
        try:
            self._manager = _manager(model, cache_tokens, _Chooser(self._choose))
            self._try_it()
        except Exception as error:  # each model that cannot take the paged cache fails in a way of its own
            model.set_attn_implementation(attention)
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise NotBatchableError(f"it does not run on transformers' paged cache ({cause})") from error
        self._scheduler, cache = self._manager.batch_processor.scheduler, self._manager.batch_processor.cache
        if not cache.can_hold_request(self.context):
            self.context = cache.max_single_request_tokens
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()

    def submit(self, job: Job) -> None:
        self._jobs[job.id] = job
        while self._manager.add_request(job.prompt, job.id, job.max_tokens, eos_token_id=job.end_tokens) is None:
            self._restart()

    def release(self, job: Job) -> None:
        if self._jobs.pop(job.id, None) is not None:
            self._manager.cancel_request(job.id)

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._manager.stop(hard_stop=True)

    def _try_it(self) -> None:
        self._manager.start()
        try:
            self.submit(job := Job([0], 2, [], lambda logits: Token(0), lambda token: None))
            error = self._manager.get_result().error
            self.release(job)
            if error is not None:
                raise RuntimeError(error)
        except BaseException:
            self._manager.stop(hard_stop=True)
            raise

    def _choose(self, job_id: str, scores: Tensor) -> None:
        if (job := self._jobs.get(job_id)) is None or job.is_cancelled:
            self._manager.cancel_request(job_id)  # the first cancellation can overtake the request itself
        else:
            job.choose(scores)

    def _restart(self) -> None:
        """An error in a step fails all the jobs, and ends the engine's thread."""
        with self._restarting:
            if self._manager.background_thread_status.can_accept_new_requests() is not None:
                self._manager.join(time.perf_counter())
                self._manager.start()

    def _watch(self) -> None:
        """Pass on the engine's errors, and keep it going."""
        while not self._closed.wait(0.05):
            while (output := self._manager.get_result(timeout=0)) is not None:
                if output.error is not None and (job := self._jobs.get(output.request_id)):
                    job.fail(RuntimeError(output.error))
            if not (self._manager.is_running() or self._manager.input_queue.empty()):  # a job came as it stopped
                self._restart()
            # After its cache was full, the scheduler admits nobody until a request ends. A cancelled one never does.
            if not self._scheduler.active_requests:
                self._scheduler.block_new_requests = False


def _manager(model: PreTrainedModel, cache_tokens: int | None, chooser: _Chooser) -> Any:
    """transformers' engine with its cache, not yet started."""
    is_cpu = model.device.type == "cpu"
    page = _CPU_PAGE_TOKENS if is_cpu else _GPU_PAGE_TOKENS
    config = ContinuousBatchingConfig(
        page_size=page,
        num_blocks=cache_tokens and -(-cache_tokens // page),
        max_batch_tokens=_CPU_BATCH_TOKENS if is_cpu else None,
        auto_switch_to_flash=not (is_cpu or int8_cache.is_used_in(model)),
        use_cuda_graph=False,  # the samplers run on the host, within each step
        use_async_batching=False,
    )
    manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), config)
    manager.logit_processor = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([chooser]))
    manager.logit_processor.tensors_required = 1
    manager.warmup()
    return manager


def _check_rotary(model: PreTrainedModel, context: int) -> None:
    """With LongRoPE, the longest request of a batch would choose the frequencies for all."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and context > (short := rope["original_max_position_embeddings"]):
        raise NotBatchableError(f"its rotary embedding changes after {short} tokens, which --max-model-len can avoid")
