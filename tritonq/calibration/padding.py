"""Keep padding tokens out of the statistics."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Padding:
    """Finds the rows of a layer's input that are real tokens, from the attention masks of a batch."""

    def __init__(self, batch: object = None) -> None:
        batch = batch[0] if isinstance(batch, tuple) and len(batch) == 1 else batch
        named = batch if isinstance(batch, Mapping) else {}
        matrices = {key: value for key, value in named.items() if isinstance(value, Tensor) and value.dim() == 2}
        self._masks = [mask != 0 for key, mask in matrices.items() if str(key).endswith("attention_mask")]
        if "decoder_input_ids" in matrices and "decoder_attention_mask" not in matrices:
            self._masks.append(torch.ones_like(matrices["decoder_input_ids"], dtype=torch.bool))

    def rows(self, x: Tensor) -> Tensor:
        """`x` [..., K] as [M, K], without the padding tokens."""
        if x.is_nested:
            return torch.cat(x.unbind()).flatten(end_dim=-2)
        return x.reshape(-1, x.shape[-1])[self.real_rows(x)]

    def real_rows(self, x: Tensor) -> Tensor | slice:
        """An index into the rows of `x` [..., K]. Where two masks fit, a row counts if it is real under either."""
        fitting = [mask.flatten() for mask in self._masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
        return torch.stack(fitting).any(dim=0).to(x.device) if fitting else slice(None)
