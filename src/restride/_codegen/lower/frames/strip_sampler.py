"""A sampler for a CPU's thread, which keeps in scratch memory what the next row of the result will need again.

It takes a *strip* of columns at a time, in three steps. Each is left out if its result is still there:

    columns   where each lane's samples lie in any row of the frame, and their weight    once for a picture
    rows      a row of the frame, in colours, resized to those columns                   once for that row
    result    a blend of two such rows

Enlarged three times, a picture thus takes the second step for one row in three. Tags say what each slot holds, so
strips may come in any order.
"""

from __future__ import annotations

from restride._codegen.ir import (
    F32,
    I32,
    I64,
    Builder,
    Expr,
    Memory,
    const,
    iota,
    maximum,
    minimum,
    parameter,
    select,
    vector,
)
from restride._codegen.lower.cpu.scratch import SCRATCH_BYTES, TILE_BYTES
from restride._codegen.lower.frames.reader import Pixel
from restride._codegen.lower.frames.sampler import Put, Rows, Sampler, Taps
from restride._codegen.lower.indexing import is_below
from restride._format.sampling import COPY, Sampling

_COLUMNS = 4096
"""Strips that are so far apart share a slot."""
_SIDE_BITS, _LINE_BYTES = 18, 64
_FAR = 1 << _SIDE_BITS
_TAG_BYTES = 4 * I64.size
"""For each slot: the tags of an even row and an odd one, and that of its columns."""
_COLUMNS_TAG = 2 * I64.size


def sampler_for(code: Builder, key: Sampling, lanes: int) -> Sampler:
    """In a frame that lies on its side, the samples of two rows of the result come with one load."""
    uses_strips = key.has_scratch and lanes > 1 and key.filter != COPY and not key.orientation.transposes
    return (StripSampler if uses_strips else Sampler)(code, key, lanes)


class _Arrays:
    """Lays out arrays with an element for each column, a line more than a power of two apart."""

    def __init__(self, start: int) -> None:
        self.stop = start

    def add(self, element_bytes: int) -> int:
        start, self.stop = self.stop, self.stop + _COLUMNS * element_bytes + _LINE_BYTES
        assert self.stop <= SCRATCH_BYTES
        return start


class _KeptColumns:
    """Stands in for the values of a vector that are the same in all rows."""

    def __init__(self, arrays: _Arrays, column: Expr) -> None:
        self._arrays, self._column = arrays, column
        self.stores: list[tuple[Expr, Expr]] = []

    def __call__(self, value: Expr, *, by_lane: bool = False) -> Expr:
        if value.type.kind == "bool":
            return self(select(value, const(1, I32), 0)).differs(0)
        element = value.type.times(1)
        place, memory = self._column * element.size + self._arrays.add(element.size), _scratch()
        self.stores.append((place, value))
        if by_lane:
            return vector(
                [memory.load(place + lane * element.size, element) for lane in range(value.type.lanes)]
            )
        return memory.load(place, value.type)


class StripSampler(Sampler):
    def __init__(self, code: Builder, key: Sampling, lanes: int) -> None:
        """A strip is as wide as a patch."""
        super().__init__(code, key, lanes)
        self._tags, tag_bytes = TILE_BYTES, _COLUMNS // key.width * _TAG_BYTES
        self._arrays = _Arrays(self._tags + tag_bytes)
        even, odd = ([self._arrays.add(F32.size) for _ in key.channels] for _ in range(2))
        self._channels, self._to_odd = even, odd[0] - even[0]
        with code.loop(0, const(tag_bytes, I64), _TAG_BYTES) as offset:
            code.store(_scratch(), offset + self._tags, const(-1, I64.times(4)))

    def _make(self, rows: Rows, y: Expr, x: Expr, count: Expr | None, put: Put) -> None:
        assert count is not None
        code, strip_width, number = self._code, self._key.width, self._planes.number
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
                put(
                    start + first,
                    [self._within(left + first, width, whole, self._blended(resized, weight))],
                )

    def _within(self, x: Expr, width: Expr, whole: Expr, inside: Pixel) -> Pixel:
        """Only a vector at the picture's edge has to choose lane by lane, and one beyond it works out nothing."""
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
        code, lanes = self._code, self._lanes
        strip = code.let(self._planes.frame.to(I64) << _SIDE_BITS | (left + self._key.width).to(I64))
        tags = Memory.at(
            code.let(
                parameter("scratch") + (column >> self._key.width.bit_length() - 1) * _TAG_BYTES + self._tags
            )
        )
        with code.loop(0, const(len(indices), I32)) as which:
            index = code.let(select(which.equals(0), indices[0], indices[-1]))
            with code.when(
                self._claims(tags, (index & 1).to(I64) * I64.size, strip << _SIDE_BITS | index.to(I64))
            ):
                are_new = self._claims(tags, const(_COLUMNS_TAG, I64), strip)
                row = {plane: code.let(offset) for plane, offset in self._reader.row(index).items()}
                start = code.let(self._row_start(index, column))
                with code.loop(0, length, lanes) as first:
                    kept = _KeptColumns(self._arrays, column + first.to(I64))
                    (pixel,) = self._across(Rows(Taps((index,)), [row]), iota(lanes) + (left + first), kept)
                    with code.when(are_new):
                        for place, value in kept.stores:
                            code.store(_scratch(), place, value)
                    for channel, values in zip(self._channels, pixel, strict=True):
                        code.store(Memory.at(start), first.to(I64) * F32.size + channel, values.spread(lanes))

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
