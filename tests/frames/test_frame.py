"""How buffers are described, and what is refused."""

import numpy as np
import pytest

import restride as rs
from tests.frames import reference
from tests.frames.reference import FORMATS, Picture, planes_of
from tests.support.backends import need

COLOUR = {"matrix": "bt601", "range": "limited"}


def assert_shows(frame, picture):
    np.testing.assert_allclose(
        np.asarray(rs.from_frame(frame, "CHW")), reference.expected(picture), atol=0.01
    )


@pytest.mark.parametrize("size", [(6, 4), (5, 3)])
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gray"])
def test_planes_follow_one_another_or_come_as_a_list(name, size):
    picture = Picture.random(0, name, *size)
    planes = planes_of(name, picture.parts)
    for data in (
        b"".join(plane.tobytes() for plane in planes),
        planes,
        [bytearray(plane) for plane in planes],
    ):
        assert_shows(rs.Frame(data, name, *size, **COLOUR), picture)


@pytest.mark.parametrize(
    ("name", "stride", "strides", "offsets"),
    [
        ("nv12", 2048, (2048, 2048), (0, 2048 * 1080)),
        ("I420", 2048, (2048, 1024, 1024), (0, 2048 * 1080, 2048 * 1350)),
        ("p010le", 4096, (4096, 4096), (0, 4096 * 1080)),
        ("YUY2", None, (3840,), (0,)),
    ],
)
def test_one_stride_gives_the_others(name, stride, strides, offsets):
    frame = rs.Frame(np.empty(8 << 20, np.uint8), name, 1920, 1080, strides=stride)
    assert (frame.strides, frame.offsets) == (strides, offsets)


def test_arrays_bring_their_own_strides():
    picture = Picture.random(0, "bgr24", 5, 4)
    roomy = np.zeros((9, 8, 3), np.uint8)
    for view in (roomy[2:6, 1:6], roomy[7::-2, 3:]):
        view[...] = planes_of("bgr24", picture.parts)[0].reshape(4, 5, 3)
        assert_shows(rs.Frame(view, "bgr", 5, 4), picture)


@pytest.mark.parametrize(("name", "dtype"), [("nv12", "u1"), ("yuv420p", "u1"), ("p010", "u2")])
def test_all_planes_in_one_array_of_rows_as_opencv_keeps_them(name, dtype):
    picture = Picture.random(0, name, 8, 4)
    assert_shows(rs.Frame(picture.lay_out()[0].view(dtype).reshape(6, 8), name, 8, 4, **COLOUR), picture)


def test_nothing_is_copied_and_the_result_is_of_the_datas_library():
    torch = need("torch")
    data = torch.zeros(2, 2, dtype=torch.uint8)
    frame = rs.Frame(data, "gray", 2, 2)
    data[1, 0] = 7
    assert frame.data is data
    assert torch.equal(rs.from_frame(frame, "HW", channels="y"), data.float())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((bytes(23), "nv12", 4, 4), {}, "too short: it has 23 bytes, but plane 1 .* ends at 24"),
        ((bytes(24), "nv12", 4, 4), {"strides": 6}, "too short"),
        ((bytes(24), "nv12", 4, 4), {"offsets": (0, 17)}, "too short"),
        ((bytes(24), "nv12", 4, 4), {"offsets": (-1, 16)}, "offset -1"),
        ((bytes(99), "rgb24", 4, 4), {"strides": 4}, "a row has 12 bytes; strides count bytes"),
        ((bytes(99), "gray", 4, 4), {"strides": -4}, "stride .* is -4"),
        ((bytes(99), "i420", 4, 4), {"strides": (4, 2)}, "strides has 2 values, but needs 3"),
        (([bytes(99)] * 3, "nv12", 4, 4), {}, "2 planes, but data is a list of 3"),
        ((bytes(99), "nv16", 4, 4), {}, "unknown pixel format"),
        ((bytes(99), "gray", 0, 4), {}, "width is 0"),
        ((bytes(99), "gray", 4, 40000), {}, "from 1 to 32767"),
        ((bytes(99), "gray", 4.5, 4), {}, "whole number"),
        ((bytes(99), "nv12", 4, 4), {"matrix": "srgb"}, "bt601"),
        ((bytes(99), "nv12", 4, 4), {"range": "wide"}, "limited"),
        ((np.zeros((4, 4, 4), "u1"), "rgb24", 4, 4), {}, "has 3 bytes"),
        ((np.zeros((3, 4, 4), "u1"), "rgb24", 4, 4), {}, "has 3 bytes"),
        ((np.zeros((4, 4, 3), "f4"), "rgb24", 4, 4), {}, "dtype float32"),
        ((np.zeros((4, 4, 3), "u1")[..., ::-1], "rgb24", 4, 4), {}, "rows of data must be contiguous"),
        ((np.zeros((4, 9), "u1")[:, :4], "gray", 4, 5), {}, "does not hold the 5 rows"),
        ((np.zeros((4, 9), "u1")[:, :4], "gray", 4, 3), {"offsets": 2}, "its own strides"),
        (("frame.yuv", "gray", 4, 4), {}, "expected an array"),
    ],
)
def test_bad_frames_are_refused(arguments, options, message):
    with pytest.raises(rs.Error, match=message):
        rs.Frame(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": (2, 0, 3, 4)}, "outside the 4 x 4 frame"),
        ({"crop": (-1, 0, 2, 2)}, "outside"),
        ({"crop": (0, 0, 0, 2)}, "empty"),
        ({"crop": (0, 0, 2)}, r"\(x, y, width, height\)"),
        ({"size": 224}, r"\(width, height\)"),
        ({"size": (0, 4)}, "width in size is 0"),
        ({"channels": "hsv"}, "channels is 'hsv'"),
        ({"fit": "cover"}, "letterbox"),
        ({"interpolation": "bicubic"}, "nearest"),
        ({"border": 256}, "from 0 to 255"),
        ({"border": (1, 2)}, "one for each channel"),
        ({"mean": (1, 2)}, "mean has 2 values"),
        ({"out": np.zeros((3, 4, 5), "f4")}, "shape"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(rs.Error, match=message):
        rs.from_frame(rs.Frame(bytes(48), "rgb24", 4, 4), "CHW", **options)


def test_bad_lists_are_refused():
    small, large = rs.Frame(bytes(4), "gray", 2, 2), rs.Frame(bytes(9), "gray", 3, 3)
    for frames, layout, message in [
        ([], "NCHW", "empty"),
        ([small, large], "NCHW", "differ in size"),
        ([small, small], "CHW", "extent must be 1"),
        (np.zeros((2, 2), "u1"), "CHW", "expected a Frame"),
    ]:
        with pytest.raises(rs.Error, match=message):
            rs.from_frame(frames, layout)
