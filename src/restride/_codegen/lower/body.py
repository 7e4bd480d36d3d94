"""The body that every schedule shares: from the source's stored bits to the destination's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping

from restride._base.dtypes import FLOAT16
from restride._codegen.ir import F32, U8, Builder, Expr, any_lane, const, select, uint, vector
from restride._codegen.lower.casts import decode, encode, stored_bits, swap_bytes, to_float
from restride._codegen.lower.quantise import divide, scaled, to_code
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

Position = Mapping[str, Expr]
"""The value of each track at one element, or at each lane of a vector of them."""

_STEPS: dict[str, Callable[[Expr, Expr], Expr]] = {
    SRC_ZERO_POINT: operator.sub,
    SRC_SCALE: operator.mul,
    MEAN: operator.sub,
    INVERSE_STD: operator.mul,
    STD: lambda number, std: number * (const(1, F32) / std),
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
    ) -> None:
        """`side_by_side` names the operands of which a vector's lanes take so many neighbouring values.

        `shared` names those that are the same for all elements of a GPU thread's word.
        """
        self.code, self.rule, self.native = code, rule, native
        self.src_type, self.dst_type = uint(8 * rule.src.size), uint(8 * rule.dst.size)
        self._side_by_side, self._vector_bytes, self._shared = side_by_side, vector_bytes, shared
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
        stored = (
            self._read(operand, position)
            if operand.inline
            else stored_bits(self._number(FILL, position), rule.dst)
        )
        if stored.type.bits < self.dst_type.bits:
            # Several elements move as one.
            stored = stored.to(self.dst_type) * ((1 << rule.dst.bits) // ((1 << stored.type.bits) - 1))
        return swap_bytes(stored) if rule.swap_dst else stored

    def _convert(self, number: Expr, operand: Callable[[str], Expr], valid: Expr | None) -> Expr:
        def real(name: str) -> Expr:
            return to_float(operand(name), F32)

        rule = self.rule
        if rule.computes:
            number = to_float(number, F32)
        for name, step in _STEPS.items():
            if rule.has(name):
                number = step(number, real(name))
        if rule.accepts:
            self._check(to_float(number, F32), *rule.accepts, valid)
        if rule.has(DST_ZERO_POINT):
            is_half = DST_SCALE in self._shared and rule.operand(DST_SCALE).dtype == FLOAT16
            steps = scaled(number, real(DST_SCALE), rule.quantiser, self.native, is_shared_half=is_half)
            code = to_code(steps, operand(DST_ZERO_POINT), rule, self.native, self._vector_bytes)
            return stored_bits(code, rule.dst)
        if rule.has(DST_SCALE):
            number = divide(number, real(DST_SCALE), self.native)
        return encode(number, rule.dst, self.native, toward_zero=rule.toward_zero, saturate=rule.saturate)

    def _check(self, number: Expr, lowest: int, highest: int, valid: Expr | None) -> None:
        is_outside = (number < lowest) | (number > highest)
        with self.code.when(any_lane(is_outside if valid is None else is_outside & valid)):
            self.code.store(self.code.memory(ALARM, "output"), 0, const(1, U8))

    def _number(self, name: str, position: Position) -> Expr:
        """Elements at the same offset of an operand share one expression for its value."""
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
