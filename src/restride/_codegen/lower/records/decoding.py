"""The kernels that read a scheme: into floats, or into another scheme."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from restride._base.dtypes import DType
from restride._codegen.ir import (
    F32,
    I32,
    I64,
    U8,
    U32,
    Builder,
    Expr,
    any_lane,
    const,
    select,
    shuffle,
    vector,
)
from restride._codegen.lower.records.maths import Fields, Levels, Maths, Terms
from restride._codegen.lower.records.slots import TABLE, Row, Slot
from restride._codegen.lower.records.sweep import NEW, Extents, Machine, SpanKernel, span_schedule
from restride._codegen.lower.schedule import Schedule
from restride._codegen.target import Target
from restride._describe.job import ALARM

FAULT = "fault"
"""An int64 that tells where a kernel set the alarm: the row in its high half, and the column in its low one."""
CODE_FIELDS = ("q", "h")
"""The names of a code, or of its low bits, and of its high bits."""
_STREAMED_BYTES = 4 << 20
_TURNS = 4
"""With fewer loads under way, a GPU's threads would spend their short lives waiting."""


class Reading(NamedTuple):
    """A scheme's fields in one layer, and what they mean."""

    slots: tuple[Slot, ...]
    levels: Levels
    terms: Callable[[Fields], Terms]
    defaults: tuple[tuple[str, float], ...] = ()
    """The values of the fields that this layer lacks."""
    has_tall_blocks: bool = False

    @property
    def codes(self) -> list[Slot]:
        """The parts of a code, from its lowest bits."""
        return [slot for name in CODE_FIELDS for slot in self.slots if slot.name == name]

    @property
    def shared(self) -> list[Slot]:
        return [slot for slot in self.slots if slot not in self.codes and slot.per != TABLE]

    def part(self, extents: Extents) -> int:
        """How many neighbours are sure to have the same terms."""
        return math.gcd(extents.k, extents.group, *(slot.per for slot in self.shared if slot.per > 0), 256)


class Reader:
    def __init__(self, reading: Reading, row: Row, maths: Maths) -> None:
        self._reading, self.row, self._maths = reading, row, maths
        self._tables = {
            slot.name: row.code.memory(slot.memory, "input") for slot in reading.slots if slot.per == TABLE
        }
        self._registers: list[Expr] = []
        if not isinstance(reading.levels, DType) and (lanes := row.machine.vector_bytes // 4):
            table = self._tables["levels"]
            self._registers = [
                row.code.let(table.load(4 * at, F32.times(lanes))) for at in range(0, 16, lanes)
            ]

    def stored(self, column: Expr) -> dict[str, Expr]:
        return {slot.name: self.row.load(slot, column) for slot in self._reading.shared}

    def terms(self, stored: Mapping[str, Expr], column: Expr) -> Terms:
        reading = self._reading
        fields = {
            name: const(value, F32 if type(value) is float else I32) for name, value in reading.defaults
        }
        fields |= {slot.name: self._maths.number(stored[slot.name], slot.dtype) for slot in reading.shared}
        tables = {name: partial(self._entry, name) for name in self._tables}
        return reading.terms(SimpleNamespace(**fields, **tables, column=column, maths=self._maths))

    def codes(self, column: Expr, count: int) -> list[Expr]:
        first, *others = self._reading.codes
        codes = self.row.load_each(first, column, count)
        for slot in others:
            highs = self.row.load_each(slot, column, count)
            codes = [low | high << first.dtype.bits for low, high in zip(codes, highs, strict=True)]
        return codes

    def level(self, code: Expr) -> Expr:
        levels, lanes = self._reading.levels, code.type.lanes
        if isinstance(levels, DType):
            number = self._maths.number(code.to(U8), levels) if levels.bits == 8 else code.view(I32)
            return number.to(F32)
        if lanes < (width := self._registers[0].type.lanes if self._registers else 2):
            return vector([self._entry("levels", code.lane(lane)) for lane in range(lanes)])
        pieces = (shuffle(code, code, range(at, at + width)) for at in range(0, lanes, width))
        return vector([self._permuted(piece, self._registers) for piece in pieces])

    def _entry(self, table: str, index: Expr) -> Expr:
        return self._tables[table].load(index.view(I32) * 4, F32)

    def _permuted(self, codes: Expr, registers: Sequence[Expr]) -> Expr:
        """LLVM makes one instruction of a vector whose lanes are picked by the lanes of another."""
        width, half = codes.type.lanes, len(registers) // 2
        if half:
            low, high = (self._permuted(codes, each) for each in (registers[:half], registers[half:]))
            return select((codes & half * width).equals(0), low, high)
        indices = codes & width - 1
        return vector([registers[0].lane(indices.lane(lane)) for lane in range(width)])


def _raise_alarm(row: Row, column: Expr, faults: Sequence[Expr]) -> None:
    code = row.code
    with code.when(any_lane(functools.reduce(operator.or_, faults))):
        code.store(code.memory(ALARM, "output"), 0, const(1, U8))
        code.store(code.memory(FAULT, "output"), 0, row.number.to(I64) << 32 | column.to(I64))


class Decode(NamedTuple):
    """Into an array of floats."""

    src: Reading
    dst: Slot
    part: int
    rounds_products: bool = False
    """To the result's dtype, before a bias is added."""

    def schedule(self, extents: Extents, target: Target, dst_alignment: int) -> Schedule:
        nbytes = extents.experts * extents.n * extents.k * self.dst.dtype.size
        streams = (
            nbytes >= _STREAMED_BYTES and dst_alignment >= 64 and self.part >= 16 and self.dst.dtype.bits < 64
        )
        machine = Machine.of(target, streams=streams)
        # A thread stores one word, beside its neighbour's. A CPU unrolls a record, so that its offsets are constants.
        span = min(self.part, 8) if machine.threads else max(self.src.codes[0].record[0], min(self.part, 64))
        return span_schedule(self, extents, machine, span, _TURNS)

    def write(self, code: Builder, key: SpanKernel, number: Expr, first: Expr, stop: Expr) -> None:
        machine, dtype = key.machine, self.dst.dtype
        row, maths = (
            Row(code, machine, number, has_tall_blocks=self.src.has_tall_blocks),
            Maths(machine.native, dtype),
        )
        row.enter([*self.src.slots, self.dst])
        reader, count, at_once = Reader(self.src, row, maths), min(key.span, self.part, 16), min(key.span, 32)
        for span in key.each(code, first, stop):
            start, values = span * key.span, []
            if key.span > count:
                row, start = row.rest([*self.src.slots, self.dst], start, key.span), const(0, I32)
                reader.row = row
            for offset in range(0, key.span, count):
                column = start + offset
                if offset % self.part == 0:
                    terms = reader.terms(reader.stored(column), column)
                levels = map(reader.level, reader.codes(column, count))
                values += [terms.value(each, *[maths.rounded] * self.rounds_products) for each in levels]
                if (offset + count) % at_once == 0:
                    stored = [
                        maths.cast(each, dtype) for each in (values if machine.threads else [vector(values)])
                    ]
                    row.store_each(self.dst, column + (count - at_once), stored, streaming=machine.streams)
                    values = []


class Writing(NamedTuple):
    """The same for a scheme that is written."""

    reading: Reading
    hold: Callable[[Terms, Fields], Mapping[str, Expr]]
    """The fields that come nearest to some terms. It is given `maths`, and `largest` of the tensor's scales."""


class Transcode(NamedTuple):
    """Into another scheme. It reads back what it stores, and a weight whose value has changed sets the alarm.

    With no `dst`, it stores the scale of each span that is not all zeros in `scales`.
    """

    src: Reading
    span: int
    dst: Writing | None
    scales: Slot | None = None
    """Beside `dst`, it has the largest of those for each expert."""

    def schedule(self, extents: Extents, target: Target, dst_alignment: int) -> Schedule:
        return span_schedule(self, extents, Machine.of(target), self.span)

    def write(self, code: Builder, key: SpanKernel, number: Expr, first: Expr, stop: Expr) -> None:
        maths, src = Maths(key.machine.native), self.src
        row = Row(code, key.machine, number, has_tall_blocks=src.has_tall_blocks)
        row.enter([*src.slots, *filter(None, [self.scales])])
        reader = Reader(src, row, maths)
        if self.dst:
            out = Row(code, key.machine, number, has_tall_blocks=self.dst.reading.has_tall_blocks, prefix=NEW)
            out.enter(self.dst.reading.slots)
        for span in key.each(code, first, stop):
            column = span * self.span
            terms, codes = reader.terms(reader.stored(column), column), reader.codes(column, self.span)
            levels = [reader.level(each) for each in codes]
            if self.dst:
                largest = row.load(self.scales, column).view(F32) if self.scales else None
                held = self.dst.hold(terms, SimpleNamespace(maths=maths, largest=largest))
                self._write_span(out, column, terms, held, codes, levels)
            elif self.scales:
                is_used = any_lane(functools.reduce(operator.or_, (level.differs(0.0) for level in levels)))
                row.store(self.scales, column, select(is_used, terms.scale, 0.0).view(U32))

    def _write_span(
        self,
        out: Row,
        column: Expr,
        terms: Terms,
        held: Mapping[str, Expr],
        codes: list[Expr],
        levels: list[Expr],
    ) -> None:
        assert self.dst
        dst, maths = self.dst.reading, Maths(out.machine.native)
        stored = {slot.name: maths.stored(held[slot.name], slot.dtype) for slot in dst.shared}
        store_shared(out, dst.shared, column, self.span, stored)
        if dst.levels != self.src.levels:
            assert isinstance(dst.levels, DType)
            codes = [maths.stored(level, dst.levels) for level in levels]
        store_codes(out, dst.codes, column, codes)
        read_back = Reader(dst._replace(levels=dst.codes[0].dtype), out, maths).terms(stored, column)
        if terms.factors and read_back.factors:
            # One scheme divides by the tensor's factor where another multiplies, which is all that may differ.
            terms, read_back = Terms(terms.factors[0]), Terms(read_back.factors[0])
        pairs = [(terms.value(level), read_back.value(level)) for level in levels]
        _raise_alarm(
            out, column, [old.differs(new) & (old.equals(old) | new.equals(new)) for old, new in pairs]
        )


def store_shared(
    row: Row, slots: Sequence[Slot], column: Expr, span: int, stored: Mapping[str, Expr]
) -> None:
    for slot in slots:
        if slot.per == span:
            row.store(slot, column, stored[slot.name])
        else:
            with row.code.when(row.is_first(slot, column)):
                row.store(slot, column, stored[slot.name])


def store_codes(row: Row, slots: Sequence[Slot], column: Expr, codes: Sequence[Expr]) -> None:
    for slot in slots:
        mask = (1 << slot.dtype.bits) - 1
        row.store_each(slot, column, [each & mask for each in codes] if len(slots) > 1 else codes)
        codes = [each >> slot.dtype.bits for each in codes]
