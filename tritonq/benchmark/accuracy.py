"""How far a language model's predictions are from its float original's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm


@torch.no_grad()
def compare(model: Any, original: Any, windows: Sequence[Tensor]) -> dict[str, float]:
    """Mean KL(float || int8) and agreement on the top token, over all positions, and each model's perplexity."""
    sums = torch.zeros(4, dtype=torch.float64)
    for window in tqdm(windows, desc="Scoring", unit="window", leave=False, disable=None):
        ids = window.to(model.device)
        ours, theirs = (each(ids).logits[0].float().log_softmax(-1) for each in (model, original))
        losses = [torch.nn.functional.nll_loss(log_p[:-1], ids[0, 1:], reduction="sum") for log_p in (ours, theirs)]
        kl = torch.where(theirs == -math.inf, 0, theirs.exp() * (theirs - ours)).sum()
        sums += torch.stack([kl, (ours.argmax(-1) == theirs.argmax(-1)).float().sum(), *losses]).cpu()
    tokens = sum(window.shape[1] for window in windows)
    perplexity, float_perplexity = (sums[2:] / (tokens - len(windows))).exp().tolist()
    kl_and_top1 = dict(zip(("kl", "top1"), (sums[:2] / tokens).tolist(), strict=True))
    return kl_and_top1 | {"perplexity": perplexity, "float_perplexity": float_perplexity}
