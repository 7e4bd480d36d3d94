"""A sampler for a CPU's thread, which keeps in scratch memory what the next row of the result will need again.

It takes a *strip* of columns at a time, in three steps. Each is left out if its result is still there:

    columns   where each lane's samples lie in any row of the frame, and their weight    once for a picture
    rows      a row of the frame, in colours, resized to those columns                   once for that row
    result    a blend of two such rows

Enlarged three times, a picture thus takes the second step for one row in three. Tags say what each slot holds, so
strips may come in any order.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial

from restride._codegen.ir import (
    F32,
    I32,
    I64,
    Builder,
    Expr,
    Memory,
    Op,
    all_of,
    const,
    iota,
    maximum,
    minimum,
    parameter,
    select,
    vector,
)
from restride._codegen.lower.cpu.scratch import SCRATCH_BYTES, TILE_BYTES
from restride._codegen.lower.frames.reader import Columns, Pixel
from restride._codegen.lower.frames.sampler import Put, Rows, Sampler, Taps
from restride._codegen.lower.indexing import is_below
from restride._codegen.target import Native
from restride._format.sampling import COPY, Sampling

_COLUMNS = 4096
"""Strips that are so far apart share a slot."""
_SIDE_BITS, _LINE_BYTES = 18, 64
_FAR = 1 << _SIDE_BITS
_TAG_BYTES = 4 * I64.size
"""For each slot: the tags of an even row and an odd one, and that of its columns."""
_COLUMNS_TAG = 2 * I64.size
_SPARE_SAMPLES = 4
"""Of a window: for the second tap, for its own bytes, and for rounding at either end."""


def sampler_for(code: Builder, key: Sampling, native: Native, lanes: int) -> Sampler:
    """In a frame that lies on its side, the samples of two rows of the result come with one load."""
    uses_strips = key.has_scratch and lanes > 1 and key.filter != COPY and not key.orientation.transposes
    return StripSampler(code, key, native, lanes) if uses_strips else Sampler(code, key, lanes)


class _Arrays:
    """Lays out arrays with an element for each column, a line more than a power of two apart."""

    def __init__(self, start: int) -> None:
        self.stop = start

    def add(self, element_bytes: int) -> int:
        start, self.stop = self.stop, self.stop + _COLUMNS * element_bytes + _LINE_BYTES
        assert self.stop <= SCRATCH_BYTES
        return start


class _KeptColumns(Columns):
    """Gives each value an array, and collects the stores that put it there."""

    def __init__(self, start: int, column: Expr, *, are_close: bool) -> None:
        self._arrays, self._column, self.are_close = _Arrays(start), column, are_close
        self.stores: list[tuple[Expr, Expr]] = []

    def kept(self, value: Expr, *, by_lane: bool = False) -> Expr:
        if value.type.kind == "bool":
            return self.kept(select(value, const(1, I32), 0)).differs(0)
        element = value.type.times(1)
        place, memory = self._column * element.size + self._arrays.add(element.size), _scratch()
        self.stores.append((place, value))
        if by_lane:
            return vector(
                [memory.load(place + lane * element.size, element) for lane in range(value.type.lanes)]
            )
        return memory.load(place, value.type)


class StripSampler(Sampler):
    def __init__(self, code: Builder, key: Sampling, native: Native, lanes: int) -> None:
        """A strip is as wide as a patch."""
        super().__init__(code, key, lanes)
        tag_bytes = _COLUMNS // key.width * _TAG_BYTES
        arrays = _Arrays(TILE_BYTES + tag_bytes)
        even, odd = ([arrays.add(F32.size) for _ in key.channels] for _ in range(2))
        self._channels, self._to_odd, self._kept_start = even, odd[0] - even[0], arrays.stop
        self._picks_bytes = Op.PICK_BYTES in native and not key.has_short_rows
        with code.loop(0, const(tag_bytes, I64), _TAG_BYTES) as offset:
            code.store(_scratch(), offset + TILE_BYTES, const(-1, I64.times(4)))

    def _make(self, rows: Rows, y: Expr, x: Expr, count: Expr | None, put: Put) -> None:
        assert count is not None
        code, strip_width, number = self._code, self._key.width, self._planes.number
        # A row of the border has a picture that ends far before its first column.
        width = code.let(select(is_below(y, number("height")), number("width"), -_FAR))
        weight = None if rows.taps.weight is None else code.let(rows.taps.weight.spread(self._lanes))
        whole = code.let(maximum(width - (self._lanes - 1), 0))
        with code.loop(0, count, strip_width) as start:
            left, length = code.let(x + start), code.let(minimum(count - start, strip_width))
            column = code.let((left + strip_width & _COLUMNS - strip_width).to(I64))
            with code.when((left + length > 0) & (left < width)):
                self._remember(rows.taps.indices, left, length, column)
            starts = [code.let(self._row_start(index, column)) for index in rows.taps.indices]
            with code.loop(0, length, self._lanes) as first:
                resized = [self._recalled(each, first) for each in starts]
                for row, is_inside in enumerate(rows.taps.are_inside):
                    resized[row] = self._reader.or_border(is_inside, resized[row])
                pixel = self._within(left + first, width, whole, self._blended(resized, weight))
                put(start + first, [pixel])

    def _within(self, x: Expr, width: Expr, whole: Expr, inside: Pixel) -> Pixel:
        """A vector that starts before `whole` is all picture. Only one at an edge has to choose lane by lane."""
        code, lanes, border = self._code, self._lanes, self._reader.border()
        chosen = [code.variable(const(0, F32.times(lanes))) for _ in inside]

        def choose(pixel: Pixel) -> None:
            for variable, value in zip(chosen, pixel, strict=True):
                code.set(variable, value.spread(lanes))

        with code.when(is_below(x, whole)):
            choose(inside)
        with code.otherwise():
            with code.when((x > -lanes) & (x < width)):
                choose(self._reader.or_border(is_below(iota(lanes) + x, width), inside))
            with code.otherwise():
                choose(border)
        return list(map(code.get, chosen))

    def _remember(self, indices: tuple[Expr, ...], left: Expr, length: Expr, column: Expr) -> None:
        """The rows that are not there yet. A tag is a picture, its strip's place in it, and perhaps a row."""
        code, slot = self._code, column >> self._key.width.bit_length() - 1
        strip = code.let(self._planes.frame.to(I64) << _SIDE_BITS | (left + self._key.width).to(I64))
        tags = Memory.at(code.let(parameter("scratch") + slot * _TAG_BYTES + TILE_BYTES))
        with code.loop(0, const(len(indices), I32)) as which:
            index = code.let(select(which.equals(0), indices[0], indices[-1]))
            row = index.to(I64)
            with code.when(self._claims(tags, (row & 1) * I64.size, strip << _SIDE_BITS | row)):
                are_new = self._claims(tags, const(_COLUMNS_TAG, I64), strip)
                resize = partial(self._resize, index, left, length, column, are_new)
                if self._picks_bytes:
                    with code.when(self._are_close()):
                        resize(are_close=True)
                with code.otherwise() if self._picks_bytes else nullcontext():
                    resize(are_close=False)

    def _are_close(self) -> Expr:
        """Whether a vector's taps span at most two vectors' bytes, whichever columns they are."""
        number, window = self._planes.number, 2 * F32.size * self._lanes
        # A box may have most of a pixel more than its whole ones.
        reach, width = (number("crop_width") + 1) * (self._lanes - 1), number("width")
        spacings = sorted({(each.plane, each.step, each.x_shift) for each in self._key.pixels.components})
        return all_of(
            (reach <= width * (window // step - _SPARE_SAMPLES << x_shift))
            & (number(f"row_bytes{plane}") >= window)
            for plane, step, x_shift in spacings
        )

    def _resize(
        self, index: Expr, left: Expr, length: Expr, column: Expr, are_new: Expr, *, are_close: bool
    ) -> None:
        """One row of the frame, for a strip. If its columns are new, they are worked out on the way."""
        code, lanes = self._code, self._lanes
        row = {plane: code.let(offset) for plane, offset in self._reader.row(index).items()}
        memory = Memory.at(code.let(self._row_start(index, column)))
        with code.loop(0, length, lanes) as first:
            known = _KeptColumns(self._kept_start, column + first.to(I64), are_close=are_close)
            (pixel,) = self._across(Rows(Taps((index,)), [row]), iota(lanes) + (left + first), known)
            with code.when(are_new):
                for place, value in known.stores:
                    code.store(_scratch(), place, value)
            for channel, values in zip(self._channels, pixel, strict=True):
                code.store(memory, first.to(I64) * F32.size + channel, values.spread(lanes))

    def _claims(self, tags: Memory, offset: Expr, tag: Expr) -> Expr:
        """Whether the slot had another tag."""
        differs = self._code.let(tags.load(offset, I64).differs(tag))
        self._code.store(tags, offset, tag)
        return differs

    def _row_start(self, index: Expr, column: Expr) -> Expr:
        return parameter("scratch") + (index & 1).to(I64) * self._to_odd + column * F32.size

    def _recalled(self, start: Expr, first: Expr) -> Pixel:
        offset, row_type = first.to(I64) * F32.size, F32.times(self._lanes)
        return [Memory.at(start).load(offset + channel, row_type) for channel in self._channels]


def _scratch() -> Memory:
    return Memory.at(parameter("scratch"))
