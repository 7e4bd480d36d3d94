"""1080p NV12 to a model's normalised float16 input, and back. Every result is checked."""

import contextlib

import numpy as np

import restride as rs
from benchmarks.benches import BENCHES
from benchmarks.devices import check, cpu_threads
from benchmarks.timing import wall_clock

WIDTH, HEIGHT = 1920, 1080
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
COLOUR = {"matrix": "bt601", "range": "limited"}
BORDER = 114
SIDES = (640, 416)
"""A third of 1920 needs no interpolation, so another ratio is timed too."""
_FRAMES_ON_A_GPU = 32


def _opencv_ways(nv12, out, side):
    """The fastest that OpenCV has: all on bytes, into memory that is there already, and a table for the rest."""
    import cv2

    cv2.setNumThreads(cpu_threads())
    levels = (np.arange(256, dtype=np.float32) - np.float32(MEAN)[:, None]) / np.float32(STD)[:, None]
    tables, planes = levels.astype(np.float16).view(np.uint16), out[0].view(np.uint16)
    rgb, split = np.empty((HEIGHT, WIDTH, 3), np.uint8), list(np.empty(planes.shape, np.uint8))
    boxed = np.empty((*planes.shape[1:], 3), np.uint8)
    height = round(HEIGHT * (side or WIDTH) / WIDTH)
    top = (len(boxed) - height) // 2
    rows = slice(top, top + height)

    def resized(into):
        cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12, dst=rgb)
        return cv2.resize(rgb, (side, height), dst=into) if side else rgb

    def all_through_tables():
        picture = resized(boxed[rows])
        if side:
            picture, boxed[:top], boxed[rows.stop :] = boxed, BORDER, BORDER
        for channel, table, plane in zip(cv2.split(picture, split), tables, planes, strict=True):
            cv2.LUT(channel, table, dst=plane)

    def border_filled_apart():
        channels = cv2.split(resized(boxed[rows]), [each[rows] for each in split])
        for channel, table, plane in zip(channels, tables, planes, strict=True):
            plane[:top] = plane[rows.stop :] = table[BORDER]
            cv2.LUT(channel, table, dst=plane[rows])

    return [all_through_tables, border_filled_apart]


def frames(device):
    """One frame on the CPU, beside OpenCV, and a batch on a GPU. OpenCL is timed by the wall clock."""
    bench, count = BENCHES[device](), 1 if device == "cpu" else _FRAMES_ON_A_GPU
    host = np.random.default_rng(0).integers(16, 236, (count, HEIGHT * 3 // 2, WIDTH), np.uint8)
    on_host = [rs.Frame(each, "nv12", WIDTH, HEIGHT, **COLOUR) for each in host]
    batch = [rs.Frame(bench.put(each), "nv12", WIDTH, HEIGHT, **COLOUR) for each in host]
    clock = bench.whole_call if device == "opencl" else bench.kernel

    for side in (*SIDES, None):
        options = {"mean": MEAN, "std": STD} | (
            {"size": (side, side), "fit": "letterbox", "border": BORDER} if side else {}
        )
        expected = rs.from_frame(on_host, "NCHW", dtype="float16", **options)
        out = bench.put(np.zeros_like(expected))
        seconds = {"copy": bench.copy_clock(host.nbytes + expected.nbytes)()}
        seconds["restride"] = clock(lambda: rs.from_frame(batch, "NCHW", out=out, **options))  # noqa: B023
        check("restride", bench.get(out), expected)
        with contextlib.suppress(ImportError):
            if device == "cpu":
                seconds["opencv"] = min(map(wall_clock, _opencv_ways(host[0], out, side)))
                assert (np.abs(out.astype(np.float32) - expected).max((0, 2, 3)) * STD < 2).all(), (
                    "OpenCV differs"
                )
        yield f"letterbox {side}" if side else "full size", seconds

    tensor = bench.put(expected)
    seconds = {
        "copy": seconds["copy"],
        "restride": clock(lambda: rs.to_frame(tensor, "NCHW", batch, mean=MEAN, std=STD)),
    }
    rs.to_frame(expected, "NCHW", on_host, mean=MEAN, std=STD)
    check("restride", bench.get(batch[-1].data), host[-1])
    yield "back to NV12", seconds
