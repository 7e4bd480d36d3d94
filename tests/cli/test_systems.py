"""The links, locks, paths, pipes and encodings of each system."""

import gc
import mmap
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import restride as rs
from tests.cli.samples import assert_equal, counting, link

X = counting(2, 3)
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(Path(rs.__file__).parents[1]), *filter(None, sys.path)])
}


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.bin"])
def test_the_input_is_no_longer_mapped_when_it_is_replaced(restride, monkeypatch, name):
    """Windows would refuse the rename."""
    np.save("first.npy", X)
    restride(f"convert first.npy {name} --from NK --to NK")
    maps, replace = weakref.WeakSet(), Path.replace

    class Tracked(mmap.mmap):
        def __init__(self, *arguments, **options):
            maps.add(self)

    def checked(path, target):
        assert Path(target).name != name or not maps
        return replace(path, target)

    gc.disable()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(mmap, "mmap", Tracked)
            patch.setattr(Path, "replace", checked)
            restride(f"convert {name} {name} --from NK --from-dtype float32 --size K=3 --to KN --dtype half")
    finally:
        gc.enable()
    restride(f"convert {name} last.npy --from KN --from-dtype half --size K=3 --to KN")
    assert_equal(np.load("last.npy"), X.T.astype("float16"))


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows keeps an open file from being replaced")
def test_an_output_that_another_program_has_open_stays(restride):
    np.save("x.npy", X)
    with Path("x.npy").open("rb"):
        assert "close the program" in restride.refuses("convert x.npy x.npy --from NK --to KN")
    assert [path.name for path in Path().iterdir()] == ["x.npy"]
    assert_equal(np.load("x.npy"), X)


def test_other_snapshots_of_the_hubs_cache_stay_as_they_were(restride):
    Path("blobs").mkdir()
    save_file({"w": X}, "blobs/1234")
    old, new = (Path("snapshots", name, "model.safetensors") for name in ("old", "new"))
    for path in (old, new):
        path.parent.mkdir(parents=True)
        link(path, "../../blobs/1234")
    restride(f"convert '{new}' '{new}' --from NK --to KN")
    assert_equal(load_file(new)["w"], X.T)
    assert_equal(load_file(old)["w"], X)


def test_a_path_is_shown_as_it_was_typed(restride):
    path = Path("my files", "é.npy").absolute()
    assert f"cannot read '{path}'" in restride.refuses(f"convert '{path}' y.npy --from NK --to KN")


@pytest.mark.parametrize("encoding", ["cp1252", "cp437"])
def test_names_that_a_pipes_encoding_lacks_are_spelled_out(restride, encoding):
    np.save("é名.npy", X)
    done = subprocess.run(
        [sys.executable, "-m", "restride", "convert", "é名.npy", "é名.npy", "--from", "NK", "--to", "KN"],
        env=ENVIRONMENT | {"PYTHONIOENCODING": encoding},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
    )
    assert done.stdout.decode(encoding).splitlines()[-1].endswith("bytes to é\\u540d.npy")
    assert_equal(np.load("é名.npy"), X.T)


def test_a_pipe_whose_reader_has_left_gets_no_complaint():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        streams = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": subprocess.PIPE}
        done = subprocess.run([sys.executable, "-m", "restride", "formats"], env=ENVIRONMENT, **streams)
    assert (done.returncode, done.stderr) == (1, b"")
