"""The kernel that computes a resampler's tables. It runs on the host for every device, in float64.

To resize 4 pixels to 2 with a triangle, each output takes the pixels within 2 of its centre, weighted by nearness:

    output 0, centre 1    start 0    3/7  3/7  1/7  0
    output 1, centre 3    start 0    0    1/7  3/7  3/7

A table has the start of each output, and then blocks of `BLOCK` outputs, with their weights tap by tap. Outputs and
taps are in the order in which the frame stores its pixels. Pillow's bytes depend on each rounding on the way to a
weight, so the order of the operations here is not free.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from restride._codegen.ir import (
    F32,
    F64,
    I32,
    I64,
    Block,
    Builder,
    Expr,
    Field,
    Kernel,
    Memory,
    const,
    maximum,
    minimum,
    parameter,
    select,
)
from restride._codegen.lower.frames.planes import clamped
from restride._describe.nest import DST, SRC
from restride._format.sampling import AREA, BICUBIC, BILINEAR, HAMMING, LANCZOS, NEAREST

BLOCK = 8
PRECISION, LOW_BITS = 22, 15
"""The bits after an exact weight's point, and those of its lower part where it is multiplied as two int16."""

AXIS = Block([
    *(Field(name, I32, is_value=True) for name in ("window", "size", "first", "count", "taps", "is_reversed", "skip")),
    *(Field(name, F32, is_value=True) for name in ("begin", "end")),
    Field("table", I32, is_value=True),
])  # fmt: skip
"""Resize the part from `begin` to `end` of `window` pixels to `size`, and keep `count` outputs from the `first`.
Starts count from `skip` pixels before the window. The table goes to the offset `table`."""

_ROUNDER = 1.5 * 2**52
_SINE = [(-1) ** power / math.factorial(2 * power + 1) for power in range(12)]


def _sine_of_half_turns(x: Expr) -> Expr:
    """sin(pi x). With no call to the C library, it has the same bits everywhere."""
    rounded = x + _ROUNDER
    angle = (x - (rounded - _ROUNDER)) * math.pi
    square, total = angle * angle, const(_SINE[-1], x.type)
    for term in _SINE[-2::-1]:
        total = total * square + term
    return ((total * angle).view(I64) ^ rounded.view(I64) << 63).view(F64)


def _sinc(x: Expr) -> Expr:
    return select(x.equals(0), 1, _sine_of_half_turns(x) / (x * math.pi))


def _magnitude(x: Expr) -> Expr:
    return maximum(x, 0.0 - x)


def _cubic(sharpness: float) -> Callable[[Expr], Expr]:
    def weight(x: Expr) -> Expr:
        x = _magnitude(x)
        near = (x * (sharpness + 2) - (sharpness + 3)) * x * x + 1
        return select(x < 1, near, select(x < 2, (((x - 5) * x + 8) * x - 4) * sharpness, 0))

    return weight


def _lanczos(lobes: int) -> Callable[[Expr], Expr]:
    return lambda x: select(_magnitude(x) < lobes, _sinc(x) * _sinc(x / lobes), 0)


def _hamming(x: Expr) -> Expr:
    # Pillow has these two constants as float32.
    window = _sine_of_half_turns(0.5 - x) * float(np.float32(0.46)) + float(np.float32(0.54))
    return select(x.equals(0), 1, select(_magnitude(x) < 1, _sinc(x) * window, 0))


class Filter(NamedTuple):
    support: float
    """How far it reaches to each side."""
    weight: Callable[[Expr], Expr]


ANTIALIASING = {
    NEAREST: Filter(0, lambda x: const(1, x.type)),
    AREA: Filter(0.5, lambda x: select((x > -0.5) & (x <= 0.5), const(1, x.type), 0)),
    BILINEAR: Filter(1, lambda x: maximum(1.0 - _magnitude(x), 0)),
    HAMMING: Filter(1, _hamming),
    BICUBIC: Filter(2, _cubic(-0.5)),
    LANCZOS: Filter(3, _lanczos(3)),
}
"""Pillow's. They widen as a picture shrinks, and end at its edge."""
INTERPOLATING = {BICUBIC: Filter(2, _cubic(-0.75)), LANCZOS: Filter(4, _lanczos(4))}
"""OpenCV's. They keep their width, and past the edge they meet its pixel again."""


@dataclass(frozen=True)
class WeightsKernel:
    """Each unit of work is one `AXIS` of the source."""

    interpolation: str
    antialias: bool
    is_exact: bool
    per_word: int
    """With 2, taps come in pairs from an even start: a word of their lower parts, and then one of the upper."""

    @property
    def filter(self) -> Filter:
        return (ANTIALIASING if self.antialias else INTERPOLATING)[self.interpolation]

    def taps(self, window: int, scale: float) -> int:
        """At least as many as any output has."""
        width = 2 * self.filter.support * (max(scale, 1) if self.antialias else 1)
        most = int(width * (1 + 1e-6)) + 1
        most = min(most, window) if self.antialias else most
        return (most + 2) // 2 * 2 if self.per_word == 2 else most

    def build(self) -> Kernel:
        code = Builder()
        with code.loop(parameter("first"), parameter("last")) as unit:
            given = Memory.at(code.let(parameter(SRC) + unit * AXIS.layout.size))
            axis = {name: code.let(given.load(AXIS.offsets[name], type_)) for name, type_, *_ in AXIS.fields}
            scale = code.let((axis["end"] - axis["begin"]).to(F64) / axis["size"].to(F64))
            centres, stored = self._centres(code, axis, scale), code.let(axis["count"] + (BLOCK - 1) & -BLOCK)
            table = Memory.at(code.let(parameter(DST) + axis["table"].to(I64)))
            with code.loop(0, stored, BLOCK) as first:
                centre = code.let(centres.load(first * 8, F64.times(BLOCK)))
                self._block(
                    code, axis, scale, centre, table, (first * 4, (stored + first * axis["taps"]) * 4)
                )
        return code.finish("weights")

    def _centres(self, code: Builder, axis: dict[str, Expr], scale: Expr) -> Memory:
        """Of the outputs that are kept, in scratch memory."""
        centres, begin = Memory.at(parameter("scratch") + 8), axis["begin"].to(F64)
        code.store(centres, (axis["count"] & -BLOCK) * 8, const(0, F64.times(BLOCK)))
        running = code.variable(begin + scale * 0.5)
        is_nearest = self.interpolation == NEAREST
        with code.loop(0 if is_nearest else axis["first"], axis["first"] + axis["count"]) as output:
            # For the nearest pixel, Pillow adds up its steps, with all their errors.
            centre = code.get(running) if is_nearest else begin + (output.to(F64) + 0.5) * scale
            code.set(running, centre + scale)
            kept = output - axis["first"]
            place = select(axis["is_reversed"].equals(0), kept, axis["count"] - 1 - kept)
            code.store(centres, select(kept < 0, -1, place) * 8, centre)
        return centres

    def _block(
        self,
        code: Builder,
        axis: dict[str, Expr],
        scale: Expr,
        centre: Expr,
        table: Memory,
        offsets: tuple[Expr, Expr],
    ) -> None:
        window, is_upright = axis["window"], axis["is_reversed"].equals(0)
        width = maximum(scale, 1) if self.antialias else const(1, F64)
        inverse, support = code.let(const(1, F64) / width), width * self.filter.support
        if self.interpolation == NEAREST:
            low = clamped(centre.to(I32), window - 1)
            high = low + 1
        elif self.antialias:
            low, high = (
                maximum((centre - support + 0.5).to(I32), 0),
                minimum((centre + support + 0.5).to(I32), window),
            )
        else:
            reach = int(self.filter.support)
            high = (centre + 0.5).to(I32) + reach
            low = high - 2 * reach
        low, high = code.let(low), code.let(high)

        def weight(pixel: Expr) -> Expr:
            found = self.filter.weight((pixel.to(F64) - centre + 0.5) * inverse)
            return select((pixel >= low) & (pixel < high), found, 0)

        total = code.variable(const(0, centre.type))
        with code.loop(0, axis["taps"]) as tap:
            code.set(total, code.get(total) + weight(low + tap))
        divisor = code.get(total)
        divisor = code.let(select(divisor.equals(0), 1, divisor))
        start = code.let(select(is_upright, low, window - high) + axis["skip"] & -self.per_word)
        code.store(table, offsets[0], start)
        with code.loop(0, axis["taps"], self.per_word) as tap:
            stored = [start - axis["skip"] + tap + index for index in range(self.per_word)]
            shares = [weight(select(is_upright, each, window - 1 - each)) / divisor for each in stored]
            for index, word in enumerate(self._words(shares)):
                code.store(table, offsets[1] + (tap + index) * (4 * BLOCK), word)

    def _words(self, shares: list[Expr]) -> list[Expr]:
        if not self.is_exact:
            return [share.to(F32) for share in shares]
        half = const(0.5, F64)
        fixed = [(share * (1 << PRECISION) + select(share < 0, -0.5, half)).to(I32) for share in shares]
        if self.per_word == 1:
            return fixed
        lows, highs = [each & (1 << LOW_BITS) - 1 for each in fixed], [each >> LOW_BITS for each in fixed]
        return [first & 0xFFFF | second << 16 for first, second in (lows, highs)]


def table_bytes(count: int, taps: int) -> int:
    return -(-count // BLOCK) * BLOCK * (1 + taps) * 4
