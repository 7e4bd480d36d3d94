"""The kernel that dequantises."""

from __future__ import annotations

import math
from typing import NamedTuple

from restride._codegen.ir import I32, U16, Builder, Expr, const, vector
from restride._codegen.lower.records.maths import Maths, Terms
from restride._codegen.lower.records.reader import LOOKED_UP, FieldReader, StoredFields, looked_up
from restride._codegen.lower.records.slots import Row, Slot
from restride._codegen.lower.records.sweep import Extents, Machine, SpanKernel, span_schedule
from restride._codegen.lower.schedule import Schedule
from restride._codegen.target import Target

_STREAMED_BYTES = 4 << 20
_TURNS = 4
"""With fewer loads under way, a GPU's threads would spend their short lives waiting."""


class Decode(NamedTuple):
    """Into an array of floats."""

    src: StoredFields
    dst: Slot
    part: int
    rounds_products: bool = False
    """To the result's dtype, before a bias is added."""

    def schedule(self, extents: Extents, target: Target, *, starts_on_line: bool) -> Schedule:
        nbytes = extents.experts * extents.n * extents.k * self.dst.dtype.size
        streams = (
            nbytes >= _STREAMED_BYTES and starts_on_line and self.part >= 16 and self.dst.dtype.bits < 64
        )
        machine = Machine.of(target, streams=streams)
        # A thread stores one word, beside its neighbour's. A CPU unrolls records, so that their offsets are constants.
        unrolled = math.gcd(extents.k, 256) if self.part >= 16 else self.part
        span = min(self.part, 8) if machine.threads else unrolled
        return span_schedule(self, extents, machine, span, _TURNS, in_columns=self.src.codes[0].in_columns)

    def write(self, code: Builder, key: SpanKernel, number: Expr, first: Expr, stop: Expr) -> None:
        machine, dtype = key.machine, self.dst.dtype
        row, maths = (
            Row(code, machine, number, has_tall_blocks=self.src.has_tall_blocks),
            Maths(machine.native, dtype),
        )
        row.enter([*self.src.slots, self.dst])
        reader = FieldReader(self.src, row, maths)
        looks_up = dtype.bits == 16 and self.src.has_few_levels(machine, self.part)
        for span in key.each(code, first, stop):
            start = span * key.span
            if key.span > 16:
                reader.row, start = row.rest([*self.src.slots, self.dst], start, key.span), const(0, I32)
            (self._look_up if looks_up else self._compute)(reader, maths, start, key.span)

    def _value(self, maths: Maths, terms: Terms, level: Expr) -> Expr:
        return terms.value(level, maths.rounded) if self.rounds_products else terms.value(level)

    def _compute(self, reader: FieldReader, maths: Maths, start: Expr, span: int) -> None:
        count, at_once, machine = min(span, self.part, 16), min(span, 32), reader.row.machine
        parts, values = reader.terms_of_parts(start, span, self.part), []
        for offset in range(0, span, count):
            column, terms = start + offset, parts[offset // self.part]
            values += [self._value(maths, terms, reader.level(each)) for each in reader.codes(column, count)]
            if (offset + count) % at_once == 0:
                stored = [
                    maths.cast(each, maths.dtype)
                    for each in (values if machine.threads else [vector(values)])
                ]
                reader.row.store_each(self.dst, column + (count - at_once), stored, streaming=machine.streams)
                values = []

    def _look_up(self, reader: FieldReader, maths: Maths, start: Expr, span: int) -> None:
        """A group has only 16 values, so each is scaled and rounded once."""
        row, parts = reader.row, reader.terms_of_parts(start, span, self.part)
        tables = [maths.cast(self._value(maths, terms, reader.every_level()), maths.dtype) for terms in parts]
        for offset in range(0, span, LOOKED_UP):
            [codes] = reader.codes(start + offset, LOOKED_UP, U16)
            values = looked_up(tables[offset // self.part], codes)
            row.store_each(self.dst, start + offset, [values], streaming=row.machine.streams)
