"""From a frame's bytes to the colours of its pixels, as they are stored: nothing here knows of a turn or a crop."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from restride._codegen.ir import (
    F32,
    I32,
    I64,
    U8,
    U32,
    U64,
    Expr,
    Memory,
    Op,
    Type,
    address_of,
    const,
    intrinsic,
    maximum,
    minimum,
    select,
    shuffle,
    uint,
    vector,
)
from restride._codegen.lower.bits import join_bits
from restride._codegen.lower.frames.planes import Planes, chroma_row, clamped
from restride._format.pixels import GRAY, LUMA, Component, Pixels

_GRAY_WEIGHTS = {"R": 0.299, "G": 0.587, "B": 0.114}
_NAN = 0x7FC00000
WINDOW_BYTES = U64.size
"""The most that a lane loads from a row at once."""
ROUNDER = 1.5 * 2**23
"""A float32 this large has no fraction, so adding it rounds."""

Samples = Mapping[str, Expr]
"""The code of each component."""
Pixel = list[Expr]
"""The value of each channel."""
Row = Mapping[int, Expr]
"""Where it starts in each plane."""


class Columns:
    """What is known of the columns that a vector's lanes read."""

    are_close = False
    """In each plane their samples lie within two vectors' bytes, and a row has at least so many."""

    def kept(self, value: Expr, *, by_lane: bool = False) -> Expr:
        """A value that is the same in all rows, or one from memory in its place."""
        return value


ANY_COLUMNS = Columns()


class PixelReader:
    def __init__(
        self, planes: Planes, pixels: Pixels, channels: str, lanes: int, *, has_short_rows: bool
    ) -> None:
        self._planes, self._pixels, self._channels = planes, pixels, channels
        self._lanes, self._has_short_rows = lanes, has_short_rows

    def row(self, y: Expr) -> Row:
        pixels = self._pixels
        halved = chroma_row(y, has_fields=pixels.has_fields)
        if pixels.has_fields:
            # With 4n + 2 rows, the last has no chroma of its own, and takes the last that its field has.
            halved = select(halved < self._planes.number("rows1"), halved, maximum(halved - 2, 0))
        rows = {component.plane: halved if component.y_shift else y for component in pixels.components}
        return {plane: self._planes.row(plane, index) for plane, index in rows.items()}

    def colour(self, samples: Samples) -> Pixel:
        real, pixels = self._planes.real, self._pixels
        values = {
            name: sample.view(F32) if pixels.is_float else sample.to(I32).to(F32)
            for name, sample in samples.items()
        }
        if LUMA in values:
            luma = values[LUMA] if pixels.is_data else (values[LUMA] - real("black")) * real("gain")
            if self._channels == LUMA:
                return [luma]
            alpha = {"A": self._full_range(values["A"])} if "A" in values else {}
            if "U" not in values:
                values = dict.fromkeys("RGB" + GRAY, luma if pixels.is_data else clamped(luma, 255))
            else:
                u, v = (values[name] - (1 << pixels.bits - 1) for name in "UV")
                chroma = {"R": v * real("rv"), "G": u * real("gu") + v * real("gv"), "B": u * real("bu")}
                values = {name: clamped(luma + part, 255) for name, part in chroma.items()}
            values |= alpha
        elif pixels.bits > 8 and not pixels.is_data:
            values = {name: clamped(value * real("gain"), 255) for name, value in values.items()}
        if pixels.is_on_white:
            share = values["A"] * (1 / 255)
            values = {
                name: 255.0 - (255.0 - value) * share + ROUNDER - ROUNDER for name, value in values.items()
            }
        red, green, blue = (values[name] * weight for name, weight in _GRAY_WEIGHTS.items())
        values = {GRAY: red + green + blue, "A": const(pixels.opaque, F32), **values}
        return [values[channel] for channel in self._channels]

    def border(self) -> Pixel:
        return [self._planes.real(f"border{channel}") for channel in range(len(self._channels))]

    def or_border(self, is_inside: Expr, pixel: Pixel) -> Pixel:
        return [select(is_inside, *pair) for pair in zip(pixel, self.border(), strict=True)]

    def _full_range(self, code: Expr) -> Expr:
        """Alpha uses all of its codes, whatever luma's range is."""
        pixels = self._pixels
        return code if pixels.bits == 8 or pixels.is_data else code * (255 / pixels.highest_code)

    def settled(self, pixel: Pixel) -> Pixel:
        """Each device's arithmetic makes NaNs of its own."""
        if not self._pixels.is_float:
            return pixel
        return [float_bits(value).view(F32) for value in pixel]

    def sample_in(self, stored: Expr) -> Expr:
        """The code in an integer whose lowest bytes are a sample's."""
        pixels = self._pixels
        is_whole = pixels.shift + pixels.bits == stored.type.bits
        return stored >> pixels.shift if is_whole else stored >> pixels.shift & pixels.highest_code

    def neighbours(self, row: Row, x: Expr, order: Sequence[int], *, starts_odd: bool) -> list[Samples]:
        """The pixels at these distances from column `x`. On a CPU they are the lanes of one."""
        found = {}
        for component in self._pixels.components:
            start = row[component.plane] + byte_of(component, x).to(I64)
            offsets = [
                ((index + starts_odd >> component.x_shift) - (starts_odd >> component.x_shift))
                * component.step
                for index in order
            ]
            if self._lanes == 1:
                loaded = {offset: self._load(component, start + offset) for offset in offsets}
                found[component.name] = [loaded[offset] for offset in offsets]
            else:
                found[component.name] = [self._pick(component, start, offsets)]
        return [dict(zip(found, samples, strict=True)) for samples in zip(*found.values(), strict=True)]

    def _pick(self, component: Component, start: Expr, offsets: Sequence[int]) -> Expr:
        """Two loads that overlap cover exactly the bytes from the first sample to the last."""
        memory, size = self._planes.memory(component.plane), self._pixels.sample_bytes
        span = max(offsets) // size + 1
        half = 1 << span.bit_length() - 1
        first, last = (
            memory.load(start + skip * size, uint(8 * size).times(half)) for skip in (0, span - half)
        )
        order = (
            index if index < half else index + 2 * half - span
            for index in (offset // size for offset in offsets)
        )
        return self.sample_in(shuffle(first, last, order))

    def _load(self, component: Component, offset: Expr) -> Expr:
        memory, size = self._planes.memory(component.plane), self._pixels.sample_bytes
        return self.sample_in(join_bits([memory.load(offset + byte, U8) for byte in range(size)]))

    def samples(self, row: Row, columns: Sequence[Expr], known: Columns = ANY_COLUMNS) -> list[Samples]:
        """Of one column, or of two of which the second is the first or the next. Each lane may have its own."""
        if self._lanes > 1 and not self._has_short_rows:
            return self._gathered(row, columns, known)

        def load(component: Component, column: Expr) -> Expr:
            offsets = byte_of(component, column).to(I64) + row[component.plane]
            return vector([self._load(component, offsets.lane(lane)) for lane in range(self._lanes)])

        components = self._pixels.components
        return [{component.name: load(component, column) for component in components} for column in columns]

    def _gathered(self, row: Row, columns: Sequence[Expr], known: Columns) -> list[Samples]:
        """Where a pixel has at most four bytes in a plane, each lane makes one load there for both columns."""
        found: list[dict[str, Expr]] = [{} for _ in columns]
        for plane, start in row.items():
            components = sorted(self._pixels.in_plane(plane), key=lambda each: -each.step)
            if components[0].step > U32.size:
                for (samples, column), each in itertools.product(
                    zip(found, columns, strict=True), components
                ):
                    (word,) = self._words(plane, start, [byte_of(each, column)], U32, known)
                    samples[each.name] = self.sample_in(word)
                continue
            places = {
                (index, each.step): byte_of(each._replace(offset=0), column)
                for index, column in enumerate(columns)
                for each in components
            }
            window = U64 if components[0].step * len(columns) > U32.size else U32
            words = dict(
                zip(places, self._words(plane, start, list(places.values()), window, known), strict=True)
            )
            for index, samples in enumerate(found):
                samples |= {
                    each.name: self.sample_in(words[index, each.step] >> 8 * each.offset)
                    for each in components
                }
        return list(found)

    def _words(
        self, plane: int, start: Expr, places: Sequence[Expr], window: Type, known: Columns
    ) -> list[Expr]:
        """Four bytes from each place in a row. A lane loads a window from the first place, or the row's last window."""
        if known.are_close:
            return self._close_words(plane, start, places, known)
        memory, lanes = self._planes.memory(plane), range(self._lanes)
        first = minimum(places[0], self._planes.number(f"row_bytes{plane}") - window.size)
        if start.type.lanes > 1:
            offsets = start + first.to(I64)
            loaded = vector([memory.load(offsets.lane(lane), window) for lane in lanes])
        else:
            row, offsets = Memory.at(address_of(memory) + start), known.kept(first.view(U32), by_lane=True)
            loaded = vector([row.load(offsets.lane(lane).to(I64), window) for lane in lanes])
        shifted = (
            (loaded >> known.kept((place - first << 3).view(U32).to(window))).view(U32) for place in places
        )
        # LLVM would narrow in five instructions, where a shuffle is one.
        return [shuffle(each, each, range(0, each.type.lanes, window.size // U32.size)) for each in shifted]

    def _close_words(self, plane: int, start: Expr, places: Sequence[Expr], known: Columns) -> list[Expr]:
        """All lanes share one window."""
        half, lowest = (
            U8.times(U32.size * self._lanes),
            minimum(places[0].lane(0), places[0].lane(self._lanes - 1)),
        )
        first = minimum(lowest, self._planes.number(f"row_bytes{plane}") - 2 * half.size)
        offset = start + known.kept(first).to(I64)
        window = [self._planes.memory(plane).load(offset + skip, half) for skip in (0, half.size)]
        orders = (known.kept((place - first) * 0x01010101 + 0x03020100).view(U8) for place in places)
        return [intrinsic(Op.PICK_BYTES, half, *window, order).view(U32) for order in orders]


def float_bits(value: Expr) -> Expr:
    """With one NaN for all."""
    return select(value.equals(value), value.view(U32), _NAN)


def byte_of(component: Component, column: Expr) -> Expr:
    return (column >> component.x_shift) * component.step + component.offset
