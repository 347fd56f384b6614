"""The real kernels, with another compiler and for another system."""

import importlib.util
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from tritonq.backends.cpu import backend, library, native


@pytest.mark.skipif(shutil.which("cc") is None, reason="there is no system compiler")
def test_without_zig_the_systems_compiler_serves(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert library.compiler(())[0] == "cc"
    assert backend.backend().name == "cpu"  # which has passed its test product


@pytest.mark.skipif(importlib.util.find_spec("ziglang") is None, reason="only Zig compiles for other machines")
def test_the_kernels_compile_and_link_for_apples_cpus(monkeypatch):
    command = [*library.compiler(("dotprod",)), "-target", "aarch64-macos"]
    monkeypatch.setattr(native, "sys", SimpleNamespace(platform="darwin"))
    words = np.frombuffer(binary := native.build(command, library.SOURCES / "library.c"), "<u4", len(binary) // 4)
    assert words[:4].tolist() == [0xFEEDFACF, 0x0100000C, 0, 6]  # Mach-O, arm64, any subtype, a dynamic library
    assert (words & 0xFFE0FC00 == 0x4E809400).sum() > 16  # sdot
