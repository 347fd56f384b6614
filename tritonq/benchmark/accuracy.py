"""How far a language model's predictions are from its float original's."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from tqdm.auto import tqdm

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@torch.no_grad()
def compare(model: "PreTrainedModel", original: "PreTrainedModel", windows: Sequence[Tensor]) -> dict[str, float]:
    """KL(float || int8), agreement on the top token and each model's perplexity, over all positions.

    `kl` is the mean, and `kl_p999` the 99.9th percentile, which shows the few tokens that go badly wrong.
    """
    sums, divergences = torch.zeros(3, dtype=torch.float64), []
    for window in tqdm(windows, desc="Scoring", unit="window", leave=False, disable=None):
        ids = window.to(model.device)
        ours, theirs = (out.logits[0].float().log_softmax(-1) for out in (model(ids), original(ids)))
        losses = [torch.nn.functional.nll_loss(log_p[:-1], ids[0, 1:], reduction="sum") for log_p in (ours, theirs)]
        divergences.append(divergence(ours, theirs).cpu())
        sums += torch.stack([(ours.argmax(-1) == theirs.argmax(-1)).float().sum(), *losses]).cpu()
    tokens = sum(window.shape[1] for window in windows)
    perplexity, float_perplexity = (sums[1:] / (tokens - len(windows))).exp().tolist()
    figures = {"top1": float(sums[0]) / tokens, "perplexity": perplexity, "float_perplexity": float_perplexity}
    return mean_and_tail(torch.cat(divergences)) | figures


def divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """KL(theirs || ours) for each row of two tensors of log probabilities."""
    return torch.where(theirs == -math.inf, 0, theirs.exp() * (theirs - ours)).sum(dim=-1)


def mean_and_tail(divergences: Tensor) -> dict[str, float]:
    return {"kl": float(divergences.double().mean()), "kl_p999": float(divergences.double().quantile(0.999))}
