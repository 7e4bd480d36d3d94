"""Tensors and files for the tests, made without restride."""

import contextlib
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize

from tests.support.oracle import Layout

DATA = Path(__file__).parents[1] / "data"


def counting(*shape, dtype="float32"):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


def noise(*shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def packed(logical, axes, order, *blocks, fill=0):
    """`blocks` are (axis, size, step), slowest first."""
    return Layout([(axis, None, 1) for axis in order] + list(blocks)).pack(logical, axes, fill)


def nchw4c(logical):
    return packed(logical, "NCHW", "NCHW", ("C", 4, 1))


def link(path, target):
    """Windows lets only some users make symbolic links, and Wine only pretends to."""
    with contextlib.suppress(OSError):
        Path(path).symlink_to(Path(target))
    if not Path(path).is_symlink():
        assert sys.platform == "win32"
        pytest.skip("this user cannot make symbolic links")


def pixels(restride, name, options=""):
    """A picture as the command reads it."""
    restride(f"convert '{name}' pixels.npy --to HWC {options}")
    return np.load("pixels.npy")


def assert_equal(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def npy_bytes(header, data=b""):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + data


def raw_tensors(path):
    """As the safetensors package reads them: (dtype, shape, bytes) by name."""
    tensors = deserialize(Path(path).read_bytes())
    return {name: (each["dtype"], tuple(each["shape"]), bytes(each["data"])) for name, each in tensors}
