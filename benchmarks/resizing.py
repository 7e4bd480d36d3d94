"""From bytes to bytes on the CPU, into memory that exists: the job that `cv2.resize` is made for."""

import itertools
from functools import partial

import numpy as np
from PIL import Image

import restride as rs
from benchmarks.devices import if_installed
from benchmarks.pictures import in_rotation, opencv, random_boxes, smooth
from benchmarks.timing import turn_about

_RESIZES = [
    *((channels, "bilinear", (640, 360), (1920, 1080)) for channels in ("rgb", "gray", "rgba")),
    *(("rgb", interpolation, (640, 360), (1920, 1080)) for interpolation in ("nearest", "bicubic")),
    ("rgb", "bilinear", (1280, 720), (1920, 1080)),
    ("rgb", "bilinear", (640, 480), (512, 384)),
    ("rgb", "bilinear", (1920, 1080), (640, 384)),
    ("rgb", "bilinear", (1920, 1080), (224, 224)),
    ("rgb", "bilinear", (640, 480), (320, 240)),
    ("rgb", "bilinear", (100, 100), (224, 224)),
]
_KEPT_CHANNELS = {"rgb": [0, 1, 2], "gray": 0, "rgba": [0, 1, 2, 0]}
_OPENCVS_FILTERS = {"bilinear": "INTER_LINEAR", "nearest": "INTER_NEAREST_EXACT", "bicubic": "INTER_CUBIC"}
_SMALL, _SETS = 600, 16
"""The sets go round, and have more sizes than any cache holds."""


def _beside(name, ours, prepare, out):
    """Both write `out`, and start with the same input."""
    calls, expected = {"restride": ours}, ours().astype(float)
    with if_installed():
        calls[name] = prepare()
        out[...] = 0
        calls[name]()
        if not np.abs(out - expected).mean() < 1:
            raise AssertionError(f"{name} differs from restride")
    return turn_about(calls)


def _one(channels, interpolation, source, size):
    picture = np.ascontiguousarray(smooth(1, *source)[0][..., _KEPT_CHANNELS[channels]])
    out = np.empty((*size[::-1], *picture.shape[2:]), np.uint8)
    options = {
        "channels": channels,
        "size": size,
        "interpolation": interpolation,
        "dtype": "uint8",
        "out": out,
    }

    def prepare():
        cv2 = opencv()
        return partial(
            cv2.resize, picture, size, out, interpolation=getattr(cv2, _OPENCVS_FILTERS[interpolation])
        )

    return _beside("opencv", partial(rs.from_frame, picture, "HWC"[: out.ndim], **options), prepare, out)


def _loop_over_opencv(sets, out, cut=lambda picture: picture):
    resize, size = opencv().resize, out.shape[2:0:-1]
    return in_rotation(
        lambda given: [resize(cut(each), size, dst) for each, dst in zip(given, out, strict=True)], sets
    )


def _loop_over_pillow(sets, out):
    def call(images):
        return np.stack([each.resize(out.shape[2:0:-1], Image.BILINEAR) for each in images], out=out)

    return in_rotation(call, [list(map(Image.fromarray, each)) for each in sets])


def _small_pictures(*, as_frames=False, antialias=False, count=_SETS):
    """Frames take long to make, so those are made beforehand."""
    (whole,), rng, out = (
        smooth(1, 1920, 1080),
        np.random.default_rng(0),
        np.empty((_SMALL, 32, 32, 3), np.uint8),
    )
    boxes = (rng.integers((0, 0, 16, 16), (900, 900, 100, 100), (_SMALL, 4)) for _ in range(count))
    sets = [[whole[y : y + height, x : x + width].copy() for x, y, width, height in each] for each in boxes]
    sources = [[rs.Frame(each, "rgb24") for each in pictures] for pictures in sets] if as_frames else sets
    ours = partial(rs.from_frame, dst="NHWC", size=(32, 32), antialias=antialias, dtype="uint8", out=out)
    name, loop = ("pillow", _loop_over_pillow) if antialias else ("opencv", _loop_over_opencv)
    return _beside(name, in_rotation(ours, sources), partial(loop, sets, out), out)


def _boxes():
    (whole,), rng = smooth(1, 1920, 1080), np.random.default_rng(0)
    sets = [random_boxes(rng, 1920, 1080).tolist() for _ in range(4 * _SETS)]
    out = np.empty((len(sets[0]), 64, 64, 3), np.uint8)

    def ours(boxes):
        return rs.from_frame(whole, "NHWC", crop=boxes, size=(64, 64), dtype="uint8", out=out)

    def cut(box):
        x, y, width, height = box
        return whole[y : y + height, x : x + width]

    return _beside("opencv", in_rotation(ours, sets), partial(_loop_over_opencv, sets, out, cut), out)


def _drawn():
    x, out = (
        smooth(1, 1920, 1080).transpose(0, 3, 1, 2).astype("f4", order="C"),
        np.empty((1, 1080, 1920, 3), "u1"),
    )
    frame = rs.Frame(out[0], "rgb24")

    def ours():
        rs.to_frame(x, "NCHW", frame)
        return out

    return _beside(
        "convert", ours, lambda: partial(rs.convert, x, "NCHW", "NHWC", dtype="uint8", out=out), out
    )


def rows(is_wanted):
    cases = {
        **{
            "{} {}, {} x {} to {} x {}".format(*each[:2], *itertools.chain(*each[2:])): partial(_one, *each)
            for each in _RESIZES
        },
        f"{_SMALL} small arrays of new sizes": _small_pictures,
        f"{_SMALL} small arrays of new sizes, antialiased": partial(_small_pictures, antialias=True),
        f"{_SMALL} small frames of new sizes": partial(_small_pictures, as_frames=True),
        f"{_SMALL} small frames, the same again": partial(_small_pictures, as_frames=True, count=1),
        "100 new boxes": _boxes,
        "to_frame into rgb24": _drawn,
    }
    return ((name, measure()) for name, measure in cases.items() if is_wanted(name))
