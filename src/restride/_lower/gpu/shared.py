"""A work-group's shared memory: the staged tile, and the notes on its rows."""

from __future__ import annotations

from collections.abc import Mapping

from restride._dtypes import Packing
from restride._ir import I32, Builder, Expr, Memory, Type, intrinsic
from restride._lower.surfaces import WORD_BYTES

BANK_BYTES = 128
STAGE = "stage"
"""The track of offsets in the staged tile."""


class Stage:
    def __init__(self, code: Builder, size: int, threads: int, index_type: Type, packing: Packing) -> None:
        self._code, self._memory = code, code.memory(STAGE, "shared", size)
        self.size, self.threads, self.index_type, self.packing = size, threads, index_type, packing
        self.thread = code.let(intrinsic("thread", I32))

    def load(self, byte: Expr, word: Type) -> Expr:
        return self._code.let(self._memory.load(self.swizzled(byte), word))

    def store(self, swizzled: Expr, word: Expr) -> None:
        self._code.store(self._memory, swizzled, word)

    def swizzled(self, byte: Expr) -> Expr:
        """Words change places within their line, so that a warp that reads down a column meets many banks."""
        return byte ^ (byte >> self._code.field("swizzle", I32) & BANK_BYTES - WORD_BYTES)


class Notes:
    """A few named numbers for each of at most so many rows."""

    def __init__(self, code: Builder, name: str, rows: int) -> None:
        self._code, self._name, self._rows = code, name, rows
        self._columns: dict[str, tuple[Memory, Type]] = {}

    def write(self, row: Expr, values: Mapping[str, Expr]) -> None:
        for name, value in values.items():
            size = -(-self._rows * value.type.size // WORD_BYTES) * WORD_BYTES
            memory = self._code.memory(f"{self._name}_{name}", "shared", size)
            self._columns[name] = memory, value.type
            self._code.store(memory, row * value.type.size, value)

    def read(self, row: Expr) -> dict[str, Expr]:
        """Only the values that get used are loaded."""
        return {name: memory.load(row * type_.size, type_) for name, (memory, type_) in self._columns.items()}
