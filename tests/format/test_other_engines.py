"""Other engines' own Python packages, given bytes that restride packed."""

import ctypes
import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import restride as rs
from tests.support.backends import need
from tests.support.capsules import pointer_in
from tests.support.tensors import counting, sizes_of


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def convolved(x, weights, bias):
    windows = sliding_window_view(x, weights.shape[2:], (2, 3))
    return np.einsum("nchwyx,ocyx->nohw", windows, weights) + bias[:, None, None]


def convolved_by_mnn(layout, x, weights, bias):
    """MNN gets its packed input, and gives its packed output, as raw memory."""
    expr = need("MNN").expr
    stored = rs.convert(x, "NCHW", layout).ravel()
    given = expr.placeholder(list(x.shape), expr.NC4HW4, expr.float)
    given.write([0.0] * given.size)
    floats_at(pointer_in(given.ptr), stored.size)[:] = stored
    constants = [expr.const(each.ravel().tolist(), list(each.shape), expr.NCHW) for each in (weights, bias)]
    result = expr.conv2d(given, *constants)
    assert result.data_format == expr.NC4HW4
    sizes = dict(zip("NCHW", result.shape, strict=True))
    count = rs.Format(layout, "float32").nbytes(sizes) // 4
    return rs.convert(floats_at(pointer_in(result.ptr), count), layout, "NCHW", sizes=sizes)


def test_mnn_computes_the_right_convolution():
    rng = np.random.default_rng(0)
    x, weights, bias = (rng.integers(-4, 5, shape).astype("f4") for shape in [(2, 6, 7, 9), (5, 6, 3, 3), 5])
    expected = convolved(x, weights, bias)
    np.testing.assert_allclose(convolved_by_mnn("mnn.NC4HW4", x, weights, bias), expected, atol=1e-3)
    # The layout that the name suggests, with the batch outside, must not pass.
    assert abs(convolved_by_mnn("NCHW4c", x, weights, bias) - expected).max() > 1


@pytest.mark.parametrize("pack", [1, 4, 8, 16])
def test_ncnn_packs_the_same_bytes(pack):
    ncnn = need("ncnn")
    x = counting(32, 3, 5)
    mat = ncnn.convert_packing(ncnn.Mat(x).clone(), pack)
    assert mat.elempack == pack
    # Mat.numpy() refuses packed data, and only the text of a Mat gives its address.
    theirs = floats_at(int(re.search(r"data=(?:0x)+(\w+)", repr(mat))[1], 16), mat.total() * pack)
    ours = rs.convert(x, "CHW", f"ncnn.pack{pack}")
    assert ours.shape == theirs.shape
    np.testing.assert_array_equal(*(each.reshape(mat.c, -1)[:, : 15 * pack] for each in (ours, theirs)))
    np.testing.assert_array_equal(rs.convert(theirs, f"ncnn.pack{pack}", "CHW", sizes=sizes_of(x, "CHW")), x)


@pytest.mark.parametrize("shape", [(8, 5, 7), (8, 4, 4), (1, 5, 7)])
def test_a_real_mat_is_read_and_written(shape):
    ncnn = need("ncnn")
    x = counting(*shape)
    np.testing.assert_array_equal(rs.convert(ncnn.Mat(x).clone(), "ncnn.pack1", "HWC"), x.transpose(1, 2, 0))
    mat = ncnn.Mat(*shape[::-1])
    assert rs.convert(x, "CHW", "ncnn.pack1", out=mat) is mat
    np.testing.assert_array_equal(mat.numpy(), x)


def test_an_array_with_the_shape_of_a_format_with_gaps():
    x = counting(8, 5, 7)
    np.testing.assert_array_equal(rs.convert(x, "ncnn.pack1", "CHW"), x)
    with pytest.raises(rs.ArgumentError, match=r"has \(144, 28, 4\)"):
        rs.convert(x, "CHW", "ncnn.pack1", out=np.empty_like(x))
    # Rows of 5 that are padded to 8 look like rows of 8.
    with pytest.raises(rs.ArgumentError, match="give sizes"):
        rs.convert(counting(3, 8), "HW; align=H:32", "WH")
    assert rs.convert(counting(3, 8)[:, :5], "HW; align=H:32", "WH").shape == (5, 3)
