"""Long lists of pictures of many sizes, beside the same pictures one by one."""

from unittest import mock

import numpy as np
import pytest
from PIL import Image

import restride as rs
from restride._frames import albums
from tests.frames.reference import Picture
from tests.frames.test_resizing import noise
from tests.support import oracle
from tests.support.backends import need

SIZES = [(5, 9), (1, 3), (40, 3), (7, 31), (12, 12), (33, 6), (2, 20), (9, 4), (12, 20), (3, 1), (6, 2)]
"""Heights and widths. The last two have rows that are shorter than a load."""
LAYOUTS = {
    "dense": lambda whole: whole[..., :3].copy(),
    "bgr of rgba": lambda whole: whole[..., 2::-1],
    "upside down": lambda whole: whole[..., :3].copy()[::-1],
    "planes": lambda whole: whole[..., :3].transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "planes in reverse": lambda whole: whole[..., :3].transpose(2, 0, 1).copy()[::-1].transpose(1, 2, 0),
    "one channel": lambda whole: whole[..., 0].copy(),
    "uint16": lambda whole: whole[..., :3] * np.uint16(257),
    "float32": lambda whole: whole[..., :1] / np.float32(7),
}


def pictures(layout="dense", sizes=SIZES):
    return [LAYOUTS[layout](noise(seed, *size, 4)) for seed, size in enumerate(sizes)]


def read_as_an_album(sources, dst="NHWC", **options):
    with mock.patch.object(
        albums.Album, "__init__", autospec=True, side_effect=albums.Album.__init__
    ) as made:
        result = rs.from_frame(sources, dst, **options)
    assert made.called
    return result


def assert_as_one_by_one(result, sources, dst="NHWC", **options):
    oracle.assert_same(result, np.concatenate([rs.from_frame(each, dst, **options) for each in sources]))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(cpu, layout, antialias):
    for sources in (pictures(layout), pictures(layout, SIZES[:-2])):
        options = {"size": (20, 12), "antialias": antialias}
        assert_as_one_by_one(read_as_an_album(list(map(cpu.put, sources)), **options), sources, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"fit": "letterbox", "border": 3},
        {"fit": "cover", "rotate": 90},
        {"interpolation": "nearest", "mirror": True},
        {"interpolation": "bicubic", "fit": "letterbox", "rotate": 270},
        {"interpolation": "area", "fit": "cover", "rotate": 180, "channels": "bgra"},
    ],
    ids=str,
)
def test_options_on_every_back_end(backend, options):
    sources, options = pictures(sizes=SIZES[:-2]), {"size": (20, 12), **options}
    assert_as_one_by_one(
        backend.get(read_as_an_album(list(map(backend.put, sources)), **options)), sources, **options
    )


def frames(backend, name, **options):
    return [
        Picture.random(seed, name, width, height, slack=(seed % 3, 0, 0), **options).on(backend)
        for seed, (height, width) in enumerate(SIZES)
    ]


@pytest.mark.parametrize(("name", "antialias"), [("bgra", False), ("yuyv422", False), ("yuyv422", True)])
def test_frames_of_one_plane(backend, cpu, name, antialias):
    options = {"size": (20, 12), "fit": "letterbox", "mirror": True, "antialias": antialias}
    result = backend.get(read_as_an_album(frames(backend, name, rotate=90), **options))
    assert_as_one_by_one(result, frames(cpu, name, rotate=90), **options)
    uploaded = read_as_an_album(frames(cpu, name, rotate=90), device=backend.device, **options)
    oracle.assert_same(backend.get(uploaded), result)


@pytest.mark.parametrize(
    "other",
    [{"name": "uyvy422"}, {"name": "nv12"}, {"matrix": "bt2020"}, {"range": "full"}, {"rotate": 180}],
    ids=str,
)
def test_one_frame_of_another_kind(cpu, other):
    usual = {"name": "yuyv422", "matrix": "bt601", "range": "limited"}
    sources = frames(cpu, **usual)
    sources[4] = frames(cpu, **usual | other)[4]
    assert_as_one_by_one(rs.from_frame(sources, "NHWC", size=(8, 8)), sources, size=(8, 8))


def test_an_out_over_a_frame_is_refused():
    out, sources = np.zeros((len(SIZES), 4, 4, 3), np.uint8), pictures()
    sources[4] = out[-1, ::-1]
    with pytest.raises(rs.ArgumentError, match="overlaps a frame"):
        read_as_an_album([rs.Frame(each, "rgb24") for each in sources], size=(4, 4), dtype="uint8", out=out)


def test_more_than_one_launch_takes_into_any_layout():
    sources, dst = pictures(sizes=SIZES * 13), rs.Format("NCHW", pad={"W": (1, 2)})
    for antialias in (False, True):
        options = {"size": (6, 5), "antialias": antialias}
        result = read_as_an_album(sources, dst, **options)
        assert_as_one_by_one(result[-len(SIZES) :], sources[-len(SIZES) :], dst, **options)


def test_to_a_device(gpu):
    sources = pictures("bgr of rgba")
    assert_as_one_by_one(
        gpu.get(read_as_an_album(sources, size=(8, 8), device=gpu.device)), sources, size=(8, 8)
    )


def test_pillows_images_and_pytorchs_tensors():
    torch, sources = need("torch"), pictures("float32")
    tensors = read_as_an_album(list(map(torch.from_numpy, sources)), size=(8, 8))
    assert_as_one_by_one(tensors.numpy(), sources, size=(8, 8))
    images = read_as_an_album(list(map(Image.fromarray, pictures())), size=(8, 8))
    assert_as_one_by_one(images, pictures(), size=(8, 8))


@pytest.mark.parametrize("layout", ["bgr of rgba", "planes", "one channel", "uint16"])
@pytest.mark.parametrize("place", [0, 3, 5])
def test_one_picture_that_lies_otherwise(layout, place):
    sources = pictures()
    sources[place] = pictures(layout)[place]
    assert_as_one_by_one(rs.from_frame(sources, "NHWC", size=(8, 8)), sources, size=(8, 8))


@pytest.mark.parametrize("other", [rs.Frame(noise(0, 4, 6), "gray"), noise(0, 4, 6), Image.new("P", (6, 4))])
def test_another_kind_of_source_late_in_the_list(other):
    sources = [*pictures(sizes=SIZES * 4), other]
    assert_as_one_by_one(rs.from_frame(sources, "NHWC", size=(8, 8))[-3:], sources[-3:], size=(8, 8))


def test_the_stride_between_columns_may_be_any_if_there_is_one():
    sources = [*pictures(), noise(0, 5, 4, 3)[:, ::-4]]
    assert_as_one_by_one(read_as_an_album(sources, size=(8, 8)), sources, size=(8, 8))


def test_pictures_that_must_be_copied_first():
    sources = [each[:, ::-1] for each in pictures()]
    assert_as_one_by_one(rs.from_frame(sources, "NHWC", size=(8, 8)), sources, size=(8, 8))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((0, 4, 3), "height is 0"), ((1 << 15, 1, 3), "height is 32768"), ((4, 4, 5), "has 5 channels")],
)
def test_a_bad_picture_is_named(shape, message):
    with pytest.raises(rs.ArgumentError, match=message):
        rs.from_frame([*pictures(), np.zeros(shape, np.uint8)], "NHWC", size=(8, 8))


@pytest.mark.parametrize("layout", ["dense", "upside down", "planes", "planes in reverse"])
def test_an_out_that_shares_a_byte_with_a_picture_is_refused(layout):
    sources, memory = pictures(layout), np.zeros(2000, np.uint8)
    like, length = sources[4], len(sources) * 4 * 4 * 3
    start = length - sum(
        min(stride, 0) * (extent - 1) for extent, stride in zip(like.shape, like.strides, strict=True)
    )
    sources[4] = np.ndarray(like.shape, np.uint8, memory, start, like.strides)

    def read(first):
        read_as_an_album(
            sources, size=(4, 4), dtype="uint8", out=memory[first : first + length].reshape(-1, 4, 4, 3)
        )

    read(0), read(length + like.size)
    for first in (1, length + like.size - 1):
        with pytest.raises(rs.ArgumentError, match="overlaps a frame"):
            read(first)


def test_an_out_in_the_file_that_a_picture_shows_is_refused(tmp_path):
    sources, path = pictures(), tmp_path / "both"
    out = np.memmap(path, np.uint8, "w+", shape=(len(sources), 4, 4, 3))
    sources[0] = np.asarray(np.memmap(path, np.uint8, "r", shape=sources[0].shape))
    with pytest.raises(rs.ArgumentError, match="overlaps a frame"):
        read_as_an_album(sources, size=(4, 4), dtype="uint8", out=out)
