"""How buffers are described, and what is refused."""

import copy
import pickle
import pickletools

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
    nbytes = 3840 * 1080 if stride is None else stride * 1620
    frame = rs.Frame(np.empty(nbytes, np.uint8), name, 1920, 1080, strides=stride)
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


@pytest.mark.parametrize("shape", [(1, 72), (72, 1), (24, 3), (4, 18)])
def test_a_shape_that_contradicts_nothing_is_taken(shape):
    picture = Picture.random(0, "rgb24", 6, 4)
    assert_shows(rs.Frame(picture.lay_out()[0].reshape(shape), "rgb24", 6, 4), picture)


def test_a_long_buffer_is_taken_with_offsets_or_with_less_than_a_row_to_spare():
    picture = Picture.random(0, "nv12", 8, 4)
    data = picture.lay_out()[0].tobytes()
    assert_shows(rs.Frame(data + bytes(7), "nv12", 8, 4, **COLOUR), picture)
    assert_shows(rs.Frame(data + bytes(99), "nv12", 8, 4, offsets=(0, 32), **COLOUR), picture)


def with_gaps(rows):
    return np.pad(rows[::-1], ((1, 1), (2, 3)))[-2:0:-1, 2:-3]


def frame_over(kind, picture):
    (luma, chroma), options = planes_of("nv12", picture.parts), {"rotate": 90, "mirror": True, **COLOUR}
    if kind == "offsets":
        return picture.frame(memoryview(picture.lay_out()[0]))
    if kind == "android":
        planes = [with_gaps(luma), chroma.ravel(), chroma.ravel()[1:]]
        return rs.Frame.from_android(
            planes, 6, 4, row_strides=(-11, 6, 6), pixel_strides=(1, 2, 2), **options
        )
    if kind == "torch":
        data = need("torch").from_numpy(np.pad(np.vstack([luma, chroma]), 2))[2:-2, 2:-2]
    else:
        data = with_gaps(np.vstack([luma, chroma])) if kind == "crop" else [with_gaps(luma), chroma.tobytes()]
    return rs.Frame(data, "nv12", 6, 4, **options)


@pytest.mark.parametrize("kind", ["crop", "planes", "offsets", "android", "torch"])
def test_a_frame_is_pickled_by_public_names(kind):
    picture = Picture.random(0, "nv12", 6, 4, slack=(1, 2), rotate=90, mirror=True)
    frame = frame_over(kind, picture)
    pickled = pickle.dumps(frame)
    assert_shows(pickle.loads(pickled), picture)
    assert_shows(copy.deepcopy(frame), picture)
    names = {name for _, name, _ in pickletools.genops(pickled) if isinstance(name, str)}
    assert {name for name in names if "restride" in name} == {"restride"}


def test_a_shallow_copy_shares_the_memory():
    crop = np.zeros((4, 9), np.uint8)[:, :4]
    assert copy.copy(rs.Frame(crop, "gray", 4, 4)).data is crop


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
        ((bytes(99), "yuv420", 4, 4), {}, "unknown pixel format 'yuv420' .the closest: yuv420p"),
        ((bytes(99), "gray16be", 4, 4), {}, "big-endian; swap .* gray16le"),
        ((bytes(99), "gray16le", 4, 4), {"range": "limited"}, "kept as they are"),
        ((np.zeros((4, 4), "i4"), "grayf32le", 4, 4), {}, "dtype int32.*pass float32"),
        ((np.zeros((4, 4), "f4"), "gray16le", 4, 4), {}, "dtype float32.*pass uint16"),
        ((np.zeros((4, 4), ">u2"), "gray16le", 4, 4), {}, "big-endian"),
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
        ((np.zeros((6, 4, 3), "u1"), "rgb24", 6, 4), {}, "says 4 wide and 6 high"),
        ((np.zeros((4, 6, 3), "u1"), "rgb24", 4, 6), {}, "says 6 wide and 4 high"),
        ((np.zeros((1, 24, 3), "u1"), "rgb24", 6, 4), {}, "says 24 wide and 1 high"),
        ((np.zeros((6, 4, 4), "u1"), "rgb24", 6, 4), {}, "has 3 bytes"),
        ((np.zeros((6, 4), "u1"), "gray", 6, 4), {}, "says 4 wide"),
        ((np.zeros((9, 4), "u1"), "nv12", 6, 4), {}, "says 4 wide"),
        (([bytes(24), np.zeros((3, 2, 2), "u1")], "nv12", 6, 4), {}, "says 2 wide .* plane 1"),
        (
            (bytes(1920 * 1632), "nv12", 1920, 1080),
            {},
            r"23040 bytes longer.*offsets, which are \(0, 2073600\)",
        ),
        ((np.zeros((12, 8), "u1"), "nv12", 8, 6), {"strides": (8, 8)}, "24 bytes longer"),
        ((np.zeros((12, 9), "u1")[:, :8], "nv12", 8, 6), {}, "longer.*pass a list of planes"),
        ((bytes(48 * 8 + 32 * 8), "yv12", 40, 8), {"strides": 48}, "64 bytes longer.*check strides"),
        ((bytes(12), "RGB888", 2, 2), {}, r"R, G, B \(rgb24\), but to DRM they are B, G, R \(bgr24\)"),
        ((bytes(12), "BGR888", 2, 2), {}, r"B, G, R \(bgr24\), but to DRM they are R, G, B \(rgb24\)"),
        ((bytes(16), "BGRA32", 2, 2), {}, r"B, G, R, A \(bgra\), but to V4L2 they are A, B, G, R"),
        ((bytes(16), "RGBA_8888", 2, 2), {}, r"R, G, B, A \(rgba\), but to DRM they are A, B, G, R"),
        ((bytes(16), "bgra8888", 2, 2), {}, "ambiguous"),
        ((bytes(16), "gray", 4, 4), {"rotate": 45}, "0, 90, 180 or 270"),
        ((bytes(16), "gray", 4, 4), {"mirror": "no"}, "mirror must be True or False"),
        ((bytes(16), "gray", 4, 4), {"interlaced": 2}, "interlaced must be True or False"),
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
        ({"fit": "fill"}, "letterbox"),
        ({"interpolation": "cubic"}, "nearest"),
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
        (np.zeros(4, "u1"), "CHW", "wrap a buffer in Frame"),
    ]:
        with pytest.raises(rs.Error, match=message):
            rs.from_frame(frames, layout)
