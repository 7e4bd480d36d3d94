"""Where a scheme's fields lie, and how a kernel loads and stores them.

Fields of less than a byte lie in runs of bytes: first the lowest bits of every byte in the run, then the next. With
4 bits and runs of 16, as in GGUF, weight 3 is in the low half of byte 3 and weight 19 in the high half. With runs
of one byte, that is the usual packing.
"""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import DType, Packing
from restride._base.lazy import lazy
from restride._codegen.ir import I32, I64, U8, U32, Builder, Expr, Memory, Type, const, shuffle, uint, vector
from restride._codegen.lower.bits import join_bits, pack_lanes, split_bits, word_type
from restride._codegen.lower.indexing import Divisor
from restride._codegen.lower.records.sweep import OUTPUTS, Machine
from restride._codegen.lower.surfaces import WORD_BYTES

GROUP, EXPERT, TABLE = 0, -1, -2
"""What a field has one value for, if not for a fixed number of weights. A table has one for each code."""


class Slot(NamedTuple):
    name: str
    dtype: DType
    per: int = 1
    run: int = 1
    distinct: int = 0
    """How many a record has, if they are fewer than its parts and so repeat."""
    is_big: bool = False
    """A byte's first field is in its high bits."""
    memory: str = ""
    record: tuple[int, int] = (0, 0)
    """Its weights and its bytes."""
    offset: int = 0
    alignment: int = WORD_BYTES
    """What divides the start of every row, or of the field in every record."""
    in_columns: bool = False
    """Its matrix is transposed, as in GPTQ: a row's *entries* lie one below another. Only a GPU reads that in place."""

    @property
    def entry_bits(self) -> int:
        """An entry is an int32 of codes, or one group's field."""
        return 32 if self.per == 1 else self.dtype.bits

    def place(self, index: Any) -> tuple[Any, Any]:
        """The byte at which a field starts, and the bit. The index is a number or an expression."""
        bits = self.dtype.bits
        if bits >= 8:
            return index * (bits // 8), 0
        if self.run == 1:
            return index * bits >> 3, index * bits & 7
        per_run = self.run * 8 // bits
        byte = (index >> _log2(per_run)) * self.run + (index & self.run - 1)
        return byte, ((index & per_run - 1) >> _log2(self.run)) * bits


def _log2(power: int) -> int:
    return power.bit_length() - 1


class Row:
    """The fields of one row. A list of expressions is one vector on a CPU, and a number for each weight on a GPU."""

    def __init__(
        self, code: Builder, machine: Machine, row: Expr, *, has_tall_blocks: bool, prefix: str = ""
    ) -> None:
        self.code, self.machine, self.number = code, machine, row
        self._has_tall_blocks, self._prefix, self._group = has_tall_blocks, prefix, Divisor(prefix + "group")
        self._starts: dict[str, Expr] = {}
        self._origins: dict[str, Expr] = {}
        """What to add to a column, for the memories that `rest` could not move on."""
        self._diverted: dict[str, Memory] = {}

    @classmethod
    def only(cls, code: Builder, machine: Machine) -> Row:
        """The row that is all of every memory."""
        row = cls(code, machine, const(0, I32), has_tall_blocks=False)
        row._starts = defaultdict(lambda: const(0, I64))
        return row

    @lazy
    def _expert_and_output(self) -> tuple[Expr, Expr]:
        return OUTPUTS.divmod(self.code, self.number)

    def enter(self, slots: Sequence[Slot]) -> None:
        """Find where the row starts in each memory, ahead of the loop over its spans."""
        for slot in slots:
            if slot.per != TABLE and slot.memory not in self._starts:
                self._starts[slot.memory] = self.code.let(self._start(slot))

    def _start(self, slot: Slot) -> Expr:
        pitch = self.code.field(f"{slot.memory}_pitch", I64)
        if slot.in_columns:
            # Its pitch and its start count entries.
            return (self.number - self.output).to(I64) * pitch + self.output.to(I64)
        row = self.block if slot.per == GROUP else self.expert if slot.per == EXPERT else self.number
        return row.to(I64) * pitch

    def _entry(self, slot: Slot, index: Expr) -> Expr:
        """Where one of the row's entries is among all, if it lies in columns."""
        return self._starts[slot.memory] + index.to(I64) * self.code.field(OUTPUTS.name, I32).to(I64)

    def divert(self, memory: str, target: Memory, origin: Expr | int = 0) -> None:
        """Stores to a memory go to another, which stands for its bytes from `origin` on."""
        self._diverted[memory], self._starts[memory] = target, self._starts[memory] - origin

    def _output(self, slot: Slot) -> Memory:
        return self._diverted.get(slot.memory) or self.code.memory(slot.memory, "output")

    def rest(self, slots: Sequence[Slot], column: Expr, span: int) -> Row:
        """The row from a multiple of `span` on. Constant columns in it give constant offsets."""
        rest = copy.copy(self)
        rest._starts, rest._origins = dict(self._starts), {}
        for slot in filter(lambda slot: slot.per != TABLE, slots):
            weights, nbytes = slot.record
            if weights and span % weights == 0:
                rest._starts[slot.memory] = (
                    self._starts[slot.memory] + (column >> _log2(weights)).to(I64) * nbytes
                )
            elif (
                not weights
                and slot.per > 0
                and span // slot.per * slot.dtype.bits % 8 == 0
                and span >= slot.per
            ):
                rest._starts[slot.memory] = self.locate(slot, column)[0]
            else:
                rest._origins[slot.memory] = column
        return rest

    @lazy
    def _block_and_row(self) -> tuple[Expr, Expr]:
        if not self._has_tall_blocks:
            return self.number, const(0, I32)
        block, within = Divisor(self._prefix + "block_rows").divmod(self.code, self.output)
        return self.expert * self.code.field(self._prefix + "blocks_down", I32) + block, within

    @property
    def expert(self) -> Expr:
        return self._expert_and_output[0]

    @property
    def output(self) -> Expr:
        return self._expert_and_output[1]

    @property
    def block(self) -> Expr:
        return self._block_and_row[0]

    def is_first(self, slot: Slot, column: Expr) -> Expr:
        """Whether no earlier weight shares this one's field."""
        if slot.per == EXPERT:
            return (self.output | column).equals(0)
        if slot.per == GROUP:
            return (self._block_and_row[1] | self._group.divmod(self.code, column)[1]).equals(0)
        return (column & slot.per - 1).equals(0)

    def locate(self, slot: Slot, column: Expr) -> tuple[Expr, Expr]:
        start, (weights, nbytes) = self._starts[slot.memory], slot.record
        if slot.per == EXPERT:
            return start, const(0, U32)
        column = self._origins[slot.memory] + column if slot.memory in self._origins else column
        if weights:
            start = start + (column >> _log2(weights)).to(I64) * nbytes + slot.offset
            column = column & weights - 1
        index = self._group.divmod(self.code, column)[0] if slot.per == GROUP else column >> _log2(slot.per)
        index = index & slot.distinct - 1 if slot.distinct else index
        if slot.in_columns:
            start, index = const(0, I64), self._entry(slot, index)
        byte, bit = slot.place(index if weights else index.to(I64))
        return start + byte.to(I64), bit.to(U32) if isinstance(bit, Expr) else const(0, U32)

    def load(self, slot: Slot, column: Expr) -> Expr:
        """The bits of a field that some weights share."""
        (offset, bit), bits = self.locate(slot, column), slot.dtype.bits
        memory = self.code.memory(slot.memory, "input")
        stored = memory.load(offset, uint(max(bits, 8)))
        if bits == 3:
            stored = join_bits([stored, memory.load(offset + (bit + 2 >> 3).to(I64), U8)])
        return stored if bits >= 8 else (stored.to(U32) >> bit & (1 << bits) - 1).to(U8)

    def store(self, slot: Slot, column: Expr, stored: Expr) -> None:
        self.code.store(self._output(slot), self.locate(slot, column)[0], stored)

    def load_each(self, slot: Slot, column: Expr, count: int, lane: Type = U32) -> list[Expr]:
        """A field of so many weights, from a column that is a multiple of that. Less than a byte comes as `lane`."""
        memory, bits = self.code.memory(slot.memory, "input"), slot.dtype.bits
        if slot.in_columns or (bits == 3 and (self.machine.threads or count < 8)):
            return self._load_from_words(slot, column, count)
        offset, first_bit = self.locate(slot, column)
        if bits >= 8 and not self.machine.threads:
            return [memory.load(offset, uint(bits).times(count))]
        places = [slot.place(index) for index in range(count)]
        nbytes = max(byte + ceil_div(bit + bits, 8) for byte, bit in places)
        flip, mask = (8 - bits) * slot.is_big, (1 << bits) - 1
        if self.machine.threads or count == 1:
            words = _load_words(memory, offset, nbytes, slot.alignment)
            if slot.is_big and count * bits < 8:
                return [words[0] >> (first_bit ^ flip) & mask]
            words = [word >> first_bit for word in words]
            found = [words[byte // 4] >> 8 * (byte % 4) + (bit ^ flip) & mask for byte, bit in places]
            return [each.to(uint(bits)) for each in found] if bits >= 8 else found
        loaded = memory.load(offset, U8.times(nbytes)).spread(max(nbytes, 2))
        # A lane gets the bytes from its field's first on, since 3 bits may cross into the next.
        picks = (min(byte + at, nbytes - 1) for byte, _ in places for at in range(lane.size))
        shifts = vector([const(bit ^ flip, lane) for _, bit in places])
        if count < slot.run * 8 // bits:
            shifts += first_bit.to(lane)
        return [shuffle(loaded, loaded, picks).view(lane) >> shifts & mask]

    def _load_from_words(self, slot: Slot, column: Expr, count: int) -> list[Expr]:
        """Up to 8 codes, from the int32 in which they start and the one in which they end."""
        memory, bits = self.code.memory(slot.memory, "input"), slot.dtype.bits

        def word_with(bit: Expr) -> Expr:
            index = (column >> 5) * bits + (bit >> 5)
            offset = (
                self._entry(slot, index) * 4
                if slot.in_columns
                else self._starts[slot.memory] + index.to(I64) * 4
            )
            return memory.load(offset, U32)

        first = (column & 31) * bits
        words = (
            join_bits([word_with(first), word_with(first + (count * bits - 1))])
            if 32 % (count * bits)
            else word_with(first)
        )
        codes = words >> (first & 31).to(words.type)
        found = [(codes >> bits * index).to(U32) & (1 << bits) - 1 for index in range(count)]
        return found if self.machine.threads else [vector(found)]

    def store_each(
        self, slot: Slot, column: Expr, fields: Sequence[Expr], *, streaming: bool = False
    ) -> None:
        """They are in range, and fill whole runs."""
        memory, bits = self._output(slot), slot.dtype.bits
        offset, first = self.locate(slot, column)[0], fields[0]
        if self.machine.threads and bits <= 32:
            words = [const(0, U32)] * ceil_div(len(fields) * bits, 32)
            for index, field in enumerate(fields):
                byte, bit = slot.place(index)
                words[byte // 4] = words[byte // 4] + field.to(U32) * (1 << 8 * (byte % 4) + bit)
            self._store_words(memory, offset, words, len(fields) * bits // 8, slot.alignment)
        elif bits >= 8:
            for index, field in enumerate(fields):
                self.code.store(memory, offset + index * bits // 8, field.to(uint(bits)), streaming=streaming)
        elif bits == 1:
            self.code.store(memory, offset, first.differs(0).view(uint(first.type.lanes)))
        elif slot.run == 1:
            self.code.store(memory, offset, pack_lanes(first.to(U8), Packing(8 // bits)))
        else:
            low, high = (shuffle(first, first, range(at, at + slot.run)) for at in (0, slot.run))
            self.code.store(memory, offset, (low | high << 4).to(U8))

    def store_shared(
        self, slots: Sequence[Slot], column: Expr, span: int, stored: Mapping[str, Expr]
    ) -> None:
        """A field that several spans share is stored by the first."""
        for slot in slots:
            if slot.per == span:
                self.store(slot, column, stored[slot.name])
            else:
                with self.code.when(self.is_first(slot, column)):
                    self.store(slot, column, stored[slot.name])

    def store_codes(self, slots: Sequence[Slot], column: Expr, codes: Sequence[Expr]) -> None:
        """Each slot takes its share of the bits, from the lowest."""
        for slot in slots:
            mask = (1 << slot.dtype.bits) - 1
            self.store_each(slot, column, [each & mask for each in codes] if len(slots) > 1 else codes)
            codes = [each >> slot.dtype.bits for each in codes]

    def _store_words(
        self, memory: Memory, offset: Expr, words: list[Expr], nbytes: int, alignment: int
    ) -> None:
        size = math.gcd(nbytes, alignment, WORD_BYTES)
        if size >= 8:
            pieces = [vector(words[at : at + size // 4]) for at in range(0, len(words), size // 4)]
        else:
            pieces = [piece for word in words for piece in split_bits(word, 8 * size)]
        for at, piece in zip(range(0, nbytes, size), pieces, strict=False):
            self.code.store(memory, offset + at, piece)


def _load_words(memory: Memory, offset: Expr, nbytes: int, alignment: int) -> list[Expr]:
    """As uint32, by the widest loads that are aligned."""
    size = math.gcd(nbytes, alignment, WORD_BYTES)
    pieces = [memory.load(offset + at, word_type(size)) for at in range(0, nbytes, size)]
    if size >= 4:
        return [word for piece in pieces for word in split_bits(piece, 32)]
    moved = [piece.to(U32) << 8 * (index * size % 4) for index, piece in enumerate(pieces)]
    return [
        functools.reduce(operator.or_, moved[at : at + 4 // size]) for at in range(0, len(moved), 4 // size)
    ]
