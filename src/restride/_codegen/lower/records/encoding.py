"""The kernel that quantises: it finds a group's extremes, fits its fields to them, and packs its codes.

From the extremes to the fields is a long chain of steps, so a CPU takes it for a vector of groups at once. Groups
too large for registers get their extremes from an earlier pass.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from restride._codegen.ir import (
    F32,
    I32,
    I64,
    U8,
    Builder,
    Expr,
    Op,
    Type,
    address_of,
    any_lane,
    const,
    maximum,
    minimum,
    uint,
    vector,
)  # fmt: skip
from restride._codegen.lower.groups.scales import largest_of_each, reduce_in_pairs
from restride._codegen.lower.records.decoding import Reading, store_codes, store_shared
from restride._codegen.lower.records.maths import Group, Maths, Rounding, Statistic
from restride._codegen.lower.records.slots import Row, Slot
from restride._codegen.lower.records.sweep import Extents, Machine, SpanKernel, span_schedule
from restride._codegen.lower.schedule import Schedule
from restride._codegen.target import Target
from restride._describe.job import ALARM

_AT_ONCE, _PREFETCH_BYTES = 32, 4 << 10


class Encode(NamedTuple):
    src: Slot
    dst: Reading
    rounding: Rounding
    span: int
    ranges: Slot | None
    """Two float32 for each block: its lowest and its highest weight, or 0. Without them, a span is a group."""
    overall: Slot | None
    """The same for each expert."""

    def schedule(self, extents: Extents, target: Target, dst_alignment: int) -> Schedule:
        machine = Machine.of(target, 128)
        return span_schedule(
            self, extents, machine, min(self.span, 32) if machine.threads and self.ranges else self.span
        )

    def write(self, code: Builder, key: SpanKernel, number: Expr, first: Expr, stop: Expr) -> None:
        row = Row(code, key.machine, number, has_tall_blocks=self.dst.has_tall_blocks)
        row.enter([self.src, *self.dst.slots, *filter(None, (self.ranges, self.overall))])
        maths, lanes = (
            Maths(key.machine.native, self.src.dtype),
            1 if self.ranges else key.machine.vector_bytes // 4 or 1,
        )
        overall = code.let(
            _read_range(row, self.overall, first, maths).peak if self.overall else const(0, F32)
        )
        with key.each(code, first, stop, lanes) as batch:
            columns = [code.let(minimum(batch + lane, stop - 1) * key.span) for lane in range(lanes)]
            group = (
                _read_range(row, self.ranges, columns[0], maths)
                if self.ranges
                else self._measure(row, columns, maths)
            )
            fields, terms = self.rounding.fit(group._replace(overall=overall))
            stored = {
                slot.name: code.let(maths.stored(fields[slot.name], slot.dtype)) for slot in self.dst.shared
            }
            floats = [
                maths.number(stored[slot.name], slot.dtype)
                for slot in self.dst.shared
                if not slot.dtype.is_integer
            ]
            is_sound = functools.reduce(operator.and_, map(maths.is_finite, (group.peak, overall, *floats)))
            with code.when(any_lane(~is_sound)):
                code.store(code.memory(ALARM, "output"), 0, const(1, U8))
            terms = [code.let(term) for term in terms]
            if lanes == 1:
                self._write_span(row, key.span, columns[0], stored, terms, maths)
                return
            with code.loop(batch, minimum(batch + lanes, stop)) as span:

                def own(values: Expr) -> Expr:
                    return values if values.type.lanes == 1 else code.let(values.lane(span - batch))

                fields = {name: own(bits) for name, bits in stored.items()}
                self._write_span(row, key.span, span * key.span, fields, [*map(own, terms)], maths)

    def _write_span(
        self, row: Row, span: int, start: Expr, stored: dict[str, Expr], terms: Sequence[Expr], maths: Maths
    ) -> None:
        code, count = row.code, min(span, _AT_ONCE)

        def write(column: Expr) -> None:
            weights = (maths.number(each, self.src.dtype) for each in row.load_each(self.src, column, count))
            store_codes(row, self.dst.codes, column, [self.rounding.code(maths, w, *terms) for w in weights])
            if not row.machine.threads:
                ahead = address_of(code.memory(self.src.memory, "input")) + row.locate(self.src, column)[0]
                for line in range(0, count * self.src.dtype.size, 64):
                    code.effect(Op.PREFETCH, ahead + _PREFETCH_BYTES + line)

        store_shared(row, self.dst.shared, start, span, stored)
        if span == count:
            write(start)
        else:
            with code.loop(start, start + span, count) as column:
                write(column)

    def _measure(self, row: Row, columns: Sequence[Expr], maths: Maths) -> Group:
        """Floats are compared as integers, so that an infinity or a NaN is always among the extremes."""
        dtype, statistic = self.src.dtype, self.rounding.statistic
        count = min(self.span, (row.machine.vector_bytes or 16) // dtype.size)
        signed, top = Type("int", dtype.bits), dtype.bits - 1
        magnitude = (1 << top) - 1

        def ordered(bits: Expr) -> Expr:
            return bits ^ (bits >> top & magnitude)

        def keys(bits: Expr, index: int) -> list[Expr]:
            if statistic is Statistic.PEAK:
                return [bits.view(signed) & magnitude]
            if statistic is Statistic.RANGE:
                return [key := ordered(bits.view(signed)), ~key]
            # The magnitude decides, then being earlier; the sign only comes along.
            wide = bits.to(uint(2 * dtype.bits))
            places = [
                const(2 * (self.span - index - lane), wide.type.times(1)) for lane in range(bits.type.lanes)
            ]
            return [wide << top + 2 | vector(places) | wide >> top]

        def largest(column: Expr) -> list[Expr]:
            loaded = [
                each
                for at in range(0, self.span, count)
                for each in row.load_each(self.src, column + at, count)
            ]
            listed = [keys(each, index * each.type.lanes) for index, each in enumerate(loaded)]
            return [row.code.let(reduce_in_pairs(maximum, each)) for each in zip(*listed, strict=True)]

        def number(bits: Expr) -> Expr:
            return row.code.let(maths.number(bits.to(uint(dtype.bits)), dtype))

        found = [largest_of_each(each) for each in zip(*map(largest, columns), strict=True)]
        if statistic is Statistic.RANGE:
            return _between(maths, number(ordered(~found[1])), number(ordered(found[0])))
        peak = number(found[0] if statistic is Statistic.PEAK else found[0] >> top + 2 | found[0] << top)
        return Group(maths, peak, peak, peak, peak)


def _between(maths: Maths, low: Expr, high: Expr) -> Group:
    peak = maximum(*(maths.magnitude(each).view(I32) for each in (low, high))).view(F32)
    return Group(maths, peak, low, high, peak)


def _read_range(row: Row, slot: Slot, column: Expr, maths: Maths) -> Group:
    pair = row.load(slot, column).to(I64)
    return _between(maths, pair.to(I32).view(F32), (pair >> 32).to(I32).view(F32))
