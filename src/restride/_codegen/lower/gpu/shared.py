"""A work-group's shared memory: the staged tile, and after it the records on its rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

from restride._base.dtypes import Packing
from restride._codegen.ir import I32, U32, U64, Builder, Expr, Op, Type, const, intrinsic, select, vector
from restride._codegen.lower.bits import join_bits, split_bits, word_type
from restride._codegen.lower.surfaces import WORD_BYTES

WARP, BANK_BYTES = 32, 128
STAGE = "stage"
"""The track of offsets in the staged tile."""

UNSWIZZLED = 24
"""A shift that leaves every word in its place."""

_WORD = word_type(WORD_BYTES)

Place = Callable[[Expr], Expr]
"""Where a byte of the tile lies in shared memory."""


class Stage:
    def __init__(self, code: Builder, size: int, threads: int, index_type: Type, packing: Packing) -> None:
        self._code, self._memory = code, code.memory(STAGE, "shared")
        self.size, self.threads, self.index_type, self.packing = size, threads, index_type, packing
        self.thread = code.let(intrinsic(Op.THREAD, I32))
        code.reserve_shared(size)

    def load(self, place: Expr, word: Type) -> Expr:
        return self._code.let(self._memory.load(place, word))

    def load_sliding(
        self, byte: Expr, element: Type, count: int, place: Place, widest: int = WORD_BYTES
    ) -> list[Expr]:
        """Neighbours from any byte on, shifted out of the aligned words around them. It may read a word too many."""
        size = count * element.size
        width = min(size, widest)
        loaded = [
            self.load(place((byte & -width) + at), word_type(width)) for at in range(0, size + 1, width)
        ]
        lanes = [lane for each in loaded for lane in split_bits(each, 32)]
        for step in (2, 1):
            if 4 * step < width:
                moves = (byte & 4 * step).differs(0)
                lanes = [select(moves, far, near) for near, far in zip(lanes, lanes[step:], strict=False)]
        shift = (byte & 3).to(U64) * 8
        shifted = [(join_bits(pair) >> shift).to(U32) for pair in itertools.pairwise(lanes)]
        return [each for lane in shifted for each in split_bits(lane, element.bits)]

    def store(self, place: Expr, word: Expr) -> None:
        self._code.store(self._memory, place, word)

    def swizzled(self, byte: Expr) -> Expr:
        """Words change places within their line, so that a warp that reads down a column meets many banks."""
        return byte ^ (byte >> self._code.field("swizzle", I32) & BANK_BYTES - WORD_BYTES)


class Table:
    """One number for each of at most so many indices."""

    def __init__(self, code: Builder, length: int, type_: Type) -> None:
        self._code, self._type, self._memory = code, type_, code.memory(STAGE, "shared")
        self._start = code.reserve_shared(length * type_.size)

    def write(self, index: Expr, value: Expr) -> None:
        self._code.store(self._memory, index * self._type.size + self._start, value)

    def read(self, index: Expr) -> Expr:
        return self._memory.load(index * self._type.size + self._start, self._type)


class RowRecords:
    """A record of a few named numbers for each of at most so many rows. One place writes them all."""

    def __init__(self, code: Builder, rows: int) -> None:
        self._code, self._rows, self._memory = code, rows, code.memory(STAGE, "shared")
        self._types: dict[str, Type] = {}
        self._starts: list[int] = []

    def write(self, row: Expr, values: Mapping[str, Expr]) -> None:
        self._types = {name: value.type for name, value in values.items()}
        pieces = [piece for value in values.values() for piece in split_bits(value, 32)]
        pieces += [const(0, U32)] * (-len(pieces) % _WORD.lanes)
        for first in range(0, len(pieces), _WORD.lanes):
            self._starts.append(self._code.reserve_shared(self._rows * WORD_BYTES))
            word = vector(pieces[first : first + _WORD.lanes])
            self._code.store(self._memory, row * WORD_BYTES + self._starts[-1], word)

    def read(self, row: Expr) -> dict[str, Expr]:
        words = [self._memory.load(row * WORD_BYTES + start, _WORD) for start in self._starts]
        pieces = (piece for word in words for piece in split_bits(word, 32))
        return {
            name: join_bits([next(pieces) for _ in range(type_.bits // 32)]).to(type_)
            for name, type_ in self._types.items()
        }
