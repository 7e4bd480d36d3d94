"""From a result to its frame: resizing, letterboxes, boxes and points."""

import pickle

import numpy as np
import pytest

import restride as rs
from tests.frames import reference
from tests.frames.reference import Picture
from tests.frames.test_resizing import noise
from tests.frames.test_to_frame import assert_drawn
from tests.support.backends import Placed


def bilinear(pixels, size, crop=None):
    picture = Picture(
        "rgb24", *pixels.shape[1::-1], dict(zip("RGB", np.moveaxis(pixels, -1, 0), strict=True))
    )
    return np.moveaxis(reference.expected(picture, size=size, crop=crop), 0, -1)


@pytest.mark.usefixtures("_affordable_kernels")
def test_letterboxes_are_undone_for_frames_of_unlike_sizes(backend):
    pixels, pictures = (
        noise(0, 2, 16, 16, 3),
        [Picture.random(0, "nv12", *size) for size in ((40, 20), (12, 48))],
    )
    memories = [Placed(backend, picture.lay_out()[0]) for picture in pictures]
    frames = [picture.frame(memory.array) for picture, memory in zip(pictures, memories, strict=True)]
    x = backend.put(np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) / np.float32(4) - 8))
    rs.to_frame(x, "NCHW", frames, fit="letterbox", mean=32, std=4)
    for each, picture, memory, crop in zip(
        pixels, pictures, memories, ((0, 4, 16, 8), (6, 0, 4, 16)), strict=True
    ):
        assert_drawn(memory.read(), picture, bilinear(each, (picture.width, picture.height), crop), "rgb")


def test_a_mask_of_any_layout_is_stretched_to_its_frame():
    mask, memory = noise(0, 5, 7), np.zeros((10, 21), np.uint8)
    blocked = rs.convert(mask, "HW", "HW4w")
    rs.to_frame(
        blocked, "HW4w", rs.Frame(memory, "gray"), channels="y", sizes={"W": 7}, interpolation="nearest"
    )
    np.testing.assert_array_equal(memory, mask.repeat(2, 0).repeat(3, 1))


def test_a_shape_that_is_only_rounded_up_is_not_resized():
    codes, memory = noise(0, 2, 5) % 16, np.zeros((2, 5), np.uint8)
    fmt = rs.Format("HW", "uint4", align={"H": 1})
    rs.to_frame(rs.convert(codes, "HW", fmt), fmt, rs.Frame(memory, "gray"), channels="y")
    np.testing.assert_array_equal(memory, codes)


def test_points_land_where_their_pixels_do():
    pixels, options = np.zeros((300, 500), np.uint8), {"crop": (100, 40, 333, 200), "size": (160, 160)}
    pixels[100:130, 220:280] = 255
    result, box = (
        rs.from_frame(pixels, "HW", channels="gray", fit="letterbox", antialias=True, **options),
        rs.letterbox(pixels, **options),
    )
    centre = [(result.sum(axis) * (np.arange(160) + 0.5)).sum() / result.sum() for axis in (0, 1)]
    np.testing.assert_allclose(box.points_in_result([250, 115]), centre, atol=0.02)
    np.testing.assert_allclose(box.points_in_frame([[0, 32, 160, 128]]), [[100, 40, 433, 240]])
    np.testing.assert_allclose(box.boxes_in_frame([0, 32, 160, 96]), options["crop"])
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(box)).boxes_in_result(options["crop"]), [0, 32, 160, 96], atol=1e-9
    )
    assert tuple(box) == (160 / 333, 0, 32)
    assert box.boxes_in_frame([]).shape == (0, 4)


def test_boxes_stay_on_their_device(backend):
    box = rs.letterbox(np.zeros((100, 50, 3), np.uint8), (200, 200), rotate=90)
    result = box.boxes_in_frame(backend.put(np.float32([[[20, 70, 40, 10]]])))
    assert backend.get(result).tolist() == [[[10, 10, 20, 5]]]


def test_what_cannot_be_mapped_is_refused():
    box = rs.letterbox(np.zeros((4, 4), np.uint8), (8, 8))
    with pytest.raises(rs.ArgumentError, match="pairs of x and y"):
        box.points_in_frame([1, 2, 3])
    with pytest.raises(rs.ArgumentError, match="width and height"):
        box.boxes_in_result(np.zeros((2, 6)))
    with pytest.raises(rs.ArgumentError, match="one frame and one box"):
        rs.letterbox(np.zeros((4, 4), np.uint8), (8, 8), crop=[(0, 0, 1, 1), (0, 0, 2, 1)])
