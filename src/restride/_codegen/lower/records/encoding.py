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
    U16,
    U32,
    Builder,
    Expr,
    Op,
    Type,
    address_of,
    any_lane,
    const,
    maximum,
    minimum,
    shuffle,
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
    has_whole_batches: bool = False
    """On a CPU, no row ends within a vector of groups."""

    def schedule(self, extents: Extents, target: Target, dst_alignment: int) -> Schedule:
        machine = Machine.of(target, 128)
        span = min(self.span, _AT_ONCE) if machine.threads and self.ranges else self.span
        lanes = self._lanes(machine)
        writer = self._replace(has_whole_batches=lanes > 1 and extents.k % (lanes * span) == 0)
        return span_schedule(writer, extents, machine, span)

    def _lanes(self, machine: Machine) -> int:
        return 1 if self.ranges else machine.vector_bytes // 4 or 1

    def write(self, code: Builder, key: SpanKernel, number: Expr, first: Expr, stop: Expr) -> None:
        row = Row(code, key.machine, number, has_tall_blocks=self.dst.has_tall_blocks)
        row.enter([self.src, *self.dst.slots, *filter(None, (self.ranges, self.overall))])
        maths, lanes, span = Maths(key.machine.native, self.src.dtype), self._lanes(key.machine), key.span
        overall = code.let(
            _read_range(row, self.overall, first, maths).peak if self.overall else const(0, F32)
        )

        def fitted(batch: Expr) -> tuple[dict[str, Expr], list[Expr]]:
            if self.ranges:
                group = _read_range(row, self.ranges, batch * span, maths)
            elif self.has_whole_batches or lanes == 1:
                group = self._measure(row, [batch * span + lane * span for lane in range(lanes)], maths)
            else:
                columns = [code.let(minimum(batch + lane, stop - 1) * span) for lane in range(lanes)]
                group = self._measure(row, columns, maths)
            return self._fit(code, group._replace(overall=overall))

        if self.has_whole_batches and span <= _AT_ONCE:
            # Each batch is fitted a turn ahead, so that the last one's codes fill the waits of that long chain.
            stored, terms = fitted(first)
            pending = [code.variable(each) for each in (*stored.values(), *terms)]
            with code.loop(first, stop, lanes) as batch:
                due = [code.let(code.get(each)) for each in pending]
                with code.when(batch + lanes < stop):
                    stored, terms = fitted(batch + lanes)
                    for variable, value in zip(pending, (*stored.values(), *terms), strict=True):
                        code.set(variable, value)
                fields = dict(zip(stored, due, strict=False))
                self._write_spans(row, span, batch, batch + lanes, fields, due[len(stored) :], maths)
        else:
            with key.each(code, first, stop, lanes) as batch:
                self._write_spans(row, span, batch, minimum(batch + lanes, stop), *fitted(batch), maths)

    def _write_spans(
        self,
        row: Row,
        span: int,
        first: Expr,
        stop: Expr,
        stored: dict[str, Expr],
        terms: Sequence[Expr],
        maths: Maths,
    ) -> None:
        """The fields and the terms have a lane for each."""
        if self._lanes(row.machine) == 1:
            self._write_span(row, span, first * span, stored, terms, maths)
        elif self.has_whole_batches and span <= _AT_ONCE and not self.dst.codes[0].record[0]:
            self._write_batch(row, span, first * span, stored, terms, maths)
        else:
            with row.code.loop(first, stop) as index:

                def own(values: Expr) -> Expr:
                    return values if values.type.lanes == 1 else row.code.let(values.lane(index - first))

                fields = {name: own(bits) for name, bits in stored.items()}
                self._write_span(row, span, index * span, fields, [*map(own, terms)], maths)

    def _fit(self, code: Builder, group: Group) -> tuple[dict[str, Expr], list[Expr]]:
        """The bits of the fields, and the terms for the codes. What is not finite sets the alarm."""
        maths, shared = group.maths, self.dst.shared
        fields, terms = self.rounding.fit(group)
        stored = {slot.name: code.let(maths.stored(fields[slot.name], slot.dtype)) for slot in shared}
        # The floats of a byte saturate.
        floats = [maths.number(stored[slot.name], slot.dtype) for slot in shared if slot.dtype.bits > 8]
        is_sound = functools.reduce(operator.and_, map(maths.is_finite, (group.peak, group.overall, *floats)))
        with code.when(any_lane(~is_sound)):
            code.store(code.memory(ALARM, "output"), 0, const(1, U8))
        return stored, [code.let(term) for term in terms]

    def _write_batch(
        self, row: Row, span: int, start: Expr, stored: dict[str, Expr], terms: Sequence[Expr], maths: Maths
    ) -> None:
        """A loop over such short groups would cost as much as their codes."""
        store_shared(row, self.dst.shared, start, span, stored)
        for at in range(0, span * self._lanes(row.machine), _AT_ONCE):
            owners = [(at + index) // span for index in range(_AT_ONCE)]
            own = [term if term.type.lanes == 1 else shuffle(term, term, owners) for term in terms]
            self._write_codes(row, start + at, _AT_ONCE, own, maths)

    def _write_span(
        self, row: Row, span: int, start: Expr, stored: dict[str, Expr], terms: Sequence[Expr], maths: Maths
    ) -> None:
        store_shared(row, self.dst.shared, start, span, stored)
        if span <= _AT_ONCE:
            self._write_codes(row, start, span, terms, maths)
        else:
            with row.code.loop(start, start + span, _AT_ONCE) as column:
                self._write_codes(row, column, _AT_ONCE, terms, maths)

    def _write_codes(self, row: Row, column: Expr, count: int, terms: Sequence[Expr], maths: Maths) -> None:
        def codes_of(stored: Expr, terms: Sequence[Expr]) -> Expr:
            return self.rounding.code(maths, maths.number(stored, self.src.dtype), *terms)

        loaded, [slot, *others] = row.load_each(self.src, column, count), self.dst.codes
        if loaded[0].type == U16.times(_AT_ONCE) and (slot.dtype.bits, slot.run) == (4, 1) and not others:
            # The two weights of a byte stay in one lane, which spares the shuffles of widening and of packing.
            pairs, evens = loaded[0].view(U32), range(0, count, 2)
            shared = [term if term.type.lanes == 1 else shuffle(term, term, evens) for term in terms]
            low, high = (codes_of(half.to(U16), shared) for half in (pairs, pairs >> 16))
            row.store(slot, column, (low | high << 4).to(U8))
        else:
            store_codes(row, self.dst.codes, column, [codes_of(each, terms) for each in loaded])
        if not row.machine.threads:
            ahead = address_of(row.code.memory(self.src.memory, "input")) + row.locate(self.src, column)[0]
            for line in range(0, count * self.src.dtype.size, 64):
                row.code.effect(Op.PREFETCH, ahead + _PREFETCH_BYTES + line)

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
            return [(wide & magnitude) << dtype.bits | vector(places) | wide >> top]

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
        peak = number(found[0] if statistic is Statistic.PEAK else found[0] >> dtype.bits | found[0] << top)
        return Group(maths, peak, peak, peak, peak)


def _between(maths: Maths, low: Expr, high: Expr) -> Group:
    peak = maximum(*(maths.magnitude(each).view(I32) for each in (low, high))).view(F32)
    return Group(maths, peak, low, high, peak)


def _read_range(row: Row, slot: Slot, column: Expr, maths: Maths) -> Group:
    pair = row.load(slot, column).to(I64)
    return _between(maths, pair.to(I32).view(F32), (pair >> 32).to(I32).view(F32))
