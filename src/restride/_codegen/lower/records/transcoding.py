"""The kernel that moves a layer into another scheme, and sees that no value changes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple

from restride._base.dtypes import DType
from restride._codegen.ir import F32, I64, U8, U16, U32, Builder, Expr, any_lane, const, select
from restride._codegen.lower.records.maths import Fields, Maths, Terms
from restride._codegen.lower.records.reader import LOOKED_UP, FieldReader, StoredFields, looked_up
from restride._codegen.lower.records.slots import Row, Slot
from restride._codegen.lower.records.sweep import NEW, Extents, Machine, SpanKernel, span_schedule
from restride._codegen.lower.schedule import Schedule
from restride._codegen.target import Target
from restride._describe.job import ALARM

FAULT = "fault"
"""An int64 that tells where a kernel set the alarm: the row in its high half, and the column in its low one."""


class _Span(NamedTuple):
    codes: list[Expr]
    levels: list[Expr]
    is_table: bool
    """The levels are those of the 16 codes, which is less work than those of the weights."""

    @classmethod
    def read(cls, reader: FieldReader, column: Expr, count: int, *, is_table: bool) -> _Span:
        codes = reader.codes(column, count, U16 if is_table else U32)
        return cls(codes, [reader.every_level()] if is_table else [*map(reader.level, codes)], is_table)

    def of_weights(self, of_levels: Expr) -> Expr:
        return looked_up(of_levels.to(U16), self.codes[0]) if self.is_table else of_levels

    def has_any(self, of_levels: Expr) -> Expr:
        return any_lane(self.of_weights(of_levels).differs(0) if self.is_table else of_levels)


class WrittenFields(NamedTuple):
    """A scheme that is written."""

    reading: StoredFields
    hold: Callable[[Terms, Fields], Mapping[str, Expr]]
    """The fields that come nearest to some terms. It is given `maths`, and `largest` of the tensor's scales."""


class Transcode(NamedTuple):
    """Into another scheme. It reads back what it stores, and a weight whose value has changed sets the alarm.

    With no `dst`, it stores the scale of each span that is not all zeros in `scales`.
    """

    src: StoredFields
    span: int
    dst: WrittenFields | None
    scales: Slot | None = None
    """Beside `dst`, it has the largest of those for each expert."""

    def schedule(self, extents: Extents, target: Target, *, starts_on_line: bool) -> Schedule:
        return span_schedule(self, extents, Machine.of(target), self.span)

    def write(self, code: Builder, key: SpanKernel, number: Expr, first: Expr, stop: Expr) -> None:
        maths, src = Maths(key.machine.native), self.src
        row = Row(code, key.machine, number, has_tall_blocks=src.has_tall_blocks)
        row.enter([*src.slots, *filter(None, [self.scales])])
        reader = FieldReader(src, row, maths)
        if self.dst:
            out = Row(code, key.machine, number, has_tall_blocks=self.dst.reading.has_tall_blocks, prefix=NEW)
            out.enter(self.dst.reading.slots)
        is_table = self.span == LOOKED_UP and src.has_few_levels(key.machine, self.span)
        for index in key.each(code, first, stop):
            column = index * self.span
            terms = reader.terms(reader.stored(column), column)
            span = _Span.read(reader, column, self.span, is_table=is_table)
            if self.dst:
                largest = row.load(self.scales, column).view(F32) if self.scales else None
                held = self.dst.hold(terms, SimpleNamespace(maths=maths, largest=largest))
                self._write_span(out, column, terms, held, span)
            elif self.scales:
                is_used = span.has_any(
                    functools.reduce(operator.or_, (each.differs(0.0) for each in span.levels))
                )
                row.store(self.scales, column, select(is_used, terms.scale, 0.0).view(U32))

    def _write_span(
        self, out: Row, column: Expr, terms: Terms, held: Mapping[str, Expr], span: _Span
    ) -> None:
        assert self.dst
        code, dst, maths, codes = out.code, self.dst.reading, Maths(out.machine.native), span.codes
        stored = {slot.name: maths.stored(held[slot.name], slot.dtype) for slot in dst.shared}
        out.store_shared(dst.shared, column, self.span, stored)
        if dst.levels != self.src.levels:
            assert isinstance(dst.levels, DType)
            codes = [span.of_weights(maths.stored(level, dst.levels)) for level in span.levels]
        out.store_codes(dst.codes, column, codes)
        read_back = FieldReader(dst._replace(levels=dst.codes[0].dtype), out, maths).terms(stored, column)
        if terms.factors and read_back.factors:
            # One scheme divides by the tensor's factor where another multiplies, which is all that may differ.
            terms, read_back = Terms(terms.factors[0]), Terms(read_back.factors[0])
        pairs = [(terms.value(level), read_back.value(level)) for level in span.levels]
        changes = (old.differs(new) & (old.equals(old) | new.equals(new)) for old, new in pairs)
        changed = functools.reduce(operator.or_, changes)
        # A level may change if no weight has it. The first test is the quicker one.
        with code.when(any_lane(changed)), code.when(span.has_any(changed)):
            code.store(code.memory(ALARM, "output"), 0, const(1, U8))
            code.store(code.memory(FAULT, "output"), 0, out.number.to(I64) << 32 | column.to(I64))
