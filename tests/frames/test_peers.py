"""Against FFmpeg and OpenCV, on the legal values and even sizes for which they are close to exact."""

import numpy as np
import pytest

import restride as rs
from tests.frames.reference import Picture
from tests.support.backends import need

EXACT_CHROMA = 0x10 | 0x40000 | 0x2000 | 0x80000
"""FFmpeg's flags for nearest chroma at full resolution, rounded accurately and bit for bit."""


def legal(name, **colour):
    picture = Picture.random(0, name, 64, 48, **colour)
    picture.parts = {each: 16 + part % (220 if each == "Y" else 225) for each, part in picture.parts.items()}
    return picture


@pytest.mark.parametrize("range_", ["limited", "full"])
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
@pytest.mark.parametrize("name", ["yuv420p", "nv12"])
def test_ffmpeg_is_within_a_level(name, matrix, range_):
    av = need("av")
    theirs = av.VideoFrame.from_ndarray(legal(name).lay_out()[0].reshape(72, 64), format=name)
    theirs.colorspace, theirs.color_range = (
        {"bt601": 5, "bt709": 1}[matrix],
        {"limited": 1, "full": 2}[range_],
    )
    frame = rs.Frame.from_av(theirs)
    assert (frame.matrix, frame.range) == (matrix, range_)
    rgb = theirs.reformat(
        format="rgb24", interpolation=EXACT_CHROMA, src_color_range=theirs.color_range, dst_color_range=2
    ).to_ndarray()
    assert np.abs(rs.from_frame(frame, "HWC") - rgb).max() < 1


def test_a_frame_that_states_no_colours_gets_none():
    av = need("av")
    frame = rs.Frame.from_av(av.VideoFrame(6, 4, "yuv420p"))
    assert (frame.matrix, frame.range) == (None, None)
    assert rs.Frame.from_av(av.VideoFrame(6, 4, "yuvj420p"), matrix="bt601").range == "full"


@pytest.mark.parametrize(
    ("name", "code", "shape"),
    [
        ("nv12", "NV12", (72, 64)),
        ("nv21", "NV21", (72, 64)),
        ("yuv420p", "I420", (72, 64)),
        ("yv12", "YV12", (72, 64)),
        ("yuyv422", "YUY2", (48, 64, 2)),
        ("uyvy422", "UYVY", (48, 64, 2)),
    ],
)
def test_opencvs_colours_are_within_a_level(name, code, shape):
    cv2 = need("cv2")
    data = legal(name).lay_out()[0].reshape(shape)
    ours = rs.from_frame(rs.Frame(data, name, 64, 48, matrix="bt601", range="limited"), "HWC")
    assert np.abs(ours - cv2.cvtColor(data, getattr(cv2, f"COLOR_YUV2RGB_{code}"))).max() < 1


@pytest.mark.parametrize("size", [(37, 29), (151, 101), (32, 24)])
def test_opencvs_resizing_is_within_a_level(size):
    """With odd sides no centre lies on a pixel's edge, where OpenCV's 16-bit fractions may go either way."""
    cv2 = need("cv2")
    photo = np.random.default_rng(0).integers(0, 256, (47, 63, 3), np.uint8)
    frame = rs.Frame(photo, "rgb24", 63, 47)
    assert np.abs(rs.from_frame(frame, "HWC", size=size) - cv2.resize(photo, size)).max() < 1
    nearest = rs.from_frame(frame, "HWC", size=size, interpolation="nearest", dtype="uint8")
    np.testing.assert_array_equal(nearest, cv2.resize(photo, size, interpolation=cv2.INTER_NEAREST_EXACT))
