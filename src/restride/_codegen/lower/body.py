"""The body that every schedule shares: from the source's stored bits to the destination's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping

from restride._base.dtypes import DTYPES, FLOAT16
from restride._codegen.ir import F32, F64, U8, Builder, Expr, any_lane, const, select, uint, vector
from restride._codegen.lower.casts import (
    clamped,
    decode,
    encode,
    stored_bits,
    swap_bytes,
    to_float,
    to_integer,
)
from restride._codegen.lower.indexing import Position, within_bounds
from restride._codegen.lower.quantise import divide, inverse_of, scaled, to_code, with_half_added
from restride._codegen.target import Native
from restride._describe.job import ALARM
from restride._describe.rule import (
    DST_SCALE,
    DST_ZERO_POINT,
    FILL,
    INVERSE_STD,
    MEAN,
    OUTPUT_MEAN,
    OUTPUT_STD,
    SRC_SCALE,
    SRC_ZERO_POINT,
    STD,
    Operand,
    Rule,
)

_STEPS: dict[str, Callable[[Expr, Expr], Expr]] = {
    SRC_ZERO_POINT: operator.sub,
    SRC_SCALE: operator.mul,
    MEAN: operator.sub,
    INVERSE_STD: operator.mul,
    STD: lambda number, std: number * (const(1, std.type) / std),
    OUTPUT_STD: operator.mul,
    OUTPUT_MEAN: operator.add,
}
"""What each operand does to a value, in order."""


class Body:
    def __init__(
        self,
        code: Builder,
        rule: Rule,
        native: Native,
        side_by_side: Mapping[str, int] = {},
        vector_bytes: int = 0,
        shared: Collection[str] = (),
        known: Mapping[str, Expr] = {},
    ) -> None:
        """`side_by_side` names the operands of which a vector's lanes take so many neighbouring values.

        `shared` names those that are the same for all elements of a GPU thread's word.
        `known` has the numbers of those that the kernel has worked out itself.
        """
        self.code, self.rule, self.native = code, rule, native
        self.src_type, self.dst_type = uint(8 * rule.src.size), uint(8 * rule.dst.size)
        self._side_by_side, self._vector_bytes, self._shared = side_by_side, vector_bytes, shared
        self._known = known
        self._numbers: dict[tuple[str, Expr | None], Expr] = {}

    def __call__(self, stored: Expr, position: Position, valid: Expr | None) -> Expr:
        """Where `valid` is false the result is the fill, and `stored` may hold anything."""
        rule = self.rule
        if rule.swap_src:
            stored = swap_bytes(stored)
        if rule.src.bits < 8 and rule.src_packing.per_byte == 1:
            stored = stored_bits(stored, rule.src)
        if not rule.keeps_values:
            stored = self._convert(
                decode(stored, rule.src, self.native), lambda name: self._number(name, position), valid
            )
        if rule.swap_dst:
            stored = swap_bytes(stored)
        return stored if valid is None else select(valid, stored, self.fill(position))

    def fill(self, position: Position) -> Expr:
        rule, operand = self.rule, self.rule.operand(FILL)
        if operand.inline:
            stored = self._read(operand, position)
        elif rule.fill_bounds:
            has_block = within_bounds(self.code, position, rule.fill_bounds)
            zero_point = self._number(FILL, {FILL: select(has_block, position[FILL], 0)})
            stored = select(has_block, stored_bits(zero_point, rule.dst), 0)
        else:
            stored = stored_bits(self._number(FILL, position), rule.dst)
        if stored.type.bits < self.dst_type.bits:
            # Several elements move as one.
            stored = stored.to(self.dst_type) * ((1 << rule.dst.bits) // ((1 << stored.type.bits) - 1))
        return swap_bytes(stored) if rule.swap_dst else stored

    def _convert(self, number: Expr, operand: Callable[[str], Expr], valid: Expr | None) -> Expr:
        rule = self.rule
        working = F64 if rule.is_wide else F32
        names = list(filter(rule.has, _STEPS))
        if rule.is_wide and rule.src.is_integer and rule.src.bits == 64 and {SRC_ZERO_POINT, MEAN} & {*names}:
            number = _difference(number, operand(names.pop(0)))
        elif rule.computes:
            number = to_float(number, working)
        for name in names:
            number = _STEPS[name](number, to_float(operand(name), working))
        if rule.accepts:
            self._check(to_float(number, F32), *rule.accepts, valid)
        if rule.has(DST_SCALE):
            number = self._in_steps(number, operand(DST_SCALE))
        if rule.has(DST_ZERO_POINT):
            if rule.coding.half_away:
                number = with_half_added(number)
            if rule.is_wide and rule.dst.bits <= 16:
                # Short codes are made from float32, which holds every whole number that they could.
                number = to_integer(number, DTYPES["int32"], toward_zero=rule.truncates_codes).to(F32)
            code = to_code(number, operand(DST_ZERO_POINT), rule, self.native, self._vector_bytes)
            return stored_bits(code, rule.dst)
        if rule.coding.limits:
            number = clamped(number, *rule.coding.limits)
        return encode(number, rule.dst, self.native, toward_zero=rule.toward_zero, saturate=rule.saturate)

    def _in_steps(self, number: Expr, scale: Expr) -> Expr:
        rule = self.rule
        if rule.is_wide:
            # Every device that has float64 divides it exactly.
            return number / to_float(scale, F64)
        if rule.coding.half_away:
            return number * (scale if rule.has_inverse_scale else inverse_of(scale, self.native))
        if not rule.has(DST_ZERO_POINT):
            return divide(number, to_float(scale, F32), self.native)
        is_half = DST_SCALE in self._shared and rule.operand(DST_SCALE).dtype == FLOAT16
        return scaled(number, to_float(scale, F32), self.native, is_shared_half=is_half)

    def _check(self, number: Expr, lowest: int, highest: int, valid: Expr | None) -> None:
        is_outside = (number < lowest) | (number > highest)
        with self.code.when(any_lane(is_outside if valid is None else is_outside & valid)):
            self.code.store(self.code.memory(ALARM, "output"), 0, const(1, U8))

    def _number(self, name: str, position: Position) -> Expr:
        """Elements at the same offset of an operand share one expression for its value."""
        if name in self._known:
            return self._known[name]
        key, operand = (name, position.get(name)), self.rule.operand(name)
        if key not in self._numbers:
            stored = stored_bits(self._read(operand, position), operand.dtype)
            self._numbers[key] = decode(stored, operand.dtype, self.native)
        return self._numbers[key]

    def _read(self, operand: Operand, position: Position) -> Expr:
        stored = uint(8 * operand.dtype.size)
        if operand.inline == 1:
            return self.code.raw_value(operand.name, stored)
        offset = position[operand.name]

        def one(offset: Expr) -> Expr:
            if operand.inline:
                return self.code.raw_value(operand.name, stored, operand.inline, offset)
            lanes = self._side_by_side.get(operand.name, 1)
            return self.code.memory(operand.name, "input").load(offset, stored.times(lanes))

        return vector([one(offset.lane(lane)) for lane in range(offset.type.lanes)])


def _difference(integer: Expr, other: Expr) -> Expr:
    """In float64, and exact where the two are close, although float64 holds only 53 of an integer's 64 bits."""
    (high, low), (other_high, other_low) = _high_and_low(integer), _high_and_low(other)
    return (high - other_high) + (low - other_low)


def _high_and_low(number: Expr) -> tuple[Expr, Expr]:
    """Two float64 whose sum is exactly the number. The second is 0 if the first can hold it all."""
    nearest = to_float(number, F64)
    if number.type.kind == "float" or number.type.bits < 64:
        return nearest, const(0, F64)
    low = select((nearest >= 2.0**53) | (nearest <= -(2.0**53)), number & 0x7FF, 0)
    return (number - low).to(F64), low.to(F64)
