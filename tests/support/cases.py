"""Random conversions, each with its right answer."""

import contextlib
import functools
import math
import random
from dataclasses import dataclass
from unittest import mock

import numpy as np

import restride as rs
from restride._codegen.lower.cpu.schedule import CpuKnobs, cpu_schedule
from restride._codegen.lower.gather import gather_schedule
from restride._codegen.lower.gpu.schedule import GpuKnobs, gpu_schedule
from restride._codegen.lower.records import SweepWork
from restride._codegen.target import CpuTarget
from tests.support import oracle
from tests.support.backends import POISON, Placed
from tests.support.internals import lowering_with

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
    moves_scales: bool = False

    def __repr__(self):
        arrays = f"x strides {self.x.strides}, out strides {self.out.strides}, leads {self.leads}"
        return f"{self.src!r} to {self.dst!r}, {self.options}, {arrays}"

    def check(self, source, target, *, is_planned=True):
        """Convert from one back end into a poisoned array on another."""
        x = Placed(source, self.x, lead=self.leads[0], at_end=self.at_end)
        out = Placed(target, self.out, lead=self.leads[1], at_end=self.at_end)
        gpu = next((each for each in (source, target) if each.name != "cpu"), source)
        src, dst = (_with_scales_on(gpu, fmt) if self.moves_scales else fmt for fmt in (self.src, self.dst))
        if is_planned:
            plan = rs.plan(x.array, src, dst, out=out.array, **self.options)
        else:
            plan = functools.partial(rs.convert, src=src, dst=dst, **self.options)
        assert plan(x.array, out=out.array) is out.array
        untouched = (
            self.src.dtype == self.dst.dtype
            and self.options.keys() == {"sizes"}
            and not (self.src.quant or self.dst.quant)
        )
        oracle.assert_same(out.read().astype(self.expected.dtype), self.expected, exact_nans=untouched)
        return plan


def _with_scales_on(backend, fmt):
    if not fmt.quant:
        return fmt
    scale, zero_point = (
        backend.put(values) if isinstance(values, np.ndarray) else values
        for values in (fmt.quant.scale, fmt.quant.zero_point)
    )
    return rs.Format(fmt, quant=rs.Quant(scale, zero_point, fmt.quant.block))


def _random_layouts(draw, most_elements):
    while True:
        axes = ["C", *draw.sample("ABDNHW", draw.choice([0, 1, 1, 2, 2, 3, 3, 4]))]
        sizes = {axis: draw.choice(EXTENTS) for axis in axes}
        src, dst = random_layout(draw, axes), random_layout(draw, axes)
        blocks = [math.prod(size or 1 for _, size, _ in layout.pieces) for layout in (src, dst)]
        if max(blocks) <= most_elements and all(
            math.prod(rs.Format(each.text, pad=each.pad).shape(sizes)) <= most_elements for each in (src, dst)
        ):
            return axes, sizes, src, dst


def _start(seed, variant, most_elements):
    """The variants of a seed share its formats and rules, but have extents, strides and values of their own.

    Returns what draws the former, what draws the latter, a source of values, and the layouts with their sizes.
    """
    draw = random.Random(seed)
    axes, sizes, src, dst = _random_layouts(draw, most_elements)
    if not variant:
        return draw, draw, np.random.default_rng(seed), (axes, sizes, src, dst)
    vary, changing = random.Random(f"{seed} {variant}"), draw.sample(axes, draw.randint(1, len(axes)))
    for _ in range(20):
        other = sizes | {axis: vary.choice([vary.choice(EXTENTS), vary.randint(1, 80)]) for axis in changing}
        if all(
            math.prod(rs.Format(each.text, pad=each.pad).shape(other)) <= most_elements for each in (src, dst)
        ):
            sizes = other
            break
    # Most calls of a real stream have their strides in the same order.
    return (
        draw,
        random.Random(f"{seed} {vary.choice([0, 0, 0, 1, variant])}"),
        np.random.default_rng([seed, variant]),
        (axes, sizes, src, dst),
    )


def _poisoned(like):
    return np.frombuffer(bytes([POISON]) * like.nbytes, like.dtype).reshape(like.shape)


def _per_channel(rules, axes):
    return rules | {
        name: np.reshape(rules[name], [-1] + [1] * (len(axes) - 1))
        for name in ("mean", "std")
        if name in rules
    }


def random_case(seed, most_elements=20_000, dtypes=(*oracle.NUMBERS, "complex128"), variant=0):
    draw, vary, rng, (axes, sizes, src, dst) = _start(seed, variant, most_elements)
    given = draw.choice(dtypes)
    wanted = (
        given
        if given not in oracle.NUMBERS or draw.random() < 0.4
        else draw.choice([name for name in dtypes if name in oracle.NUMBERS])
    )
    rules = random_rules(draw, rng, sizes["C"]) if given in oracle.NUMBERS else {}
    logical = oracle.random_values(rng, list(sizes.values()), given)
    fill = draw.choice([None, None, 3, 1 + 2j if wanted == "complex128" else 112])
    expected = dst.pack(oracle.convert_values(logical, wanted, **_per_channel(rules, axes)), axes, fill or 0)

    x = src.pack(logical, axes, oracle.random_values(rng, [], given))
    out = _poisoned(expected)
    x, out = (
        array.astype(array.dtype.newbyteorder())
        if array.dtype.kind in "fiuc" and array.dtype.isbuiltin == 1 and draw.random() < 0.05
        else array
        for array in (x, out)
    )
    leads = tuple(vary.choice([0, 0, 0, array.itemsize, 3 * array.itemsize, 16, 32, 1]) for array in (x, out))
    formats = rs.Format(src.text, given, pad=src.pad), rs.Format(dst.text, wanted, pad=dst.pad, fill=fill)
    return Case(
        restrided(vary, x),
        *formats,
        {"sizes": sizes, **rules},
        expected,
        restrided(vary, out),
        leads,
        vary.random() < 0.5,
    )


def random_quantised_case(seed, most_elements=20_000, variant=0):
    """With elements that share bytes, or scales, or both, on either side."""
    draw, vary, rng, (axes, sizes, src, dst) = _start(seed, variant, most_elements)
    codes = [
        *oracle.PACKED,
        "uint4",
        "uint4",
        "int4",
        *draw.sample([*oracle.INTEGERS, "float8_e4m3fn", "float8_e5m2"], 3),
    ]
    code, other, real = draw.choice(codes), draw.choice(codes), draw.choice(oracle.FLOATS[:4])
    given, wanted = draw.choice([(real, code), (code, real), (code, code), (code, other)])
    src_quant, dst_quant = (
        _random_quant(draw, rng, sizes, name)
        if name != real and draw.random() < (0.4 if given == wanted else 0.8)
        else None
        for name in (given, wanted)
    )
    rules = random_rules(draw, rng, sizes["C"]) if draw.random() < 0.5 else {}
    steps = {
        step: [oracle.per_element(values, quant.block, sizes) for values in (quant.scale, quant.zero_point)]
        for step, quant in (("dequantise", src_quant), ("quantise", dst_quant))
        if quant
    }
    logical = oracle.random_values(rng, list(sizes.values()), given)
    fill = draw.choice([None, None, 1])
    converted = oracle.convert_values(logical, wanted, **_per_channel(rules, axes), **steps)
    arrays = [
        src.pack(logical, axes, oracle.random_values(rng, [], given)),
        dst.pack(converted, axes, fill or default_fill(dst, dst_quant, sizes)),
    ]

    orders = draw.choices(["little", "little", "big"], k=2)
    x, expected = (
        oracle.pack_bits(array, order) if array.dtype.name in oracle.PACKED and draw.random() < 0.9 else array
        for array, order in zip(arrays, orders, strict=True)
    )
    x, out = (array if array.ndim == 1 else restrided(vary, array) for array in (x, _poisoned(expected)))
    return Case(
        x,
        rs.Format(src.text, given, pad=src.pad, bitorder=orders[0], quant=src_quant),
        rs.Format(dst.text, wanted, pad=dst.pad, bitorder=orders[1], quant=dst_quant, fill=fill),
        {"sizes": sizes, **rules},
        expected,
        out,
        leads=tuple(vary.choice([0, 0, 0, array.itemsize, 16]) for array in (x, out)),
        at_end=draw.random() < 0.5,
        moves_scales=draw.random() < 0.5,
    )


def default_fill(layout, quant, sizes):
    """The zero point of each position's block, and 0 along an axis that has zero points of its own."""
    if not quant or not np.ndim(quant.zero_point):
        return quant.zero_point if quant else 0
    own = {axis: sizes[axis] if axis in quant.block else 1 for axis in sizes}
    zero_points = np.broadcast_to(oracle.per_element(quant.zero_point, quant.block, own), list(own.values()))
    pieces = [piece if piece[0] in quant.block else (piece[0], piece[1] and 1, 1) for piece in layout.pieces]
    pad = {axis: sides for axis, sides in layout.pad.items() if axis in quant.block}
    return oracle.Layout(pieces, pad).pack(zero_points, list(sizes), 0)


def _random_quant(draw, rng, sizes, name):
    axes = draw.sample(list(sizes), draw.randint(0, min(2, len(sizes))))
    block = {axis: draw.choice([1, 1, 1, 3, 4, 8, 32, 32]) for axis in axes}
    shape = [-(-sizes[axis] // extent) for axis, extent in block.items()]
    scale = rng.uniform(0.3, 9, shape) * rng.choice([1, 1, -1], shape)
    scale = np.asarray(scale).astype(oracle.numpy_dtype(draw.choice(["float32", "float16", "bfloat16"])))
    zero_point = 0
    if name not in oracle.FLOATS and draw.random() < 0.8:
        zero_point = oracle.random_values(rng, draw.choice([shape, []]), name).astype(
            "int8" if name in oracle.PACKED else name
        )
    return rs.Quant(restrided(draw, scale), zero_point, block)


def random_rules(draw, rng, channels):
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
    """Make plans use the default schedules, the gather, or tiles so small that a small tensor has many.

    With "large", the CPU also treats every tensor as one that would not stay in the cache.
    """
    draw = random.Random(seed)
    cpu_knobs = CpuKnobs(tile_bytes=draw.choice([256, 1024, 4096]), stream_from=draw.choice([0, 0, 1 << 30]))
    gpu_knobs = GpuKnobs(threads=draw.choice([8, 32]), words=draw.choice([1, 4]))
    if kind == "large":
        cpu_knobs = CpuKnobs(cpu_knobs.tile_bytes, stream_from=0, in_lines=2)

    def lower(real, work, target, surfaces, knobs):
        is_cpu = isinstance(target, CpuTarget)
        frames = getattr(work.rule.loader, "frames", None)
        if (
            isinstance(work, SweepWork)
            or work.rule.fill_bounds is not None
            or (frames and frames.has_records)
        ):
            return real(work, target, surfaces, knobs)
        if kind == "gather":
            return gather_schedule(work, target.native, *() if is_cpu else (surfaces, 32))
        if kind == "small tiles" and not is_cpu:
            with mock.patch("restride._codegen.lower.gpu.schedule._LARGE_BYTES", draw.choice([0, 1 << 30])):
                return gpu_schedule(work, surfaces, target, gpu_knobs)
        if kind != "default" and is_cpu and not work.nest.is_open:
            return cpu_schedule(work, target, cpu_knobs, surfaces.dst_into(target.line_bytes))
        return real(work, target, surfaces, knobs)

    with lowering_with(lower), mock.patch("restride._runtime.arrays.view._STREAMED_ELEMENTS", 0):
        yield
