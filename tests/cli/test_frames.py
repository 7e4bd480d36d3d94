"""Raw frames in and out of `restride convert`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import restride as rs
from tests.cli.samples import assert_equal, noise, pixels

NV12 = "--pixel-format nv12 --matrix bt601 --range limited"
SMALL = f"{NV12} --width 6 --height 4"


def frame_of(data, width=6, height=4, **options):
    return rs.Frame(data, "nv12", width, height, matrix="bt601", range="limited", **options)


def test_a_dump_with_a_stride_for_each_plane_becomes_a_png(restride):
    Path("red.nv12").write_bytes(bytes([81, 81, 7, 7, 81, 81, 7, 7, 90, 240]))
    assert "nv12" in restride(f"convert red.nv12 red.png {NV12} --width 2 --height 2 --stride 4,2")
    assert np.asarray(Image.open("red.png")).tolist() == [[[254, 0, 0]] * 2] * 2


def test_frames_become_the_tensor_that_from_frame_gives(restride, backend):
    data = noise(3, 8 * 8)
    data.tofile("a.yuv")
    restride(
        f"convert a.yuv x.bin {SMALL} --stride 8 --offsets 0,8*5 --frame-bytes 64 --to NCHW4c --dtype float16 "
        "--channels bgr --crop 1,0,5,4 --resize 7x3 --fit letterbox --border 114 --mean 1,2,3 --std 58 "
        f"--device {backend.name}"
    )
    expected = rs.from_frame(
        [frame_of(each, strides=8, offsets=(0, 40)) for each in data], "NCHW4c", dtype="float16", channels="bgr",
        crop=(1, 0, 5, 4), size=(7, 3), fit="letterbox", border=114, mean=[1, 2, 3], std=58,
    )  # fmt: skip
    assert Path("x.bin").read_bytes() == expected.tobytes()


def test_picks_one_frame_and_needs_no_matrix_for_luma(restride):
    data = noise(3, 6, 8)
    Path("a.yuv").write_bytes(data.tobytes()[:-2])
    restride("convert a.yuv y.png --pixel-format nv12 --width 6 --height 4 --stride 8 --channels y --frame 2")
    assert_equal(np.asarray(Image.open("y.png")), data[2, :4, :6])


@pytest.mark.slow("opencl")
def test_a_tensor_becomes_the_frames_that_to_frame_gives(restride, backend):
    x = noise(2, 3, 4, 6)
    x.tofile("x.bin")
    restride(
        f"convert x.bin a.yuv {SMALL} --stride 8 --from NCHW --from-dtype uint8 --size C=3 --device {backend.name}"
    )
    expected = np.zeros((2, 48), np.uint8)
    rs.to_frame(x, "NCHW", [frame_of(each, strides=8) for each in expected])
    assert Path("a.yuv").read_bytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["bgra", "rgb24", "gray", "nv21", "i420", "yuyv422", "p010"])
def test_a_gray_picture_of_odd_size_comes_back(restride, name):
    gray = noise(3, 5)
    Image.fromarray(gray).save("a.png")
    options = f"--pixel-format {name} --matrix bt709 --range full"
    restride(f"convert a.png a.raw {options}")
    restride(f"convert a.raw b.png {options} --width 5 --height 3 --channels gray")
    assert_equal(np.asarray(Image.open("b.png")), gray)


def test_a_jpeg_format_needs_no_matrix(restride):
    Path("a.yuv").write_bytes(bytes([76, 85, 255]))
    restride("convert a.yuv a.png --pixel-format yuvj444p --width 1 --height 1")
    assert np.asarray(Image.open("a.png")).tolist() == [[[254, 0, 0]]]


@pytest.mark.parametrize(
    ("name", "picture", "depths"),
    [
        ("gray16le", "a.png", np.uint16([[0, 1, 300, 65535]])),
        ("grayf32", "a.tif", np.float32([[-1, 0.25, 1e9, np.inf]])),
    ],
)
def test_depths_go_into_a_picture_and_back_as_they_are(restride, name, picture, depths):
    depths.tofile("a.raw")
    restride(f"convert a.raw {picture} --pixel-format {name} --width 4 --height 1")
    assert_equal(pixels(restride, picture), depths[..., None])
    restride(f"convert {picture} b.raw --pixel-format {name}")
    assert Path("b.raw").read_bytes() == depths.tobytes()


def test_depths_are_not_clamped_unasked(restride):
    np.uint16([7, 300]).tofile("a.raw")
    np.save("x.npy", np.float32([[7, 70000]]))
    assert "uint8 holds 0 to 255" in restride.refuses(
        "convert a.raw a.bmp --pixel-format y16 --width 2 --height 1"
    )
    assert "uint16 holds 0 to 65,535" in restride.refuses("convert x.npy b.raw --from HW --pixel-format y16")


def test_alpha_reaches_a_picture_that_can_hold_it(restride):
    Path("a.raw").write_bytes(bytes([1, 2, 3, 4]))
    for name, expected in {"a.png": [3, 2, 1, 4], "a.tif": [3, 2, 1, 4], "a.bmp": [3, 2, 1]}.items():
        restride(f"convert a.raw {name} --pixel-format bgra --width 1 --height 1")
        assert_equal(pixels(restride, name), np.uint8([[expected]]))


def test_luma_alone_gets_neutral_chroma(restride):
    np.save("y.npy", noise(4, 6))
    restride("convert y.npy a.yuv --from HW --pixel-format nv12 --channels y")
    assert Path("a.yuv").read_bytes() == noise(4, 6).tobytes() + bytes([128] * 12)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"a.yuv o.png {NV12}", "give --width and --height"),
        ("a.yuv o.png --pixel-format nv12 --width 6 --height 4", "nv12 needs --matrix"),
        ("a.yuv o.png --pixel-format nv13 --width 6 --height 4", "unknown pixel format"),
        (f"a.yuv o.png {SMALL}", "it holds 2 frames; pick one with --frame"),
        (f"a.yuv o.png {SMALL} --frame 2", "count from 0 to 1"),
        (f"a.yuv o.png {SMALL} --stride 8", "it has 72 bytes, but a 6 x 4 nv12 frame with stride 8 takes 48"),
        (f"a.yuv o.png {SMALL} --stride 64", "it has 72 bytes"),
        (f"empty.yuv o.png {SMALL}", "it has 0 bytes"),
        (f"absent.yuv o.png {SMALL}", "cannot read 'absent.yuv'"),
        (f"a.yuv o.png {SMALL} --stride 5", "a row has 6 bytes"),
        (f"a.yuv o.png {SMALL} --stride 0x10", "cannot read --stride"),
        (f"a.yuv o.png {SMALL} --frame-bytes 0", "last plane ends at 36"),
        (f"a.yuv o.png {SMALL} --frame 0 --crop 4,0,4,4", "outside the 6 x 4 frame"),
        (f"a.yuv o.png {SMALL} --frame 0 --resize 9", "as in --resize 640x480"),
        (f"a.yuv o.png {SMALL} --frame 0 --resize 9x9 --border 300", "from 0 to 255"),
        (f"a.yuv o.png {SMALL} --fit letterbox", "--fit needs --resize"),
        (f"a.yuv o.png {SMALL} --from HWC", "IN holds frames"),
        (f"a.yuv o.bin {SMALL}", "both files are raw"),
        ("a.yuv o.png --width 6", "give --pixel-format too"),
        (f"x.npy o.png {SMALL}", "neither file is one"),
        (f"x.npy o.yuv {NV12} --from HWC", "has 2 channels, but a frame takes 1, 3 or 4"),
        (f"x.npy o.yuv {NV12} --from HWC --to CHW", "OUT holds frames"),
        (f"x.npy o.yuv {NV12} --from HWC --resize 2x2", "is for reading frames"),
        (f"x.npy o.yuv {NV12} --from HCW --width 5", "W"),
        (f"x.npy o.yuv {NV12} --from CHW --frame-bytes {10**30}", "the disk has"),
    ],
)
def test_refuses_in_one_line_and_writes_nothing(restride, line, complaint):
    noise(72).tofile("a.yuv")
    Path("empty.yuv").touch()
    np.save("x.npy", noise(4, 3, 2))
    assert complaint in restride.refuses(f"convert {line}")
    assert sorted(path.name for path in Path().iterdir()) == ["a.yuv", "empty.yuv", "x.npy"]
