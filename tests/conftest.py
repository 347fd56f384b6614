import importlib.metadata
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import tritonq
from tests.support import HAS_GPU, KERNEL_DEVICE
from tritonq.backends import cache, choice
from tritonq.backends.triton.tiling import lookup
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS

settings.register_profile(
    "tritonq", derandomize=True, deadline=None, max_examples=12, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tritonq")


def pytest_addoption(parser):
    parser.addoption("--compile-for", type=int, metavar="SM", help="also compile each interpreted launch for this GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, or `-p tests.pretend_gpu`")
    if importlib.metadata.version("transformers").startswith("5.0."):  # which has other bodies for the newer families
        config.addinivalue_line("filterwarnings", "ignore:the forward of .* is new to tritonq")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "kernel_device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if "cuda" in item.fixturenames:
            item.add_marker(pytest.mark.cuda)


@pytest.fixture(autouse=True, scope="session")
def _own_verdicts():
    """Tests put faults into launches, so the self-check's verdicts must not reach the user's cache."""
    stored = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tritonq.backends.triton.selfcheck.cache",
            SimpleNamespace(digest=cache.digest, read=stored.get, write=stored.__setitem__),
        )
        yield


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.delenv("TRITONQ_BACKEND", raising=False)
    monkeypatch.setenv("TRITONQ_PRECOMPILE", "0")  # a test runs each of its layers at few lengths
    monkeypatch.setenv("TRITONQ_TUNING_TABLE", str(tmp_path / "cache" / "tuning.json"))
    lookup.reload()
    choice._resolve.cache_clear()


@pytest.fixture(autouse=True)
def _compiled_too(request, monkeypatch):
    """A rehearsal of the GPU tests: that GPU's tiles, and every launch must compile and fit its shared memory."""
    if (arch := request.config.getoption("--compile-for")) is None or not request.node.get_closest_marker("gpu"):
        return
    from tests import gluon_model
    from tests.tools.offline import compile_kernel
    from tritonq.backends.triton import interpreter, launch

    gpu = KNOWN_GPUS[arch]._replace(triton=launch.TRITON)

    def run(kernel, grid, *args, **options):
        assert compile_kernel(gpu, kernel, grid, *args, **options).metadata.shared <= gpu.shared_memory
        gluon_model.run(
            kernel, grid, *(name != "DEPENDENT" and own for name, own in zip(kernel.arg_names, args, strict=True))
        )

    monkeypatch.setattr(launch, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(interpreter, "run", run)


@pytest.fixture
def kernel_device():
    """Where the Triton kernels run: the GPU if there is one, else the CPU, in the interpreter."""
    with tritonq.use_backend("triton"):
        yield KERNEL_DEVICE


@pytest.fixture(params=["reference", "cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test once on each back end, and gives the device for its tensors."""
    with tritonq.use_backend(request.param):
        yield KERNEL_DEVICE if request.param == "triton" else torch.device("cpu")


@pytest.fixture
def cuda(kernel_device):
    if not HAS_GPU:
        pytest.skip("needs a GPU of sm_80 or later")
    return kernel_device


@pytest.fixture
def poisoned(monkeypatch):
    """Fill each output with a pattern, so that a missed store shows, and fence it, so that a stray one does."""
    from tritonq.backends.triton import launch

    fence, pattern, buffers = 1024, 0x7B, []

    def empty(runner, shape, dtype, device):
        buffer = torch.full((math.prod(shape) * dtype.itemsize + 2 * fence,), pattern, dtype=torch.uint8, device=device)
        buffers.append(buffer)
        return buffer[fence:-fence].view(dtype).view(shape)

    monkeypatch.setattr(launch.Runner, "empty", empty)
    yield
    for buffer in buffers:
        assert (buffer[:fence] == pattern).all(), "a kernel wrote before its output"
        assert (buffer[-fence:] == pattern).all(), "a kernel wrote past its output"
