"""Whole calls from photographs to a model's normalised input: resized as Pillow does, cut into boxes, and warped."""

import itertools
from functools import partial

import numpy as np
from PIL import Image

import restride as rs
from benchmarks.benches import BENCHES
from benchmarks.devices import check, cpu_threads, if_installed
from benchmarks.frames import MEAN, STD
from benchmarks.timing import in_turns, wall_clock

SIDE, FACE = 256, 112
SIZES = ((640, 427), (1600, 1200))
_BATCH = {"cpu": 16, "cuda": 64, "opencl": 64}
_BOXES, _SETS_OF_BOXES = 100, 64
"""A detector's boxes are new for each frame, so more sets go round than any cache holds."""
_MEAN, _STD = (np.float32(each)[:, None, None] for each in (MEAN, STD))


def smooth(count, width, height):
    """Peers round in other places than Pillow, which on noise would hide a real mistake."""
    coarse = np.random.default_rng(0).integers(0, 256, (count, height // 16, width // 16, 3), np.uint8)
    return np.stack([Image.fromarray(each).resize((width, height), Image.BILINEAR) for each in coarse])


def _check_near(name, result, expected, levels):
    if not (np.abs(np.asarray(result) - expected) * _STD).mean() < levels:
        raise AssertionError(f"{name} differs from restride")


def _pillow(host):
    images = [Image.fromarray(each) for each in host]

    def call():
        resized = np.stack([image.resize((SIDE, SIDE), Image.BICUBIC) for image in images])
        return (resized.transpose(0, 3, 1, 2).astype(np.float32, order="C") - _MEAN) / _STD

    return call


def _pytorch(tensor):
    """Only its CPU resizes bytes."""
    import torch

    mean, std = (torch.from_numpy(each).to(tensor.device) for each in (_MEAN, _STD))

    def call():
        planes = tensor.permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(
            planes.float() if planes.is_cuda else planes, (SIDE, SIDE), mode="bicubic", antialias=True
        )
        return resized.contiguous().float().sub_(mean).div_(std)

    return call


def opencv():
    import cv2

    cv2.setNumThreads(cpu_threads())
    return cv2


def _blob(cv2, images, side):
    """It resizes bilinearly and without antialiasing, which is less work."""
    settings = cv2.dnn.Image2BlobParams()
    settings.size, settings.mean, settings.scalefactor = (side, side), MEAN, [1 / each for each in STD]
    return cv2.dnn.blobFromImagesWithParams(images, settings)


def _transformers(host):
    from transformers import ViTImageProcessorPil

    mean, std = ([value / 255 for value in each] for each in (MEAN, STD))
    process = ViTImageProcessorPil(size=SIDE, resample=Image.BICUBIC, image_mean=mean, image_std=std)
    images = [Image.fromarray(each) for each in host]
    return lambda: process(images, return_tensors="np")["pixel_values"]


def _resized(bench, width, height):
    host = smooth(_BATCH[bench.device], width, height)
    batch, expected = bench.put(host), _pillow(host)()
    options = {"size": (SIDE, SIDE), "interpolation": "bicubic", "antialias": True, "mean": MEAN, "std": STD}
    ours = partial(rs.from_frame, batch, "NCHW", **options)
    _check_near("pillow", expected, bench.get(ours()), 1e-4)
    clocks = {"restride": partial(bench.whole_call, ours)}
    with if_installed():
        theirs = _pytorch(bench.as_tensor(batch))
        _check_near("torch", theirs().cpu(), expected, 1)
        clocks["torch"] = partial(bench.whole_call, theirs)
    on_host = {
        "pillow": _pillow,
        "opencv": lambda host: partial(_blob, opencv(), list(host), SIDE),
        "transformers": _transformers,
    }
    for name, prepare in on_host.items() if bench.device == "cpu" else ():
        with if_installed():
            theirs = prepare(host)
            _check_near(name, theirs(), expected, 3)
            clocks[name] = partial(wall_clock, theirs)
    return in_turns(clocks)


def random_boxes(rng, width, height):
    sides = rng.integers(40, 300, (_BOXES, 2))
    return np.hstack([rng.integers(0, (width, height) - sides), sides])


def _matrices(rng, width, height):
    """Each turns a box about its centre, and scales it to the result."""
    boxes, angles = random_boxes(rng, width, height), rng.uniform(-0.5, 0.5, _BOXES)
    cos, sin = np.cos(angles), np.sin(angles)
    turns = np.moveaxis(np.array([[cos, sin], [-sin, cos]]) * FACE / boxes[:, 2], -1, 0)
    centres = boxes[:, :2, None] + boxes[:, 2:, None] / 2
    return np.concatenate([turns, FACE / 2 - turns @ centres], axis=2)


def _cut_by_opencv(cv2, host, box):
    x, y, width, height = box
    return cv2.resize(host[y : y + height, x : x + width], (FACE, FACE))


def _warped_by_opencv(cv2, host, matrix):
    return cv2.warpAffine(host, matrix, (FACE, FACE))


def in_rotation(call, sets):
    following = itertools.cycle(sets)
    return lambda: call(next(following))


def _parts(bench, argument, draw, by_opencv):
    (host,), rng = smooth(1, 1920, 1080), np.random.default_rng(0)
    frame, sets = bench.put(host), [draw(rng, 1920, 1080) for _ in range(_SETS_OF_BOXES)]

    def ours(given, frame=frame):
        return rs.from_frame(frame, "NCHW", size=(FACE, FACE), mean=MEAN, std=STD, **{argument: given})

    expected = ours(sets[0], host)
    check("restride", bench.get(ours(sets[0])), expected)
    clocks = {"restride": partial(bench.whole_call, in_rotation(ours, sets))}
    with if_installed():
        cv2 = opencv()

        def loop(given):
            return [by_opencv(cv2, host, each) for each in given]

        def normalised(given):
            return _blob(cv2, loop(given), FACE)

        _check_near("opencv", normalised(sets[0]), expected, 1)
        clocks["opencv"] = partial(wall_clock, in_rotation(normalised, sets))
        clocks["opencv to bytes"] = partial(wall_clock, in_rotation(loop, sets))
    return in_turns(clocks)


def pictures(device):
    """OpenCV runs on the host, whatever the device. "To bytes" is its loop alone, which normalises nothing."""
    bench = BENCHES[device]()
    for width, height in SIZES:
        yield f"{_BATCH[device]} of {width} x {height}", _resized(bench, width, height)
    yield f"{_BOXES} boxes", _parts(bench, "crop", random_boxes, _cut_by_opencv)
    yield f"{_BOXES} warps", _parts(bench, "transform", _matrices, _warped_by_opencv)
