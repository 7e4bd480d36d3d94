"""Pixels that a matrix finds in a frame. As in OpenCV, a pixel's centre has whole coordinates."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from restride._codegen.ir import F32, I32, Builder, Expr, const, iota, maximum, minimum, select
from restride._codegen.lower.frames.planes import Planes, clamped
from restride._codegen.lower.frames.reader import ROUNDER, Pixel, PixelReader
from restride._codegen.lower.frames.sampler import Put, between, steps
from restride._codegen.lower.indexing import is_below
from restride._codegen.lower.quantise import divide
from restride._codegen.target import Native
from restride._format.sampling import BICUBIC, NEAREST, PERSPECTIVE, Sampling

_FAR = 1 << 16
"""Outside every frame."""
_SHARPNESS = -0.75
"""Of OpenCV's cubic."""


class _Taps(NamedTuple):
    indices: Sequence[Expr]
    """Stored columns or rows within the frame, in the upright order."""
    are_inside: Sequence[Expr]
    fraction: Expr | None


class Warper:
    def __init__(self, code: Builder, key: Sampling, native: Native, lanes: int) -> None:
        self._code, self._key, self._native, self._lanes = code, key, native, lanes
        self._planes = Planes(code, key)
        self._reader = PixelReader(
            self._planes, key.pixels, key.channels, lanes, has_short_rows=key.has_short_rows
        )

    def row(self, frame: Expr, y: Expr, x: Expr, count: Expr | None, put: Put) -> None:
        """As `Sampler.row`."""
        self._planes.choose(frame)
        self._planes.hold()
        real, firsts = self._planes.real, (0, 3, 6)[: 3 if self._key.mapping == PERSPECTIVE else 2]
        starts = [
            self._code.let(y.to(F32) * real(f"m{first + 1}") + real(f"m{first + 2}")) for first in firsts
        ]
        with steps(self._code, count, self._lanes) as step:
            columns = (iota(self._lanes) + (x + step)).to(F32)
            u, v, *depth = (
                columns * real(f"m{first}") + start for first, start in zip(firsts, starts, strict=True)
            )
            if depth:
                inverse = divide(const(1, depth[0].type), depth[0], self._native)
                u, v = u * inverse, v * inverse
            put(step, [self._pixel(u, v)])

    def _pixel(self, u: Expr, v: Expr) -> Pixel:
        reader, orientation = self._reader, self._key.orientation
        across = self._taps(u, "width", is_reversed=orientation.reverses_x)
        down = self._taps(v, "height", is_reversed=orientation.reverses_y)
        if orientation.transposes:
            stored = [self._along_row(row, down.indices, orientation.reverses_y) for row in across.indices]
            pixels = [list(row) for row in zip(*stored, strict=True)]
        else:
            pixels = [self._along_row(row, across.indices, orientation.reverses_x) for row in down.indices]
        rows = [
            self._blend(
                [
                    reader.or_border(is_row & is_column, pixel)
                    for pixel, is_column in zip(row, across.are_inside, strict=True)
                ],
                across.fraction,
            )
            for row, is_row in zip(pixels, down.are_inside, strict=True)
        ]
        pixel = self._blend(rows, down.fraction)
        if self._key.filter != BICUBIC:
            return reader.settled(pixel)
        if not self._key.pixels.is_float:
            pixel = [clamped(value, self._key.pixels.highest) for value in pixel]
        # The weights do not add up to exactly 1, but far from the frame the border must be itself.
        is_near = (functools.reduce(operator.or_, each.are_inside) for each in (across, down))
        return reader.or_border(functools.reduce(operator.and_, is_near), reader.settled(pixel))

    def _taps(self, place: Expr, extent: str, *, is_reversed: bool) -> _Taps:
        # A NaN, from the horizon of a perspective, is outside too.
        place, size = minimum(maximum(place, -_FAR), _FAR), self._planes.number(f"frame_{extent}")
        nearest, fraction = place + ROUNDER - ROUNDER, None
        indices = [nearest.to(I32)]
        if self._key.filter != NEAREST:
            before = select(nearest > place, nearest - 1, nearest)
            steps = range(-1, 3) if self._key.filter == BICUBIC else range(2)
            indices, fraction = [before.to(I32) + step for step in steps], place - before
        within = [clamped(index, size - 1) for index in indices]
        return _Taps(
            [size - 1 - index for index in within] if is_reversed else within,
            [is_below(index, size) for index in indices],
            fraction,
        )

    def _along_row(self, y: Expr, columns: Sequence[Expr], descends: bool) -> list[Pixel]:
        row, step = self._reader.row(y), -1 if descends else 1
        rising = columns[::step]
        pairs = (self._reader.samples(row, rising[first : first + 2]) for first in range(0, len(rising), 2))
        return [self._reader.colour(samples) for pair in pairs for samples in pair][::step]

    def _blend(self, pixels: Sequence[Pixel], fraction: Expr | None) -> Pixel:
        is_float = self._key.pixels.is_float
        if fraction is None or len(pixels) == 2:
            return between(pixels, fraction, is_float=is_float)
        rest = 1.0 - fraction
        weights = [
            fraction * rest * rest * _SHARPNESS,
            (fraction * (_SHARPNESS + 2) - (_SHARPNESS + 3)) * fraction * fraction + 1,
            (rest * (_SHARPNESS + 2) - (_SHARPNESS + 3)) * rest * rest + 1,
            rest * fraction * fraction * _SHARPNESS,
        ]
        blended = [
            functools.reduce(operator.add, map(operator.mul, weights, values))
            for values in zip(*pixels, strict=True)
        ]
        return (
            [select(fraction.equals(0), *pair) for pair in zip(pixels[1], blended, strict=True)]
            if is_float
            else blended
        )
