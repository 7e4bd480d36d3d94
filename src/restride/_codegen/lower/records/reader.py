"""Reading a scheme's fields: the codes, the levels that they stand for, and the terms that make those weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from restride._base.dtypes import DType
from restride._codegen.ir import F32, I32, U8, U32, Expr, Type, const, iota, select, shuffle, vector
from restride._codegen.lower.records.maths import Fields, Levels, Maths, Terms
from restride._codegen.lower.records.slots import EXPERT, TABLE, Row, Slot
from restride._codegen.lower.records.sweep import Extents, Machine

CODE_FIELDS = ("q", "h")
"""The names of a code, or of its low bits, and of its high bits."""
LOOKED_UP = 32
"""So many weights are picked from a table of 16 at once."""


class StoredFields(NamedTuple):
    """A scheme's fields in one layer, and what they mean."""

    slots: tuple[Slot, ...]
    levels: Levels
    terms: Callable[[Fields], Terms]
    defaults: tuple[tuple[str, float], ...] = ()
    """The values of the fields that this layer lacks."""
    has_tall_blocks: bool = False

    @property
    def codes(self) -> list[Slot]:
        """The parts of a code, from its lowest bits."""
        return [slot for name in CODE_FIELDS for slot in self.slots if slot.name == name]

    @property
    def shared(self) -> list[Slot]:
        return [slot for slot in self.slots if slot not in self.codes and slot.per != TABLE]

    def has_few_levels(self, machine: Machine, part: int) -> bool:
        """Whether it pays to work out all 16 of a part, in one vector, and then to look each weight up."""
        return (
            machine.vector_bytes >= 32
            and part >= LOOKED_UP
            and sum(slot.dtype.bits for slot in self.codes) <= 4
        )

    def part(self, extents: Extents) -> int:
        """How many neighbours are sure to have the same terms."""
        return math.gcd(extents.k, extents.group, *(slot.per for slot in self.shared if slot.per > 0), 256)


class FieldReader:
    def __init__(self, reading: StoredFields, row: Row, maths: Maths) -> None:
        self._reading, self.row, self._maths = reading, row, maths
        self._tables = {
            slot.name: row.code.memory(slot.memory, "input") for slot in reading.slots if slot.per == TABLE
        }
        self._registers: list[Expr] = []
        if not isinstance(reading.levels, DType) and (lanes := row.machine.vector_bytes // 4):
            table = self._tables["levels"]
            self._registers = [
                row.code.let(table.load(4 * at, F32.times(lanes))) for at in range(0, 16, lanes)
            ]

    def stored(self, column: Expr) -> dict[str, Expr]:
        return {slot.name: self.row.load(slot, column) for slot in self._reading.shared}

    def terms(self, stored: Mapping[str, Expr], column: Expr) -> Terms:
        reading = self._reading
        fields = {
            name: const(value, F32 if type(value) is float else I32) for name, value in reading.defaults
        }
        fields |= {slot.name: self._maths.number(stored[slot.name], slot.dtype) for slot in reading.shared}
        tables = {name: partial(self._entry, name) for name in self._tables}
        return reading.terms(SimpleNamespace(**fields, **tables, column=column, maths=self._maths))

    def terms_of_parts(self, start: Expr, span: int, part: int) -> list[Terms]:
        """Those of several parts are worked out in one vector, unless they need a table or fields of a few bits."""
        columns = [start + offset for offset in range(0, span, part)]
        stored = [self.stored(column) for column in columns]
        varying = [slot for slot in self._reading.shared if slot.per != EXPERT and slot.per < span]
        if (
            len(columns) < 4
            or self._tables.keys() - {"levels"}
            or any(slot.dtype.bits < 8 for slot in varying)
        ):
            return [*map(self.terms, stored, columns)]
        fields = stored[0] | {slot.name: vector([each[slot.name] for each in stored]) for slot in varying}
        terms = self.terms(fields, vector(columns))
        return [terms.lane(lane) for lane in range(len(columns))]

    def codes(self, column: Expr, count: int, lane: Type = U32) -> list[Expr]:
        first, *others = self._reading.codes
        codes = self.row.load_each(first, column, count, lane)
        for slot in others:
            highs = self.row.load_each(slot, column, count, lane)
            codes = [low | high << first.dtype.bits for low, high in zip(codes, highs, strict=True)]
        return codes

    def every_level(self) -> Expr:
        """Those of the codes from 0 to 15."""
        return vector(self._registers) if self._registers else iota(16).to(F32)

    def level(self, code: Expr) -> Expr:
        levels, lanes = self._reading.levels, code.type.lanes
        if isinstance(levels, DType):
            number = self._maths.number(code.to(U8), levels) if levels.bits == 8 else code.view(I32)
            return number.to(F32)
        if lanes < (width := self._registers[0].type.lanes if self._registers else 2):
            return vector([self._entry("levels", code.lane(lane)) for lane in range(lanes)])
        pieces = (shuffle(code, code, range(at, at + width)) for at in range(0, lanes, width))
        return vector([self._permuted(piece, self._registers) for piece in pieces])

    def _entry(self, table: str, index: Expr) -> Expr:
        return self._tables[table].load(index.view(I32) * 4, F32)

    def _permuted(self, codes: Expr, registers: Sequence[Expr]) -> Expr:
        width, half = codes.type.lanes, len(registers) // 2
        if half:
            low, high = (self._permuted(codes, each) for each in (registers[:half], registers[half:]))
            return select((codes & half * width).equals(0), low, high)
        return looked_up(registers[0], codes & width - 1)


def looked_up(table: Expr, indices: Expr) -> Expr:
    """LLVM makes one instruction of a vector whose lanes are picked by the lanes of another."""
    return vector([table.lane(indices.lane(lane)) for lane in range(indices.type.lanes)])
