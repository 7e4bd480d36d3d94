"""One small conversion for each kind of GPU schedule, for tools that watch every access."""

import random
from typing import NamedTuple
from unittest import mock

import numpy as np

import restride as rs
from restride._codegen.lower.gpu import tiles
from restride._codegen.lower.gpu.cost import tile_cost
from tests.support import oracle
from tests.support.backends import Placed
from tests.support.cases import schedules
from tests.support.tensors import as_texture, counting, packed, poisoned, raw, sizes_of


class Sample(NamedTuple):
    x: np.ndarray
    src: str
    dst: str
    expected: np.ndarray
    schedule: str
    """Words from the summary of the schedule that this sample is here for."""
    options: dict = {}  # noqa: RUF012
    lead: int = 0


def _samples():
    even, odd, photo = counting(2, 8, 8, 12), counting(2, 7, 9, 11), counting(19, 23, 3, dtype="uint8")
    rules = {"mean": np.arange(7.0), "std": np.arange(1.0, 8)}
    normalised = oracle.convert_values(odd.transpose(0, 2, 3, 1), "float16", **rules)
    planes = oracle.convert_values(photo, "float32", mean=[1, 2, 3]).transpose(2, 0, 1)
    backwards, repeated = odd[:, ::-1, :, ::-2], np.broadcast_to(odd[:1, :, :1], odd.shape)
    tall, planes_of_3 = counting(301, 67, dtype="float16"), counting(3, 8, 50, dtype="uint8")
    rows = counting(9, 101, dtype="uint8")[:, 3:94]
    blocks = np.pad(planes.transpose(1, 2, 0), [(0, 0), (0, 0), (0, 1)])[:, :, None].astype("float16")
    narrow = counting(3, 5, 5, 37, dtype="uint8")
    channels = {"sizes": {"C": 7}}
    return {
        "copy": Sample(even, "NCHW", "NCHW", even, "whole words"),
        "transpose": Sample(even, "NCHW", "NHWC", even.transpose(0, 2, 3, 1), "whole words"),
        "odd transpose": Sample(odd, "NCHW", "NHWC", odd.transpose(0, 2, 3, 1), "shifted words", lead=4),
        "overlapping tiles": Sample(tall, "HW", "WH", tall.T, "overlapping words"),
        "words across loops": Sample(
            planes_of_3, "CHW", "HWC", planes_of_3.transpose(1, 2, 0), "shared memory"
        ),
        "pack and cast": Sample(odd, "NCHW", "NCHW8c", packed(odd, 8).astype("float16"), "whole words"),
        "unpack": Sample(packed(odd), "NCHW4c", "NCHW", odd, "shared memory", channels),
        "bytes to planes": Sample(photo, "HWC", "CHW", planes, "shared memory", {"mean": [1, 2, 3]}),
        "operands in memory": Sample(odd, "NCHW", "NHWC", normalised, "shared memory", rules),
        "misaligned rows": Sample(rows, "HW", "HW", rows, "shifted words", lead=1),
        "misaligned rows, cast": Sample(rows, "HW", "HW", rows.astype("float32"), "shared memory"),
        "pixels to blocks": Sample(photo, "HWC", "HWC4c", blocks, "shared memory", {"mean": [1, 2, 3]}),
        "small odd planes": Sample(narrow, "NHWC", "NCHW", narrow.transpose(0, 3, 1, 2), "regrouped", lead=1),
        "backwards": Sample(backwards, "NCHW", "NCHW4c", packed(backwards), "shared memory"),
        "broadcast": Sample(repeated, "NCHW", "NCHW4c", packed(repeated), "shared memory"),
        "blocks that do not nest": Sample(
            packed(odd, 3), "NCHW3c", "NCHW4c", packed(odd), "gather", channels
        ),
        "split elements": Sample(odd, "NCHW", "NCHW4c", packed(odd), "gather", lead=1),
    }


SAMPLES = _samples()
_NARROW_CASTS = [
    ("uint8", "uint8"), ("float16", "float16"), ("uint8", "float16"), ("uint8", "float32"), ("float16", "float32"),
    ("float16", "int8"),
]  # fmt: skip


def check_sample(backend, sample, kind):
    x = Placed(backend, sample.x, lead=sample.lead)
    out = Placed(
        backend, poisoned(*sample.expected.shape, dtype=sample.expected.dtype.name), lead=sample.lead
    )
    with schedules(kind):
        plan = rs.plan(x.array, sample.src, sample.dst, out=out.array, **sample.options)
    if kind != "small tiles":
        assert ("gather" if kind == "gather" else sample.schedule) in plan.explain()
    plan(x.array, out=out.array)
    oracle.assert_same(out.read(), sample.expected)


def check_regrouped(backend, seed):
    """Small odd planes of narrow elements to channels first, at any misalignment, with blocks, gaps and casts."""
    draw = random.Random(seed)
    given, wanted = draw.choice(_NARROW_CASTS)
    n, c, h, w = (
        draw.randint(1, 3),
        draw.choice([32, 48, 35, 75, 131]),
        draw.choice([3, 5, 7]),
        draw.choice([3, 5, 13]),
    )
    x = np.random.default_rng(seed).integers(0, 100, (n, c, h, w)).astype(given)
    src, stored = draw.choice([("NHWC", x.transpose(0, 2, 3, 1)), ("NCHW16c", packed(x, 16))])
    whole = poisoned(n, c + draw.choice([0, 0, 1]), h * w + draw.choice([0, 0, 3]), dtype=wanted)
    source = Placed(backend, stored.copy(), lead=draw.choice([0, 0, 2, 6]))
    out = Placed(backend, whole[:, :c, : h * w].reshape(x.shape), lead=draw.choice([0, 0, 4, 12]))
    with schedules(draw.choice(["default", "small tiles"]), seed), _regrouping_where_possible():
        plan = rs.plan(source.array, src, "NCHW", out=out.array, sizes={"C": c})
    plan(source.array, out=out.array)
    oracle.assert_same(out.read(), x.astype(wanted))
    return "regrouped" in plan.explain()


def _regrouping_where_possible():
    return mock.patch.object(
        tiles, "tile_cost", lambda tile, costs: (not tile.regrouping, tile_cost(tile, costs))
    )


def check_images(opencl, dtype, kind):
    """Into an image, from it into another, and out of that."""
    x = counting(2, 7, 5, 9, dtype=dtype)
    sizes, placed = sizes_of(x), opencl.put(x)
    with schedules(kind):
        first = rs.plan(placed, "NCHW", "NH|CW4c")(placed)
        second = rs.plan(first, "NH|CW4c", "CW|NH4c", sizes=sizes)(first)
        back = rs.plan(second, "CW|NH4c", "NCHW", sizes=sizes)(second)
    np.testing.assert_array_equal(raw(opencl.get(first)), raw(as_texture(x)))
    np.testing.assert_array_equal(raw(opencl.get(second)), raw(packed(x).transpose(1, 3, 0, 2, 4)))
    oracle.assert_same(opencl.get(back), x)
