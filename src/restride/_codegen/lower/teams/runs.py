"""Loading and storing a run. Its elements are one vector on a CPU, and scalars on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from restride._base.dtypes import Packing
from restride._codegen.ir import Builder, Expr, Memory, Type, const, vector
from restride._codegen.lower.bits import (
    elements_of,
    join_bits,
    pack_lanes,
    split_bits,
    unpack_lanes,
    word_of,
    word_type,
)


class RunSide(NamedTuple):
    """How a run lies in one array."""

    track: str
    lanes: int
    element: Type
    packing: Packing
    is_contiguous: bool
    word_bytes: int
    """What a GPU loads or stores at once, as far as alignment allows. 0 for a CPU's vector."""

    def _offsets(self, code: Builder, start: Expr) -> list[Expr]:
        """In bytes, of each access."""
        if self.is_contiguous:
            starts, length = (
                [start >> self.packing.shift],
                self.lanes * self.element.size >> self.packing.shift,
            )
        else:
            step = code.field(f"lane_{self.track}", start.type)
            starts, length = [start + step * lane for lane in range(self.lanes)], self.element.size
        return [each + at for each in starts for at in range(0, length, self.word_bytes or length)]

    @property
    def _word(self) -> Type:
        if self.word_bytes:
            return word_type(self.word_bytes)
        return self.element.times(self.lanes >> self.packing.shift if self.is_contiguous else 1)

    def zeros(self) -> list[Expr]:
        """Words that stand for a run which is not there."""
        nbytes = self.lanes * self.element.size >> self.packing.shift
        return [const(0, self._word)] * (nbytes // self._word.size)

    def load(self, code: Builder, memory: Memory, start: Expr) -> list[Expr]:
        return [code.let(memory.load(offset, self._word)) for offset in self._offsets(code, start)]

    def elements(self, words: Sequence[Expr]) -> list[Expr]:
        if not self.word_bytes:
            return [unpack_lanes(words[0], self.packing) if self.packing.shift else vector(words)]
        if (count := self.element.size // self.word_bytes) > 1:
            return [join_bits(words[first : first + count]) for first in range(0, len(words), count)]
        return [element for word in words for element in elements_of(word, self.element, self.packing)]

    def store(self, code: Builder, memory: Memory, start: Expr, elements: Sequence[Expr]) -> None:
        """On a GPU, neighbouring elements may have been joined already."""
        if not self.word_bytes:
            whole = elements[0].spread(self.lanes)
            words = (
                [pack_lanes(whole, self.packing)]
                if self.is_contiguous
                else list(map(whole.lane, range(self.lanes)))
            )
        elif count := (self.word_bytes << self.packing.shift) // elements[0].type.size:
            words = [
                word_of(elements[at : at + count], self.packing) for at in range(0, len(elements), count)
            ]
        else:
            words = [word for element in elements for word in split_bits(element, 8 * self.word_bytes)]
        for offset, word in zip(self._offsets(code, start), words, strict=True):
            code.store(memory, offset, word)

    def repeated(self, element: Expr) -> list[Expr]:
        return [element] * (self.lanes if self.word_bytes else 1)
