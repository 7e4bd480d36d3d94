"""What is known of some weights before their scale is chosen, and the kernel that finds it for a whole tensor.

Floats are compared as integers, so that an infinity or a NaN is always among the extremes.
"""

from __future__ import annotations

from collections.abc import Sequence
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
    Type,
    any_lane,
    const,
    iota,
    maximum,
    uint,
)
from restride._codegen.lower.records.blocks import WeightBlock, block_schedule
from restride._codegen.lower.records.maths import Group, Maths, Statistic
from restride._codegen.lower.records.slots import Slot
from restride._codegen.lower.records.sweep import Extents
from restride._codegen.lower.schedule import Schedule
from restride._codegen.target import Target
from restride._describe.job import ALARM
from restride._describe.nest import DST


class Measure(NamedTuple):
    statistic: Statistic
    dtype: DType

    def keys(self, stored: Expr, place: Expr) -> list[Expr]:
        """Integers whose maxima tell the statistic. `place` is that of the first weight in its group."""
        bits = self.dtype.bits
        if self.statistic is Statistic.FIRST_PEAK:
            # The magnitude decides, then being earlier; the sign only comes along.
            wide = stored.to(uint(2 * bits))
            earliness = ((1 << bits - 1) - 1 - place - iota(wide.type.lanes)).to(uint(2 * bits))
            return [(wide & (1 << bits - 1) - 1) << bits | earliness << 1 | wide >> bits - 1]
        # A GPU's registers are no narrower than 32 bits.
        signed = (
            (stored.to(U32) << 32 - bits).view(I32)
            if stored.type.lanes == 1
            else stored.view(Type("int", bits))
        )
        if self.statistic is Statistic.PEAK:
            return [signed & _largest(signed)]
        return [key := _ordered(signed), ~key]

    def group(self, code: Builder, maths: Maths, maxima: Sequence[Expr]) -> Group:
        bits = self.dtype.bits

        def number(key: Expr) -> Expr:
            return code.let(maths.number((key >> key.type.bits - bits).to(uint(bits)), self.dtype))

        if self.statistic is Statistic.RANGE:
            low, high = number(_ordered(~maxima[1])), number(_ordered(maxima[0]))
            peak = maximum(*(maths.magnitude(each).view(I32) for each in (low, high))).view(F32)
            return Group(maths, peak, low, high, peak)
        [key] = maxima
        peak = number(key if self.statistic is Statistic.PEAK else key | key << 2 * bits - 1)
        return Group(maths, peak, peak, peak, peak)


def _largest(signed: Expr) -> int:
    return (1 << signed.type.bits - 1) - 1


def _ordered(signed: Expr) -> Expr:
    """From a float's bits to an integer that compares as the float does, and back."""
    return signed ^ (signed >> signed.type.bits - 1 & _largest(signed))


def refuse_unless(code: Builder, is_sound: Expr) -> None:
    with code.when(any_lane(~is_sound)):
        code.store(code.memory(ALARM, "output"), 0, const(1, U8))


def refuse_below(code: Builder, peak: Expr, least: float) -> None:
    """All zeros need no scale."""
    if least:
        refuse_unless(code, peak.equals(0.0) | (peak >= least))


class Peaks(NamedTuple):
    """The largest magnitude of each group, as a float32. A second pass over those finds a whole tensor's."""

    src: Slot
    is_checked: bool
    """One that is not finite sets the alarm."""
    least: float = 0
    """So does one below this."""

    def schedule(self, extents: Extents, target: Target, *, starts_on_line: bool) -> Schedule:
        # The pass that follows starts with the same weights.
        return block_schedule(self, extents, target, 1, extents.group, is_backwards=True)

    def write_block(self, block: WeightBlock) -> None:
        code, maths, measure = (
            block.code,
            Maths(block.machine.native),
            Measure(Statistic.PEAK, self.src.dtype),
        )
        peak = measure.group(code, maths, block.largest(measure.keys, is_read_again=False)).peak
        with code.when(block.is_leader):
            code.store(code.memory(DST, "output"), block.number.to(I64) * 4, peak.view(U32))
            if self.is_checked:
                refuse_unless(code, maths.is_finite(peak))
            refuse_below(code, peak, self.least)
