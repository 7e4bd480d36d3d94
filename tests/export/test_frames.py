"""Exported frames, against `from_frame` bit for bit, and against the reference within its rounding."""

import random
import zlib

import numpy as np
import pytest

import restride as rs
from tests.export.samples import Call, FrameSample, check_samples, effort
from tests.export.toolchains import TOOLCHAINS, loaded
from tests.frames import reference
from tests.support.backends import POISON

slow = pytest.mark.slow
BT709 = {"matrix": "bt709", "range": "limited"}
_SIDES = [1, 2, 3, 5, 16, 17, 32, 50, 67, 130]
_RESULTS = [
    ("NCHW", "float32"), ("CHW", "float16"), ("HWC", "uint8"), ("NHWC", "float32"), ("NCHW4c", "float16"),
    ("NHWC8c", "bfloat16"), ("NHWC; quant=1.5:-100", "int8"), ("WHC", "float32"), ("CHW; pad=W:1:2", "float32"),
    ("HCW4w", "float16"), ("HWC; quant=20", "uint4"),
]  # fmt: skip


def planes_read(picture, channels):
    """Each ends with its last sample, and comes with its stride."""
    planes = reference.planes_of(picture.name, picture.parts)
    for order, plane, slack in zip(
        picture.packing.planes, planes, (*picture.slack, 0, 0, 0, 0), strict=False
    ):
        if ("Y" in order or channels != "y") and (order != "A" or channels in ("rgba", "bgra")):
            rows = np.pad(plane, ((0, 0), (0, slack)), constant_values=POISON)
            yield rows.ravel()[: rows.size - slack], rows.shape[1]


def frame_sample(name, dst, frame_options, options, geometries):
    """Each geometry is an upright frame's size, a crop and the result's size."""
    sample = FrameSample(name, dst, frame_options | options)
    for seed, (upright, crop, size) in enumerate(geometries):
        stored = upright[:: -1 if frame_options.get("rotate", 0) % 180 else 1]
        picture = reference.Picture.random(seed, name, *stored, slack=(seed % 3, 0, 5), **frame_options)
        expected = rs.from_frame(
            picture.frame(picture.lay_out()[0]), dst, crop=crop, **options | {"size": size}
        )
        planes, strides = zip(*planes_read(picture, options.get("channels")), strict=True)
        sample.sources = len(planes)
        extents = [*strides, *stored, *crop, *([] if options.get("size") else size[::-1])]
        sample.calls.append(Call(extents, list(planes), expected))
    return sample


def random_frame_sample(seed):
    draw = random.Random(seed)
    name = draw.choice(draw.choice([reference.FORMATS, reference.MORE_FORMATS]))
    packing = reference.Packing.of(name)
    frame_options = {"rotate": draw.choice([0, 0, 90, 180, 270]), "mirror": draw.random() < 0.3}
    if packing.is_yuv:
        frame_options |= {
            "matrix": draw.choice(list(reference.WEIGHTS)),
            "range": draw.choice(["limited", "full"]),
        }
    options = {
        "channels": reference.random_channels(draw, reference.Picture.random(0, name, 1, 1)),
        "interpolation": draw.choice(["bilinear", "bilinear", "nearest"]),
        "size": draw.choice([None, (draw.choice(_SIDES), draw.choice(_SIDES))]),
        **draw.choice([{}, {"fit": "letterbox", "border": 114}, {"fit": "cover"}]),
        **draw.choice([{}, {"mean": 100.5, "std": 57.1}]),
    }
    geometries = []
    for turn in range(12):
        size = options["size"] or draw.choices(_SIDES, k=2)
        crop = [*draw.choices([0, 1, 2], k=2), *(draw.choices(_SIDES, k=2) if turn % 3 else size)]
        upright = [start + side + draw.randrange(2) for start, side in zip(crop[:2], crop[2:], strict=True)]
        geometries.append((upright, crop, size))
    return frame_sample(name, rs.Format(*draw.choice(_RESULTS)), frame_options, options, geometries)


def test_a_camera_frame_to_a_letterbox(tmp_path):
    options = {
        "size": (48, 40),
        "fit": "letterbox",
        "border": [1, 2, 3],
        "mean": [120, 110, 100],
        "std": 58.4,
    }
    crops = [(0, 0, 131, 70), (2, 1, 48, 40), (1, 1, 48, 31), (5, 3, 7, 60), (9, 9, 1, 1), (0, 0, 96, 33)]
    sample = frame_sample("nv12", "NCHW", BT709, options, [((131, 70), crop, (48, 40)) for crop in crops])
    check_samples([sample], TOOLCHAINS["sse2"], tmp_path)


@slow
@pytest.mark.parametrize("name", TOOLCHAINS)
def test_random_frames(name, tmp_path):
    first = zlib.crc32(name.encode())
    check_samples(
        [random_frame_sample(first + each) for each in range(2 * effort())], TOOLCHAINS[name], tmp_path
    )


@pytest.fixture(scope="module")
def letterbox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("f")
    return loaded(
        rs.export_frame(folder, "yuv420p", "CHW", name="f", fit="letterbox", **BT709), "-DVECTOR_BYTES=0"
    )


def test_against_the_reference(letterbox):
    picture, out = reference.Picture.random(0, "yuv420p", 37, 22, **BT709), np.zeros((3, 15, 20), np.float32)
    planes, strides = zip(*planes_read(picture, "rgb"), strict=True)
    extents = (*strides, 37, 22, 3, 1, 30, 9, 15, 20)
    assert letterbox("f", *planes, out, *extents) == 0
    expected = reference.expected(picture, crop=(3, 1, 30, 9), size=(20, 15), fit="letterbox")
    np.testing.assert_allclose(out, expected, atol=1e-3)
    sizes = [letterbox(f"f_{name}_bytes", *extents) for name in ("y_plane", "u_plane", "v_plane", "dst")]
    assert sizes == [each.nbytes for each in (*planes, out)]


@pytest.mark.parametrize(
    ("crop", "height"), [((8, 5), 2), ((8, 7), 4), ((8, 3), 2), ((99, 1), 1), ((3, 9), 9)]
)
def test_the_picture_is_where_the_library_puts_it(letterbox, crop, height):
    """Its height is rounded with ties to even."""
    extents = (99, 50, 50, 99, 9, 0, 0, *crop, 9, 4)
    place = rs.letterbox(np.zeros((*crop[::-1], 3), np.uint8), (4, 9))
    assert [letterbox(f"f_picture_{each}", *extents) for each in "xyh"] == [place.x, place.y, height]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"crop_x": -1}, -1), ({"u_stride": -4}, -1), ({"crop_x": 1}, -3), ({"crop_h": 7}, -3), ({"crop_w": 0}, -3),
        ({"y_stride": 6}, -3), ({"v_stride": 3}, -3), ({"y_stride": 1 << 61}, -3), ({"src_h": 1 << 15}, -3),
        ({"w": 0}, -3), ({"h": 1 << 15}, -3), ({"crop_y": (1 << 63) - 1}, -2),
    ],
)  # fmt: skip
def test_arguments_that_write_nothing(letterbox, change, code):
    extents = {"y_stride": 7, "u_stride": 4, "v_stride": 4, "src_w": 7, "src_h": 6}
    extents |= {"crop_x": 0, "crop_y": 0, "crop_w": 7, "crop_h": 6, "h": 2, "w": 2}
    x, out = np.full(99, 200, np.uint8), np.zeros(99, np.uint8)
    assert letterbox("f", x, x, x, out, *(extents | change).values()) == code
    assert not out.any()
    assert letterbox("f", x, x, x, out, *extents.values()) == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("nv12 --to CHW", "needs a matrix"),
        ("nv13 --to CHW", "unknown pixel format"),
        ("rgb24 --to CHW --interpolation bicubic", "'bicubic' cannot be exported"),
        ("rgb24 --to CHW --antialias", "--antialias cannot be exported"),
        ("rgb24 --to CHW --crop 0,0,1,1", "--crop is an argument"),
        ("rgb24 --to CHW --border 3", "only a letterbox"),
        ("rgb24 --to CHW --fit letterbox --border 256", "from 0 to 255"),
        ("rgb24 --to CHW --channels y", "no luma plane"),
        ("rgb24 --to CHW --mean 0.485 --std 0.229", "255"),
        ("rgb24 --to CHW --resize 0x4", "from 1 to"),
        ("rgb24 --to CHW --rotate 45", "rotate"),
        ("rgb24 --to CHW --size H=4", "--resize"),
        ("rgb24 --to CHW --from HWC", "--from is for tensors"),
        ("rgb24 --to HW", "C"),
    ],
)
def test_refusals(restride, options, words, tmp_path):
    assert words in restride.refuses(f"export out --name f --pixel-format {options}")
    assert not list(tmp_path.iterdir())
