"""Choose the tokens of one answer. A sampler shares nothing with another, not even its random numbers."""

import math
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from tritonq.core.errors import TritonqWarning
from tritonq.plugins.server.schema import Request

#: Below this temperature, the likeliest token is taken.
_GREEDY = 1e-5

#: The settings of a generation config that are not applied, each with its value that asks for nothing.
_NOT_APPLIED = {"num_beams": 1, "guidance_scale": 1, "penalty_alpha": 0} | dict.fromkeys(
    ("top_h", "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "watermarking_config")
)

_Processor = Callable[[Tensor, Tensor], Tensor]


class Token(NamedTuple):
    """Log probabilities are those of the model, before any setting is applied."""

    id: int
    logprob: float | None = None
    top: tuple["Token", ...] = ()  # the likeliest tokens at its position


def end_tokens(config: GenerationConfig) -> list[int]:
    ids = config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def warn_of_unapplied_settings(config: GenerationConfig) -> None:
    if names := [name for name, usual in _NOT_APPLIED.items() if getattr(config, name, None) not in (None, usual)]:
        message = f"the server does not apply {', '.join(names)} from the model's generation config"
        warnings.warn(message, TritonqWarning, stacklevel=2)


class Sampler:
    """Call it with the logits of each step in turn. `choice` tells apart the answers to a request with one seed."""

    def __init__(
        self, request: Request, config: GenerationConfig, prompt: list[int], choice: int = 0, top: int | None = None
    ) -> None:
        """With `top`, each token has its log probability, and that many alternatives."""

        def setting(name: str, neutral: float) -> Any:
            return next(
                value for value in (getattr(request, name), getattr(config, name), neutral) if value is not None
            )

        is_greedy = request.temperature is None and not config.do_sample
        self._temperature = 0 if is_greedy else setting("temperature", 1)
        self._top_k, self._top_p = setting("top_k", 0), setting("top_p", 1)
        self._min_p, self._repetition_penalty = setting("min_p", 0), setting("repetition_penalty", 1)
        self._request, self._config, self._prompt, self._top = request, config, prompt, top
        self._random = random.Random(None if request.seed is None else f"{request.seed} {choice}")
        self._chosen: set[int] = set()

    def __call__(self, logits: Tensor) -> Token:
        if not self._chosen:
            self._start(logits)
        scores = logits[None]
        for process in self._processors:
            scores = process(self._ids, scores)
        token = self._choose(scores[0] if self._bias is None else scores[0] + self._bias)
        self._remember(token)
        if self._top is None:
            return Token(token)
        logprobs = logits.log_softmax(0).clamp(min=-9999)  # JSON has no infinity
        values, ids = logprobs.topk(min(self._top, len(logprobs)))
        return Token(token, float(logprobs[token]), tuple(map(Token, ids.tolist(), values.tolist())))

    def _start(self, logits: Tensor) -> None:
        """Make the tensors, which a request that is still waiting does not need."""
        request, device = self._request, logits.device
        self._ids = torch.tensor([self._prompt], device=device)
        self._processors = _processors(self._config, self._repetition_penalty, len(self._prompt), device)
        self._filters = _filters(self._config, self._min_p, device)
        self._bias: Tensor | None = None  # `logit_bias`, less the penalties so far
        if request.logit_bias or request.frequency_penalty or request.presence_penalty:
            self._bias = torch.zeros_like(logits)
            self._bias[list(map(int, request.logit_bias))] = logits.new_tensor(list(request.logit_bias.values()))

    def _remember(self, token: int) -> None:
        if self._bias is not None:
            presence_penalty = 0 if token in self._chosen else self._request.presence_penalty
            self._bias[token] -= self._request.frequency_penalty + presence_penalty
        if self._processors:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], dim=1)
        self._chosen.add(token)

    def _choose(self, scores: Tensor) -> int:
        best, token = scores.max(dim=0)  # of equal scores, the first
        if not math.isfinite(best):
            raise FloatingPointError("the model's logits are not finite")
        if self._temperature < _GREEDY:
            return int(token)
        if 0 < self._top_k < len(scores):
            scores, ids = scores.topk(self._top_k, sorted=False)
        else:
            ids = torch.arange(len(scores), device=scores.device)
        scores = (scores - best) / self._temperature
        if self._top_p < 1:
            kept = _nucleus(scores.softmax(0), self._top_p)
            scores, ids = scores[kept], ids[kept]
        for apply in self._filters:
            scores = apply(self._ids, scores[None])[0]
        sums = scores.softmax(0).cumsum(0, dtype=torch.float64)
        return int(ids[torch.searchsorted(sums, (1 - self._random.random()) * sums[-1])])


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """The indices of the fewest tokens whose probabilities add up to `top_p`."""
    # Those below this bound add up to less than 1 - top_p, so they need not be sorted.
    candidates = (probabilities > (1 - top_p) / (2 * len(probabilities))).nonzero()[:, 0]
    values, order = probabilities[candidates].sort(descending=True, stable=True)
    return candidates[order[: int((values.cumsum(0) < top_p).sum()) + 1]]


def _processors(config: GenerationConfig, penalty: float, prompt_length: int, device: torch.device) -> list[_Processor]:
    """What `generate` would do to the logits before it samples, in the same order."""
    ends = end_tokens(config)
    least = config.min_new_tokens or (config.min_length or 0) - prompt_length
    processors = []
    if config.sequence_bias:
        processors.append(transformers.SequenceBiasLogitsProcessor(config.sequence_bias))
    if penalty != 1:
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
    if config.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.bad_words_ids:
        processors.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, ends or None))
    if least > 0 and ends:
        processors.append(transformers.MinLengthLogitsProcessor(prompt_length + least, ends, device))
    if config.suppress_tokens:
        processors.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
    if first := config.begin_suppress_tokens:
        processors.append(transformers.SuppressTokensAtBeginLogitsProcessor(first, prompt_length, device))
    return processors


def _filters(config: GenerationConfig, min_p: float, device: torch.device) -> list[_Processor]:
    """What `generate` would do to the scores after top-p."""
    filters = []
    if min_p:
        filters.append(transformers.MinPLogitsWarper(min_p))
    if 0 < (config.typical_p or 0) < 1:
        filters.append(transformers.TypicalLogitsWarper(config.typical_p))
    if 0 < (config.epsilon_cutoff or 0) < 1:
        filters.append(transformers.EpsilonLogitsWarper(config.epsilon_cutoff))
    if 0 < (config.eta_cutoff or 0) < 1:
        filters.append(transformers.EtaLogitsWarper(config.eta_cutoff, device=device))
    return filters
