"""The cache folder, however it is mistreated."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import restride as rs
from restride._runtime import disk, tuned
from restride._runtime.cpu import jit
from restride._runtime.cuda import driver as cuda_driver
from restride._runtime.opencl.device import OpenCl
from restride._runtime.tuning import conversions, search
from tests.runtime.tuning.rigging import result
from tests.support.processes import ROOT, in_new_process


def compiled(source="source", toolchain="toolchain", gives=b"new"):
    return disk.compiled(source, toolchain, lambda: gives)


def snapshot(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_entries_are_private_and_keyed_by_source_and_toolchain(cache):
    compiled(gives=b"old")
    assert [compiled(), compiled(source="other"), compiled(toolchain="other")] == [b"old", b"new", b"new"]
    assert os.name == "nt" or not any(path.stat().st_mode & 0o077 for path in [cache, *cache.rglob("*")])


def test_the_default_folder_is_the_users(monkeypatch):
    monkeypatch.delenv("RESTRIDE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert disk.folder().is_relative_to(Path.home())


def _take_another_entry(path):
    compiled("another", gives=b"old")
    next(each for each in disk.files(disk.KERNELS) if each != path).replace(path)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "changed": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
    "oversized": lambda path: os.truncate(path, 1 << 24),
    "of another key": _take_another_entry,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}
if os.name == "posix":
    DAMAGE |= {
        "writable by all": lambda path: path.chmod(0o606),
        "writable by a group": lambda path: path.chmod(0o660),
        "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
        "a link to itself": lambda path: (path.unlink(), path.symlink_to(path)),
    }


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_entry_is_a_miss(damage):
    compiled(gives=b"old")
    DAMAGE[damage](*disk.files(disk.KERNELS))
    assert not list(disk.read_all(disk.KERNELS))
    assert compiled() == b"new"


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps users apart by the access lists of their folders")
def test_another_users_entry_is_a_miss(monkeypatch):
    compiled(gives=b"old")
    if os.geteuid() == 0:
        os.chown(*disk.files(disk.KERNELS), 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert compiled() == b"new"


@pytest.mark.parametrize("contents", [b"\xff", b"[]", b"[" * 100_000, b'{"device": 1}'], ids=len)
def test_an_entry_that_is_no_result_is_a_miss(contents):
    tuned.keep(result())
    disk.write(disk.TUNING, disk.files(disk.TUNING)[0].name, contents)
    assert tuned.nearest(*result().key) is None


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=errno.errorcode.get)
@pytest.mark.parametrize("step", ["os.mkdir", "os.open", "pathlib.Path.replace"])
def test_a_read_only_or_full_disk_is_no_error_and_leaves_nothing(code, step):
    with mock.patch(step, side_effect=OSError(code, os.strerror(code))):
        assert compiled() == b"new"
    assert disk.files(disk.KERNELS) == []


def test_the_cache_keeps_to_its_bound_and_deletes_only_its_own(monkeypatch):
    monkeypatch.setitem(disk.LIMITS, disk.KERNELS, 64 * 8192)
    compiled()
    notes = disk.files(disk.KERNELS)[0].with_name("notes.txt")
    notes.write_bytes(bytes(100_000))
    for index in range(600):
        compiled(str(index), gives=bytes(3000))
    assert 64 * 4096 < disk.bytes_used(disk.KERNELS) <= 64 * 8192
    assert notes.exists()


def test_an_entry_beyond_the_bound_pushes_out_no_other(monkeypatch):
    monkeypatch.setitem(disk.LIMITS, disk.KERNELS, 64 * 8192)
    assert disk.write(disk.KERNELS, "0" * 32, b"small")
    assert not disk.write(disk.KERNELS, "0" * 31 + "1", bytes(9000))
    assert list(disk.read_all(disk.KERNELS)) == [b"small"]


def test_results_that_cannot_be_stored_are_bounded_in_memory(unwritable_cache):
    assert not any(tuned.keep(result((size,))) for size in range(1, 400))
    assert len(tuned.stored()) == 256


def race(is_killed):
    if is_killed:
        Path.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        compiled("a source that no other process has stored")
    for index in range(40):
        assert compiled(str(index), gives=bytes([index]) * 50_000) == bytes([index]) * 50_000


def test_an_entry_that_is_open_elsewhere_is_no_error_and_leaves_nothing():
    compiled(gives=b"old")
    (path,) = disk.files(disk.KERNELS)
    with path.open("rb"):
        disk.write(disk.KERNELS, path.name, b"other")
    assert disk.files(disk.KERNELS) == [path]
    assert compiled() in (b"old", b"other")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_eight_processes_race_and_one_is_killed_while_writing():
    # Forked from one interpreter, they start together.
    code = f"""
import os
from {__name__} import race
def start(is_killed):
    if not (child := os.fork()):
        race(is_killed)
        os._exit(0)
    return child
print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in [start(not each) for each in range(8)]))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == [str(-signal.SIGKILL), *["0"] * 7], done.stderr
    assert len(list(disk.read_all(disk.KERNELS))) == 40


def convert_and_tune(device, is_second):
    search.EFFORTS["fast"] = search.Effort(1, 600)
    if is_second:
        refusal = mock.Mock(side_effect=AssertionError("the cache missed"))
        # Only what was built from source is asked for its binary.
        jit.to_object = cuda_driver.compile_cubin = OpenCl._binary_of = conversions.search = disk.write = (
            refusal
        )
    x = np.arange(24 * 40, dtype=np.float32).reshape(24, 40)
    y = rs.convert(rs.permute(x, [0, 1], device=device), "RC", "CR", tune="fast")
    assert (rs.permute(y, [0, 1], device="cpu") == x.T).all()


def test_a_second_process_compiles_nothing_tunes_nothing_and_writes_nothing(backend, cache):
    in_new_process(convert_and_tune, backend.name, False)
    assert disk.files(disk.KERNELS)
    assert tuned.stored()
    before = snapshot(cache)
    in_new_process(convert_and_tune, backend.name, True)
    assert snapshot(cache) == before
