"""From one kernel to another, expression by expression."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from restride._codegen.ir.expressions import BOOL, I64, Expr, Memory, Type, binary, const, select
from restride._codegen.ir.operations import OPERATORS, Op
from restride._codegen.ir.statements import Assign, Declare, Effect, For, If, Kernel, Let, Statement, Store

_TESTS: Mapping[Op, Callable[[int, int], bool]] = {
    Op.LESS: operator.lt, Op.AT_MOST: operator.le, Op.EQUAL: operator.eq, Op.DIFFERENT: operator.ne,
}  # fmt: skip
_FOLDS: Mapping[Op, Callable[[int, int], int]] = {
    Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor, Op.SHIFT_LEFT: operator.lshift,
}  # fmt: skip


def expressions_in(statements: Sequence[Statement]) -> Iterator[Expr]:
    """Every use of an expression. What it is made from counts only at the first."""
    seen: set[Expr] = set()

    def within(item: object) -> Iterator[Expr]:
        if isinstance(item, (list, tuple)):
            for each in item:
                yield from within(each)
        elif isinstance(item, Expr):
            yield item
            if item not in seen:
                seen.add(item)
                yield from within(item.args)

    return within(statements)


class MemoryAdapter(Protocol):
    """Stands between a kernel and a memory that does not lie as the kernel thinks."""

    def offset(self, offset: Expr) -> Expr: ...

    def load(self, memory: Memory, offset: Expr, type_: Type) -> Expr: ...

    def store(self, memory: Memory, offset: Expr, value: Expr) -> Store: ...


def specialised(
    kernel: Kernel, known: Mapping[str, float | bytes], views: Mapping[str, MemoryAdapter] = {}
) -> Kernel:
    """With constants for some fields, and all that follows from those. Addresses become offsets into memories."""
    return replace(kernel, body=_Specialiser(known, views).statements(kernel.body))


def streaming(kernel: Kernel) -> Kernel:
    """With all its stores marked so."""

    def marked(statement: Statement) -> Statement:
        match statement:
            case Store():
                return statement._replace(streaming=True)
            case For():
                return statement._replace(body=list(map(marked, statement.body)))
            case If(condition, body, otherwise):
                return If(condition, list(map(marked, body)), list(map(marked, otherwise)))
        return statement

    return replace(kernel, body=list(map(marked, kernel.body)))


class _Specialiser:
    def __init__(self, known: Mapping[str, float | bytes], views: Mapping[str, MemoryAdapter]) -> None:
        self._known, self._views, self._done = known, views, dict[Expr, Expr]()
        self._shared: dict[object, Expr] = {}

    def statements(self, statements: Sequence[Statement]) -> list[Statement]:
        return [new for each in statements for new in self._statement(each)]

    def _statement(self, statement: Statement) -> list[Statement]:
        new = self._expression
        match statement:
            case Let(value) | Declare(_, value) | Assign(_, value):
                return [statement._replace(value=new(value))]
            case Store(memory, offset, value, streams):
                memory, offset = self._place(memory, offset)
                view, value = self._views.get(memory.name), new(value)
                return [view.store(memory, offset, value) if view else Store(memory, offset, value, streams)]
            case Effect(Op.PREFETCH, (address,)):
                memory, offset = self._place(Memory.at(address), const(0, I64))
                offset = self._views[memory.name].offset(offset) if memory.name in self._views else offset
                return [Effect(Op.PREFETCH, (Expr(Op.ADDRESS, I64, detail=memory), offset))]
            case Effect(_, ()):
                return [statement]
            case For(counter, start, stop, step, body):
                start, stop, step = new(start), new(stop), new(step)
                if start.op == stop.op == step.op == Op.CONST and stop.detail <= start.detail + step.detail:
                    self._done[counter] = start
                    return self.statements(body) if start.detail < stop.detail else []
                return [For(counter, start, stop, step, self.statements(body))]
            case If(condition, body, otherwise):
                if (condition := new(condition)).op == Op.CONST:
                    return self.statements(body if condition.detail else otherwise)
                return [If(condition, self.statements(body), self.statements(otherwise))]
        raise AssertionError(f"cannot specialise {statement}")

    def _place(self, memory: Memory, offset: Expr) -> tuple[Memory, Expr]:
        if memory.address is None:
            return memory, self._expression(offset)
        (base,) = filter(_is_base, _terms(memory.address))
        named = base.detail if base.op == Op.ADDRESS else Memory(base.detail, "address")
        return named, self._expression(memory.address + offset)

    def _expression(self, expr: Expr) -> Expr:
        if expr not in self._done:
            new = self._rewritten(expr)
            # What reads no memory and no variable is the same wherever it is written.
            is_pure = new.op not in (Op.LOAD, Op.VARIABLE, Op.COUNTER)
            key = (new.op, new.type, repr(new.detail), *map(id, new.args)) if is_pure else new
            self._done[expr] = self._shared.setdefault(key, new)
        return self._done[expr]

    def _rewritten(self, expr: Expr) -> Expr:
        if _is_base(expr):
            return const(0, I64)
        if expr.op == Op.LOAD:
            memory, offset = self._place(expr.detail, expr.args[0])
            view = self._views.get(memory.name)
            return view.load(memory, offset, expr.type) if view else memory.load(offset, expr.type)
        args = tuple(map(self._expression, expr.args))
        match expr.op:
            case Op.FIELD if expr.detail.name in self._known:
                return self._field(expr, *args)
            case Op.SELECT if args[1] is args[2]:
                return args[1]
            case Op.SELECT:
                return select(*args)
            case Op.SPREAD:
                return args[0].spread(expr.type.lanes)
            case Op.CONVERT:
                return args[0].to(expr.type)
            case Op.VIEW if args[0].op == Op.CONST and args[0].type.bits == expr.type.bits:
                return _viewed(args[0], expr.type)
        if expr.op in OPERATORS:
            return _folded(expr.op, *args)
        return replace(expr, args=args) if args else expr

    def _field(self, expr: Expr, offset: Expr | None = None) -> Expr:
        value = self._known[expr.detail.name]
        if not isinstance(value, bytes):
            return const(value, expr.type)
        if any(value) and offset is not None and offset.op != Op.CONST:
            return Memory(expr.detail.name, "input").load(offset, expr.type)
        start = offset.detail if offset is not None and offset.op == Op.CONST else 0
        return const(int.from_bytes(value[start : start + expr.type.size], "little"), expr.type)


def _is_base(expr: Expr) -> bool:
    return expr.op == Op.ADDRESS or (expr.op == Op.PARAMETER and expr.detail in ("src", "dst"))


def _terms(total: Expr) -> list[Expr]:
    return [term for each in total.args for term in _terms(each)] if total.op == Op.ADD else [total]


def _viewed(constant: Expr, wanted: Type) -> Expr:
    if "float" not in (constant.type.kind, wanted.kind):
        return const(constant.detail, wanted)
    if constant.type.kind == "uint":
        (number,) = struct.unpack(
            {32: "<f", 64: "<d"}[wanted.bits], constant.detail.to_bytes(wanted.bits // 8, "little")
        )
        if math.isfinite(number):
            return const(number, wanted)
    return constant.view(wanted)


def _folded(op: Op, left: Expr, right: Expr) -> Expr:
    if left.type.kind == "float":
        return binary(op, left, right)
    first, second = (each.detail if each.op == Op.CONST else None for each in (left, right))
    if op in _TESTS:
        if left is right or (first is not None and second is not None):
            return const(_TESTS[op](first or 0, second or 0), BOOL.times(left.type.lanes))
        if op == Op.LESS and left.type.kind == "uint" and second == 0:
            return const(0, BOOL.times(left.type.lanes))
    elif op in _FOLDS and first is not None and second is not None:
        return const(_FOLDS[op](first, second), left.type)
    elif (op in (Op.MULTIPLY, Op.AND) and 0 in (first, second)) or (op == Op.SUBTRACT and left is right):
        return const(0, left.type)
    elif op == Op.MULTIPLY or (op == Op.AND and left.type.kind == "bool"):
        return right if first == 1 else left if second == 1 else binary(op, left, right)
    return binary(op, left, right)
