"""Each row of the table of pixel formats, against the reference. FFmpeg judges the reference's own bytes."""

import dataclasses
import pickle
import random

import numpy as np
import pytest

import restride as rs
from tests.frames import reference
from tests.frames.reference import FORMATS, MORE_FORMATS, Packing, Picture, planes_of, random_options
from tests.frames.test_peers import EXACT_CHROMA
from tests.frames.test_to_frame import COUNTS, drawn
from tests.support import internals, oracle
from tests.support.backends import Cpu, OpenCl, need
from tests.support.cases import schedules

KINDS = [
    "0bgr", "gray10le", "gray16le", "grayf32le", "rgb48le", "rgbaf32le", "gbrap12le",
    "yuv440p", "yuva420p10le", "nv24", "p216le", "y210le",
]  # fmt: skip
"""Between them they take each path through the code."""
NOT_IN_FFMPEG = ("rgbp", "rgbap", "bgrp", "yv", "nv61", "yuva420p12le")
each_format = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in KINDS else pytest.mark.slow) for name in MORE_FORMATS]
)


def assert_reads(result, picture, **options):
    tolerance = picture.packing.white * 2e-6
    np.testing.assert_allclose(result, reference.expected(picture, **options), rtol=0, atol=tolerance)


def assert_holds(actual, picture, pixels, channels):
    """Each sample is the exact one rounded, either way if that is all but a tie, and no other byte has changed."""
    exact, packing = picture.exact_parts(pixels.astype(float), channels), picture.packing
    if packing.bits == 32 and "Y" in exact:
        # Grey is a weighted sum, where other floats are only moved.
        start = picture.slack[0]
        luma = actual.reshape(picture.height, -1)[:, start:].copy().view("<f4")
        np.testing.assert_allclose(luma, exact["Y"], rtol=0, atol=1e-6)
        exact["Y"] = luma
    doubt = max(0.002, packing.top * 4e-7)
    lower, upper = (
        {name: part if packing.bits == 32 else np.rint(part + sign * doubt) for name, part in exact.items()}
        for sign in (-1, 1)
    )
    lower, upper = (dataclasses.replace(picture, parts=picture.parts | each) for each in (lower, upper))
    assert ((actual == lower.lay_out()[0]) | (actual == upper.lay_out()[0])).all()


def tensor_for(picture, channels):
    """As HWC, with values beyond both ends of the range."""
    sides = (picture.height, picture.width)[:: -1 if picture.rotate % 180 else 1]
    values = np.random.default_rng(0).uniform(-0.1, 1.1, (*sides, COUNTS[channels]))
    return (values * picture.packing.white).astype(np.float32)


def av_frame_of(av, picture):
    theirs = av.VideoFrame(picture.width, picture.height, picture.name)
    for plane, rows in zip(theirs.planes, planes_of(picture.name, picture.parts), strict=True):
        plane.update(np.pad(rows, ((0, 0), (0, plane.line_size - rows.shape[1]))))
    return theirs


@pytest.mark.parametrize("name", [*FORMATS, *MORE_FORMATS])
def test_ffmpeg_the_reference_and_restride_see_one_picture(name):
    packing = Packing.of(name)
    picture = Picture.random(0, name, 12, 6, range="full" if "j" in name else "limited")
    if packing.is_yuv:
        # Mild colours, which no conversion clips, and chroma that FFmpeg's filters have nothing to smooth in.
        picture.parts["Y"] = picture.parts["Y"] // 4 + packing.top * 3 // 8
        picture.parts["U"][...], picture.parts["V"][...] = packing.top * 7 // 16, packing.top * 10 // 16
    if name.startswith(NOT_IN_FFMPEG):
        frame = picture.frame(picture.lay_out()[0])
    else:
        theirs = av_frame_of(need("av"), picture)
        # FFmpeg reads no packed floats with alpha, and unlike other greys it takes floats for limited range.
        if name not in ("rgbaf32le", "grayf32le"):
            rgba = theirs.reformat(format="rgba", interpolation=EXACT_CHROMA).to_ndarray()
            assert np.abs(rgba - picture.pixels("rgba") * (255 / packing.white)).max() < 1.6
        colour = {"matrix": "bt601", "range": "limited"} if packing.is_yuv and "j" not in name else {}
        frame = rs.Frame.from_av(theirs, **colour)
    with schedules("gather"):
        for each in (frame, pickle.loads(pickle.dumps(frame))):
            assert_reads(rs.from_frame(each, "CHW", channels="rgba"), picture, channels="rgba")


def check_both_ways(backend, cpu, name, sizes=(None, (45, 7))):
    channels = "rgba" if "A" in Packing.of(name).names else "rgb"
    picture = Picture.random(0, name, 71, 5, matrix="bt709", slack=(3, 2, 1, 5))
    for size in sizes:
        result = backend.get(rs.from_frame(picture.on(backend), "CHW", channels=channels, size=size))
        assert_reads(result, picture, channels=channels, size=size)
        oracle.assert_same(result, rs.from_frame(picture.on(cpu), "CHW", channels=channels, size=size))
    pixels = tensor_for(picture, channels)
    written = drawn(backend, picture, pixels, "HWC", channels=channels)
    assert_holds(written, picture, pixels, channels)
    np.testing.assert_array_equal(written, drawn(cpu, picture, pixels, "HWC", channels=channels))


@each_format
def test_reading_resizing_and_writing(cpu, name):
    check_both_ways(cpu, cpu, name)


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["rgbaf32le", "yuva420p10le"])
@pytest.mark.usefixtures("_affordable_kernels")
def test_a_gpu_gives_the_same_bits(gpu, cpu, name):
    check_both_ways(gpu, cpu, name, [(45, 7)])


def check_aligned_rows(gpu, cpu, name):
    picture = Picture.random(0, name, 16, 4)
    pixels = tensor_for(picture, "rgb")
    with internals.launches() as launched:
        written = drawn(gpu, picture, pixels, "HWC")
    assert "8 x 2 pixels" in launched[0]
    np.testing.assert_array_equal(written, drawn(cpu, picture, pixels, "HWC"))


def each_kind_under_the_simulator():
    simulator, cpu = OpenCl("opencl"), Cpu("cpu")
    for name in KINDS:
        check_both_ways(simulator, cpu, name)
        check_aligned_rows(simulator, cpu, name)


@pytest.mark.slow
def test_oclgrind_finds_no_race_and_no_stray_access(oclgrind_log):
    assert oclgrind_log(each_kind_under_the_simulator) == ""


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed >= 8 else ()) for seed in range(80)]
)
def test_any_size_turn_and_channels(cpu, seed):
    draw = random.Random(seed)
    picture = Picture.random(
        seed, draw.choice(MORE_FORMATS), draw.choice([1, 2, 3, 17, 64, 67]), draw.choice([1, 2, 5, 8]),
        range=draw.choice(["limited", "full"]), slack=tuple(draw.choices([0, 1, 6], k=4)),
        rotate=draw.choice([0, 0, 90, 180, 270]), mirror=draw.random() < 0.3,
    )  # fmt: skip
    picture.interlaced = picture.height == 8 and not (picture.rotate or picture.mirror)
    options = random_options(seed, picture)
    assert_reads(rs.from_frame(picture.on(cpu), "CHW", **options), picture, **options)
    pixels = tensor_for(picture, options["channels"])
    written = drawn(cpu, picture, pixels, "HWC", channels=options["channels"])
    assert_holds(written, picture, pixels, options["channels"])


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("yuv420p10", "yuv420p10le"), ("P016", "p016le"), ("p010le", "p010"), ("GREY16_LE", "gray16le"),
     ("Z16", "gray16le"), ("BGRx", "bgr0"), ("I444", "yuv444p"), ("grayf32", "grayf32le")],
)  # fmt: skip
def test_other_spellings(spelling, name):
    data = Picture.random(0, name, 2, 2).lay_out()[0]
    assert rs.Frame(data, spelling, 2, 2).pixel_format == name


def test_jpeg_names_imply_their_colours_unless_told():
    data = np.zeros((3, 2, 2), np.uint8)
    frames = rs.Frame(data, "yuvj444p"), rs.Frame(data, "yuvj444p", matrix="bt709", range="limited")
    assert [(each.matrix, each.range) for each in frames] == [("bt601", "full"), ("bt709", "limited")]


def test_the_unused_byte_is_no_alpha():
    memory = np.uint8([[[1, 2, 3, 4]]])
    frame = rs.Frame(memory, "bgr0")
    assert rs.from_frame(frame, "HWC", channels="rgba").tolist() == [[[3, 2, 1, 255]]]
    rs.to_frame(np.float32([[[5, 6, 7, 8]]]), "HWC", frame, channels="rgba")
    assert memory.tolist() == [[[7, 6, 5, 255]]]


@pytest.mark.parametrize(("name", "count"), [("gray10le", 1024), ("gray16le", 65536), ("gbrp12le", 4096)])
def test_every_code_comes_back(name, count):
    channels, planes = ("gray", 1) if "gray" in name else ("rgb", 3)
    codes = np.stack([np.arange(count, dtype=np.uint16).reshape(-1, 64)] * planes)
    x, again = rs.from_frame(rs.Frame(list(codes), name), "CHW", channels=channels), np.zeros_like(codes)
    assert (x.min(), x.max()) == (0, 65535 if count == 65536 else 255)
    rs.to_frame(x, "CHW", rs.Frame(list(again), name), channels=channels)
    np.testing.assert_array_equal(again, codes)


def test_only_grey_has_a_limited_range():
    codes = np.uint16([[64, 940]])
    grey = rs.from_frame(rs.Frame(codes, "gray10le", range="limited"), "HW", channels="gray")
    colour = rs.from_frame(rs.Frame([codes] * 3, "gbrp10le", range="limited"), "CHW")
    np.testing.assert_allclose([grey[0], colour[0, 0]], [(0, 255), codes[0] / 1023 * 255], atol=1e-4)


@pytest.mark.usefixtures("_affordable_kernels")
def test_floats_keep_their_bits_but_for_nans(backend):
    bits = np.uint32([[0x80000000, 1, 0x7F800000, 0xFF7FFFFF, 0x4B7FFFFF, 0x7FC00000, 0xFF800001] * 5] * 2)
    depths = bits.view(np.float32)
    expected = np.where(np.isnan(depths), 0x7FC00000, bits)
    result = rs.from_frame(rs.Frame(backend.put(depths), "grayf32le"), "HW", channels="gray")
    np.testing.assert_array_equal(backend.get(result).view(np.uint32), expected)
    frame = rs.Frame(backend.put(np.zeros_like(depths)), "grayf32le")
    rs.to_frame(backend.put(depths), "HW", frame, channels="gray")
    np.testing.assert_array_equal(backend.get(frame.data).view(np.uint32), expected)


@pytest.mark.parametrize(
    ("lack", "message"), [("subnormals", "subnormals"), ("ieee_floats", "no infinities")]
)
def test_a_device_that_would_change_floats_refuses_their_frames(opencl, lack, message):
    with internals.narrowed(opencl, **{lack: False}) as device:
        ones, zeros = (device.put(np.full((2, 2), value, np.float32)) for value in (1, 0))
        with pytest.raises(rs.DeviceError, match=f"{message}.*a frame of floats"):
            rs.from_frame(rs.Frame(ones, "grayf32le"), "HW", channels="gray", out=zeros)
        with pytest.raises(rs.DeviceError, match=f"{message}.*a frame of floats"):
            rs.to_frame(ones, "HW", rs.Frame(zeros, "grayf32le"), channels="gray")
        assert not device.get(zeros).any()


@pytest.mark.parametrize("name", ["bgr0", "gray16le", "gbrpf32le", "yuv422p10le", "yuvj444p"])
def test_ffmpeg_reads_what_was_written(name):
    packing, theirs = Packing.of(name), need("av").VideoFrame(12, 6, name)
    colour = {"matrix": "bt709", "range": "limited"} if name == "yuv422p10le" else {}
    rgb = np.full((6, 12, 3), 90 if "gray" in name else (200, 90, 30), np.float32)
    rs.to_frame(rgb * np.float32(packing.white / 255), "HWC", rs.Frame.from_av(theirs, **colour))
    assert np.abs(theirs.reformat(format="rgb24", interpolation=EXACT_CHROMA).to_ndarray() - rgb).max() <= 1
