"""Check a checkpoint before vLLM loads or reloads it, and route its tensors.

vLLM shows a quantization plugin single layers, but not the model or the files. So we wrap two public methods of its
loaders' base class. They do nothing new for a model of another kind.
"""

import functools
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from tritonq.checkpoint import header, io, native
from tritonq.core.errors import CheckpointError
from tritonq.introspect.origin import Origin
from tritonq.plugins.vllm.routing import Router

#: They fill the layers with random values, or from vLLM's own dump of them.
_WITHOUT_OUR_FILES = ("dummy", "sharded_state", "runai_streamer_sharded")


def extend_loaders() -> None:
    create, reload = BaseModelLoader.create_model, BaseModelLoader.reload_model

    @functools.wraps(create)
    def create_model(
        self: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        if model_config.quantization != header.FORMAT:
            return create(self, vllm_config, model_config, prefix)
        _verified_folder(model_config, self.load_config)
        model = create(self, vllm_config, model_config, prefix)
        model.load_weights = Router(model, vllm_config.quant_config, model_config.dtype)
        return model

    @functools.wraps(reload)
    def reload_model(
        self: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, model: nn.Module, **options: bool
    ) -> None:
        if model_config.quantization == header.FORMAT and (folder := _verified_folder(model_config, self.load_config)):
            _check_same_layers(folder, vllm_config)
        reload(self, vllm_config, model_config, model, **options)

    BaseModelLoader.create_model, BaseModelLoader.reload_model = create_model, reload_model


def _verified_folder(model: ModelConfig, load: LoadConfig) -> Path | None:
    """None if vLLM reads no files of ours, or streams them from an object store."""
    if load.load_format in _WITHOUT_OUR_FILES or model.model_weights:
        return None
    folder = Path(model.model)
    if not folder.is_dir():
        folder = io.download(Origin(model.model, model.revision, cache_dir=load.download_dir))
    native.verify(folder)
    return folder


def _check_same_layers(folder: Path, vllm_config: VllmConfig) -> None:
    """The layers' shapes and rotations are compiled into the running model."""
    running = vllm_config.quant_config.stored
    new = header.layers_in(PreTrainedConfig.get_config_dict(folder)[0].get("quantization_config", {}))
    for name in (*running, *new):
        if running.get(name) != new.get(name):
            raise CheckpointError(
                f"{folder} has {name!r} converted in another way than the running model; start vLLM again to serve it"
            )
