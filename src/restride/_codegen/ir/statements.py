"""Statements, kernels, and the builder that writes them down."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from restride._base.replay import defer
from restride._codegen.ir.expressions import F32, I64, Expr, Memory, Space, Type, const
from restride._codegen.ir.operations import Op


@dataclass(frozen=True, eq=False)
class Variable:
    type: Type


class Let(NamedTuple):
    """Computes a value here: before a loop, say, or before the memory that it reads changes."""

    value: Expr


class Declare(NamedTuple):
    variable: Variable
    value: Expr


class Assign(NamedTuple):
    variable: Variable
    value: Expr


class Store(NamedTuple):
    memory: Memory
    offset: Expr
    value: Expr
    streaming: bool


class Effect(NamedTuple):
    """An intrinsic with no value, such as a barrier or a prefetch."""

    op: Op
    args: tuple[Expr, ...]


class For(NamedTuple):
    counter: Expr
    start: Expr
    stop: Expr
    step: Expr
    body: list[Statement]


class While(NamedTuple):
    """Runs its body, and again for as long as the body leaves `again` true."""

    again: Variable
    body: list[Statement]


class If(NamedTuple):
    condition: Expr
    body: list[Statement]
    otherwise: list[Statement]


Statement = Let | Declare | Assign | Store | Effect | For | While | If


class Field(NamedTuple):
    """A run-time number, or a few of them, among a kernel's arguments."""

    name: str
    type: Type
    length: int = 1
    is_value: bool = False
    """It comes with each call, like a scale or a crop. The others follow from extents and strides."""
    is_raw: bool = False
    """It is given as its bytes."""

    @property
    def size(self) -> int:
        return self.type.size * self.length


class Block:
    """Fields side by side, as in a C struct. The widest come first, so that none needs padding before it."""

    def __init__(self, fields: Iterable[Field] = ()) -> None:
        self.fields = sorted(fields, key=lambda field: -field.type.bits)
        starts = itertools.accumulate((field.size for field in self.fields), initial=0)
        self.offsets = dict(zip((field.name for field in self.fields), starts, strict=False))
        codes = "=" + "".join(map(_struct_code, self.fields))
        self.layout = struct.Struct(codes + "x" * (-struct.calcsize(codes) % 8))
        names = list(self.offsets)
        # Of one name an itemgetter gives no tuple.
        self._in_order = itemgetter(*names) if names[1:] else lambda values: [values[name] for name in names]

    def pack(self, values: Mapping[str, Any]) -> bytes:
        return self.layout.pack(*self._in_order(values))

    def pack_wrapped(self, numbers: Mapping[str, int]) -> bytes:
        """Integers of any size, which may be symbols."""
        return defer(
            self.layout.pack, *(numbers[name] & (1 << type_.bits) - 1 for name, type_, *_ in self.fields)
        )


def _struct_code(field: Field) -> str:
    if field.is_raw:
        return f"{field.size}s"
    if field.type == F32:
        return "f"
    code = {32: "i", 64: "q"}[field.type.bits]
    return code if field.is_value and field.type.kind == "int" else code.upper()


@dataclass(frozen=True)
class Kernel:
    name: str
    memories: tuple[Memory, ...]
    arguments: Block
    values: Block
    body: list[Statement]
    threads: int = 1
    shared_bytes: int = 0
    """On a GPU, the size of a work-group, and of the memory that it shares."""
    driver_chooses: bool = False
    """The kernel runs in work-groups of any size."""

    @property
    def parameters(self) -> list[Memory]:
        """The memories that it is passed."""
        return [memory for memory in self.memories if memory.space != "shared"]


class Builder:
    """Collects statements. Control flow is written with `with`."""

    def __init__(self) -> None:
        self._body: list[Statement] = []
        self._memories: dict[str, Memory] = {}
        self._fields: dict[str, Field] = {}
        self._shared_bytes = 0

    def finish(self, name: str, threads: int = 1) -> Kernel:
        arguments, values = (
            Block(field for field in self._fields.values() if field.is_value == wanted)
            for wanted in (False, True)
        )
        return Kernel(
            name, tuple(self._memories.values()), arguments, values, self._body, threads, self._shared_bytes
        )

    def memory(self, name: str, space: Space, count: int = 0) -> Memory:
        """With a count, a list of memories, to be indexed."""
        return self._memories.setdefault(name, Memory(name, space, count=count))

    def reserve_shared(self, size: int) -> int:
        """The offset of so many more bytes of shared memory."""
        self._shared_bytes += size
        return self._shared_bytes - size

    def field(self, name: str, type_: Type) -> Expr:
        return Expr(Op.FIELD, type_, detail=self._fields.setdefault(name, Field(name, type_)))

    def value(self, name: str, type_: Type) -> Expr:
        return Expr(Op.FIELD, type_, detail=self._fields.setdefault(name, Field(name, type_, is_value=True)))

    def raw_value(self, name: str, type_: Type, length: int = 1, *offset: Expr) -> Expr:
        """Of several, the one at an offset in bytes."""
        field = self._fields.setdefault(name, Field(name, type_, length, is_value=True, is_raw=True))
        return Expr(Op.FIELD, type_, offset, field)

    def let(self, value: Expr) -> Expr:
        self._body.append(Let(value))
        return value

    def variable(self, initial: Expr) -> Variable:
        variable = Variable(initial.type)
        self._body.append(Declare(variable, initial))
        return variable

    def get(self, variable: Variable) -> Expr:
        return self.let(Expr(Op.VARIABLE, variable.type, detail=variable))

    def set(self, variable: Variable, value: Expr) -> None:
        self._body.append(Assign(variable, value))

    def store(self, memory: Memory, offset: Expr | int, value: Expr, *, streaming: bool = False) -> None:
        """A streaming store bypasses the cache. Like any on a GPU, it must be aligned to its size, or to 64 bytes."""
        offset = offset if isinstance(offset, Expr) else const(offset, I64)
        self._body.append(Store(memory, offset, value, streaming))

    def effect(self, op: Op, *args: Expr) -> None:
        self._body.append(Effect(op, args))

    @contextmanager
    def loop(self, start: Expr | int, stop: Expr, step: Expr | int = 1) -> Iterator[Expr]:
        start, step = (
            bound if isinstance(bound, Expr) else const(bound, stop.type) for bound in (start, step)
        )
        statement = For(Expr(Op.COUNTER, stop.type), start, stop, step, [])
        with self._inside(statement, statement.body):
            yield statement.counter

    @contextmanager
    def repeat_while(self, again: Variable) -> Iterator[None]:
        statement = While(again, [])
        with self._inside(statement, statement.body):
            yield

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        statement = If(condition, [], [])
        with self._inside(statement, statement.body):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` that has just ended."""
        statement = self._body.pop()
        assert isinstance(statement, If)
        with self._inside(statement, statement.otherwise):
            yield

    @contextmanager
    def _inside(self, statement: Statement, body: list[Statement]) -> Iterator[None]:
        outer, self._body = self._body, body
        outer.append(statement)
        yield
        self._body = outer
