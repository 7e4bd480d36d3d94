"""Random conversions, each with its right answer."""

import contextlib
import math
import random
from dataclasses import dataclass
from unittest import mock

import numpy as np

import restride as rs
from restride._lower.cpu.schedule import CpuOptions, cpu_schedule
from restride._lower.gather import gather_schedule
from restride._lower.gpu.schedule import GpuOptions, gpu_schedule
from restride._runtime import cpu, gpu
from tests.support import oracle
from tests.support.backends import POISON, Placed

EXTENTS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 31, 32, 33, 48, 64, 70, 129, 256, 300]
BLOCKS = [2, 3, 4, 4, 4, 8, 8, 16, 32]


def random_layout(draw, axes):
    outer, inner, pad = [], [], {}
    for axis in draw.sample(axes, len(axes)):
        step, blocks = 1, []
        for size in draw.choices(BLOCKS, k=draw.choice([0, 0, 0, 0, 1, 1, 2])):
            blocks.append((axis, size, step))
            step *= size
        outer.append((axis, None, step))
        inner += blocks
        if draw.random() < 0.08:
            pad[axis] = (draw.randint(0, 5), draw.randint(0, 5))
    pieces = outer + draw.sample(inner, len(inner))
    return oracle.Layout(draw.sample(pieces, len(pieces)) if draw.random() < 0.1 else pieces, pad)


def restrided(draw, array):
    """The same elements in other memory: transposed, with gaps, and backwards."""
    if draw.random() < 0.6 or not array.ndim:
        return array
    order = draw.sample(range(array.ndim), array.ndim) if draw.random() < 0.4 else list(range(array.ndim))
    steps = [draw.choice([1] * 3 * array.ndim + [-1, 2]) for _ in order]
    slack = [draw.choice([0] * 2 * array.ndim + [1, 3]) for _ in order]
    shape = [array.shape[axis] for axis in order]
    roomy = np.zeros(
        [extent * abs(step) + more for extent, step, more in zip(shape, steps, slack, strict=True)],
        array.dtype,
    )
    view = roomy[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))].transpose(
        np.argsort(order)
    )
    view[...] = array
    return view


@dataclass
class Case:
    x: np.ndarray
    src: rs.Format
    dst: rs.Format
    options: dict
    expected: np.ndarray
    out: np.ndarray
    leads: tuple
    at_end: bool

    def __repr__(self):
        arrays = f"x strides {self.x.strides}, out strides {self.out.strides}, leads {self.leads}"
        return f"{self.src!r} to {self.dst!r}, {self.options}, {arrays}"

    def check(self, source, target):
        """Convert from one back end into a poisoned array on another."""
        x = Placed(source, self.x, lead=self.leads[0], at_end=self.at_end)
        out = Placed(target, self.out, lead=self.leads[1], at_end=self.at_end)
        plan = rs.plan(x.array, self.src, self.dst, out=out.array, **self.options)
        assert plan(x.array, out=out.array) is out.array
        untouched = self.src.dtype == self.dst.dtype and self.options.keys() == {"sizes"}
        oracle.assert_same(out.read().astype(self.expected.dtype), self.expected, exact_nans=untouched)
        return plan


def random_case(seed, most_elements=20_000, dtypes=(*oracle.NUMBERS, "complex128")):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    while True:
        axes = ["C", *draw.sample("ABDNHW", draw.choice([0, 1, 1, 2, 2, 3, 3, 4]))]
        sizes = {axis: draw.choice(EXTENTS) for axis in axes}
        src, dst = random_layout(draw, axes), random_layout(draw, axes)
        blocks = [math.prod(size or 1 for _, size, _ in layout.pieces) for layout in (src, dst)]
        if max(blocks) <= most_elements and all(
            math.prod(rs.Format(each.text, pad=each.pad).shape(sizes)) <= most_elements for each in (src, dst)
        ):
            break

    given = draw.choice(dtypes)
    wanted = (
        given
        if given not in oracle.NUMBERS or draw.random() < 0.4
        else draw.choice([name for name in dtypes if name in oracle.NUMBERS])
    )
    rules = _random_rules(draw, rng, sizes["C"]) if given in oracle.NUMBERS else {}
    logical = oracle.random_values(rng, list(sizes.values()), given)
    per_channel = {
        name: np.reshape(rules[name], [-1] + [1] * (len(axes) - 1))
        for name in ("mean", "std")
        if name in rules
    }
    fill = draw.choice([None, None, 3, 1 + 2j if wanted == "complex128" else 112])
    expected = dst.pack(oracle.convert_values(logical, wanted, **rules | per_channel), axes, fill or 0)

    x = src.pack(logical, axes, oracle.random_values(rng, [], given))
    out = np.frombuffer(bytes([POISON]) * expected.nbytes, expected.dtype).reshape(expected.shape)
    x, out = (
        array.astype(array.dtype.newbyteorder())
        if array.dtype.kind in "fiuc" and array.dtype.isbuiltin == 1 and draw.random() < 0.05
        else array
        for array in (x, out)
    )
    leads = tuple(draw.choice([0, 0, 0, array.itemsize, 3 * array.itemsize, 16, 32, 1]) for array in (x, out))
    formats = rs.Format(src.text, given, pad=src.pad), rs.Format(dst.text, wanted, pad=dst.pad, fill=fill)
    return Case(
        restrided(draw, x),
        *formats,
        {"sizes": sizes, **rules},
        expected,
        restrided(draw, out),
        leads,
        draw.random() < 0.5,
    )


def _random_rules(draw, rng, channels):
    rules = {}
    for name in ("mean", "std"):
        if draw.random() < 0.15:
            rules[name] = rng.uniform(0.5, 90, draw.choice([1, channels, channels])).tolist()
    if draw.random() < 0.15:
        rules["rounding"] = "toward_zero"
    if draw.random() < 0.15:
        rules["saturate"] = True
    return rules


@contextlib.contextmanager
def schedules(kind, seed=0):
    """Make plans use the default schedules, the gather, or tiles so small that a small tensor has many."""
    draw = random.Random(seed)
    cpu_options = CpuOptions(
        tile_bytes=draw.choice([256, 1024, 4096]), stream_from=draw.choice([0, 0, 1 << 30])
    )
    gpu_options = GpuOptions(threads=draw.choice([8, 32]), words=draw.choice([1, 4]))
    on_cpu, on_gpu = {
        "default": (cpu.default_schedule, gpu.default_schedule),
        "small tiles": (
            lambda work, target: cpu_schedule(work, target, cpu_options),
            lambda work, surfaces, target: gpu_schedule(work, surfaces, target, gpu_options),
        ),
        "gather": (
            lambda work, target: gather_schedule(work, target.native),
            lambda work, surfaces, target: gather_schedule(work, target.native, surfaces, 32),
        ),
    }[kind]
    with (
        mock.patch.object(cpu, "default_schedule", on_cpu),
        mock.patch.object(gpu, "default_schedule", on_gpu),
    ):
        yield
