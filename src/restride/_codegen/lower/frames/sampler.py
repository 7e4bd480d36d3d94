"""From a frame's bytes to patches of float32 pixels: colour, crop, resize and border.

A CPU takes a vector of neighbouring pixels at a time and a GPU thread a few scalars, through the same formulas.
Crops and weights are worked out in the upright picture. Only the last step, `_stored`, knows how the frame lies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from restride._codegen.ir import (
    F32,
    I32,
    I64,
    U8,
    U32,
    Builder,
    Expr,
    Memory,
    address_of,
    const,
    maximum,
    minimum,
    select,
    shuffle,
    uint,
    vector,
)
from restride._codegen.lower.bits import join_bits
from restride._codegen.lower.frames.planes import Planes, chroma_row, clamped
from restride._codegen.lower.indexing import Divisor, is_below
from restride._format.pixels import BILINEAR, COPY, GRAY, LUMA, Component, Sampling, channel_slots

ACROSS, DOWN = Divisor("across", is_value=True), Divisor("down", is_value=True)
"""Twice the width and the height of the picture in the result, the denominators of its coordinates in the crop."""
_GRAY_WEIGHTS = {"R": 0.299, "G": 0.587, "B": 0.114}

Samples = Mapping[str, Expr]
Pixel = list[Expr]
"""The value of each channel."""


class _Taps(NamedTuple):
    """One or two columns or rows of the frame, and the second's weight."""

    indices: tuple[Expr, ...]
    weight: Expr | None = None


class _Rows(NamedTuple):
    """The upright rows that a row of the result is made from."""

    taps: _Taps
    starts: Sequence[Mapping[int, Expr]]
    """Where each starts in each plane. Empty if they are stored as columns."""


class Sampler:
    def __init__(self, code: Builder, key: Sampling, lanes: int = 1) -> None:
        self._code, self._key, self._lanes = code, key, lanes
        self._planes = Planes(code, key.frames, writes=False)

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
                    put([self._colour(samples) for samples in self._neighbours(rows.starts[0], x, count)])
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
        return _Rows(taps, [] if orientation.transposes else list(map(self._starts, taps.indices)))

    def _starts(self, row: Expr) -> dict[int, Expr]:
        """Of a stored row, in each plane."""
        pixels = self._key.pixels
        halved = chroma_row(row, has_fields=pixels.has_fields)
        if pixels.has_fields:
            # With 4n + 2 rows, the last has no chroma of its own, and takes the last that its field has.
            halved = select(halved < self._planes.number("rows1"), halved, maximum(halved - 2, 0))
        rows = {component.plane: halved if component.y_shift else row for component in pixels.components}
        return {plane: self._planes.row(plane, index) for plane, index in rows.items()}

    def _anywhere(self, rows: _Rows, x: Expr) -> Pixel:
        orientation, down = self._key.orientation, rows.taps.weight
        columns, across = self._stored(
            self._taps(x, "width", ACROSS), "width", is_reversed=orientation.reverses_x
        )
        samples: Iterable[Sequence[Samples]]
        if orientation.transposes:
            # Each lane has a stored row of its own, and all have the same columns.
            shared = [index.spread(self._lanes) for index in rows.taps.indices]
            samples = zip(*(self._samples(self._starts(each), shared) for each in columns), strict=True)
        else:
            samples = (self._samples(row, columns) for row in rows.starts)
        by_row = [_between(list(map(self._colour, row)), across) for row in samples]
        is_inside = is_below(x, self._planes.number("width"))
        pairs = zip(_between(by_row, down), self._border(), strict=True)
        return [select(is_inside, value, border) for value, border in pairs]

    def _colour(self, samples: Samples) -> Pixel:
        real, key = self._planes.real, self._key
        values = {name: sample.to(I32).to(F32) for name, sample in samples.items()}
        if LUMA in values:
            luma = (values[LUMA] - real("black")) * real("gain")
            if key.channels == LUMA:
                return [luma]
            if "U" not in values:
                values = dict.fromkeys("RGB" + GRAY, clamped(luma, 255))
            else:
                u, v = (values[name] - (1 << key.pixels.bits - 1) for name in "UV")
                chroma = {"R": v * real("rv"), "G": u * real("gu") + v * real("gv"), "B": u * real("bu")}
                values = {name: clamped(luma + part, 255) for name, part in chroma.items()}
        red, green, blue = (values[name] * weight for name, weight in _GRAY_WEIGHTS.items())
        values = {GRAY: red + green + blue, "A": const(255, F32), **values}
        return [values[channel] for channel in key.channels]

    def _neighbours(self, row: Mapping[int, Expr], x: Expr, count: int) -> list[Samples]:
        """The samples of pixels that lie side by side in the frame, whose offsets from the first are constants."""
        pixels, odd = self._key.pixels, self._key.starts_odd
        column, found = x + self._planes.number("start_width"), {}
        is_reversed = self._key.orientation.reverses_x
        if is_reversed:
            column = self._planes.number("frame_width") - count - column
        for component in pixels.components:
            start = row[component.plane] + _byte(component, column).to(I64)
            offsets = [
                ((index + odd >> component.x_shift) - (odd >> component.x_shift)) * component.step
                for index in range(count)[:: -1 if is_reversed else 1]
            ]
            if self._lanes == 1:
                loaded = {offset: self._load(component, start + offset) for offset in offsets}
                found[component.name] = [loaded[offset] for offset in offsets]
            else:
                found[component.name] = [self._pick(component, start, offsets)]
        return [dict(zip(found, samples, strict=True)) for samples in zip(*found.values(), strict=True)]

    def _pick(self, component: Component, start: Expr, offsets: Sequence[int]) -> Expr:
        """Two loads that overlap cover exactly the bytes from the first sample to the last."""
        pixels, memory = self._key.pixels, self._planes.memory(component.plane)
        size = pixels.sample_bytes
        span = max(offsets) // size + 1
        half = 1 << span.bit_length() - 1
        first, last = (
            memory.load(start + skip * size, uint(8 * size).times(half)) for skip in (0, span - half)
        )
        order = (
            index if index < half else index + 2 * half - span
            for index in (offset // size for offset in offsets)
        )
        return shuffle(first, last, order) >> 8 * size - pixels.bits

    def _load(self, component: Component, offset: Expr) -> Expr:
        pixels, memory = self._key.pixels, self._planes.memory(component.plane)
        stored = join_bits([memory.load(offset + byte, U8) for byte in range(pixels.sample_bytes)])
        return stored >> stored.type.bits - pixels.bits

    def _samples(self, row: Mapping[int, Expr], columns: Sequence[Expr]) -> list[Samples]:
        pixels, orientation = self._key.pixels, self._key.orientation
        if self._lanes > 1 and not self._key.has_short_rows:
            descends = orientation.reverses_y if orientation.transposes else orientation.reverses_x
            return self._gathered(row, columns[::-1])[::-1] if descends else self._gathered(row, columns)

        def load(component: Component, column: Expr) -> Expr:
            offsets = _byte(component, column).to(I64) + row[component.plane]
            return vector([self._load(component, offsets.lane(lane)) for lane in range(self._lanes)])

        return [
            {component.name: load(component, column) for component in pixels.components} for column in columns
        ]

    def _gathered(self, row: Mapping[int, Expr], columns: Sequence[Expr]) -> list[Samples]:
        """Each lane loads four bytes, which hold a pixel's samples in one plane, and often the next pixel's too."""
        pixels = self._key.pixels
        found: list[dict[str, Expr]] = [{} for _ in columns]
        for plane, start in row.items():
            components = pixels.in_plane(plane)
            widest = max(components, key=lambda component: component.step)._replace(offset=0)
            latest, window = self._planes.number(f"row_bytes{plane}") - 4, None
            for samples, column in zip(found, columns, strict=True):
                if window is None or widest.step > 2:
                    window = minimum(_byte(widest, column), latest)
                    loaded = self._words(plane, start, window)
                for component in components:
                    shift = ((_byte(component, column) - window) * 8).view(U32) + (
                        8 * pixels.sample_bytes - pixels.bits
                    )
                    samples[component.name] = loaded >> shift & (1 << pixels.bits) - 1
        return list(found)

    def _words(self, plane: int, start: Expr, window: Expr) -> Expr:
        """The four bytes that lie `window` into a row, for each lane."""
        memory, lanes = self._planes.memory(plane), range(self._lanes)
        if start.type.lanes > 1:
            offsets = start + window.to(I64)
            return vector([memory.load(offsets.lane(lane), U32) for lane in lanes])
        row = Memory.at(address_of(memory) + start)
        return vector([row.load(window.view(U32).lane(lane).to(I64), U32) for lane in lanes])


def _byte(component: Component, column: Expr) -> Expr:
    return (column >> component.x_shift) * component.step + component.offset


def _between(pixels: Sequence[Pixel], weight: Expr | None) -> Pixel:
    if weight is None:
        return pixels[0]
    return [first + (second - first) * weight for first, second in zip(*pixels, strict=True)]


def _iota(count: int) -> Expr:
    return vector([const(lane, I32) for lane in range(count)])
