"""1080p NV12: a new crop on each call, and lists of frames that were allocated one by one."""

from functools import partial

import numpy as np

import restride as rs
from benchmarks.frames import BORDER, COLOUR, HEIGHT, MEAN, STD, WIDTH
from benchmarks.streams.method import beside_copy, check_close, distinct, each_once

_FACE, _BOX = 112, 608
_CROP_SIDES = (64, 400)
_NV12 = (HEIGHT * 3 // 2, WIDTH)
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YUV = np.array([_LUMA * 219, ([0, 0, 1] - _LUMA) * 224 / 1.772, ([1, 0, 0] - _LUMA) * 224 / 1.402]) / 255
_BLACK = (16, 128, 128)
"""With `_TO_YUV`, limited BT.601."""


def _rgb(nv12):
    chroma = nv12[HEIGHT:].reshape(HEIGHT // 2, -1, 2).repeat(2, axis=0).repeat(2, axis=1)
    return ((np.dstack([nv12[:HEIGHT], chroma]) - _BLACK) @ np.linalg.inv(_TO_YUV).T).clip(0, 255)


def _nv12(rgb):
    yuv = rgb @ _TO_YUV.T + _BLACK
    chroma = yuv[..., 1:].reshape(HEIGHT // 2, 2, -1, 2, 2).mean((1, 3))
    return np.vstack([yuv[..., 0], chroma.reshape(-1, WIDTH)])


def _resized(picture, *size):
    for extent in size:
        last = len(picture) - 1
        places = ((np.arange(extent) + 0.5) * len(picture) / extent - 0.5).clip(0, last)
        low, share = places.astype(int), (places % 1)[:, None, None]
        picture = (picture[low] * (1 - share) + picture[np.minimum(low + 1, last)] * share).swapaxes(0, 1)
    return picture


def _levels(planes):
    return planes.transpose(1, 2, 0) * np.float64(STD) + MEAN


def _frames(bench, count=None):
    count, rng = count or (8 if bench.device == "cpu" else 32), np.random.default_rng(0)
    buffers = (bench.put(rng.integers(16, 236, _NV12, np.uint8)) for _ in range(count))
    return [rs.Frame(each, "nv12", WIDTH, HEIGHT, **COLOUR) for each in buffers]


def _nbytes(frames):
    return sum(frame.data.nbytes for frame in frames)


def _new_crops(bench, count):
    """Beside the call that a user would make if the crop were there already, as RGB of the right size."""
    (frame,) = _frames(bench, 1)
    corners = ((0, extent - _CROP_SIDES[1]) for extent in (WIDTH, HEIGHT))
    crops = distinct("crops", count, (*corners, _CROP_SIDES, _CROP_SIDES))
    picture = bench.put(np.random.default_rng(0).integers(256, size=(_FACE, _FACE, 3), dtype=np.uint8))

    def cropped(crop):
        return rs.from_frame(frame, "CHW", crop=crop, size=(_FACE, _FACE), mean=MEAN, std=STD)

    def converted(x):
        return rs.convert(x, "HWC", "CHW", dtype="float32", mean=MEAN, std=STD)

    seconds = {
        "restride": each_once(bench, cropped, crops),
        "convert": each_once(bench, converted, [picture] * count),
    }
    x, y, width, height = crops[-1]
    expected = _resized(_rgb(bench.get(frame.data))[y : y + height, x : x + width], _FACE, _FACE)
    check_close("restride", _levels(bench.get(cropped(crops[-1]))), expected, 0.25)
    return seconds


def _from_list(bench):
    frames = _frames(bench)
    options = {"size": (_BOX, _BOX), "fit": "letterbox", "border": BORDER, "mean": MEAN, "std": STD}
    call = partial(rs.from_frame, frames, "NCHW", dtype="float16", **options)
    result, height = bench.get(call()), _BOX * HEIGHT // WIDTH
    expected, top = np.full((_BOX, _BOX, 3), float(BORDER)), (_BOX - height) // 2
    expected[top : top + height] = _resized(_rgb(bench.get(frames[-1].data)), height, _BOX)
    check_close("restride", _levels(result[-1]), expected, 0.25)
    return beside_copy(bench, call, _nbytes(frames) + result.nbytes)


def _to_list(bench):
    frames = _frames(bench)
    values = np.random.default_rng(0).uniform(-1.7, 2.2, 1_000_003).astype(np.float16)
    host = np.resize(values, (len(frames), 3, HEIGHT, WIDTH))
    call = partial(rs.to_frame, bench.put(host), "NCHW", frames, mean=MEAN, std=STD)
    seconds = beside_copy(bench, call, host.nbytes + _nbytes(frames))
    check_close("restride", bench.get(frames[-1].data), _nv12(_levels(host[-1])), 1)
    return seconds


def rows(bench, count):
    return {
        "from_frame, each crop new": partial(_new_crops, bench, count),
        "from_frame of a list": partial(_from_list, bench),
        "to_frame into a list": partial(_to_list, bench),
    }
