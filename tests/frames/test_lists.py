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
from tests.support.backends import OpenCl, Placed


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


def test_of_frames_that_overlap_the_last_wins(cpu):
    memory = np.zeros(64 * 96, np.uint8)
    frames = [rs.Frame(memory, "gray", 64, 64, offsets=offset) for offset in (0, 64 * 32)]
    rs.to_frame(np.stack([np.full((64, 64), 1.0), np.full((64, 64), 2.0)]), "NHW", frames, channels="y")
    assert memory.tolist() == [1] * (64 * 32) + [2] * (64 * 64)


def check_aligned_rows(gpu, name):
    pictures = [Picture.random(seed, name, 16, 4, matrix="bt709") for seed in range(2)]
    pixels = np.random.default_rng(0).uniform(-20, 280, (2, 4, 16, 3))
    for src, order, dtype in (("NCHW", (0, 3, 1, 2), "float16"), ("NHWC", (0, 1, 2, 3), "float32")):
        [schedule] = draw_list(gpu, pictures, pixels.astype(dtype), src, order)
        assert "8 x 2 pixels" in schedule


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", FORMATS)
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
