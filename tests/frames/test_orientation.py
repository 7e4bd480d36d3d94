"""Frames that are turned, mirrored or interlaced."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

import restride as rs
from tests.codegen.test_other_targets import ELF_CUDA, _nvrtc, check_other_platforms, machine  # noqa: F401
from tests.frames import reference
from tests.frames.reference import Picture, random_channels, random_options, random_picture
from tests.frames.test_from_frame import assert_close
from tests.frames.test_to_frame import COUNTS, assert_drawn, drawn
from tests.support import internals, oracle
from tests.support.backends import Cpu, OpenCl
from tests.support.cases import schedules
from tests.support.seeds import for_seeds

ORIENTATIONS = list(itertools.product((0, 90, 180, 270), (False, True)))
KINDS = [{"rotate": 90}, {"rotate": 270, "mirror": True}, {"mirror": True}, {"interlaced": True}]


def check_read(backend, cpu, picture, **options):
    result = backend.get(rs.from_frame(picture.on(backend), "CHW", **options))
    assert_close(result, reference.expected(picture, **options))
    oracle.assert_same(result, rs.from_frame(picture.on(cpu, at_end=True), "CHW", **options))


def check_drawn(backend, cpu, picture, channels="rgb"):
    shape = (*picture.pixels("gray").shape[:2], COUNTS[channels])
    pixels = np.random.default_rng(0).uniform(-20, 280, shape).astype(np.float32)
    actual = drawn(backend, picture, pixels, "HWC", channels=channels)
    assert_drawn(actual, picture, pixels.astype(float), channels)
    np.testing.assert_array_equal(actual, drawn(cpu, picture, pixels, "HWC", channels=channels))


@pytest.mark.parametrize(("rotate", "mirror"), ORIENTATIONS)
def test_each_orientation_gives_the_bits_of_an_upright_copy(cpu, rotate, mirror):
    picture = Picture.random(0, "rgb24", 37, 21, rotate=rotate, mirror=mirror)
    upright = np.ascontiguousarray(picture.pixels("rgb"), np.uint8)
    frame, same = picture.on(cpu), rs.Frame(upright, "rgb24", upright.shape[1], len(upright))
    assert (frame.width, frame.height) == (same.width, same.height)
    assert rs.letterbox(frame, (30, 40)) == rs.letterbox(same, (30, 40))
    options = {"crop": (1, 2, 19, 17), "size": (30, 40), "fit": "letterbox"}
    oracle.assert_same(rs.from_frame(frame, "CHW", **options), rs.from_frame(same, "CHW", **options))


@pytest.mark.parametrize("width", [70, 71])
def test_mirrored_rows_are_copied_from_even_and_odd_columns(cpu, width):
    for x in (0, 1):
        check_read(cpu, cpu, Picture.random(0, "nv12", width, 3, mirror=True), crop=(x, 0, 69, 3))


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.usefixtures("_affordable_kernels")
@pytest.mark.slow("opencl")
def test_every_back_end_reads_and_draws_the_same_bits(backend, cpu, kind):
    check_kind(backend, cpu, kind)


def check_kind(backend, cpu, kind):
    for size in [(35, 8 if "interlaced" in kind else 7), (16, 8)]:
        picture = Picture.random(0, "nv12", *size, **kind)
        check_read(backend, cpu, picture, size=(12, 9) if size[0] % 2 else None)
        check_drawn(backend, cpu, picture)


def check_random_picture(backend, cpu, seed):
    draw = random.Random(seed)
    rotate, mirror = draw.choice(ORIENTATIONS[1:])
    picture = dataclasses.replace(random_picture(seed), rotate=rotate, mirror=mirror)
    with schedules(draw.choice(["default", "small tiles", "gather"]), seed):
        interlaced = dataclasses.replace(picture, interlaced=draw.random() < 0.3)
        check_read(backend, cpu, interlaced, **random_options(seed, picture))
        check_drawn(backend, cpu, picture, random_channels(draw, picture))


def test_random_pictures_match_the_reference(cpu):
    for_seeds(6, "orientations", lambda seed: check_random_picture(cpu, cpu, seed))


def read_and_draw_under_the_simulator():
    for kind in KINDS:
        check_kind(OpenCl("opencl"), Cpu("cpu"), kind)


def test_oclgrind_finds_no_race_and_no_stray_access(oclgrind_log):
    assert oclgrind_log(read_and_draw_under_the_simulator) == ""


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("kind", [KINDS[1], KINDS[3]], ids=str)
def test_the_kernels_compile_for_cuda_and_other_platforms(cpu, kind):
    frame = Picture.random(0, "nv12", 16, 16, **kind).on(cpu)
    read = internals.work_of(lambda: rs.from_frame(frame, "CHW", size=(8, 12)))
    draw = internals.work_of(lambda: rs.to_frame(np.zeros((3, 16, 16), np.float32), "CHW", frame))
    for work in (read, draw):
        check_other_platforms(work)
        assert machine(internals.cubin(work, 90)) == ELF_CUDA


@pytest.mark.parametrize("height", [1, 2, 5, 6, 7])
def test_fields_of_any_height_are_read_within_their_planes(cpu, height):
    check_read(cpu, cpu, Picture.random(0, "yuv420p", 6, height, interlaced=True))


@pytest.mark.parametrize(("height", "rotate"), [(6, 0), (4, 180)])
def test_fields_that_make_no_whole_blocks_are_not_written(cpu, height, rotate):
    picture = Picture.random(0, "nv12", 4, height, rotate=rotate, interlaced=True)
    with pytest.raises(rs.ArgumentError, match="interlaced=False"):
        rs.to_frame(np.zeros((3, height, 4), np.float32), "CHW", picture.on(cpu))


def test_a_list_may_mix_orientations(cpu):
    pictures = [Picture.random(0, "nv12", 6, 4), Picture.random(1, "nv12", 4, 6, rotate=90)]
    result = rs.from_frame([picture.on(cpu) for picture in pictures], "NCHW")
    assert_close(result, np.stack([reference.expected(picture) for picture in pictures]))
