"""Lists of separately allocated frames, and calls whose crops and sizes change."""

import random

import numpy as np
import pytest

import restride as rs
from tests.frames import reference
from tests.frames.reference import FORMATS, Picture
from tests.frames.test_from_frame import assert_close
from tests.frames.test_to_frame import assert_drawn
from tests.support import internals
from tests.support.backends import OpenCl, Placed, need


def draw_list(backend, pictures, pixels, src, order, **options):
    """Returns the schedules that were launched. `pixels` are NHWC."""
    memories = [Placed(backend, picture.lay_out()[0]) for picture in pictures]
    frames = [picture.frame(memory.array) for picture, memory in zip(pictures, memories, strict=True)]
    x = backend.put(np.ascontiguousarray(pixels.transpose(order)))
    with internals.launches() as launched:
        rs.to_frame(x, src, frames, **options)
    for picture, memory, each in zip(pictures, memories, pixels, strict=True):
        assert_drawn(memory.read(), picture, each.astype(float), "rgb")
    return launched


@pytest.mark.parametrize("count", [2, 11])
@pytest.mark.usefixtures("_affordable_kernels")
def test_a_list_of_separate_frames_is_one_launch(backend, count):
    pictures = [Picture.random(seed, "nv12", 22, 9) for seed in range(count)]
    frames = [picture.on(backend) for picture in pictures]
    with internals.launches() as launched:
        result = rs.from_frame(frames, "NCHW", size=(12, 12), fit="letterbox")
    assert len(launched) == 1
    for planes, picture in zip(backend.get(result), pictures, strict=True):
        assert_close(planes, reference.expected(picture, size=(12, 12), fit="letterbox"))
    pixels = np.random.default_rng(0).uniform(0, 255, (count, 9, 22, 3)).astype(np.float32)
    assert len(draw_list(backend, pictures, pixels, "NCHW", (0, 3, 1, 2))) == 1


def test_a_list_longer_than_one_launch_takes(cpu):
    pictures = [Picture.random(seed, "yuv420p", 6, 4) for seed in range(70)]
    result = rs.from_frame([picture.on(cpu) for picture in pictures], "NCHW")
    assert_close(result, np.stack([reference.expected(picture) for picture in pictures]))
    pixels = np.random.default_rng(0).uniform(0, 255, (70, 4, 6, 3)).astype(np.float32)
    assert len(draw_list(cpu, pictures, pixels, "NHWC", (0, 1, 2, 3))) == 2


@pytest.mark.parametrize("corner", [(0, 0), (3, 0), (0, 3), (3, 3)])
def test_frames_that_overlap_are_not_written(corner):
    memory = np.zeros((12, 12), np.uint8)
    frames = [rs.Frame(memory[y : y + 4, x : x + 4], "gray", 4, 4) for y, x in [(0, 0), (0, 8), corner]]
    with pytest.raises(rs.ArgumentError, match="frames 0 and 2 of the list overlap"):
        rs.to_frame(np.ones((3, 4, 4), np.float32), "NHW", frames, channels="y")
    assert not memory.any()


def test_the_tiles_of_a_mosaic_are_one_launch():
    memory, x = np.zeros((8, 12), np.uint8), np.arange(96, dtype=np.float32).reshape(6, 4, 4)
    frames = [rs.Frame(memory[y : y + 4, x : x + 4], "gray", 4, 4) for y in (0, 4) for x in (0, 4, 8)]
    with internals.launches() as launched:
        rs.to_frame(x, "NHW", frames, channels="y")
    assert len(launched) == 1
    np.testing.assert_array_equal(memory, x.reshape(2, 3, 4, 4).swapaxes(1, 2).reshape(8, 12))


@pytest.mark.usefixtures("_affordable_kernels")
def test_long_lists_of_many_lengths_share_their_programs(backend):
    """A program for each length would hold megabytes."""
    memory = Placed(backend, np.zeros(300 * 16, np.uint8))
    frames = [rs.Frame(memory.array, "gray", 4, 4, offsets=16 * index) for index in range(300)]

    def check(counts):
        for count in counts:
            x = np.random.default_rng(count).integers(0, 256, (count, 4, 4)).astype(np.float32)
            rest = memory.read()[16 * count :].tolist()
            rs.to_frame(backend.put(x), "NHW", frames[:count], channels="y")
            assert memory.read().tolist() == x.ravel().tolist() + rest
            assert_close(backend.get(rs.from_frame(frames[:count], "NHW", channels="y")), x)

    check([257, 258, 272, 271])
    with internals.lowerings() as made:
        check(range(259, 271))
    assert not made


def test_a_long_list_may_have_a_scale_for_each_frame(cpu):
    pictures = [Picture.random(seed, "gray", 4, 2) for seed in range(70)]
    fmt = rs.Format("NHW", "uint8", quant=rs.Quant(np.arange(1, 71, dtype=np.float32), block={"N": 1}))
    expected = rs.convert(np.float32([picture.parts["Y"] for picture in pictures]), "NHW", fmt)
    result = rs.from_frame([picture.on(cpu) for picture in pictures], fmt, channels="y")
    np.testing.assert_array_equal(result, expected)


def check_aligned_rows(gpu, name):
    pictures = [Picture.random(seed, name, 16, 4, matrix="bt709") for seed in range(2)]
    pixels = np.random.default_rng(0).uniform(-20, 280, (2, 4, 16, 3))
    for src, order, dtype in (("NCHW", (0, 3, 1, 2), "float16"), ("NHWC", (0, 1, 2, 3), "float32")):
        [schedule] = draw_list(gpu, pictures, pixels.astype(dtype), src, order)
        assert "8 x 2 pixels" in schedule


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow("opencl")
def test_aligned_rows_are_drawn_from_registers(gpu, name):
    check_aligned_rows(gpu, name)


def draw_aligned_rows_under_the_simulator():
    for name in FORMATS:
        check_aligned_rows(OpenCl("opencl"), name)
    check_stream(OpenCl("opencl"), calls=4)


def test_oclgrind_finds_no_stray_access_in_lists(oclgrind_log):
    assert oclgrind_log(draw_aligned_rows_under_the_simulator) == ""


@pytest.mark.usefixtures("_affordable_kernels")
def test_a_stream_of_crops_sizes_and_lengths(backend):
    check_stream(backend, 6 if backend.compiles_slowly else 24)


def check_stream(backend, calls):
    draw, pictures = random.Random(0), [Picture.random(seed, "nv12", 40, 30) for seed in range(7)]
    frames = [picture.on(backend) for picture in pictures]
    for _ in range(calls):
        crop = (draw.randint(0, 9), draw.randint(0, 9), draw.randint(1, 31), draw.randint(1, 21))
        options = {"crop": crop, "size": draw.choice([None, (draw.randint(1, 20), draw.randint(1, 20))])}
        count = draw.randint(2, 7)
        expected = np.stack([reference.expected(picture, **options) for picture in pictures[:count]])
        assert_close(backend.get(rs.from_frame(frames[:count], "NCHW", **options)), expected)


def test_a_mapped_file_overlaps_another_librarys_view_of_it(tmp_path):
    mapped = np.memmap(tmp_path / "picture", np.uint8, "w+", shape=(4, 4, 3))
    both = [mapped, need("torch").from_numpy(mapped)]
    for picture, out in (both, both[::-1]):
        with pytest.raises(rs.ArgumentError, match="overlaps a frame"):
            rs.from_frame(picture, "HWC", mirror=True, dtype="uint8", out=out)
    with pytest.raises(rs.ArgumentError, match="frames 0 and 1 of the list overlap"):
        rs.to_frame(np.ones((2, 4, 4, 3), np.float32), "NHWC", [rs.Frame(each, "rgb24") for each in both])
