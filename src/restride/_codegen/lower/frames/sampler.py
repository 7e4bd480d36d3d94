"""From a frame's bytes to patches of float32 pixels: colour, crop, resize and border.

A CPU takes a vector of neighbouring pixels at a time and a GPU thread a few scalars, through the same formulas.
Crops and weights are worked out in the upright picture. Only the last step, `_stored`, knows how the frame lies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from restride._codegen.ir import F32, I32, U32, Builder, Expr, Memory, const, maximum, minimum, select, vector
from restride._codegen.lower.frames.planes import Planes, clamped
from restride._codegen.lower.frames.reader import Pixel, Reader, Row, Samples
from restride._codegen.lower.indexing import Divisor, is_below
from restride._format.pixels import BILINEAR, COPY, Sampling, channel_slots

ACROSS, DOWN = Divisor("across", is_value=True), Divisor("down", is_value=True)
"""Twice the width and the height of the picture in the result, the denominators of its coordinates in the crop."""


class _Taps(NamedTuple):
    """One or two columns or rows of the frame, and the second's weight."""

    indices: tuple[Expr, ...]
    weight: Expr | None = None


class _Rows(NamedTuple):
    """The upright rows that a row of the result is made from."""

    taps: _Taps
    starts: Sequence[Row]
    """Where each starts in each plane. Empty if they are stored as columns."""


class Sampler:
    def __init__(self, code: Builder, key: Sampling, lanes: int = 1) -> None:
        self._code, self._key, self._lanes = code, key, lanes
        self._planes = Planes(code, key.frames, writes=False)
        self._reader = Reader(
            self._planes, key.pixels, key.channels, lanes, has_short_rows=key.has_short_rows
        )

    def patch(self, offset: Expr, store: Callable[[Expr, Expr], None]) -> None:
        """Make the patch at an offset of the source. `store` is given each piece with its offset in the patch."""
        code, key, number = self._code, self._key, self._planes.number
        y, x = map(code.let, self._locate(offset))
        rows = self._rows(y)
        places = [offset for row in rows.starts for offset in row.values()] or rows.taps.indices
        for value in (*places, rows.taps.weight):
            if value is not None:
                code.let(value)
        if self._lanes == 1:
            self._stretch(rows, y, x, const(0, I32), store)
            return
        with code.loop(0, minimum(number("columns") - x, key.width), self._lanes) as first:
            self._stretch(rows, y, x + first, first, store)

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
        value, *others = (select(is_inside, *pair) for pair in zip(pixel, self._border(), strict=True))
        for place, other in enumerate(others, 1):
            value = select(channel.equals(place), other, value)
        return value.view(U32)

    def _locate(self, offset: Expr) -> tuple[Expr, Expr]:
        """A patch's row and first column, counted from the picture's corner within the border."""
        y, column = self._planes.locate(offset, self._key.patch_bytes)
        return y - self._planes.number("top"), column * self._key.width - self._planes.number("left")

    def _stretch(
        self,
        rows: _Rows,
        y: Expr,
        x: Expr,
        first: Expr,
        store: Callable[[Expr, Expr], None],
    ) -> None:
        """As many pixels as are made at once, from column `x`, which is pixel `first` of its patch."""
        code, key, width = self._code, self._key, self._planes.number("width")
        count = key.width if self._lanes == 1 else self._lanes

        def put(pixels: Sequence[Pixel]) -> None:
            for channel, values in enumerate(zip(*pixels, strict=True)):
                for start in range(0, len(values), 4):
                    piece = vector(
                        [value.spread(self._lanes).view(U32) for value in values[start : start + 4]]
                    )
                    store((first + (channel * key.width + start)) * 4, piece)

        def anywhere() -> None:
            columns = [x + index for index in range(count)] if self._lanes == 1 else [_iota(count) + x]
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
            put([self._border()] * (count // self._lanes))

    def _border(self) -> Pixel:
        return [self._planes.real(f"border{channel}") for channel in range(len(self._key.channels))]

    def _taps(self, index: Expr, extent: str, denominator: Divisor) -> _Taps:
        """The centre of pixel i of n lies at (2i + 1) * m / 2n of the crop's m, and pixel j has its own at j + 1/2."""
        number, filter_ = self._planes.number, self._key.filter
        index, crop, start = (
            clamped(index, number(extent) - 1),
            number(f"crop_{extent}"),
            number(f"start_{extent}"),
        )
        if filter_ == COPY:
            return _Taps((index + start,))
        centre = (index * 2 + 1) * crop
        if filter_ != BILINEAR:
            return _Taps((denominator.divmod(self._code, centre)[0] + start,))
        before, rest = denominator.divmod(self._code, maximum(centre - number(extent), 0))
        weight = rest.to(F32) * self._planes.real(f"fraction_{extent}")
        return _Taps((before + start, minimum(before + 1, crop - 1) + start), weight)

    def _stored(self, taps: _Taps, extent: str, *, is_reversed: bool) -> _Taps:
        if not is_reversed:
            return taps
        last = self._planes.number(f"frame_{extent}") - 1
        return taps._replace(indices=tuple(last - index for index in taps.indices))

    def _rows(self, y: Expr) -> _Rows:
        orientation = self._key.orientation
        taps = self._stored(self._taps(y, "height", DOWN), "height", is_reversed=orientation.reverses_y)
        return _Rows(taps, [] if orientation.transposes else list(map(self._reader.row, taps.indices)))

    def _anywhere(self, rows: _Rows, x: Expr) -> Pixel:
        orientation, down = self._key.orientation, rows.taps.weight
        columns, across = self._stored(
            self._taps(x, "width", ACROSS), "width", is_reversed=orientation.reverses_x
        )
        samples: Iterable[Sequence[Samples]]
        if orientation.transposes:
            # Each lane has a stored row of its own, and all have the same columns.
            shared = [index.spread(self._lanes) for index in rows.taps.indices]
            samples = zip(*(self._samples(self._reader.row(each), shared) for each in columns), strict=True)
        else:
            samples = (self._samples(row, columns) for row in rows.starts)
        by_row = [_between(list(map(self._reader.colour, row)), across) for row in samples]
        is_inside = is_below(x, self._planes.number("width"))
        pairs = zip(self._reader.settled(_between(by_row, down)), self._border(), strict=True)
        return [select(is_inside, value, border) for value, border in pairs]

    def _neighbours(self, row: Row, x: Expr, count: int) -> list[Samples]:
        column, order = x + self._planes.number("start_width"), range(count)
        if self._key.orientation.reverses_x:
            column, order = self._planes.number("frame_width") - count - column, order[::-1]
        return self._reader.neighbours(row, column, order, starts_odd=self._key.starts_odd)

    def _samples(self, row: Row, columns: Sequence[Expr]) -> list[Samples]:
        orientation = self._key.orientation
        step = -1 if (orientation.reverses_y if orientation.transposes else orientation.reverses_x) else 1
        return self._reader.samples(row, columns[::step])[::step]


def _between(pixels: Sequence[Pixel], weight: Expr | None) -> Pixel:
    if weight is None:
        return pixels[0]
    return [first + (second - first) * weight for first, second in zip(*pixels, strict=True)]


def _iota(count: int) -> Expr:
    return vector([const(lane, I32) for lane in range(count)])
