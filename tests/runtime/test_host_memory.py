"""The one large block that is kept for the next result is never one that is still in use."""

import weakref

import numpy as np

import restride as rs

SHAPE = (2048, 2048)


def transposed(value, dst="WH"):
    return rs.convert(np.broadcast_to(np.float32(value), SHAPE), "HW", dst)


def test_a_freed_result_lends_its_memory_to_the_next():
    address = transposed(1).ctypes.data
    elsewhere = np.ones(SHAPE, np.float32)
    assert transposed(2).ctypes.data == address != elsewhere.ctypes.data


def test_a_large_temporary_leaves_that_memory_to_the_result():
    """These weights are strided, so they are first copied."""
    blocks = np.zeros((4096, 2 * 34 * 128), np.uint8)[:, ::2]
    first = rs.weights.dequantize({"blocks": blocks}, "q8_0")
    memory = weakref.ref(first.base.base._memory)
    del first
    assert np.shares_memory(rs.weights.dequantize({"blocks": blocks}, "q8_0"), memory())


def test_a_view_keeps_its_memory():
    row = transposed(1)[5]
    assert not np.shares_memory(row, transposed(2))
    assert (row == 1).all()


def test_gaps_are_zero_after_a_result_of_the_same_size():
    transposed(1)
    result = rs.convert(np.ones((2048, 2040), np.float32), "HW", rs.Format("HW", align={"H": 64}))
    assert not result.reshape(SHAPE)[:, 2040:].any()
