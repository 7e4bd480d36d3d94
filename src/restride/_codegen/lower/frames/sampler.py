"""From a frame's bytes to patches of float32 pixels: colour, crop, resize and border.

A CPU takes a vector of neighbouring pixels at a time and a GPU thread a few scalars, through the same formulas.
Crops and weights are worked out in the upright picture. Only the last step, `_stored`, knows how the frame lies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from restride._codegen.ir import (
    BOOL,
    F32,
    I32,
    U32,
    Builder,
    Expr,
    Memory,
    const,
    iota,
    maximum,
    minimum,
    select,
    vector,
)
from restride._codegen.lower.frames.planes import Planes, clamped
from restride._codegen.lower.frames.reader import ANY_COLUMNS, Columns, Pixel, PixelReader, Row, Samples
from restride._codegen.lower.indexing import Divisor, is_below
from restride._format.sampling import BILINEAR, BOX, COPY, Sampling, channel_slots

ACROSS, DOWN = Divisor("across", is_value=True), Divisor("down", is_value=True)
"""Twice the width and the height of the picture in the result, the denominators of its coordinates in the crop."""


Put = Callable[[Expr, Sequence[Pixel]], None]
"""Takes a distance from the first column asked for, and the pixels from there. On a CPU they are the lanes of one."""


class Taps(NamedTuple):
    """One or two columns or rows of the frame, and the second's weight."""

    indices: tuple[Expr, ...]
    weight: Expr | None = None
    are_inside: tuple[Expr, ...] = ()
    """If they may lie outside the frame. The indices are then those of the nearest that do not."""


class Rows(NamedTuple):
    """The upright rows that a row of the result is made from."""

    taps: Taps
    starts: Sequence[Row]
    """Where each starts in each plane. Empty if they are stored as columns."""


class Sampler:
    def __init__(self, code: Builder, key: Sampling, lanes: int = 1) -> None:
        self._code, self._key, self._lanes = code, key, lanes
        self._planes = Planes(code, key)
        self._reader = PixelReader(
            self._planes, key.pixels, key.channels, lanes, has_short_rows=key.has_short_rows
        )

    def patch(self, offset: Expr, store: Callable[[Expr, Expr], None]) -> None:
        """Make the patch at an offset of the source. `store` is given each piece with its offset in the patch."""
        code, key = self._code, self._key
        y, x = map(code.let, self._locate(offset))

        def put(first: Expr, pixels: Sequence[Pixel]) -> None:
            for channel, values in enumerate(zip(*pixels, strict=True)):
                for start in range(0, len(values), 4):
                    piece = vector(
                        [value.spread(self._lanes).view(U32) for value in values[start : start + 4]]
                    )
                    store((first + (channel * key.width + start)) * 4, piece)

        count = None if self._lanes == 1 else minimum(self._planes.number("columns") - x, key.width)
        self._make(self._held_rows(y), y, x, count, put)

    def row(self, frame: Expr, y: Expr, x: Expr, count: Expr | None, put: Put) -> None:
        """Make so many pixels from column `x` of a row of the result, or with no count those that are made at once."""
        self._planes.choose(frame)
        y = self._code.let(y - self._planes.number("top"))
        self._make(self._held_rows(y), y, self._code.let(x - self._planes.number("left")), count, put)

    def _make(self, rows: Rows, y: Expr, x: Expr, count: Expr | None, put: Put) -> None:
        with steps(self._code, count, self._lanes) as first:
            self._stretch(rows, y, x + first, partial(put, first))

    def _held_rows(self, y: Expr) -> Rows:
        rows = self._rows(y)
        places = [offset for row in rows.starts for offset in row.values()] or rows.taps.indices
        for value in (*places, rows.taps.weight, *rows.taps.are_inside):
            if value is not None:
                self._code.let(value)
        return rows

    def patches(self, first: Expr, end: Expr, to_scratch: Expr) -> None:
        with self._code.loop(first, end, self._key.patch_bytes) as offset:
            self.patch(offset, partial(self._code.store, Memory.at(self._code.let(offset + to_scratch))))

    def element(self, offset: Expr, *_: object) -> Expr:
        key = self._key
        y, x = self._locate(offset)
        index = offset.to(I32) >> 2
        pixel = self._anywhere(self._rows(y), x + (index & key.width - 1))
        channel = index >> key.width.bit_length() - 1 & channel_slots(key.channels) - 1
        is_inside = is_below(y, self._planes.number("height"))
        value, *others = (select(is_inside, *pair) for pair in zip(pixel, self._reader.border(), strict=True))
        for place, other in enumerate(others, 1):
            value = select(channel.equals(place), other, value)
        return value.view(U32)

    def _locate(self, offset: Expr) -> tuple[Expr, Expr]:
        """A patch's row and first column, counted from the picture's corner within the border."""
        y, column = self._planes.locate(offset, self._key.patch_bytes)
        return y - self._planes.number("top"), column * self._key.width - self._planes.number("left")

    def _stretch(self, rows: Rows, y: Expr, x: Expr, put: Callable[[Sequence[Pixel]], None]) -> None:
        """As many pixels as are made at once, from column `x`."""
        code, key, width = self._code, self._key, self._planes.number("width")
        count = key.width if self._lanes == 1 else self._lanes

        def anywhere() -> None:
            columns = [x + index for index in range(count)] if self._lanes == 1 else [iota(count) + x]
            put([self._anywhere(rows, column) for column in columns])

        with code.when(is_below(y, self._planes.number("height")) & (x > -count) & (x < width)):
            if key.filter == COPY and rows.starts:
                with code.when((x >= 0) & (x + count <= width)):
                    colours = map(self._reader.colour, self._neighbours(rows.starts[0], x, count))
                    put(list(map(self._reader.settled, colours)))
                with code.otherwise():
                    anywhere()
            else:
                anywhere()
        with code.otherwise():
            put([self._reader.border()] * (count // self._lanes))

    def _taps(self, index: Expr, extent: str, denominator: Divisor) -> Taps:
        """The centre of pixel i of n lies at (2i + 1) * m / 2n of the crop's m, and pixel j has its own at j + 1/2."""
        number, filter_, is_box = self._planes.number, self._key.filter, self._key.mapping == BOX
        index, crop, start = (
            clamped(index, number(extent) - 1),
            number(f"crop_{extent}"),
            number(f"start_{extent}"),
        )
        if filter_ == COPY:
            return Taps((index + start,))
        centre, last, fraction = (index * 2 + 1) * crop, crop - 1, const(0, F32)
        if is_box:
            # A box's fractions are added apart, so that one without any gives the bits of a crop.
            more = (index * 2 + 1).to(F32) * self._planes.real(f"part_{extent}") + self._planes.real(
                f"skip_{extent}"
            )
            centre, last = centre + more.to(I32), number(f"last_{extent}")
            fraction = select(centre < number(extent), 0, more - more.to(I32).to(F32))
        if filter_ == BILINEAR:
            centre = maximum(centre - number(extent), 0)
        before, rest = denominator.divmod(self._code, centre, number)
        before, share = (minimum(before, last), rest.to(F32) + fraction) if is_box else (before, rest.to(F32))
        if filter_ == BILINEAR:
            weight = share * self._planes.real(f"fraction_{extent}")
            taps = Taps((before + start, minimum(before + 1, last) + start), weight)
        else:
            taps = Taps((before + start,))
        if not is_box:
            return taps
        size = number(f"frame_{extent}")
        return taps._replace(
            indices=tuple(clamped(each, size - 1) for each in taps.indices),
            are_inside=tuple(is_below(each, size) for each in taps.indices),
        )

    def _stored(self, taps: Taps, extent: str, *, is_reversed: bool) -> Taps:
        if not is_reversed:
            return taps
        last = self._planes.number(f"frame_{extent}") - 1
        return taps._replace(indices=tuple(last - index for index in taps.indices))

    def _rows(self, y: Expr) -> Rows:
        orientation = self._key.orientation
        taps = self._stored(self._taps(y, "height", DOWN), "height", is_reversed=orientation.reverses_y)
        return Rows(taps, [] if orientation.transposes else list(map(self._reader.row, taps.indices)))

    def _anywhere(self, rows: Rows, x: Expr) -> Pixel:
        pixel = self._blended(self._across(rows, x), rows.taps.weight)
        return self._reader.or_border(is_below(x, self._planes.number("width")), pixel)

    def _blended(self, resized: Sequence[Pixel], weight: Expr | None) -> Pixel:
        return self._reader.settled(between(resized, weight, is_float=self._key.pixels.is_float))

    def _across(self, rows: Rows, x: Expr, known: Columns = ANY_COLUMNS) -> list[Pixel]:
        """Each of the rows, resized."""
        orientation = self._key.orientation
        columns, across, are_inside = self._stored(
            self._taps(x, "width", ACROSS), "width", is_reversed=orientation.reverses_x
        )
        samples: Iterable[Sequence[Samples]]
        if orientation.transposes:
            # Each lane has a stored row of its own, and all have the same columns.
            shared = [index.spread(self._lanes) for index in rows.taps.indices]
            samples = zip(*(self._samples(self._reader.row(each), shared) for each in columns), strict=True)
        else:
            samples = (self._samples(row, columns, known) for row in rows.starts)
        pixels = [list(map(self._reader.colour, row)) for row in samples]
        for column, is_column in enumerate(map(known.kept, are_inside)):
            for row, is_row in zip(pixels, rows.taps.are_inside or [const(1, BOOL)], strict=True):
                row[column] = self._reader.or_border(is_row & is_column, row[column])
        weight = None if across is None else known.kept(across)
        return [between(row, weight, is_float=self._key.pixels.is_float) for row in pixels]

    def _neighbours(self, row: Row, x: Expr, count: int) -> list[Samples]:
        column, order = x + self._planes.number("start_width"), range(count)
        if self._key.orientation.reverses_x:
            column, order = self._planes.number("frame_width") - count - column, order[::-1]
        return self._reader.neighbours(row, column, order, starts_odd=self._key.starts_odd)

    def _samples(self, row: Row, columns: Sequence[Expr], known: Columns = ANY_COLUMNS) -> list[Samples]:
        orientation = self._key.orientation
        step = -1 if (orientation.reverses_y if orientation.transposes else orientation.reverses_x) else 1
        return self._reader.samples(row, columns[::step], known)[::step]


def steps(code: Builder, count: Expr | None, lanes: int) -> AbstractContextManager[Expr]:
    return nullcontext(const(0, I32)) if count is None else code.loop(0, count, lanes)


def between(pixels: Sequence[Pixel], weight: Expr | None, *, is_float: bool) -> Pixel:
    if weight is None:
        return pixels[0]
    if not is_float:
        return [first + (second - first) * weight for first, second in zip(*pixels, strict=True)]
    # Depth maps have infinities and NaNs, which must not spread to where they have no weight.
    return [
        select(weight.equals(0) | first.equals(second), first, first * (1.0 - weight) + second * weight)
        for first, second in zip(*pixels, strict=True)
    ]
