"""Calibration data that a causal language model writes itself."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from tritonq.calibration.text import known_start_tokens
from tritonq.calibration.trial import trial_of
from tritonq.core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


#: The options of `generate` that a checkpoint's generation config must not decide.
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": True}
_TEXTS = 16
_TOKENS = 128
_TEXTS_IN_A_BATCH = 4


def generated_text(model: "PreTrainedModel", tokenizer: Any = None) -> list[dict[str, Tensor]]:
    """Sample texts from the model's unfiltered distribution. The same model always gives the same texts."""
    config: Any = getattr(model, "config", None)
    can_generate = callable(getattr(model, "can_generate", None)) and model.can_generate()
    if not can_generate or config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise InputError(
            f"calibration='self' needs a causal language model from transformers, and {type(model).__name__} is not "
            "one; pass batches of its inputs"
        )
    config, embeddings = config.get_text_config(), model.get_input_embeddings().weight
    length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    generator = torch.Generator().manual_seed(0)
    # Half of the texts start as a document does, and half on any token, as a window cut out of one does.
    starts = torch.randint(len(embeddings), (_TEXTS, 1), generator=generator, device="cpu")
    if isinstance(first := getattr(config, "bos_token_id", None), int) and 0 <= first < len(embeddings):
        starts[::2] = first
    if (start := known_start_tokens(tokenizer)) and max(start) < len(embeddings):  # then every window has these
        starts = torch.tensor([start] * _TEXTS, device="cpu")
    length -= starts.shape[1]

    def draw(ids: Tensor, scores: Tensor) -> Tensor:
        """The largest of the logits plus Gumbel noise is a sample, and this noise comes from our own generator."""
        bar.update()
        noise = torch.empty(scores.shape, dtype=torch.float32, device="cpu").exponential_(generator=generator)
        return scores - noise.log_().to(scores.device)

    options: dict[str, Any] = {
        "input_ids": starts,
        "attention_mask": torch.ones_like(starts),
        "logits_processor": [draw],
    }
    options |= {"max_new_tokens": length, "min_new_tokens": length, "pad_token_id": 0, **GREEDY}
    with trial_of(model) as trial, tqdm(total=length, desc="Sampling text", unit="token", delay=2) as bar:
        ids = trial.run(options, "the start of the text that it is to write", "generate")["sequences"]
    return [{"input_ids": part, "attention_mask": torch.ones_like(part)} for part in ids.split(_TEXTS_IN_A_BATCH)]
