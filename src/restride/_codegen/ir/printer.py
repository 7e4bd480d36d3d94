"""A kernel as text for people, the same whichever device it is meant for.

kernel gather(src, dst; words: int32, ...)
  for v0 in range(int32(first), int32(last), 1):
    v1 = origin_src + (v0 * loop0_src)
    dst[v0 * 4] = src[v1, uint32]
"""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence

from restride._codegen.ir import statements as st
from restride._codegen.ir.expressions import Expr, Memory
from restride._codegen.ir.operations import OPERATORS, Op


def print_kernel(kernel: st.Kernel) -> str:
    memories = ", ".join(memory.name + f"[{memory.count}]" * bool(memory.count) for memory in kernel.memories)
    fields = ", ".join(
        f"{field.name}: {field.type}" + f"[{field.length}]" * (field.length > 1)
        for field in (*kernel.arguments.fields, *kernel.values.fields)
    )
    return "\n".join([f"kernel {kernel.name}({memories}; {fields})", *_Printer(kernel).lines])


class _Printer:
    """An expression gets a name if it is used twice, or if a statement fixes where it is computed."""

    def __init__(self, kernel: st.Kernel) -> None:
        self.lines: list[str] = []
        self._uses: Counter[Expr] = Counter()
        self._names: ChainMap[Expr | st.Variable, str] = ChainMap()
        self._numbers = itertools.count()
        waiting = list(_roots(kernel.body))
        while waiting:
            self._uses[expr := waiting.pop()] += 1
            waiting += expr.args if self._uses[expr] == 1 else ()
        self._block(kernel.body)

    def _emit(self, line: str) -> None:
        self.lines.append("  " * (len(self._names.maps) - 1) + line)

    def _name(self, key: Expr | st.Variable) -> str:
        return self._names.get(key) or self._names.setdefault(key, f"v{next(self._numbers)}")

    def _block(self, statements: Sequence[st.Statement]) -> None:
        self._names = self._names.new_child()
        for statement in statements:
            self._statement(statement)
        self._names = self._names.parents

    def _statement(self, statement: st.Statement) -> None:
        match statement:
            case st.Let(value):
                self._value(value, is_named=True)
            case st.Declare(variable, value) | st.Assign(variable, value):
                self._emit(f"{self._name(variable)} := {self._value(value)}")
            case st.Store(memory, offset, value, streaming):
                place = f"{self._memory(memory)}[{self._value(offset)}]"
                self._emit(f"{place} = {self._value(value)}" + ", streaming" * streaming)
            case st.Effect(op, args):
                self._emit(f"{op}({self._list(args)})")
            case st.For(counter, start, stop, step, body):
                self._emit(f"for {self._name(counter)} in range({self._list([start, stop, step])}):")
                self._block(body)
            case st.While(again, body):
                self._emit(f"repeat while {self._name(again)}:")
                self._block(body)
            case st.If(condition, body, otherwise):
                self._emit(f"if {self._value(condition)}:")
                self._block(body)
                if otherwise:
                    self._emit("else:")
                    self._block(otherwise)

    def _list(self, args: Sequence[Expr]) -> str:
        return ", ".join(map(self._value, args))

    def _memory(self, memory: Memory) -> str:
        if memory.address is not None:
            return f"at({self._value(memory.address)})"
        return memory.name if memory.index is None else f"{memory.name}[{self._value(memory.index)}]"

    def _value(self, expr: Expr, *, is_named: bool = False) -> str:
        if expr in self._names:
            return self._names[expr]
        text = self._spell(expr)
        if not (is_named or (expr.args and self._uses[expr] > 1)):
            return text
        self._emit(f"{self._name(expr)} = {text}")
        return self._names[expr]

    def _spell(self, expr: Expr) -> str:
        if expr.op in OPERATORS:
            sides = map(self._value, expr.args)
            return f" {expr.op} ".join(f"({side})" if " " in side else side for side in sides)
        match expr.op:
            case Op.CONST | Op.PARAMETER:
                return str(expr.detail)
            case Op.ADDRESS:
                return f"&{self._memory(expr.detail)}"
            case Op.VARIABLE:
                return self._names[expr.detail]
            case Op.FIELD:
                return str(expr.detail.name) + f"[{self._list(expr.args)}]" * bool(expr.args)
            case Op.LOAD:
                return f"{self._memory(expr.detail)}[{self._list(expr.args)}, {expr.type}]"
            case Op.CONVERT:
                return f"{expr.type}({self._list(expr.args)})"
        detail = expr.type if expr.op is Op.VIEW else expr.detail
        return f"{expr.op}({self._list(expr.args)}" + (")" if detail is None else f", {detail})")


def _roots(statements: Sequence[st.Statement]) -> Iterator[Expr]:
    for part in itertools.chain.from_iterable(statements):
        if isinstance(part, Expr):
            yield part
        elif isinstance(part, tuple):
            yield from part
        elif isinstance(part, list):
            yield from _roots(part)
