"""The GPU's resampler. A work-group makes a tile, and takes the frame through shared memory a chunk at a time.

With tiles of 32 x 32, a chunk is 32 lines of up to 128 pixels. In the first pass each of a warp's threads has one
of the lines, and in the second one of the first pass's outputs. So they all take the same taps, with the same weights.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from restride._base.arithmetic import round_up
from restride._codegen.ir import (
    F32,
    I32,
    I64,
    U32,
    Builder,
    Expr,
    Kernel,
    Op,
    Type,
    Variable,
    const,
    intrinsic,
    maximum,
    minimum,
    select,
)
from restride._codegen.lower.frames.canvas import Canvas, Painter
from restride._codegen.lower.frames.planes import clamped
from restride._codegen.lower.frames.resampling import TAP_BYTES, AxisPass, Edges, ResampledTile
from restride._format.sampling import Resampling

OUTPUTS_PER_THREAD = 4
_TAPS_AT_ONCE = 4
"""Their loads are under way together."""

Sums = list[list[Variable]]
"""For each of a thread's outputs, one for each channel."""


def _words(key: Resampling) -> int:
    """Of a pixel. Exact levels are bytes, and share one."""
    return 1 if key.is_exact else len(key.channels)


def _type(key: Resampling) -> Type:
    return U32 if key.is_exact else F32


def _apart(key: Resampling, loaded: Sequence[Expr]) -> list[Expr]:
    """Each channel alone. This holds for weighted sums too, as they wrap around, so no tap has to mask its bytes."""
    if not key.is_exact:
        return list(loaded)
    lower = [own - (above << 8) for own, above in itertools.pairwise(loaded)]
    return [each.view(I32) for each in (*lower, loaded[-1])]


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

    def __init__(self, code: Builder, tile: ResampledTile, start: int, rows: int, columns: int) -> None:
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
        """Exact levels still have the later channels above them, which `_apart` removes."""
        key = self._tile.key
        words = [
            self._code.let(self._memory.load(self._offset(row, column, word), _type(key)))
            for word in range(_words(key))
        ]
        return [words[0] >> 8 * index for index in range(len(key.channels))] if key.is_exact else words


class _Writer:
    def __init__(self, canvas: Canvas, side: int) -> None:
        code, key = Builder(), canvas.rule.loader
        assert isinstance(key, Resampling)
        self.code, self.side, self.chunk = code, side, _chunk(key, side)
        self.painter = Painter(code, canvas)
        self.tile = ResampledTile(code, key, intrinsic(Op.GROUP, I32), const(side, I32), 1)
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
            [self.code.variable(const(0, _type(self.tile.key))) for _ in self.tile.key.channels]
            for _ in self.places
        ]

    def _levels(self, sums: Sequence[Variable]) -> list[Expr]:
        return list(map(self.tile.level_of, _apart(self.tile.key, list(map(self.code.get, sums)))))

    def _fetch(self, start: Expr, length: Expr, line: Expr) -> None:
        """Square by square. Whichever way the lines run, a warp reads along a stored row."""
        code, tile = self.code, self.tile

        def stored(along: Expr, across: Expr) -> tuple[Expr, Expr]:
            """As x and y. Given those, it goes back."""
            along_rows = tile.is_first_along_rows
            return select(along_rows, along, across), select(along_rows, across, along)

        columns, rows = map(Edges._make, zip(*map(stored, tile.first.edges, tile.second.edges), strict=True))
        with code.loop(0, length, self.side) as corner:
            left, top = stored(start + corner, line)
            x, is_within = columns.within(left + self.lane)
            found = []
            # All loads come before the first store, so that they are under way together.
            for place in self.places:
                y, is_inside = rows.within(top + place)
                (samples,) = tile.reader.samples(tile.reader.row(y), [x])
                found.append(list(map(code.let, tile.levels(samples, is_within & is_inside))))
            for place, levels in zip(self.places, found, strict=True):
                along, own = stored(self.lane, place)
                self.lines.store(own, corner + along, levels)

    def _add(
        self, axis: AxisPass, sums: Sums, start: Expr, length: Expr, load: Callable[[Expr], list[Expr]]
    ) -> None:
        """Those taps of each output that lie in a chunk."""
        code = self.code
        for place, totals in zip(self.places, sums, strict=True):
            output = clamped(axis.output(place), axis.count - 1)
            first = code.let(axis.start(output) - start)
            weights = code.let(axis.weights(output) - first * TAP_BYTES)
            begin = code.let(maximum(first, 0))
            stop = code.let(maximum(select(axis.has(place), minimum(first + axis.taps, length), 0), begin))
            rest = code.let(stop - (stop - begin & _TAPS_AT_ONCE - 1))
            for low, high, step in ((begin, rest, _TAPS_AT_ONCE), (rest, stop, 1)):
                with code.loop(low, high, step) as pixel:
                    offset = code.let((weights + pixel * TAP_BYTES).to(I64))
                    for tap in range(step):
                        weight = axis.weight(offset + tap * TAP_BYTES, _type(self.tile.key))
                        for total, level in zip(totals, load(pixel + tap), strict=True):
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
                levels = _apart(tile.key, self.lines.load(row, lane))
                is_inside = select(
                    tile.is_vertical_first,
                    tile.first.has(row) & tile.second.has(lane),
                    tile.first.has(lane) & tile.second.has(row),
                )
                painter.put(painter.row(tile.frame, y), x, tile.pixel(levels, is_inside))
