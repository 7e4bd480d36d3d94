"""What a CPU's thread keeps between rows, beside the gather, which works out each pixel on its own."""

import contextlib
import random
from functools import partial

import numpy as np
import pytest

import restride as rs
from tests.frames.reference import FORMATS, MORE_FORMATS, Picture
from tests.frames.test_resizing import noise, random_box
from tests.support import internals, oracle
from tests.support.cases import schedules
from tests.support.seeds import for_seeds

PADDED = rs.Format("NCHW", pad={"W": (3, 2)})
"""No canvas, so its strips are the patches of tiles."""


def one_by_one(sources, dst, **options):
    with internals.no_programs(), schedules("gather"):
        return [rs.from_frame(source, dst, **options)[0] for source in sources]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mirror": True},
        {"rotate": 180},
        {"fit": "letterbox", "border": 9},
        {"fit": "cover"},
        {"interpolation": "nearest"},
    ],
    ids=str,
)
@pytest.mark.parametrize("widths", [[30], [30, 30], [30, 17, 30]], ids=["one", "alike", "unlike"])
def test_each_picture_has_other_pixels_in_the_same_rows(widths, options):
    """Without options, the result is wider than the memory."""
    pictures = [noise(seed, 3, width, 3) for seed, width in enumerate(widths)]
    size = (700, 40) if options else (4300, 8)
    with internals.no_programs():
        result = rs.from_frame(pictures, "NCHW", size=size, **options)
    for found, expected in zip(result, one_by_one(pictures, "NCHW", size=size, **options), strict=True):
        oracle.assert_same(found, expected)


@pytest.mark.parametrize("level", [None, "baseline", "avx2"])
def test_any_pixel_format_and_destination(cpu, level):
    for_seeds(10, f"strips {level}", partial(check_any_pixel_format, cpu, level))


def check_any_pixel_format(cpu, level, seed):
    draw = random.Random(seed)
    name, size = draw.choice(FORMATS + MORE_FORMATS), (draw.choice([5, 70, 300]), draw.choice([3, 40]))
    frame = Picture.random(seed, name, draw.choice([2, 3, 4, 9, 50, 400]), draw.choice([2, 7, 60])).on(cpu)
    dst, dtype = draw.choice(["NHWC", "NCHW", "NCHW8c", "NCHW16c", PADDED]), draw.choice(["uint8", "float32"])
    options = {"size": size, "dtype": dtype, "mirror": draw.random() < 0.3, "border": 7}
    options |= {
        "channels": draw.choice(["rgb", "bgra", "gray"]),
        "fit": draw.choice(["stretch", "letterbox"]),
    }
    with internals.older_x86(level) if level else contextlib.nullcontext():
        result = rs.from_frame(frame, dst, **options)
    oracle.assert_same(result[0], *one_by_one([frame], dst, **options))


@pytest.mark.parametrize("seed", range(6))
def test_boxes_that_cross_the_edge_are_those_of_a_frame_that_lies_on_its_side(seed):
    """That one keeps nothing. Rows outside the frame have the same index as its first or last."""
    draw, picture = random.Random(seed), noise(seed, 9, 14, 3)
    boxes = [random_box(draw, 14, 9, steps=4, reach=3) for _ in range(20)]
    options = {"crop": boxes, "size": (draw.choice([20, 290]), 31), "border": (1, 2, 3)}
    options["interpolation"] = draw.choice(["bilinear", "nearest"])
    lying = picture.transpose(1, 0, 2)[::-1].copy()
    oracle.assert_same(
        rs.from_frame(picture, "NCHW", **options), rs.from_frame(lying, "NCHW", rotate=90, **options)
    )


def test_the_pixels_of_which_most_is_kept():
    """Four planes of floats, and a box."""
    picture = (noise(0, 4, 6, 9) / np.float32(3)).transpose(1, 2, 0)
    options = {"crop": (-1.5, 0, 9, 7), "size": (40, 9), "border": 2, "channels": "rgba"}
    lying = picture.transpose(1, 0, 2)[::-1].copy()
    oracle.assert_same(
        rs.from_frame(picture, "CHW", **options), rs.from_frame(lying, "CHW", rotate=90, **options)
    )


@pytest.mark.parametrize("name", ["rgb24", "bgra", "nv12", "yuv420p", "yuyv422", "p010"])
def test_around_the_scale_up_to_which_a_vectors_taps_share_one_load(cpu, name):
    """That scale is from 1.8 to 16, as the planes' pixels are long. Mirrored, the last lane has the first byte."""
    frame, scales = Picture.random(0, name, 1101, 2).on(cpu), np.arange(1.5, 17, 0.07)
    boxes = [(index % 5 / 4, 0, 64 * scale, 2) for index, scale in enumerate(scales)]
    for mirror in (False, True):
        options = {"crop": boxes, "size": (64, 2), "mirror": mirror}
        result = rs.from_frame(frame, "NCHW", **options)
        with internals.older_x86("baseline"):
            oracle.assert_same(result, rs.from_frame(frame, "NCHW", **options))
