"""Typed expressions, built with Python's operators.

An expression is a node of a graph, and is computed once, where it is first needed. Integers wrap. Floats
follow IEEE 754 with no contraction. A Python number or a scalar next to a vector applies to every lane.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from restride._base.arithmetic import ceil_div
from restride._codegen.ir.operations import COMPARISONS, Op


class Type(NamedTuple):
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    lanes: int = 1

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + (f"x{self.lanes}" if self.lanes > 1 else "")


def uint(bits: int) -> Type:
    return Type("uint", bits)


BOOL = Type("bool", 1)
U8, U16, U32, U64 = (uint(bits) for bits in (8, 16, 32, 64))
I32, I64 = Type("int", 32), Type("int", 64)
F32, F64 = Type("float", 32), Type("float", 64)

Space = Literal["input", "output", "input_image", "output_image", "shared", "address"]

_IDENTITIES = {
    **dict.fromkeys((Op.ADD, Op.SUBTRACT, Op.OR, Op.XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT), 0),
    **dict.fromkeys((Op.MULTIPLY, Op.DIVIDE), 1),
}
_FOLDS = {Op.ADD: operator.add, Op.SUBTRACT: operator.sub, Op.MULTIPLY: operator.mul}


@dataclass(frozen=True, eq=False)
class Expr:
    op: Op
    type: Type
    args: tuple[Expr, ...] = ()
    detail: Any = None
    """A constant's value, a name, a shuffle's order, or a load's memory."""

    def __add__(self, other: Expr | float) -> Expr:
        return binary(Op.ADD, self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return binary(Op.SUBTRACT, self, other)

    def __rsub__(self, other: float) -> Expr:
        return binary(Op.SUBTRACT, const(other, self.type), self)

    def __mul__(self, other: Expr | float) -> Expr:
        return binary(Op.MULTIPLY, self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return binary(Op.DIVIDE, self, other)

    def __floordiv__(self, other: Expr | int) -> Expr:
        """The quotient of integers that are not negative."""
        return binary(Op.DIVIDE, self, other)

    def __and__(self, other: Expr | int) -> Expr:
        return binary(Op.AND, self, other)

    def __or__(self, other: Expr | int) -> Expr:
        return binary(Op.OR, self, other)

    def __xor__(self, other: Expr | int) -> Expr:
        return binary(Op.XOR, self, other)

    def __invert__(self) -> Expr:
        return self ^ (1 if self.type.kind == "bool" else -1)

    def __lshift__(self, other: Expr | int) -> Expr:
        return binary(Op.SHIFT_LEFT, self, other)

    def __rshift__(self, other: Expr | int) -> Expr:
        return binary(Op.SHIFT_RIGHT, self, other)

    def __lt__(self, other: Expr | float) -> Expr:
        return binary(Op.LESS, self, other)

    def __le__(self, other: Expr | float) -> Expr:
        return binary(Op.AT_MOST, self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return binary(Op.LESS, *reversed(_unify(self, other)))

    def __ge__(self, other: Expr | float) -> Expr:
        return binary(Op.AT_MOST, *reversed(_unify(self, other)))

    def equals(self, other: Expr | float) -> Expr:
        return binary(Op.EQUAL, self, other)

    def differs(self, other: Expr | float) -> Expr:
        """Also true if either is NaN."""
        return binary(Op.DIFFERENT, self, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value while its kernel is being built; use select or a branch")

    def to(self, scalar: Type) -> Expr:
        """Each lane converted as C would. A float must be within the range of an integer type."""
        wanted = scalar.times(self.type.lanes)
        if self.op == Op.CONST and "float" not in (wanted.kind, self.type.kind):
            return const(self.detail, wanted)
        return self if wanted == self.type else Expr(Op.CONVERT, wanted, (self,))

    def view(self, scalar: Type) -> Expr:
        """The same bits as lanes of another type."""
        wanted = scalar.times(self.type.bits * self.type.lanes // scalar.bits)
        return self if wanted == self.type else Expr(Op.VIEW, wanted, (self,))

    def lane(self, index: Expr | int) -> Expr:
        """Only a CPU takes an index that is not known until the kernel runs."""
        if isinstance(index, Expr):
            return Expr(Op.LANE, self.type.times(1), (self, index))
        if self.op == Op.VECTOR:
            return self.args[index]
        return self if self.type.lanes == 1 else Expr(Op.LANE, self.type.times(1), (self,), index)

    def spread(self, lanes: int) -> Expr:
        """A scalar in every lane."""
        if self.type.lanes == lanes:
            return self
        if self.op == Op.CONST:
            return const(self.detail, self.type.times(lanes))
        return Expr(Op.SPREAD, self.type.times(lanes), (self,))


@dataclass(frozen=True, eq=False)
class Memory:
    """Bytes that a kernel can address: a parameter, scratch of its work-group, or on a CPU any address."""

    name: str
    space: Space
    address: Expr | None = None
    count: int = 0
    """If not 0, the parameter is a list of so many memories, and `index` picks one."""
    index: Expr | None = None

    def __getitem__(self, index: Expr) -> Memory:
        return Memory(self.name, self.space, count=self.count, index=index)

    @classmethod
    def at(cls, address: Expr) -> Memory:
        return cls("", "address", address=address)

    def load(self, offset: Expr | int, type_: Type) -> Expr:
        """The value at a byte offset. On a GPU it must be aligned to its size."""
        return Expr(Op.LOAD, type_, (offset if isinstance(offset, Expr) else const(offset, I64),), self)


def const(value: float, type_: Type) -> Expr:
    if type_.kind == "float":
        return Expr(Op.CONST, type_, detail=float(value))
    lowest = -(1 << type_.bits - 1) if type_.kind == "int" else 0
    return Expr(Op.CONST, type_, detail=(int(value) - lowest) % (1 << type_.bits) + lowest)


def select(condition: Expr, if_true: Expr | float, if_false: Expr | float) -> Expr:
    if_true, if_false = _unify(if_true, if_false)
    if condition.op == Op.CONST:
        return if_true if condition.detail else if_false
    lanes = max(condition.type.lanes, if_true.type.lanes)
    return Expr(
        Op.SELECT, if_true.type.times(lanes), (condition, if_true.spread(lanes), if_false.spread(lanes))
    )


def minimum(value: Expr, limit: Expr | float) -> Expr:
    """The smaller of the two; the limit if the value is NaN."""
    value, limit = _unify(value, limit)
    return select(value < limit, value, limit)


def maximum(value: Expr, limit: Expr | float) -> Expr:
    """The larger of the two; the limit if the value is NaN."""
    value, limit = _unify(value, limit)
    return select(value > limit, value, limit)


def any_lane(condition: Expr) -> Expr:
    return condition if condition.type.lanes == 1 else condition.view(uint(condition.type.lanes)).differs(0)


def all_of(conditions: Iterable[Expr]) -> Expr:
    listed = list(conditions)
    return functools.reduce(operator.and_, listed) if listed else const(1, BOOL)


def vector(parts: Sequence[Expr]) -> Expr:
    """Scalars, or a power-of-two number of vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].type.lanes == 1:
        return Expr(Op.VECTOR, parts[0].type.times(len(parts)), tuple(parts))
    first, second = vector(parts[: len(parts) // 2]), vector(parts[len(parts) // 2 :])
    return shuffle(first, second, range(2 * first.type.lanes))


def iota(lanes: int) -> Expr:
    """Each lane's own number."""
    return vector([const(lane, I32) for lane in range(lanes)])


def shuffle(first: Expr, second: Expr, order: Iterable[int | None]) -> Expr:
    """Lanes picked from two vectors laid end to end. None picks a lane that nobody will look at."""
    picks = tuple(order)
    if picks == tuple(range(first.type.lanes)):
        return first
    if len(picks) == 1 and picks[0] is not None:
        return (first, second)[picks[0] // first.type.lanes].lane(picks[0] % first.type.lanes)
    return Expr(Op.SHUFFLE, first.type.times(len(picks)), (first, second), picks)


def intrinsic(op: Op, type_: Type, *args: Expr) -> Expr:
    return Expr(op, type_, args)


def address_of(memory: Memory) -> Expr:
    """On a CPU."""
    return Expr(Op.ADDRESS, I64, detail=memory)


def parameter(name: str) -> Expr:
    """One of a CPU function's six integers, or the offset that comes with an OpenCL image."""
    return Expr(Op.PARAMETER, I64, detail=name)


def instructions(value: Expr, register_bytes: int) -> int:
    """Roughly how many it takes to compute a value: one for each register that each vector on the way fills."""
    seen, waiting = set(), [value]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.args
    vectors = (node for node in seen if node.type.lanes > 1 and node.op not in (Op.CONST, Op.VIEW, Op.SPREAD))
    return sum(
        len(node.args) if node.op == Op.VECTOR else ceil_div(node.type.size, register_bytes)
        for node in vectors
    )


def _unify(left: Expr | float, right: Expr | float) -> tuple[Expr, Expr]:
    if not isinstance(left, Expr):
        assert isinstance(right, Expr), "one side must bring a type"
        left = const(left, right.type)
    if not isinstance(right, Expr):
        right = const(right, left.type)
    assert left.type.times(1) == right.type.times(1), f"{left.type} meets {right.type}"
    lanes = max(left.type.lanes, right.type.lanes)
    return left.spread(lanes), right.spread(lanes)


def binary(op: Op, left: Expr, other: Expr | float) -> Expr:
    left, right = _unify(left, other)
    if op in COMPARISONS:
        return Expr(op, BOOL.times(left.type.lanes), (left, right))
    if left.type.kind != "float":
        if left.op == right.op == Op.CONST and op in _FOLDS:
            return const(_FOLDS[op](left.detail, right.detail), left.type)
        if right.op == Op.CONST and right.detail == _IDENTITIES.get(op):
            return left
        if left.op == Op.CONST and left.detail == 0 and op in (Op.ADD, Op.OR):
            return right
    return Expr(op, left.type, (left, right))
