"""Statements, kernels, and the builder that writes them down."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from restride._base.lazy import lazy
from restride._codegen.ir.expressions import F32, I64, Expr, Memory, Space, Type, const
from restride._codegen.ir.operations import Op

LATE = "late_"
"""Starts the names of fields and memories that are given with each call, and not once for all calls."""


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
    """A run-time number, or a few of them, in a kernel's block of arguments."""

    name: str
    type: Type
    length: int = 1

    @property
    def size(self) -> int:
        return self.type.size * self.length


@dataclass(frozen=True)
class Kernel:
    name: str
    memories: tuple[Memory, ...]
    fields: tuple[Field, ...]
    """Widest first, so that none needs padding before it."""
    body: list[Statement]
    threads: int = 1
    values: tuple[Field, ...] = ()
    shared_bytes: int = 0
    """On a GPU, the size of a work-group, and of the memory that it shares."""
    driver_chooses: bool = False
    """The kernel runs in work-groups of any size."""

    def pack(self, values: Mapping[str, float | bytes]) -> bytes:
        """The block of arguments, but for the late ones."""
        block = b"".join(
            _pack_field(field, b"" if field.name.startswith(LATE) else values[field.name])
            for field in self.fields
        )
        return block + bytes(-len(block) % 8)

    @lazy
    def late_fields(self) -> list[tuple[Field, int]]:
        """Each with its offset in the block."""
        starts = itertools.accumulate((field.size for field in self.fields), initial=0)
        return [pair for pair in zip(self.fields, starts, strict=False) if pair[0].name.startswith(LATE)]


class LateValues:
    """Those late arguments that seldom change, and so are packed only once."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self._values = values
        self._packed: dict[tuple[int, bytes], tuple[bytes, list[tuple[Field, int]]]] = {}

    def complete(self, kernel: Kernel, block: bytes, others: Mapping[str, float | bytes]) -> bytes:
        """A block from `Kernel.pack`, with these values and all other late ones."""
        key = id(kernel), block
        if key not in self._packed:
            ours = [pair for pair in kernel.late_fields if pair[0].name in self._values]
            self._packed[key] = (
                _patched(block, ours, self._values),
                [pair for pair in kernel.late_fields if pair not in ours],
            )
        return _patched(*self._packed[key], others)


def _patched(block: bytes, fields: list[tuple[Field, int]], values: Mapping[str, float | bytes]) -> bytes:
    whole = bytearray(block)
    for field, start in fields:
        packed = _pack_field(field, values[field.name])
        whole[start : start + len(packed)] = packed
    return bytes(whole)


def _pack_field(field: Field, value: float | bytes) -> bytes:
    if isinstance(value, bytes):
        return struct.pack(f"{field.size}s", value)
    if field.type == F32:
        return struct.pack("f", value)
    return (int(value) % (1 << field.type.bits)).to_bytes(field.size, "little")


class Builder:
    """Collects statements. Control flow is written with `with`."""

    def __init__(self) -> None:
        self._body: list[Statement] = []
        self._memories: dict[str, Memory] = {}
        self._fields: dict[str, Field] = {}
        self._shared_bytes = 0

    def finish(self, name: str, threads: int = 1) -> Kernel:
        fields = sorted(self._fields.values(), key=lambda field: -field.type.bits)
        return Kernel(
            name, tuple(self._memories.values()), tuple(fields), self._body, threads, (), self._shared_bytes
        )

    def memory(self, name: str, space: Space) -> Memory:
        return self._memories.setdefault(name, Memory(name, space))

    def reserve_shared(self, size: int) -> int:
        """The offset of so many more bytes of shared memory."""
        self._shared_bytes += size
        return self._shared_bytes - size

    def field(self, name: str, type_: Type) -> Expr:
        return Expr(Op.FIELD, type_, detail=self._fields.setdefault(name, Field(name, type_)))

    def field_item(self, name: str, type_: Type, length: int, offset: Expr) -> Expr:
        """One of a field's few values, by its offset in bytes."""
        return Expr(Op.FIELD, type_, (offset,), self._fields.setdefault(name, Field(name, type_, length)))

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
        """A streaming store bypasses the cache. It must be aligned to its size, as must any store on a GPU."""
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
