"""Small inputs, and the right answers to conversions that many tests share."""

import math

import numpy as np

from tests.support import oracle
from tests.support.backends import POISON


def counting(*shape, dtype="float32"):
    """1, 2, 3 and so on, starting again before float16 or the dtype would stop being exact."""
    period = 127 if oracle.numpy_dtype(dtype).itemsize == 1 else 2039
    return (np.arange(math.prod(shape)) % period + 1).astype(oracle.numpy_dtype(dtype)).reshape(shape)


def poisoned(*shape, dtype="float32"):
    dtype = oracle.numpy_dtype(dtype)
    return np.full(math.prod(shape) * dtype.itemsize, POISON, np.uint8).view(dtype).reshape(shape)


def raw(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def packed(nchw, block=4):
    """NCHW as NCHW4c, or with another block."""
    return oracle.Layout([("N", None, 1), ("C", None, block), *_plane(), ("C", block, 1)]).pack(
        nchw, "NCHW", 0
    )


def as_texture(nchw):
    """NCHW as NH|CW4c."""
    n, _, h, _ = nchw.shape
    return packed(nchw).transpose(0, 2, 1, 3, 4).reshape(n * h, -1, 4)


def sizes_of(array, axes="NCHW"):
    return dict(zip(axes, array.shape, strict=True))


def _plane():
    return ("H", None, 1), ("W", None, 1)
