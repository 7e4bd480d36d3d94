"""The GPU's resampler. A work-group makes a tile, and takes the frame through shared memory a chunk at a time.

With tiles of 32 x 32, a chunk is 32 lines of up to 128 pixels. In the first pass each of a warp's threads has one
of the lines, and in the second one of the first pass's outputs. So they all take the same taps, with the same weights.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from restride._base.arithmetic import round_up
from restride._codegen.ir import (
    I32,
    Builder,
    Expr,
    Kernel,
    Op,
    Variable,
    const,
    intrinsic,
    maximum,
    minimum,
    select,
)
from restride._codegen.lower.frames.canvas import Canvas, Painter
from restride._codegen.lower.frames.planes import clamped
from restride._codegen.lower.frames.resampling import TAP_BYTES, Pass, Tile
from restride._format.sampling import Resampling

OUTPUTS_PER_THREAD = 4

Sums = list[list[Variable]]
"""For each of a thread's outputs, one for each channel."""


def _words(key: Resampling) -> int:
    """Of a pixel. Exact levels are bytes, and share one."""
    return 1 if key.is_exact else len(key.channels)


def _chunk(key: Resampling, side: int) -> int:
    return side * (4 if _words(key) == 1 else 1)


def shared_bytes(key: Resampling, side: int) -> int:
    """For a chunk and a square. Their rows have a word to spare, so that a column meets all banks."""
    return round_up(4 * _words(key) * side * (_chunk(key, side) + 1 + side + 1), 16)


@dataclass(frozen=True)
class GpuResampler:
    canvas: Canvas
    side: int

    def build(self) -> Kernel:
        return _Writer(self.canvas, self.side).kernel()


class _Grid:
    """Pixels in shared memory."""

    def __init__(self, code: Builder, tile: Tile, start: int, rows: int, columns: int) -> None:
        self._code, self._tile, self._memory = code, tile, code.memory("stage", "shared")
        self._start, self._stride, self._plane = start, columns + 1, rows * (columns + 1)
        self.stop = start + _words(tile.key) * self._plane

    def _offset(self, row: Expr, column: Expr, word: int) -> Expr:
        return (row * self._stride + column + (self._start + word * self._plane)) * 4

    def store(self, row: Expr, column: Expr, levels: Sequence[Expr]) -> None:
        if self._tile.key.is_exact:
            levels = [
                functools.reduce(operator.or_, (level << 8 * index for index, level in enumerate(levels)))
            ]
        for word, value in enumerate(levels):
            self._code.store(self._memory, self._offset(row, column, word), value)

    def load(self, row: Expr, column: Expr) -> list[Expr]:
        key, type_ = self._tile.key, self._tile.type
        words = [
            self._code.let(self._memory.load(self._offset(row, column, word), type_))
            for word in range(_words(key))
        ]
        return [words[0] >> 8 * index & 0xFF for index in range(len(key.channels))] if key.is_exact else words


class _Writer:
    def __init__(self, canvas: Canvas, side: int) -> None:
        code, key = Builder(), canvas.rule.loader
        assert isinstance(key, Resampling)
        self.code, self.side, self.chunk = code, side, _chunk(key, side)
        self.painter = Painter(code, canvas)
        self.tile = Tile(code, key, intrinsic(Op.GROUP, I32), const(side, I32), 1)
        self.lines = _Grid(code, self.tile, 0, side, self.chunk)
        self.square = _Grid(code, self.tile, self.lines.stop, side, side)
        code.reserve_shared(shared_bytes(key, side))
        thread = intrinsic(Op.THREAD, I32)
        self.lane, warp = code.let(thread & side - 1), code.let(thread // side)
        self.places = [warp + index * side // OUTPUTS_PER_THREAD for index in range(OUTPUTS_PER_THREAD)]

    def kernel(self) -> Kernel:
        code, tile, lane = self.code, self.tile, self.lane
        first, second = tile.first, tile.second
        across = self._new_sums()
        with code.loop(second.begin, select(tile.is_empty, second.begin, second.end), self.side) as line:
            along = self._new_sums()
            with code.loop(first.begin, first.end, self.chunk) as start:
                length = code.let(minimum(first.end - start, self.chunk))
                self._fetch(start, length, line)
                code.effect(Op.BARRIER)
                self._add(first, along, start, length, lambda pixel: self.lines.load(lane, pixel))
                code.effect(Op.BARRIER)
            for place, sums in zip(self.places, along, strict=True):
                self.square.store(lane, place, self._levels(sums))
            code.effect(Op.BARRIER)
            self._add(
                second, across, line, const(self.side, I32), lambda pixel: self.square.load(pixel, lane)
            )
        self._paint(across)
        return code.finish("resample", self.side**2 // OUTPUTS_PER_THREAD)

    def _new_sums(self) -> Sums:
        return [
            [self.code.variable(const(0, self.tile.type)) for _ in self.tile.key.channels]
            for _ in self.places
        ]

    def _levels(self, sums: Sequence[Variable]) -> list[Expr]:
        return [self.tile.level_of(self.code.get(each)) for each in sums]

    def _fetch(self, start: Expr, length: Expr, line: Expr) -> None:
        """Square by square. Whichever way the lines run, a warp reads along a stored row."""
        along_rows = self.tile.is_first_along_rows
        with self.code.loop(0, length, self.side) as corner:
            places = [
                (select(along_rows, place, self.lane), corner + select(along_rows, self.lane, place))
                for place in self.places
            ]
            # All loads come before the first store, so that they are under way together.
            found = [
                list(map(self.code.let, self.tile.levels_at(start + along, line + own)))
                for own, along in places
            ]
            for place, levels in zip(places, found, strict=True):
                self.lines.store(*place, levels)

    def _add(
        self, axis: Pass, sums: Sums, start: Expr, length: Expr, load: Callable[[Expr], list[Expr]]
    ) -> None:
        """Those taps of each output that lie in a chunk."""
        code = self.code
        for place, totals in zip(self.places, sums, strict=True):
            output = clamped(axis.output(place), axis.count - 1)
            first = code.let(axis.start(output) - start)
            weights = code.let(axis.weights(output) - first * TAP_BYTES)
            stop = select(axis.has(place), minimum(first + axis.taps, length), 0)
            with code.loop(maximum(first, 0), stop) as pixel:
                weight = axis.weight(weights + pixel * TAP_BYTES, self.tile.type)
                for total, level in zip(totals, load(pixel), strict=True):
                    code.set(total, code.get(total) + self.tile.product(level, weight))

    def _paint(self, sums: Sums) -> None:
        """Through shared memory, so that a warp stores along a row also when the vertical pass came first."""
        code, tile, painter, lane = self.code, self.tile, self.painter, self.lane
        for place, totals in zip(self.places, sums, strict=True):
            row, column = (
                select(tile.is_vertical_first, lane, place),
                select(tile.is_vertical_first, place, lane),
            )
            self.lines.store(row, column, self._levels(totals))
        code.effect(Op.BARRIER)
        with code.loop(self.places[0], const(self.side, I32), self.side // OUTPUTS_PER_THREAD) as row:
            x, y = tile.x + lane, tile.y + row
            with code.when((x < painter.width) & (y < painter.height)):
                painter.put(
                    painter.row(tile.frame, y), x, tile.pixel(self.lines.load(row, lane), (lane, row))
                )
