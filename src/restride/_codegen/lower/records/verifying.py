"""The kernel that checks what a GPU's reader of GPTQ takes for granted. It is short, so a call can wait for it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._codegen.ir import I32, Builder, Expr, all_of
from restride._codegen.lower.indexing import Divisor
from restride._codegen.lower.records.measuring import refuse_unless
from restride._codegen.lower.records.slots import Row, Slot
from restride._codegen.lower.records.sweep import Extents, Machine, SpanKernel, span_schedule
from restride._codegen.lower.schedule import Schedule
from restride._codegen.target import Target

_SPAN = 8


class Verify(NamedTuple):
    """It sees an expert as one row: as long as its zero points, which are G x N, or as its g_idx."""

    zero_points: Slot | None
    """One that is all ones sets the alarm,"""
    g_idx: Slot | None
    """and so does one of these that is not the number of its input's group."""

    def schedule(self, extents: Extents, target: Target, *, starts_on_line: bool) -> Schedule:
        zero_points = ceil_div(extents.k, extents.group) * extents.n
        schedule = span_schedule(
            self, extents._replace(n=1, k=max(zero_points, extents.k)), Machine.of(target), _SPAN
        )
        return replace(
            schedule, arguments={**schedule.arguments, "inputs": extents.k, "zero_points": zero_points}
        )

    def write(self, code: Builder, key: SpanKernel, number: Expr, first: Expr, stop: Expr) -> None:
        row, start = Row(code, key.machine, number, has_tall_blocks=False), first * _SPAN
        row.enter([*filter(None, self)])
        if slot := self.zero_points:
            with code.when(start < code.field("zero_points", I32)):
                stored = row.load_each(slot, start, _SPAN)
                refuse_unless(code, all_of(each.differs((1 << slot.dtype.bits) - 1) for each in stored))
        if slot := self.g_idx:
            with code.when(start < code.field("inputs", I32)):
                group, _ = Divisor("group").divmod(code, start)
                stored = row.load_each(slot, start, _SPAN)
                refuse_unless(code, all_of(each.view(I32).equals(group) for each in stored))
