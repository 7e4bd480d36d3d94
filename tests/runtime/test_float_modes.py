"""Results do not depend on how the caller's thread rounds or flushes, and the thread gets its mode back."""

import contextlib
import ctypes
import functools
import platform
import struct
import sys
import zlib

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.processes import in_new_process

IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
BITS = {
    "up": 1 << 22 if IS_ARM else 2 << 13,
    "down": 2 << 22 if IS_ARM else 1 << 13,
    "toward zero": 3 << 22 if IS_ARM else 3 << 13,
    "flushing": 1 << 24 | 1 << 19 if IS_ARM else 1 << 15 | 1 << 6,
}
"""Of Arm's FPCR, or of x86's MXCSR."""

pytestmark = [
    pytest.mark.skipif(sys.platform == "darwin", reason="the layout of its fenv_t has not been checked"),
    pytest.mark.parametrize("mode", BITS),
]


@contextlib.contextmanager
def in_mode(mode):
    if sys.platform == "win32":
        control, mask = ctypes.CDLL("ucrtbase")._controlfp, 0x3000300
        wanted = {"up": 0x200, "down": 0x100, "toward zero": 0x300, "flushing": 0x1000000}[mode]
        control(wanted, mask)
        try:
            yield
            assert control(0, 0) & mask == wanted
        finally:
            control(0, mask)
        return
    libm, offset = ctypes.CDLL("libm.so.6"), 0 if IS_ARM else 28
    usual, changed = ctypes.create_string_buffer(64), ctypes.create_string_buffer(64)
    libm.fegetenv(usual)
    libm.fegetenv(changed)
    struct.pack_into("I", changed, offset, struct.unpack_from("I", usual, offset)[0] | BITS[mode])
    libm.fesetenv(changed)
    try:
        yield
        libm.fegetenv(changed)
        assert struct.unpack_from("I", changed, offset)[0] & BITS[mode] == BITS[mode]
    finally:
        libm.fesetenv(usual)


def test_casts(mode):
    x = np.float32([2.25, -2.75, 0.5, 1e-40, -1e-45, 3e-6, 1 + 2**-12, np.nan] * 9)
    x.view("u4")[-1] = 0x7F800001
    for dtype in ("int8", "uint8", "int32", "float16", "bfloat16", "float64"):
        with in_mode(mode):
            result = rs.convert(x, "C", "C", dtype=dtype)
        oracle.assert_same(result, oracle.convert_values(x, dtype))


def everything_that_computes(number):
    pixels = np.arange(4 * 40 * 3).astype("uint8").reshape(4, 40, 3)
    frame = rs.Frame(pixels.reshape(-1)[:240], "nv12", 40, 4, matrix="bt709", range="limited")
    weight = np.arange(-160, 160).astype("float16").reshape(5, 64)
    return [
        rs.convert(pixels, "HWC", "CHW", mean=number, std=number),
        rs.convert(pixels, "HWC", "CHW", mean=[1e-40, 0, number]),
        rs.convert(weight, "NK", rs.Format("NK", "int8", quant=rs.Quant(number))),
        rs.convert(pixels, "HWC", rs.Format("HWC4c", "float16", fill=number)),
        rs.from_frame(frame, "CHW", size=(int(number) + 17, 7), border=number, fit="letterbox"),
        rs.weights.quantize(weight, "q8_0")["blocks"],
    ]


def print_digest(mode, number):
    with in_mode(mode) if mode else contextlib.nullcontext():
        results = everything_that_computes(number)
    print(*(zlib.crc32(result.tobytes()) for result in results))


@functools.cache
def usual_digest():
    return in_new_process(print_digest, "", 3.3)


def test_values_that_the_host_prepares(mode):
    assert in_new_process(print_digest, mode, 3.3) == usual_digest()
