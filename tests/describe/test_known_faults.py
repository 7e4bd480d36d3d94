"""Conversions that other tools have got wrong."""

import numpy as np
import pytest

import restride as rs
from tests.support.backends import Placed
from tests.support.tensors import counting, poisoned


def test_padding_is_not_returned_as_data(backend):
    x = np.float32([1, 0, 0, 0, 2, 0, 0, 0]).reshape(1, 1, 1, 2, 4)
    assert backend.convert(x, "NCHW4c", "NCHW", sizes={"C": 1}).tolist() == [[[[1, 2]]]]
    with pytest.raises(rs.ArgumentError, match=r"sizes=\{'C': "):
        backend.convert(x, "NCHW4c", "NCHW")


def test_padding_is_written_into_a_dirty_out(backend):
    out = Placed(backend, poisoned(1, 1, 2, 1, 4))
    rs.convert(backend.put(counting(1, 1, 2, 3)), "NHWC", "NHWC4c", out=out.array)
    assert out.read().ravel().tolist() == [1, 2, 3, 0, 4, 5, 6, 0]


def test_fewer_channels_than_one_block(backend):
    result = backend.convert(counting(1, 7, 1, 5), "NCHW", "nChw8c").ravel()
    assert result.tolist() == [c * 5 + w + 1 if c < 7 else 0 for w in range(5) for c in range(8)]


def test_block_to_block_keeps_every_channel(backend):
    result = backend.convert(counting(1, 3, 1, 1, 8), "NCHW8c", "NCHW16c", sizes={"C": 24})
    assert result.ravel().tolist() == [*range(1, 25), *[0] * 8]


def test_ncnn_planes_start_every_16_bytes(backend):
    result = backend.convert(counting(2, 3, 3), "CHW", "ncnn.pack1")
    assert result.tolist() == [*range(1, 10), 0, 0, 0, *range(10, 19), 0, 0, 0]


def test_strides_are_honoured(backend):
    x = np.arange(6, dtype="float32").reshape(2, 3)
    assert backend.convert(x.T, "RC", "RC").ravel().tolist() == [0, 3, 1, 4, 2, 5]
    assert backend.convert(x[:, ::-1], "RC", "RC").ravel().tolist() == [2, 1, 0, 5, 4, 3]


def test_a_layout_is_not_guessed_from_equal_extents(backend):
    x = np.arange(8, dtype="float32").reshape(1, 2, 2, 2)
    assert backend.convert(x, "NCHW", "NHWC").ravel().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_body_and_tail_round_alike(backend):
    result = backend.convert(np.full(17, 1.00048828125, "float32"), "C", "C", dtype="float16")
    assert result.view("uint16").tolist() == [0x3C00] * 17


@pytest.mark.parametrize(("saturate", "expected"), [(False, [0x7BFF, 0x7C00]), (True, [0x7BFF, 0x7BFF])])
def test_overflow_to_float16(backend, saturate, expected):
    result = backend.convert(np.float32([65519, 65520]), "C", "C", dtype="float16", saturate=saturate)
    assert result.view("uint16").tolist() == expected


def test_mean_and_std_follow_the_order_of_a_reversed_view(backend):
    bgr = np.uint8([[[10, 20, 30]]])
    assert backend.convert(bgr[..., ::-1], "HWC", "HWC", std=(1, 1 / 2, 1 / 3)).tolist() == [[[30, 40, 30]]]
