"""Filters and boxes, beside Pillow and OpenCV."""

import math
import random

import numpy as np
import PIL
import pytest
from PIL import Image

import restride as rs
from tests.frames.reference import Picture
from tests.support import internals, oracle
from tests.support.backends import Cpu, OpenCl, Placed, need
from tests.support.seeds import for_seeds
from tests.support.tensors import poisoned

FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "area": 4, "hamming": 5}
SIDES = [1, 2, 3, 7, 16, 33, 64, 129, 200]
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
current_pillow = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13, reason="Pillow before 13 orders its two passes otherwise"
)


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def by_pillow(pixels, size, interpolation, crop=None):
    image = Image.fromarray(pixels)
    x, y, width, height = crop or (0, 0, *image.size)
    left, top = math.floor(x), math.floor(y)
    image = image.crop((left, top, math.ceil(x + width), math.ceil(y + height)))
    box = (x - left, y - top, x - left + width, y - top + height)
    return np.asarray(image.resize(size, FILTERS[interpolation], box))


def resized(backend, source, size, interpolation, dst="HWC", **options):
    options = {"antialias": True, "dtype": "uint8", **options}
    return backend.get(rs.from_frame(source, dst, size=size, interpolation=interpolation, **options))


def random_box(draw, width, height, *, steps=1, reach=0):
    """In steps of a fraction of a pixel."""
    x, y = (draw.randrange(-reach * steps, side * steps) for side in (width, height))
    extents = (draw.randint(1, (side + reach) * steps - start) for side, start in ((width, x), (height, y)))
    return tuple(each / steps for each in (x, y, *extents))


def check_like_pillow(backend, seed, sides=(*SIDES, 700)):
    draw = random.Random(seed)
    width, height, *size = (draw.choice([*sides, draw.randint(1, max(sides))]) for _ in range(4))
    pixels, interpolation = noise(seed, height, width + 1, 3), draw.choice(list(FILTERS))
    rotate, mirror = draw.choice([0, 0, 90, 180, 270]), draw.random() < 0.3
    upright = np.rot90(pixels, -rotate // 90)[:, :: -1 if mirror else 1]
    crop = draw.choice(
        [None, random_box(draw, *upright.shape[1::-1], steps=draw.choice([1, 8]), reach=draw.choice([0, 9]))]
    )
    source = Placed(backend, pixels, at_end=draw.random() < 0.5).array
    result = resized(backend, source, size, interpolation, crop=crop, rotate=rotate, mirror=mirror, border=0)
    np.testing.assert_array_equal(result, by_pillow(upright, size, interpolation, crop))


@current_pillow
@pytest.mark.sanitizer
def test_antialiased_bytes_are_pillows(backend):
    sides = SIDES if backend.compiles_slowly else (*SIDES, 700)
    for_seeds(
        40 if backend.compiles_slowly else 300, "pillow", lambda seed: check_like_pillow(backend, seed, sides)
    )


@current_pillow
@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_older_processors_give_pillows_bytes(cpu, level):
    with internals.older_x86(level):
        for_seeds(30, level, lambda seed: check_like_pillow(cpu, seed))


@current_pillow
@pytest.mark.parametrize(
    ("shape", "size"), [((3, 9000), (2, 5)), ((9000, 3), (5, 1)), ((1, 1), (300, 2)), ((2, 3), (4000, 1))]
)
def test_extreme_shapes(backend, shape, size):
    pixels = noise(0, *shape, 3)
    np.testing.assert_array_equal(
        resized(backend, backend.put(pixels), size, "lanczos"), by_pillow(pixels, size, "lanczos")
    )


@current_pillow
@pytest.mark.parametrize(("mode", "channels"), [("L", "gray"), ("RGBA", "rgba"), ("RGB", "gray")])
def test_grey_and_alpha_are_pillows(backend, mode, channels):
    image = Image.fromarray(noise(0, 40, 53, 4)).convert(mode)
    for size, interpolation in (
        ((17, 29), "bicubic"),
        ((90, 7), "area"),
        ((53, 40), "lanczos"),
        ((9, 9), "nearest"),
    ):
        expected = image.convert("L" if channels == "gray" else mode).resize(size, FILTERS[interpolation])
        result = resized(backend, backend.put(np.asarray(image)), size, interpolation, channels=channels)
        np.testing.assert_array_equal(result, np.atleast_3d(expected))


@current_pillow
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "name",
    [
        "nv12",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("yuyv422", "yuv420p10le", "p010", "bgr0", "gbrp")
        ),
    ],
)
@pytest.mark.slow("opencl")
def test_a_frame_is_resized_as_its_rounded_rgb(backend, cpu, name):
    def check(seed):
        draw = random.Random(seed)
        options = {
            "rotate": draw.choice([0, 90, 180, 270]),
            "mirror": draw.random() < 0.5,
            "slack": (3, 2, 1),
        }
        picture, size = (
            Picture.random(seed, name, *draw.choices(SIDES[3:], k=2), **options),
            draw.choices(SIDES, k=2),
        )
        frame = picture.on(backend)
        crop = draw.choice([None, random_box(draw, frame.width, frame.height)])
        rounded = rs.from_frame(picture.on(cpu), "HWC", dtype="uint8")
        np.testing.assert_array_equal(
            resized(backend, frame, size, "bicubic", crop=crop), by_pillow(rounded, size, "bicubic", crop)
        )

    for_seeds(12, name, check)


@current_pillow
def test_depths_are_resized_without_rounding(backend, cpu):
    depths = np.random.default_rng(0).uniform(0, 9, (37, 50)).astype(np.float32)
    options = {"channels": "gray", "dtype": "float32"}
    result = resized(backend, backend.put(depths), (11, 60), "bicubic", "HW", **options)
    np.testing.assert_allclose(result, by_pillow(depths, (11, 60), "bicubic"), atol=1e-5)
    oracle.assert_same(result, resized(cpu, depths, (11, 60), "bicubic", "HW", **options))


@pytest.mark.parametrize("interpolation", ["bicubic", "lanczos"])
def test_without_antialiasing_the_filters_are_opencvs(backend, cpu, interpolation):
    cv2, pixels, options = (
        need("cv2"),
        noise(0, 45, 61, 3),
        {"antialias": False, "dtype": "float32", "crop": (3, 2, 50, 40)},
    )
    for size in ((23, 17), (140, 90), (50, 9)):
        flag = {"bicubic": cv2.INTER_CUBIC, "lanczos": cv2.INTER_LANCZOS4}[interpolation]
        expected = cv2.resize(pixels[2:42, 3:53].astype(np.float32), size, interpolation=flag).clip(0, 255)
        result = resized(backend, backend.put(pixels), size, interpolation, **options)
        np.testing.assert_allclose(result, expected, atol=0.01)
        oracle.assert_same(result, resized(cpu, pixels, size, interpolation, **options))


@current_pillow
def test_unlike_pictures_are_one_launch(backend):
    pictures = [noise(seed, 20 + 9 * seed, 70 - 7 * seed, 3) for seed in range(5)]
    sources = list(map(backend.put, pictures))
    with internals.launches() as launched:
        result = resized(backend, sources, (24, 31), "bicubic", "NHWC")
    assert len(launched) == 1
    np.testing.assert_array_equal(result, [by_pillow(each, (24, 31), "bicubic") for each in pictures])


@current_pillow
def test_a_long_list_of_unlike_formats(cpu):
    pictures = [noise(seed, 5 + seed % 7, 9 + seed % 5, *[3] * (seed != 70)) for seed in range(75)]
    expected = [
        by_pillow(np.asarray(Image.fromarray(each).convert("RGB")), (6, 4), "bilinear") for each in pictures
    ]
    np.testing.assert_array_equal(resized(cpu, pictures, (6, 4), "bilinear", "NHWC"), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "dst",
    [
        "NCHW; dtype=float16",
        rs.Format("NHWC4c", "int8", quant=rs.Quant(0.02, 3)),
        "NCHW8w; dtype=bfloat16; pad=H:1:2",
        pytest.param("NH|CW4c; dtype=float16", marks=pytest.mark.slow),
        pytest.param(rs.Format("NHWC", "int4", quant=rs.Quant(0.4)), marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.usefixtures("_affordable_kernels")
@pytest.mark.slow("opencl")
def test_any_destination_gets_what_convert_makes_of_the_pixels(backend, dst):
    stack, options = noise(0, 2, 30, 41, 3), {"size": (19, 14), "interpolation": "bicubic", "antialias": True}
    expected = rs.convert(rs.from_frame(stack, "NCHW", **options), "NCHW", dst, mean=MEAN, std=STD)
    result = backend.get(rs.from_frame(backend.put(stack), dst, mean=MEAN, std=STD, **options))
    oracle.assert_same(result.view(expected.dtype), expected)


@current_pillow
@pytest.mark.parametrize(
    ("shape", "size", "fit", "resize", "corner"),
    [
        ((427, 640), (224, 224), "cover", (335, 224), (-55, 0)),
        ((640, 427), (100, 60), "cover", (100, 149), (0, -44)),
        ((427, 640), (200, 200), "letterbox", (200, 133), (0, 33)),
        ((427, 640), (None, 100), "stretch", (150, 100), (0, 0)),
        ((427, 640), (100, None), "stretch", (100, 67), (0, 0)),
    ],
)
def test_fits(cpu, shape, size, fit, resize, corner):
    pixels = noise(0, *shape, 3)
    for antialias in (True, False):
        whole = resized(cpu, pixels, resize, "bilinear", antialias=antialias)
        expected = Image.new("RGB", resize if None in size else size, (1, 2, 3))
        expected.paste(Image.fromarray(whole), corner)
        result = resized(cpu, pixels, size, "bilinear", fit=fit, border=(1, 2, 3), antialias=antialias)
        np.testing.assert_array_equal(result, expected)


def box_in_float64(pixels, box, size, border):
    """Bilinear, and like a crop it takes nothing from beyond the pixels that it touches."""
    pixels = np.pad(pixels.astype(float), ((20, 20), (20, 20), (0, 0)), constant_values=border)
    for start, extent, count in zip(box[1::-1], box[:1:-1], size[::-1], strict=True):
        last = math.ceil(start + extent) - 1
        places = np.clip(start + (np.arange(count) + 0.5) * extent / count - 0.5, math.floor(start), last)
        before, weights = np.floor(places).astype(int), (places % 1)[:, None, None]
        pixels = (pixels[before + 20] * (1 - weights) + pixels[before + 21] * weights).swapaxes(0, 1)
    return pixels


def check_boxes(backend):
    draw, picture = random.Random(0), Picture.random(0, "nv12", 61, 38, rotate=90)
    boxes = np.float32([random_box(draw, 38, 61, steps=steps, reach=9) for steps in [1, 64] * 10])
    frame, on_device = picture.on(backend), backend.put(boxes)
    with internals.launches() as launched:
        result = backend.get(rs.from_frame(frame, "NHWC", crop=on_device, size=(21, 12), border=9))
    expected = [box_in_float64(picture.pixels("rgb"), box, (21, 12), 9) for box in boxes.tolist()]
    np.testing.assert_allclose(result, expected, atol=0.01)
    assert sum("rows of pixels" in each for each in launched) == 1
    return picture, boxes, result


@pytest.mark.sanitizer
def test_boxes_of_one_frame_are_one_launch(backend, cpu):
    picture, boxes, result = check_boxes(backend)
    oracle.assert_same(
        result, rs.from_frame(picture.on(cpu), "NHWC", crop=boxes.tolist(), size=(21, 12), border=9)
    )


@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
def test_whole_boxes_have_the_bits_of_single_crops(cpu, interpolation):
    draw, frame = random.Random(1), Picture.random(0, "yuv420p", 50, 33).on(cpu)
    boxes, options = (
        [random_box(draw, 50, 33) for _ in range(9)],
        {"size": (20, 20), "fit": "letterbox", "interpolation": interpolation},
    )
    singly = np.stack([rs.from_frame(frame, "CHW", crop=box, **options) for box in boxes])
    oracle.assert_same(rs.from_frame(frame, "NCHW", crop=boxes, **options), singly)
    oracle.assert_same(rs.from_frame(frame, "NCHW", crop=[*boxes, (0.5, 0, 1, 1)], **options)[:-1], singly)
    oracle.assert_same(rs.from_frame([frame] * 9, "NCHW", crop=boxes, **options), singly)


def test_tiles_need_no_size_and_no_boxes_give_no_pictures(backend):
    pixels = noise(0, 8, 40, 3)
    tiles = rs.from_frame(backend.put(pixels), "NHWC", crop=[(0, 0, 20, 8), (20, 0, 20, 8)], dtype="uint8")
    np.testing.assert_array_equal(backend.get(tiles), np.split(pixels, 2, 1))
    for nothing in (
        {"crop": []},
        {"crop": np.zeros((0, 4)), "antialias": True},
        {"transform": np.zeros((0, 2, 3))},
    ):
        assert tuple(rs.from_frame(backend.put(pixels), "NCHW", size=(5, 6), **nothing).shape) == (0, 3, 6, 5)


def test_a_box_that_float32_left_a_hair_outside_is_clipped():
    pixels, box = noise(0, 9, 1920, 3), np.float32([0.3, 0, 1920 - 0.3, 9]) + np.float32([0, 0, 2e-4, 0])
    result = rs.from_frame(pixels, "HWC", crop=box, size=(8, 9))
    np.testing.assert_allclose(result, box_in_float64(pixels, (0.3, 0, 1919.7, 9), (8, 9), 0), atol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": [(0, 0, 2, 2), (1, 1, 0, 2)]}, r"\(1, 1, 0, 2\) is empty"),
        ({"crop": [(0, 0, 2, 2), (1, 1, -2, 2)]}, "is empty"),
        ({"crop": [(0, 0, 2, 2), (3, 3, 2, 2)]}, "needs a border"),
        ({"crop": [(0, 0, 2, 2), (0, np.nan, 2, 2)]}, "finite"),
        ({"crop": [(0, 0, 2, 2), (0, 0, np.nan, 2)]}, "finite"),
        ({"crop": [(0, 0, 2, 2), (0, 0, 1e9, 2)], "border": 0}, "within 32767"),
        ({"crop": [(0, 0, 2, 2), (0, 0, 2)]}, "rows of one length"),
        ({"crop": "0,0,2,2"}, "real numbers"),
        ({"crop": np.ones((2, 5))}, r"shape \(2, 5\)"),
        ({"crop": [(0, 0, 2, 2), (0, 0, 3, 3)], "size": None}, "boxes differ in size"),
        ({"crop": [(0, 0, 2, 2), (0, 0, 4, 0.01)], "fit": "cover", "size": (300, 300)}, "at most 32767"),
        ({"antialias": "yes"}, "True or False"),
        ({"rotate": 45}, "0, 90, 180 or 270"),
    ],
)
def test_bad_boxes_are_refused_before_anything_is_written(options, message):
    out = poisoned(2, 3, 4, 4)
    with pytest.raises(rs.Error, match=message):
        rs.from_frame(noise(0, 4, 4, 3), "NCHW", **{"size": (4, 4), "out": out, **options})
    oracle.assert_same(out, poisoned(2, 3, 4, 4))


def test_boxes_and_frames_must_pair_up():
    with pytest.raises(rs.ArgumentError, match="list of 3, but there are 2 frames"):
        rs.from_frame(noise(0, 2, 4, 4, 3), "NCHW", crop=[(0, 0, 1, 1)] * 3)


def resize_under_the_simulator():
    opencl = OpenCl("opencl")
    for seed in range(4):
        check_like_pillow(opencl, seed, sides=(1, 7, 40))
    check_boxes(opencl)
    picture, matrix = Picture.random(0, "nv12", 9, 7), [[1, 0.2, -1], [0.1, 2, 0], [0.01, 0, 1]]
    for options in (
        {"size": (5, 11), "interpolation": "lanczos"},
        {"transform": matrix, "interpolation": "bicubic"},
    ):
        expected = rs.from_frame(picture.on(Cpu("cpu")), "CHW", **options)
        oracle.assert_same(opencl.get(rs.from_frame(picture.on(opencl), "CHW", **options)), expected)


@current_pillow
def test_oclgrind_finds_no_stray_access_or_race(oclgrind_log):
    assert oclgrind_log(resize_under_the_simulator) == ""
