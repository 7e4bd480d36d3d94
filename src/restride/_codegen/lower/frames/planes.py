"""A frame's planes, and the arguments that say where they lie. All are given anew with each call."""

from __future__ import annotations

from restride._codegen.ir import F32, I32, I64, LATE, Builder, Expr, Memory, Type, maximum, minimum
from restride._codegen.lower.indexing import Divisor

WORDS_PER_ROW, ROWS_PER_FRAME = Divisor(f"{LATE}words"), Divisor(f"{LATE}rows")


def plane_name(plane: int) -> str:
    return f"{LATE}plane{plane}"


class Planes:
    def __init__(self, code: Builder, frames: int, *, writes: bool) -> None:
        self._code, self._frames, self._writes = code, frames, writes

    def number(self, name: str, type_: Type = I32) -> Expr:
        return self._code.field(LATE + name, type_)

    def real(self, name: str) -> Expr:
        return self.number(name, F32)

    def memory(self, plane: int) -> Memory:
        return self._code.memory(plane_name(plane), "output" if self._writes else "input")

    def row(self, plane: int, frame: Expr | None, row: Expr) -> Expr:
        """Its offset in the plane's memory, which is that of the first frame."""
        offset = row.to(I64) * self.number(f"stride{plane}", I64)
        if frame is None or self._frames == 1:
            return offset
        return offset + self._code.field_item(f"{LATE}starts{plane}", I64, self._frames, frame * I64.size)

    def locate(self, offset: Expr, word: int) -> tuple[Expr, Expr, Expr]:
        """A word's frame, its row of words there, and its place in that row."""
        rows, column = WORDS_PER_ROW.divmod(self._code, (offset >> word.bit_length() - 1).to(I32))
        return *ROWS_PER_FRAME.divmod(self._code, rows), column


def clamped(value: Expr, highest: Expr | float) -> Expr:
    """NaN gives 0."""
    return minimum(maximum(value, 0), highest)
