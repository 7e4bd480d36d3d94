"""The body that every schedule shares: from the source's stored bits to the destination's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from restride._ir import F32, Builder, Expr, Type, const, select, uint, vector
from restride._lower.casts import Native, decode, encode, swap_bytes, to_float
from restride._rule import FILL, INVERSE_STD, MEAN, STD, Operand, Rule

Position = Mapping[str, Expr]
"""The value of each track at one element, or at each lane of a vector of them."""


@dataclass(frozen=True)
class Body:
    code: Builder
    rule: Rule
    native: Native

    @property
    def src_type(self) -> Type:
        return uint(self.rule.src.bits)

    @property
    def dst_type(self) -> Type:
        return uint(self.rule.dst.bits)

    def __call__(self, stored: Expr, position: Position, valid: Expr | None) -> Expr:
        """Where `valid` is false the result is the fill, and `stored` may hold anything."""
        rule = self.rule
        if rule.swap_src:
            stored = swap_bytes(stored)
        if not rule.keeps_values:
            number = self._compute(decode(stored, rule.src, self.native), position)
            stored = encode(
                number, rule.dst, self.native, toward_zero=rule.toward_zero, saturate=rule.saturate
            )
        if rule.swap_dst:
            stored = swap_bytes(stored)
        return stored if valid is None else select(valid, stored, self.fill(position))

    def fill(self, position: Position) -> Expr:
        stored = self._read(self._operand(FILL), position)
        return swap_bytes(stored) if self.rule.swap_dst else stored

    def _compute(self, number: Expr, position: Position) -> Expr:
        def operand(name: str) -> Expr:
            stored = self._read(self._operand(name), position)
            return to_float(decode(stored, self._operand(name).dtype, self.native), F32)

        rule = self.rule
        if rule.normalises:
            number = to_float(number, F32)
        if rule.has(MEAN):
            number = number - operand(MEAN)
        if rule.has(INVERSE_STD):
            number = number * operand(INVERSE_STD)
        if rule.has(STD):
            number = number * (const(1, F32) / operand(STD))
        return number

    def _operand(self, name: str) -> Operand:
        return next(operand for operand in self.rule.operands if operand.name == name)

    def _read(self, operand: Operand, position: Position) -> Expr:
        stored = uint(operand.dtype.bits)
        if operand.inline == 1:
            return self.code.field(operand.name, stored)
        offset = position[operand.name]

        def one(offset: Expr) -> Expr:
            if operand.inline:
                return self.code.field_item(operand.name, stored, operand.inline, offset)
            return self.code.memory(operand.name, "input").load(offset, stored)

        return vector([one(offset.lane(lane)) for lane in range(offset.type.lanes)])
