"""Start vLLM's engine on the CPU, in this process or as `vllm serve`. Import this before vLLM."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import openai
import torch

from tests.support import ROOT

HERE = str(Path(__file__).parent)

sys.path.append(HERE)  # for the entry point of the stand-ins
os.environ |= {
    "PYTHONPATH": os.pathsep.join([str(ROOT), HERE]),
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # an engine in this process starts much sooner
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
huggingface_hub.constants.HF_HUB_OFFLINE = True  # it has read the environment already

import vllm  # noqa: E402
from vllm.distributed import cleanup_dist_env_and_memory  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.utils.network_utils import get_open_port  # noqa: E402

registry._run_in_subprocess = lambda inspect: inspect()  # which saves importing vLLM again for each architecture

NEW_TOKENS = 6
PIECEWISE = {"mode": 3, "custom_ops": ["none"]}
_SETTINGS = {"dtype": "float32", "kv_cache_memory_bytes": 16 << 20, "max_model_len": 48, "max_num_seqs": 8}


@contextmanager
def engine(folder, **settings):
    eager = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    usual = _SETTINGS | eager | {"logprobs_mode": "raw_logits", "max_logprobs": -1, "enable_prefix_caching": False}
    with mock.patch("gc.collect"), ExitStack() as stack:  # collecting would take most of the time
        stack.callback(cleanup_dist_env_and_memory)
        llm = vllm.LLM(str(folder), **usual | settings)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def generate(llm, prompts, **options):
    """The greedy tokens [prompts, steps], and the logits [prompts, steps, vocabulary] that they were taken from."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=-1, detokenize=False)
    answers = [result.outputs[0] for result in llm.generate(prompts, sampling, use_tqdm=False, **options)]
    logits = [[[step[token].logprob for token in sorted(step)] for step in answer.logprobs] for answer in answers]
    return [list(answer.token_ids) for answer in answers], torch.tensor(logits)


@contextmanager
def server(folder, log, *arguments):
    """OpenAI's client for `vllm serve`, which has engine and worker processes, and prints to the file `log`."""
    port = get_open_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *arguments]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in _SETTINGS.items()]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process:
        try:
            deadline = time.monotonic() + 900
            while not _answers(client):
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            yield client
        finally:
            process.terminate()


def _answers(client):
    with suppress(openai.APIConnectionError):
        return bool(client.models.list(timeout=5))
    return False
