"""Frames whose arrays say their size."""

import pickle

import numpy as np
import pytest

import restride as rs
from tests.frames.reference import Picture, planes_of
from tests.frames.test_frame import COLOUR, assert_shows
from tests.support.backends import Placed, need


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("gray", "u1", (4, 6)),
        ("gray", "u1", (4, 6, 1)),
        ("gray16le", "u2", (4, 6)),
        ("gray16le", "u1", (4, 6, 2)),
        ("bgr24", "u1", (4, 6, 3)),
        ("bgr0", "u1", (4, 6, 4)),
        ("rgbf32le", "f4", (4, 6, 3)),
        ("yuyv422", "u1", (4, 6, 2)),
        ("nv12", "u1", (6, 6)),
        ("yuv420p", "u1", (6, 6)),
        ("p010", "u2", (6, 6)),
        ("yuv422p10le", "u2", (8, 6)),
        ("nv24", "u1", (12, 6)),
        ("yuva420p", "u1", (10, 6)),
        ("yuv444p", "u1", (3, 4, 6)),
        ("rgbapf32le", "f4", (4, 4, 6)),
    ],
)
def test_one_array(name, dtype, shape):
    data = np.zeros(shape, dtype)
    frame, flat = rs.Frame(data, name), rs.Frame(data.tobytes(), name, 6, 4)
    assert (frame.width, frame.height, frame.strides, frame.offsets) == (6, 4, flat.strides, flat.offsets)


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (1, 3), (3, 3), (5, 3)])
@pytest.mark.parametrize("name", ["yuv420p", "nv12", "gbrp", "rgb24"])
def test_a_list_of_planes(name, size):
    picture = Picture.random(0, name, *size)
    planes = planes_of(name, picture.parts)
    if name in ("nv12", "rgb24"):
        planes[-1] = planes[-1].reshape(len(planes[-1]), -1, 2 if name == "nv12" else 3)
    frame, told = rs.Frame(planes, name), rs.Frame([plane.tobytes() for plane in planes], name, *size)
    assert (frame.width, frame.height, frame.strides) == (*size, told.strides)


def test_the_shape_is_that_of_the_stored_picture():
    picture = Picture.random(0, "nv12", 6, 4, rotate=90)
    assert_shows(rs.Frame(picture.lay_out()[0].reshape(6, 6), "nv12", rotate=90, **COLOUR), picture)


VIEWS = {
    "whole": lambda chw: chw,
    "crop": lambda chw: chw[:, 1:5, 2:7],
    "rows": lambda chw: chw[:, :4],
    "backwards": lambda chw: chw[::-1, ::-1],
    "planes take turns": lambda chw: chw.reshape(6, 3, 8).swapaxes(0, 1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_planes_in_one_array_bring_their_own_strides(cpu, view):
    chw = VIEWS[view](np.arange(144, dtype=np.uint8).reshape(3, 6, 8))
    memory = Placed(cpu, chw)
    frame = rs.Frame(memory.array, "rgbp")
    for each in (frame, pickle.loads(pickle.dumps(frame)), rs.Frame(chw, "rgbp", *chw.shape[:0:-1])):
        np.testing.assert_array_equal(rs.from_frame(each, "CHW"), chw)
    rs.to_frame(np.float32(255 - chw), "CHW", frame)
    np.testing.assert_array_equal(memory.read(), 255 - chw)


@pytest.mark.usefixtures("_affordable_kernels")
def test_planes_with_gaps_go_to_a_device_or_lie_on_one(gpu):
    chw = np.arange(144, dtype=np.uint8).reshape(3, 6, 8)[::-1, 1:5, 2:7]
    for data in (chw, gpu.put(chw)):
        np.testing.assert_array_equal(
            gpu.get(rs.from_frame(rs.Frame(data, "rgbp"), "CHW", device=gpu.device)), chw
        )


def test_a_crop_of_a_tensor_is_pickled():
    crop = need("torch").arange(144.0).reshape(3, 6, 8)[:, 1:5, 2:7]
    frame = pickle.loads(pickle.dumps(rs.Frame(crop, "rgbpf32le")))
    assert rs.from_frame(frame, "CHW").equal(crop)


def zeros(*shape):
    return np.zeros(shape, np.uint8)


@pytest.mark.parametrize(
    ("data", "name", "options", "message"),
    [
        (bytes(24), "gray", {}, r"uint8 \(24,\), which does not say the size .* give width and height"),
        (zeros(4, 6), "rgb24", {}, r"shape \(height, width, 3\)"),
        (zeros(3, 4, 6), "rgb24", {}, r"shape \(height, width, 3\)"),
        (zeros(4, 6), "gray16le", {}, r"uint16 array of shape \(height, width\)"),
        (zeros(4, 6, 3), "rgbp", {}, r"shape \(3, height, width\), or a list of 3 planes"),
        (zeros(4, 5, 2), "yuyv422", {}, "an even width"),
        (zeros(7, 6), "nv12", {}, r"\(height \* 3/2, width\) with even sides"),
        (zeros(6, 5), "yuv420p", {}, "even sides"),
        ([zeros(4, 6), zeros(4, 6)], "nv12", {}, r"uint8 \(4, 6\), uint8 \(4, 6\), which"),
        ([zeros(4, 6), bytes(12)], "nv12", {}, "each in its own shape"),
        ([], "gray", {}, "a list of 0"),
        (zeros(0, 6), "gray", {}, "height is 0"),
        (zeros(4, 6), "gray", {"width": 6}, "give both, or neither"),
        (zeros(4, 6), "gray", {"strides": 6}, "with strides or offsets"),
        (zeros(4, 6, 3).transpose(2, 0, 1), "rgbp", {}, "rows of data must be contiguous"),
        (zeros(3, 4, 6), "rgbp", {"width": 4, "height": 6}, "says 6 wide and 4 high"),
        (zeros(3, 5, 6)[:, :4], "rgbp", {"width": 6, "height": 4, "offsets": (0, 0, 0)}, "its own strides"),
    ],
)
def test_shapes_that_do_not_say_a_size_are_refused(data, name, options, message):
    with pytest.raises(rs.ArgumentError, match=message):
        rs.Frame(data, name, **options)
