"""Vectors of any length as vectors of one register each.

LLVM does this by itself, but gcc sends what is wider than a register through memory, a lane at a time. With 32-byte
registers, 32 bytes widened to floats become four *pieces* of eight lanes. A vector of less than 16 bytes becomes
a piece with lanes to spare. A vector of bools becomes a mask of integers, as wide as what was compared.

Integers change their width through shuffles, which are the one spelling for which every compiler finds an instruction.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from restride._base.arithmetic import ceil_div, power_of_two_from
from restride._codegen.ir.expressions import (
    F32,
    U8,
    U16,
    Expr,
    Memory,
    Type,
    const,
    select,
    shuffle,
    uint,
    vector,
)
from restride._codegen.ir.operations import COMPARISONS, Op
from restride._codegen.ir.statements import Assign, Declare, Effect, For, If, Kernel, Let, Statement, Store

_LEAST_BYTES = 16

Pieces = list[Expr]
Lane = tuple[Expr, int] | None
"""Of a piece. None if nobody will look at it."""


def split(kernel: Kernel, register_bytes: int) -> Kernel:
    return replace(kernel, body=_Splitter(register_bytes).statements(kernel.body))


class _Splitter:
    def __init__(self, register_bytes: int) -> None:
        self._register_bytes = register_bytes
        self._done: dict[Expr, Pieces] = {}

    def statements(self, statements: Sequence[Statement]) -> list[Statement]:
        return [new for each in statements for new in self._statement(each)]

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        one = self._one
        match statement:
            case Let(value):
                yield from map(Let, self._pieces(value))
            case Declare(_, value) | Assign(_, value):
                yield statement._replace(value=one(value))
            case Store(memory, offset, value, streaming):
                yield from self._stores(memory, one(offset), value, streaming=streaming)
            case Effect(op, args):
                yield Effect(op, tuple(map(one, args)))
            case For(counter, start, stop, step, body):
                yield For(counter, one(start), one(stop), one(step), self.statements(body))
            case If(condition, body, otherwise):
                yield If(one(condition), self.statements(body), self.statements(otherwise))

    def _stores(self, memory: Memory, offset: Expr, value: Expr, *, streaming: bool) -> Iterator[Store]:
        pieces, done = self._pieces(value), 0
        while left := value.type.size - done:
            piece, within = pieces[done // pieces[0].type.size], done % pieces[0].type.size
            size = min(1 << left.bit_length() - 1, piece.type.size)
            if size < _LEAST_BYTES and piece.type.lanes > 1:
                piece = piece.view(uint(8 * size)).lane(within // size)
            elif size < piece.type.size:
                piece = shuffle(piece.view(U8), piece.view(U8), range(within, within + size))
            yield Store(memory, offset + done, piece, streaming)
            done += size

    def _one(self, expr: Expr) -> Expr:
        (piece,) = self._pieces(expr)
        return piece

    def _shape(self, type_: Type) -> tuple[Type, int]:
        """The type of a vector's pieces, and their number."""
        size = min(max(power_of_two_from(type_.size), _LEAST_BYTES), self._register_bytes)
        return type_.times(8 * size // type_.bits), ceil_div(type_.size, size)

    def _pieces(self, expr: Expr) -> Pieces:
        if expr not in self._done:
            self._done[expr] = [self._scalar(expr)] if expr.type.lanes == 1 else self._vector(expr)
        return self._done[expr]

    def _scalar(self, expr: Expr) -> Expr:
        if expr.op == Op.LANE and expr.args[1:]:
            pieces, index = self._pieces(expr.args[0]), self._one(expr.args[1])
            lanes, picked = pieces[0].type.lanes, pieces[0]
            for number, piece in enumerate(pieces[1:], 1):
                picked = select(index >= number * lanes, piece, picked)
            return picked.lane(index & lanes - 1)
        if expr.op == Op.LANE:
            piece, lane = self._lanes(self._pieces(expr.args[0]))[int(expr.detail)]
            return piece.lane(lane)
        if expr.op == Op.VIEW and expr.args[0].type.lanes > 1:
            return self._one(expr.args[0]).view(expr.type).lane(0)
        return replace(expr, args=tuple(map(self._one, expr.args))) if expr.args else expr

    def _vector(self, expr: Expr) -> Pieces:
        args = expr.args
        if expr.type.kind == "bool":
            return self._mask(expr)
        piece, count = self._shape(expr.type)
        match expr.op:
            case Op.CONST:
                return [const(expr.detail, piece)] * count
            case Op.SPREAD:
                return [self._one(args[0]).spread(piece.lanes)] * count
            case Op.VECTOR:
                return self._from_scalars(list(map(self._one, args)), piece)
            case Op.LOAD:
                return self._loaded(expr.detail, self._one(args[0]), expr.type)
            case Op.VIEW if args[0].type.lanes == 1:
                return self._from_word(self._one(args[0]), piece)
            case Op.VIEW:
                return [each.view(piece) for each in self._pieces(args[0])]
            case Op.SHUFFLE:
                lanes = [lane for each in args for lane in self._lanes(self._pieces(each))[: each.type.lanes]]
                return self._gathered(
                    [None if pick is None else lanes[pick] for pick in expr.detail], expr.type
                )
            case Op.SELECT:
                return self._selected(args[0], *map(self._pieces, args[1:]))
            case Op.CONVERT:
                return self._converted(self._pieces(args[0]), expr.type)
            case Op.HALF_TO_FLOAT | Op.FLOAT_TO_HALF:
                return self._through_halves(expr)
        operands = (self._pieces(each.spread(expr.type.lanes)) for each in args)
        return [Expr(expr.op, piece, each) for each in zip(*operands, strict=True)]

    def _loaded(self, memory: Memory, offset: Expr, type_: Type) -> Pieces:
        piece, count = self._shape(type_)
        if type_.size < _LEAST_BYTES:
            return self._from_word(memory.load(offset, uint(8 * type_.size)), piece)
        return [memory.load(offset + index * piece.size, piece) for index in range(count)]

    def _selected(self, condition: Expr, chosen: Pieces, others: Pieces) -> Pieces:
        if condition.type.lanes == 1:
            return [select(self._one(condition), *pair) for pair in zip(chosen, others, strict=True)]
        triples = zip(self._mask_of(condition, chosen[0].type.bits), chosen, others, strict=True)
        return [Expr(Op.SELECT, chosen[0].type, triple) for triple in triples]

    def _from_scalars(self, scalars: Sequence[Expr], piece: Type) -> Pieces:
        padded = [*scalars, *[const(0, piece.times(1))] * (-len(scalars) % piece.lanes)]
        return [vector(padded[first : first + piece.lanes]) for first in range(0, len(padded), piece.lanes)]

    def _from_word(self, word: Expr, piece: Type) -> Pieces:
        return [each.view(piece) for each in self._from_scalars([word], self._shape(word.type)[0])]

    def _mask(self, condition: Expr) -> Pieces:
        if condition.op in COMPARISONS:
            pairs = zip(*map(self._pieces, condition.args), strict=True)
            return [
                Expr(condition.op, left.type._replace(kind="int"), (left, right)) for left, right in pairs
            ]
        if condition.op in (Op.CONST, Op.SPREAD):
            return self._mask_of(condition, 32)
        bits = self._pieces(condition.args[0])[0].type.bits
        pairs = zip(*(self._mask_of(each, bits) for each in condition.args), strict=True)
        return [Expr(condition.op, left.type, (left, right)) for left, right in pairs]

    def _mask_of(self, condition: Expr, bits: int) -> Pieces:
        wanted = Type("int", bits, condition.type.lanes)
        if condition.op == Op.CONST:
            return self._pieces(const(-condition.detail, wanted))
        if condition.op == Op.SPREAD:
            return self._pieces((0 - condition.args[0].to(wanted)).spread(wanted.lanes))
        return self._resized(self._pieces(condition), wanted)

    def _converted(self, pieces: Pieces, wanted: Type) -> Pieces:
        given = pieces[0].type
        if "float" not in (given.kind, wanted.kind):
            return self._resized(pieces, wanted)
        if given.bits == wanted.bits:
            return [each.to(wanted) for each in pieces]
        if given.kind != "float" and given.bits < wanted.bits:
            return self._converted(self._resized(pieces, Type("int", wanted.bits, wanted.lanes)), wanted)
        if wanted.kind != "float" and wanted.bits < given.bits:
            whole = self._converted(pieces, Type("int", given.bits, wanted.lanes))
            return self._resized(whole, wanted)
        lanes = self._lanes(pieces)[: wanted.lanes]
        return self._from_scalars(
            [each.lane(lane).to(wanted) for each, lane in lanes], self._shape(wanted)[0]
        )

    def _resized(self, pieces: Pieces, wanted: Type) -> Pieces:
        """Integers with twice or half the bits, until they have enough."""
        while (given := pieces[0].type).bits != wanted.bits:
            if given.bits > wanted.bits:
                narrow = Type(wanted.kind, given.bits // 2, wanted.lanes)
                pieces = self._gathered(self._lanes([each.view(narrow) for each in pieces])[::2], narrow)
                continue
            wide = Type(given.kind, 2 * given.bits, wanted.lanes)
            lows = self._runs(pieces, *self._shape(wide))
            pieces = [_doubled(piece, first, self._shape(wide)[0]) for piece, first in lows]
        return [each.view(wanted) for each in pieces]

    def _runs(self, pieces: Pieces, wide: Type, count: int) -> Iterator[tuple[Expr, int]]:
        """For each wide piece, a vector of at most half its size or one cell, and where its lanes start in that."""
        for piece, first in self._lanes(pieces)[:: wide.lanes][:count]:
            if wide.size == _LEAST_BYTES:
                yield piece, first
            else:
                yield shuffle(piece, piece, range(first, first + wide.lanes)), 0

    def _through_halves(self, expr: Expr) -> Pieces:
        """The instructions take a register of floats, and the low lanes of one of halves."""
        floats, count = self._shape(F32.times(expr.type.lanes))
        halves, pieces = self._shape(U16.times(floats.lanes))[0], self._pieces(expr.args[0])
        if expr.op == Op.FLOAT_TO_HALF:
            made = [Expr(expr.op, halves, (each,)) for each in pieces]
            return self._gathered([(each, lane) for each in made for lane in range(floats.lanes)], expr.type)
        return [
            Expr(expr.op, floats, (shuffle(each, each, [*range(first, halves.lanes), *range(first)]),))
            for each, first in self._runs(pieces, floats, count)
        ]

    def _lanes(self, pieces: Pieces) -> list[tuple[Expr, int]]:
        return [(piece, lane) for piece in pieces for lane in range(piece.type.lanes)]

    def _gathered(self, lanes: Sequence[Lane], wanted: Type) -> Pieces:
        piece, count = self._shape(wanted)
        padded = [*lanes[: wanted.lanes], *[None] * (count * piece.lanes - wanted.lanes)]
        return [
            _picked(padded[first : first + piece.lanes], piece)
            for first in range(0, len(padded), piece.lanes)
        ]


def _doubled(narrow: Expr, first: int, wide: Type) -> Expr:
    high = narrow >> narrow.type.bits - 1 if wide.kind == "int" else const(0, narrow.type)
    order = (lane + which for lane in range(first, first + wide.lanes) for which in (0, narrow.type.lanes))
    return shuffle(narrow, high, order).view(wide)


def _picked(lanes: Sequence[Lane], piece: Type) -> Expr:
    """A shuffle takes two vectors, so more are first merged in two groups."""
    sources = list(dict.fromkeys(each[0] for each in lanes if each))
    if not sources:
        return const(0, piece)
    if len(sources) > 2:
        early = set(sources[: len(sources) // 2])
        groups = [
            _picked([each if each and (each[0] in early) == wanted else None for each in lanes], piece)
            for wanted in (True, False)
        ]
        return _picked([each and (groups[each[0] not in early], at) for at, each in enumerate(lanes)], piece)
    first, last = sources[0], sources[-1]
    order = [each and each[1] + first.type.lanes * (each[0] is not first) for each in lanes]
    is_same = first.type.lanes == len(lanes) and all(pick in (None, at) for at, pick in enumerate(order))
    return first if is_same else shuffle(first, last, order)
