"""The body that every schedule shares: from the source's stored bits to the destination's."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from restride._codegen.ir import F32, Builder, Expr, const, select, uint, vector
from restride._codegen.lower.casts import decode, encode, stored_bits, swap_bytes, to_float
from restride._codegen.lower.quantise import divide, quantise
from restride._codegen.target import Native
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


class Body:
    def __init__(
        self, code: Builder, rule: Rule, native: Native, side_by_side: Mapping[str, int] = {}
    ) -> None:
        """`side_by_side` names the operands of which a vector's lanes take so many neighbouring values."""
        self.code, self.rule, self.native = code, rule, native
        self.src_type, self.dst_type = uint(8 * rule.src.size), uint(8 * rule.dst.size)
        self._side_by_side = side_by_side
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
                decode(stored, rule.src, self.native), lambda name: self._number(name, position)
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

    def _convert(self, number: Expr, operand: Callable[[str], Expr]) -> Expr:
        def real(name: str) -> Expr:
            return to_float(operand(name), F32)

        rule = self.rule
        if rule.computes:
            number = to_float(number, F32)
        if rule.has(SRC_ZERO_POINT):
            number = number - real(SRC_ZERO_POINT)
        if rule.has(SRC_SCALE):
            number = number * real(SRC_SCALE)
        if rule.has(MEAN):
            number = number - real(MEAN)
        if rule.has(INVERSE_STD):
            number = number * real(INVERSE_STD)
        if rule.has(STD):
            number = number * (const(1, F32) / real(STD))
        if rule.has(OUTPUT_STD):
            number = number * real(OUTPUT_STD)
        if rule.has(OUTPUT_MEAN):
            number = number + real(OUTPUT_MEAN)
        if rule.has(DST_ZERO_POINT):
            return stored_bits(
                quantise(number, real(DST_SCALE), operand(DST_ZERO_POINT), rule, self.native), rule.dst
            )
        if rule.has(DST_SCALE):
            number = divide(number, real(DST_SCALE), self.native)
        return encode(number, rule.dst, self.native, toward_zero=rule.toward_zero, saturate=rule.saturate)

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
            return self.code.field(operand.name, stored)
        offset = position[operand.name]

        def one(offset: Expr) -> Expr:
            if operand.inline:
                return self.code.field_item(operand.name, stored, operand.inline, offset)
            lanes = self._side_by_side.get(operand.name, 1)
            return self.code.memory(operand.name, "input").load(offset, stored.times(lanes))

        return vector([one(offset.lane(lane)) for lane in range(offset.type.lanes)])
