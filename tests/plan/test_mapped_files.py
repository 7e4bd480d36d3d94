"""An `x` and an `out` that map one file."""

import mmap
import sys

import numpy as np
import pytest

import restride as rs
from restride._plan import mapped_files
from tests.support.tensors import counting

SHAPE = (128, 128)
VALUES = counting(2, *SHAPE)


@pytest.fixture(params=["listed by the system", "known by name"])
def path(request, tmp_path, monkeypatch):
    if request.param == "known by name":
        monkeypatch.setattr(mapped_files, "_MAPS", tmp_path / "absent")
    VALUES.tofile(tmp_path / "data")
    return tmp_path / "data"


def mapped(path, mode="r+", offset=0):
    return np.memmap(path, np.float32, mode, offset, SHAPE)


@pytest.mark.parametrize("offset", [0, 4, VALUES[0].nbytes - 4])
@pytest.mark.parametrize("viewed", [lambda array: array, np.asarray])
def test_the_same_bytes_of_a_file_are_refused(path, offset, viewed):
    link = path.with_name("link")
    link.hardlink_to(path)
    plan = rs.plan(VALUES[0], "HW", "WH")
    for call in (plan, lambda x, out: rs.convert(x, "HW", "WH", out=out)):
        out = viewed(mapped(link, offset=offset))
        for _ in range(4):
            call(VALUES[0], out=viewed(mapped(path, "c", offset)))
        with pytest.raises(rs.ArgumentError, match="in the file that both map"):
            call(viewed(mapped(path, "r")), out=out)
    assert path.read_bytes() == VALUES.tobytes()


def test_other_bytes_another_file_and_a_private_copy_are_written(path):
    other = np.memmap(path.with_name("other"), np.float32, "w+", shape=SHAPE)
    for out in (mapped(path, offset=VALUES[0].nbytes), other, mapped(path, "c")):
        np.testing.assert_array_equal(rs.convert(mapped(path, "r"), "HW", "WH", out=out), VALUES[0].T)
    rs.convert(mapped(path)[::2], "HW", "HW", out=mapped(path)[1::2])
    np.testing.assert_array_equal(mapped(path)[1::2], VALUES[0, ::2])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file a bare mmap maps")
def test_two_bare_mappings_are_refused(tmp_path):
    (tmp_path / "data").write_bytes(bytes(64))
    with (tmp_path / "data").open("r+b") as file:
        x, out = (mmap.mmap(file.fileno(), 0) for _ in range(2))
    with pytest.raises(rs.ArgumentError, match="both map"):
        rs.convert(x, "HW", "WH", sizes={"H": 8, "W": 8}, out=out)
