"""The kernels that quantise: they find a group's extremes, fit its fields to them, and pack its codes."""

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
    address_of,
    const,
    maximum,
    minimum,
    shuffle,
)
from restride._codegen.lower.records.blocks import SPAN, WeightBlock, block_schedule
from restride._codegen.lower.records.maths import Group, Maths, Rounding
from restride._codegen.lower.records.measuring import Measure, refuse_below, refuse_unless
from restride._codegen.lower.records.reader import StoredFields
from restride._codegen.lower.records.slots import EXPERT, Row, Slot
from restride._codegen.lower.records.sweep import (
    PREFETCH_BYTES,
    SEGMENT,
    USUAL_GROUPS,
    Extents,
    Machine,
    SpanKernel,
    span_schedule,
)
from restride._codegen.lower.reductions import largest_of_each, reduce_in_pairs
from restride._codegen.lower.schedule import Schedule
from restride._codegen.target import CpuTarget, Target

Fit = tuple[dict[str, Expr], list[Expr]]
"""The bits of a group's fields, and the terms for its codes."""


class Encode(NamedTuple):
    src: Slot
    dst: StoredFields
    rounding: Rounding
    overall: Slot | None
    """The largest magnitude of each expert, as a float32."""
    has_one_scale: bool
    """That is all there is to know of the weights."""
    is_checked: bool
    """What is not finite sets the alarm."""

    def schedule(self, extents: Extents, target: Target, *, starts_on_line: bool) -> Schedule:
        is_cpu, group = isinstance(target, CpuTarget), extents.group
        if self.has_one_scale:
            return block_schedule(self, extents, target, 1, SEGMENT if is_cpu else SPAN)
        if not is_cpu or extents.block_rows > 1 or group not in USUAL_GROUPS or extents.k % group:
            return block_schedule(self, extents, target, extents.block_rows, group)
        machine = Machine.of(target)
        batches = EncodeBatches(self, extents.k % (machine.vector_bytes // 4 * group) == 0)
        return span_schedule(batches, extents, machine, group)

    @property
    def measure(self) -> Measure:
        return Measure(self.rounding.statistic, self.src.dtype)

    def write_block(self, block: WeightBlock) -> None:
        code, maths, dst = block.code, Maths(block.machine.native, self.src.dtype), self.dst
        overall = self.read_overall(block.row([*filter(None, [self.overall])]))
        if self.has_one_scale:
            group = Group(maths, overall, overall, overall, overall)
        else:
            group = self.measure.group(code, maths, block.largest(self.measure.keys, is_read_again=True))
        stored, terms = self.fit(code, group._replace(overall=overall))
        with block.gathering_records(dst.codes[0]):
            with code.when(block.is_leader):
                corner = block.row(dst.shared, has_tall_blocks=dst.has_tall_blocks)
                corner.store_shared(dst.shared, block.left, block.span, stored)
            for row, column, weights in block.spans(dst.codes):
                self.write_codes(row, column, weights, terms)

    def read_overall(self, row: Row) -> Expr:
        return row.code.let(row.load(self.overall, row.number).view(F32) if self.overall else const(0, F32))

    def fit(self, code: Builder, group: Group) -> Fit:
        maths, shared = group.maths, self.dst.shared
        fields, terms = self.rounding.fit(group)
        stored = {slot.name: code.let(maths.stored(fields[slot.name], slot.dtype)) for slot in shared}
        stored |= {
            slot.name: stored[slot.name].spread(group.peak.type.lanes)
            for slot in shared
            if slot.per != EXPERT
        }
        if self.is_checked:
            # The floats of a byte saturate.
            floats = [maths.number(stored[slot.name], slot.dtype) for slot in shared if slot.dtype.bits > 8]
            numbers = (group.peak, group.overall, *floats)
            refuse_unless(code, functools.reduce(operator.and_, map(maths.is_finite, numbers)))
            refuse_below(code, group.overall, self.rounding.least_peak(self.src.dtype))
        return stored, [code.let(term) for term in terms]

    def codes_of(self, row: Row, weights: Expr, terms: Sequence[Expr]) -> Expr:
        maths = Maths(row.machine.native, self.src.dtype)
        return self.rounding.code(maths, maths.number(weights, self.src.dtype), *terms)

    def write_codes(self, row: Row, column: Expr, weights: Sequence[Expr], terms: Sequence[Expr]) -> None:
        slot, *others = self.dst.codes
        if weights[0].type == U16.times(SPAN) and (slot.dtype.bits, slot.run) == (4, 1) and not others:
            # The two weights of a byte stay in one lane, which spares the shuffles of widening and of packing.
            pairs, evens = weights[0].view(U32), range(0, SPAN, 2)
            shared = [term if term.type.lanes == 1 else shuffle(term, term, evens) for term in terms]
            low, high = (self.codes_of(row, half.to(U16), shared) for half in (pairs, pairs >> 16))
            row.store(slot, column, (low | high << 4).to(U8))
        else:
            row.store_codes(self.dst.codes, column, [self.codes_of(row, each, terms) for each in weights])


class EncodeBatches(NamedTuple):
    """From the extremes to the fields is a long chain of steps, so a CPU takes it for a vector of short groups."""

    encode: Encode
    has_whole_batches: bool
    """No row ends within a vector of groups."""

    def write(self, code: Builder, key: SpanKernel, number: Expr, first: Expr, stop: Expr) -> None:
        encode, row = self.encode, Row(code, key.machine, number, has_tall_blocks=False)
        row.enter([encode.src, *encode.dst.slots, *filter(None, [encode.overall])])
        self.write_groups(row, key.span, first, stop, const(PREFETCH_BYTES, I64))

    def write_groups(self, row: Row, span: int, first: Expr, stop: Expr, ahead: Expr) -> None:
        """Some of a row, while the weights that lie so many bytes ahead are prefetched."""
        code, encode, lanes = row.code, self.encode, row.machine.vector_bytes // 4
        overall = encode.read_overall(row)

        def fitted(batch: Expr) -> Fit:
            if self.has_whole_batches:
                columns = [batch * span + lane * span for lane in range(lanes)]
            else:
                columns = [code.let(minimum(batch + lane, stop - 1) * span) for lane in range(lanes)]
            return encode.fit(code, self.measured(row, columns, span)._replace(overall=overall))

        if self.has_whole_batches and span <= SPAN:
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
                self._write_batch(row, span, batch, batch + lanes, (fields, due[len(stored) :]), ahead)
        else:
            with code.loop(first, stop, lanes) as batch:
                self._write_batch(row, span, batch, minimum(batch + lanes, stop), fitted(batch), ahead)

    def measured(self, row: Row, columns: Sequence[Expr], span: int) -> Group:
        src, measure = self.encode.src, self.encode.measure
        count = min(span, row.machine.vector_bytes // src.dtype.size)

        def largest(column: Expr) -> list[Expr]:
            listed = [
                measure.keys(row.load_each(src, column + at, count)[0], const(at, I32))
                for at in range(0, span, count)
            ]
            return [row.code.let(reduce_in_pairs(maximum, each)) for each in zip(*listed, strict=True)]

        maxima = [largest_of_each(each) for each in zip(*map(largest, columns), strict=True)]
        return measure.group(row.code, Maths(row.machine.native, src.dtype), maxima)

    def _write_batch(self, row: Row, span: int, first: Expr, stop: Expr, fit: Fit, ahead: Expr) -> None:
        """The fields and the terms have a lane for each."""
        code, dst, (stored, terms) = row.code, self.encode.dst, fit
        if self.has_whole_batches and span <= SPAN and not dst.codes[0].record[0]:
            # A loop over such short groups would cost as much as their codes.
            row.store_shared(dst.shared, first * span, span, stored)
            for at in range(0, span * row.machine.vector_bytes // 4, SPAN):
                owners = [(at + index) // span for index in range(SPAN)]
                own_terms = [term if term.type.lanes == 1 else shuffle(term, term, owners) for term in terms]
                self._write_codes(row, first * span + at, SPAN, own_terms, ahead)
            return
        with code.loop(first, stop) as index:

            def own(values: Expr) -> Expr:
                return values if values.type.lanes == 1 else code.let(values.lane(index - first))

            start, own_terms = index * span, [*map(own, terms)]
            row.store_shared(dst.shared, start, span, {name: own(bits) for name, bits in stored.items()})
            if span <= SPAN:
                self._write_codes(row, start, span, own_terms, ahead)
            else:
                with code.loop(start, start + span, SPAN) as column:
                    self._write_codes(row, column, SPAN, own_terms, ahead)

    def _write_codes(self, row: Row, column: Expr, count: int, terms: Sequence[Expr], ahead: Expr) -> None:
        src = self.encode.src
        self.encode.write_codes(row, column, row.load_each(src, column, count), terms)
        start = address_of(row.code.memory(src.memory, "input")) + row.locate(src, column)[0]
        for line in range(0, count * src.dtype.size, 64):
            row.code.effect(Op.PREFETCH, start + ahead + line)
