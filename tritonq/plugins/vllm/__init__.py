"""The vLLM plugin. vLLM finds `register` by its entry point, and nothing else imports this package."""

import functools

from vllm.model_executor.layers.quantization import register_quantization_config

from tritonq.checkpoint.header import FORMAT
from tritonq.plugins.vllm.config import Int8Config
from tritonq.plugins.vllm.loading import extend_loaders


@functools.cache
def register() -> None:
    """vLLM calls it in each of its processes. A second call changes nothing."""
    register_quantization_config(FORMAT)(Int8Config)
    extend_loaders()
