"""Run the real launch path, Triton's C launcher included, on a machine without a GPU.

A stand-in for the CUDA driver library accepts every call and runs nothing. It stays loaded until the process ends, so
give it a process of its own.
"""

import ctypes
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import triton
import triton.backends.nvidia

from tritonq.backends.triton import interpreter, launch
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS

STREAM = 0x5EED

_SOURCE = """
void (*observer)(void *config, void *function, void **parameters);
static long functions;
int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
    if (observer) observer(config, function, parameters);
    return 0;
}
int cuTensorMapEncodeTiled(long *out, int type, int rank, long base, long *sizes, long *strides, int *box) {
    long facts[] = {base, sizes[0], sizes[1], strides[0], box[0], box[1]};
    for (int i = 0; i < 6; i++) out[i] = facts[i];
    return 0;
}
int cuPointerGetAttribute(long *out, int attribute, long pointer) { *out = pointer; return 0; }
int cuCtxGetCurrent(long *out) { *out = 1; return 0; }
int cuModuleLoadData(long *out, void *image) { *out = 1; return 0; }
int cuModuleGetFunction(long *out, void *module, char *name) { *out = ++functions; return 0; }
int cuDeviceGet(int *out, int ordinal) { *out = 0; return 0; }
int cuDriverGetVersion(int *out) { *out = 13000; return 0; }
int cuDeviceGetAttribute(int *out, int attribute, int device) { *out = 232448; return 0; }
int cuFuncGetAttribute(int *out, int attribute, void *function) { *out = attribute == 0 ? 1024 : 0; return 0; }
"""


def install(folder: Path) -> ctypes.CDLL:
    """From now on, CPU tensors on the triton back end are launched as on an H100. Returns the stand-in library."""
    backend = Path(triton.backends.nvidia.__file__).parent
    wanted = re.findall(r"\bcu[A-Z]\w+", (backend / "driver.c").read_text() + (backend / "driver.py").read_text())
    names = {name + suffix for name in wanted for suffix in ("", "_v2")} - set(re.findall(r"\bcu\w+", _SOURCE))
    path = folder / "libcuda.so.1"
    source = _SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in sorted(names))
    command = [
        os.environ.get("CC", "cc"),
        "-O2",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-xc",
        "-",
        "-o",
        str(path),
    ]
    subprocess.run(command, input=source, text=True, check=True)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "observer"):
        raise RuntimeError("the real CUDA driver is loaded in this process, so the stand-in cannot take its place")
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder))

    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)

    def compiled(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
        return kernel[grid](*args, **options)

    h100 = KNOWN_GPUS[90]._replace(triton=launch.TRITON)
    vars(interpreter)["run"], vars(launch)["gpu_of"] = compiled, lambda device: h100
    return library
