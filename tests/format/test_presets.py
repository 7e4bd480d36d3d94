"""Presets whose layout, or whose very meaning, depends on the dtype."""

import numpy as np
import pytest

import restride as rs
from tests.support.tensors import counting, packed

X = counting(1, 40, 2, 3)


@pytest.mark.parametrize(
    ("preset", "halves", "bytes_"),
    [
        ("ascend.NC1HWC0", "NCHW16c", "NCHW32c"),
        ("ascend.FRACTAL_Z", "IHWO16o16i", "IHWO16o32i"),
        ("ascend.FRACTAL_NZ", "KM16m16k", "KM16m32k"),
    ],
)
def test_ascend_has_longer_blocks_of_one_byte_types(preset, halves, bytes_):
    for fmt in (
        rs.Format(preset, "int8"),
        rs.Format(rs.Format(preset), "uint8"),
        rs.Format(f"{preset}; dtype=int8"),
    ):
        assert fmt.layout == rs.Format(str(fmt)).layout == bytes_
        assert rs.Format(fmt, "bfloat16").layout == halves
    with pytest.raises(rs.ArgumentTypeError, match="8 bits or more"):
        rs.Format(preset, "int4")


def test_ascend_int8_is_written_and_identified():
    x = np.random.default_rng(0).integers(-99, 99, X.shape, np.int8)
    dump = rs.convert(x, "NCHW", rs.Format("ascend.NC1HWC0", "int8"))
    np.testing.assert_array_equal(dump, packed(x, 32))
    assert any("ascend.NC1HWC0" in match.presets for match in rs.identify(dump, x, "NCHW"))


@pytest.mark.parametrize("name", ["HWC8", "HWC16", "DHWC8", "CHW2", "CHW4", "CHW16", "CDHW32", "DLA_LINEAR"])
def test_tensorrt_formats_refuse_dtypes_that_they_lack(name):
    preset = f"trt.{name}"
    layout = rs.Format(preset).layout
    rs.convert(X, "NCHW", layout)
    for call in (lambda: rs.convert(X, "NCHW", preset), lambda: rs.Format(preset, "float32")):
        with pytest.raises(rs.ArgumentTypeError, match=f"float16.*not float32.*{layout}"):
            call()
    halves = rs.convert(X, "NCHW", preset, dtype="float16")
    sizes = {axis: dict(zip("NCHW", X.shape, strict=True)).get(axis, 1) for axis in rs.Format(preset).axes}
    np.testing.assert_array_equal(rs.convert(halves, preset, "NCHW", sizes=sizes), X)


@pytest.mark.parametrize("block", [4, 32])
def test_cudnn_takes_codes_and_not_real_values(block):
    preset, x = f"cudnn.INT8x{block}", np.full((1, 1, 1, 1), 0.3, np.float32)
    with pytest.raises(rs.ArgumentTypeError, match="needs quant"):
        rs.convert(x, "NCHW", preset)
    assert rs.convert(x, "NCHW", rs.Format(preset, quant=rs.Quant(0.1))).flat[0] == 3
    codes = counting(*X.shape, dtype="int8")
    np.testing.assert_array_equal(rs.convert(codes, "NCHW", preset), packed(codes, block))
