from types import SimpleNamespace

import pytest
import torch

from tritonq.benchmark.accuracy import compare


class Coin:
    """It predicts token 0 with the probability `odd` after a 1, and with a half after a 0."""

    device = "cpu"

    def __init__(self, odd):
        self.table = torch.tensor([[0.5, 0.5], [odd, 1 - odd]]).log()

    def __call__(self, ids):
        return SimpleNamespace(logits=self.table[ids])


def test_the_tail_shows_the_few_tokens_that_the_mean_hides():
    ids = torch.zeros(1, 2000, dtype=torch.int64)
    ids[0, :5] = 1
    figures, kl = compare(Coin(0.1), Coin(0.5), ids.split(500, dim=1)), float(torch.tensor(25 / 9).log() / 2)
    assert (figures["kl"], figures["kl_p999"]) == pytest.approx((kl / 400, kl), rel=1e-4)
