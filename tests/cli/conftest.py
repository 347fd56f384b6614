import pytest
import tokenizers
import transformers

from tests import models


def write_model(folder, **options):
    """A tiny Llama with a tokenizer of the words w0, w1, ... Its chat template starts each turn with w1."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(models.VOCABULARY)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2")
    tokenizer.chat_template = "{% for message in messages %}w1 {{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    models.llama(eos_token_id=None, **options).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def model_folder(tmp_path):
    return write_model(tmp_path / "model")
