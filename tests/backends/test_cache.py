import os
import stat
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tritonq.backends import cache


@pytest.fixture
def entry(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.write("kind/entry", b"passed")
    assert cache.read("kind/entry") == b"passed"
    return tmp_path / "tritonq" / "kind" / "entry"


@pytest.fixture
def no_home(monkeypatch, tmp_path):
    """As for a container's user, who is not in /etc/passwd. It gives the folder that the cache should take."""
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / f"tritonq-{os.geteuid()}"


@settings(max_examples=100)
@given(data=st.binary(), start=st.integers(0, 50), length=st.integers(0, 50), patch=st.binary(max_size=3))
def test_an_entry_is_read_whole_or_not_at_all(entry, data, start, length, patch):
    cache.write("kind/entry", data)
    whole = entry.read_bytes()
    entry.write_bytes(damaged := whole[:start] + patch + whole[start + length :])
    assert cache.read("kind/entry") == (data if damaged == whole else None)


def test_entries_are_private(entry):
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry.parent, *entry.parent.iterdir())] == [0o700, 0o600]


def test_another_users_entry_is_a_miss(entry, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.read("kind/entry") is None


@pytest.mark.parametrize("fault", ["group can write", "all can write", "renamed", "pipe", "device", "huge"])
def test_an_entry_that_cannot_be_trusted_is_a_miss_and_is_replaced(entry, fault):
    if fault.endswith("can write"):
        entry.chmod(0o620 if fault.startswith("group") else 0o602)
    elif fault == "renamed":
        cache.write("kind/other", b"passed")
        entry.with_name("other").replace(entry)
    elif fault == "huge":
        os.truncate(entry, 2**36)
    else:
        entry.unlink()
        os.mkfifo(entry) if fault == "pipe" else entry.symlink_to("/dev/zero")
    assert cache.read("kind/entry") is None
    cache.write("kind/entry", b"new")
    assert cache.read("kind/entry") == b"new"


def test_a_write_that_fails_leaves_nothing_behind(entry):
    entry.unlink(), entry.mkdir()
    cache.write("kind/entry", b"new")
    assert (cache.read("kind/entry"), list(entry.parent.iterdir())) == (None, [entry])


@pytest.mark.parametrize("named", ["", "~/.cache"])
def test_the_cache_is_in_the_home(monkeypatch, tmp_path, named):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", named)
    assert cache.cache_folder() == tmp_path / ".cache" / "tritonq"


def test_without_a_home_the_cache_is_a_private_temporary_folder(no_home):
    cache.write("kind/entry", b"passed")
    assert (cache.cache_folder(), cache.read("kind/entry")) == (no_home, b"passed")
    assert stat.S_IMODE(no_home.stat().st_mode) == 0o700
    assert not Path("~").exists()


@pytest.mark.parametrize("is_link", [False, True])
def test_a_temporary_folder_that_others_could_have_made_is_not_used(no_home, tmp_path, is_link):
    folder = tmp_path / "elsewhere" if is_link else no_home
    folder.mkdir()
    no_home.symlink_to(folder) if is_link else folder.chmod(0o777)
    cache.write("kind/entry", b"passed")
    assert (cache.read("kind/entry"), list(folder.iterdir())) == (None, [])
