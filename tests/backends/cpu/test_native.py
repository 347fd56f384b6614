"""Compiling, caching and loading. A library of two lines stands in for the kernels, which take seconds to compile."""

import ctypes
import importlib.util
import shlex
import shutil
import subprocess
import sys
import tempfile
from unittest import mock

import psutil
import pytest

from tests.support import ROOT, run_python
from tritonq.backends.cpu import library, native
from tritonq.core.errors import BackendError

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


def write_source(answer):
    (library.SOURCES / "library.c").write_text(f"void *run_on_team;\nint answer(void) {{ return {answer}; }}\n")


def answer():
    return library.load.__wrapped__("portable").answer()


@pytest.fixture(autouse=True)
def build(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "SOURCES", tmp_path / "kernels")
    monkeypatch.setattr(native, "build", mock.Mock(wraps=native.build))
    library.SOURCES.mkdir()
    write_source(42)
    return native.build


def test_a_library_that_is_cut_short_is_built_again_and_harms_no_running_process(build, tmp_path):
    running = library.load.__wrapped__("portable")
    (cached,) = (tmp_path / "tritonq" / "cpu").iterdir()
    assert (answer(), build.call_count) == (42, 1)
    cached.write_bytes(cached.read_bytes()[: cached.stat().st_size // 2])
    assert (running.answer(), answer(), answer(), build.call_count) == (42, 42, 42, 2)
    assert list(cached.parent.iterdir()) == [cached]


def test_a_change_of_source_is_built_and_loaded():
    assert answer() == 42
    write_source(43)
    assert answer() == 43


def test_a_new_zig_builds_again(build, monkeypatch):
    pytest.importorskip("ziglang")
    answer()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99.0")
    assert (answer(), build.call_count) == (42, 2)


@pytest.mark.skipif(shutil.which("cc") is None, reason="there is no system compiler")
def test_a_new_system_compiler_builds_again(build, monkeypatch):
    wrapper = 'if [ "$2" = --version ]; then echo "$VERSION"; else exec cc "$@"; fi'
    monkeypatch.setattr(library, "compiler", lambda features: ["sh", "-c", wrapper, "cc", "-fPIC"])
    for version, builds in (("12", 1), ("12", 1), ("13", 2)):
        monkeypatch.setenv("VERSION", version)
        assert (answer(), build.call_count) == (42, builds)


def test_a_cache_that_cannot_be_written_is_harmless(tmp_path):
    (tmp_path / "tritonq").write_text("a file where the folder should be")
    assert answer() == 42


def test_a_cache_that_is_not_there_yet_serves_where_no_temporary_folder_can_be_written(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "gettempdir", mock.Mock(side_effect=FileNotFoundError))
    assert native._writable_folders()[0] == tmp_path / "tritonq"
    assert answer() == 42


def test_a_compiler_that_hangs_is_ended_with_its_children(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "SECONDS", 1)
    with pytest.raises(BackendError, match="did not finish in 1 s"):
        native.build(["sh", "-c", f"sleep 600 & echo $! >{tmp_path}/child; wait"], library.SOURCES)
    try:
        child = psutil.Process(int((tmp_path / "child").read_text()))
        psutil.wait_procs([child], timeout=0.5)
        assert child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_with_no_compiler_the_error_names_one(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="pip install ziglang"):
        answer()


def test_windows_starts_no_build(build):
    with mock.patch.object(sys, "platform", "win32"), pytest.raises(BackendError, match="not written for Windows"):
        answer()
    build.assert_not_called()


@pytest.mark.parametrize("allowed", ["/proc/self/fd", "temporary", "tritonq", None])
def test_one_place_that_allows_code_is_enough(monkeypatch, tmp_path, allowed):
    if allowed == "/proc/self/fd" and sys.platform != "linux":
        pytest.skip("it needs Linux")
    real = ctypes.CDLL

    def load(path, **options):
        if path is None or "torch" in path or (allowed and path.startswith(str(tmp_path / allowed))):
            return real(path, **options)
        raise OSError("failed to map segment from shared object")

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(ctypes, "CDLL", load)
    if allowed:
        assert answer() == 42
    else:
        with pytest.raises(BackendError, match=r"failed to map segment.*set TMPDIR to a folder .* not mounted noexec"):
            answer()
    assert not list((tmp_path / "temporary").iterdir())


@linux
def test_the_kernels_load_with_a_noexec_tmp_and_a_read_only_home(tmp_path):
    (home := tmp_path / "home").mkdir(), (temporary := tmp_path / "temporary").mkdir()
    mounts = f"mount -t tmpfs -o noexec none {temporary} && mount -t tmpfs -o ro none {home}"
    if subprocess.run(f"unshare -rm sh -c '{mounts}'", shell=True, capture_output=True, check=False).returncode:
        pytest.skip("this user cannot mount file systems")
    script = f"""if True:
        from tritonq.backends.cpu import library
        library.SOURCES = library.Path({str(library.SOURCES)!r})
        print(library.load("portable").answer())"""
    python = shlex.join([sys.executable, "-c", script])
    command = ["unshare", "-rm", "sh", "-c", f"{mounts} && HOME={home} XDG_CACHE_HOME= TMPDIR={temporary} {python}"]
    assert subprocess.check_output(command, cwd=ROOT) == b"42\n"


@linux
def test_a_preloaded_openmp_library_is_the_one_that_runs_the_kernels(tmp_path):
    """The stand-in has a team of one thread, and counts its calls. torch's own calls reach it too."""
    (tmp_path / "openmp.c").write_text("int calls; void GOMP_parallel(void f(void *), void *x) { calls++, f(x); }")
    (tmp_path / "openmp.so").write_bytes(native.build(library.compiler(()), tmp_path / "openmp.c"))
    script = """
        import ctypes, os, torch
        from tritonq.backends.cpu import library
        preloaded = ctypes.CDLL(os.environ["LD_PRELOAD"])
        torch.set_num_threads(2)
        torch.empty(2**20).zero_()
        assert ctypes.c_int.in_dll(preloaded, "calls").value
        assert library.team() == ctypes.cast(preloaded.GOMP_parallel, ctypes.c_void_p).value
    """
    run_python(script, LD_PRELOAD=str(tmp_path / "openmp.so"))
