"""The tile kernel's merge stage. One step loads a group of rows, applies the rule and stores records.

LLVM's time grows faster than a step's length, so whatever would be long is written as a loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from restride._codegen.ir import I64, Builder, Expr, Memory, const, instructions, vector
from restride._codegen.lower.body import Body
from restride._codegen.lower.cpu.table_rows import OUT, Columns, TableRow, TableRows
from restride._codegen.lower.cpu.transposes import CELL_BYTES, MOST_ROWS_IN_REGISTERS, Write, interleave
from restride._codegen.lower.indexing import Position
from restride._describe.nest import SRC
from restride._describe.rule import FILL, Rule

_MAX_UNROLLED_INSTRUCTIONS = 400
"""Rows that would take more are slow enough to hide the cost of a loop."""


@dataclass(frozen=True)
class Merging:
    rule: Rule
    lanes: int
    write: Write
    gathered_operands: tuple[str, ...]
    adjacent_operands: tuple[str, ...]
    """The operands that differ between the lanes of one vector: in any way, or by one value each."""
    row_operands: tuple[str, ...]
    """Those that differ between the rows of one step. The others are read once for all rows."""
    line_bytes: int
    spreads: bool = False
    """All lanes of a row are one element of the source."""
    data_rows: int | None = None
    """If all records start with so many rows of data and end in padding, as RGB does in blocks of 4."""

    @property
    def row_bytes(self) -> int:
        return self.lanes * self.rule.dst.size

    @property
    def held_bytes(self) -> int:
        """The scratch memory of a step: for its rows, and then for the cells of whole lines."""
        return 2 * self.write.rows * self.row_bytes

    @property
    def rounds(self) -> int:
        """If a step's lines have too many rows for the registers, it streams them in so many rounds. Else 0."""
        is_held = self.write.is_line and self.write.rows > MOST_ROWS_IN_REGISTERS
        return is_held * CELL_BYTES // self.rule.dst.size

    @property
    def columns(self) -> Columns:
        patterns = ("rows",) * bool(self.row_columns) + ("lanes",) * bool(self.lane_columns)
        return (SRC, OUT, *self.rule.tracks, *patterns)

    @property
    def row_columns(self) -> Columns:
        """Where the rows of a group lie from its first, and whether each holds data."""
        names = (SRC, *self.row_operands, *["valid"] * self.rule.has(FILL)) if self.write.rows > 1 else ()
        return tuple(itertools.product(names, range(self.write.rows)))

    @property
    def lane_columns(self) -> Columns:
        """Where the lanes of a vector lie from its first."""
        tracks = (*self.gathered_operands, *(() if self.write.is_dense else (OUT,)))
        return tuple(itertools.product(tracks, range(self.lanes)))


class _MergeStep(NamedTuple):
    offsets: TableRow
    rows: TableRow
    lanes: TableRow
    source: Memory
    position: Position
    """Of the first lane of the first row, in the operands."""


@dataclass(frozen=True)
class Merger:
    """Writes the steps of one tile."""

    code: Builder
    key: Merging
    body: Body
    tables: TableRows
    vector_bytes: int
    held: Expr
    origin: Position
    out: Expr
    prefetch: Callable[[], None]
    """Takes a share of the next tile. A step that has rounds is too long to leave that to the turns."""

    def merge(self, offsets: TableRow, source: Expr) -> None:
        key = self.key
        step = _MergeStep(
            offsets,
            rows=self.tables.at(offsets["rows"], key.row_columns),
            lanes=self.tables.at(offsets["lanes"], key.lane_columns),
            source=Memory.at(source),
            position={track: self.origin[track] + offsets[track] for track in key.rule.tracks},
        )
        target = Memory.at(self.out + offsets[OUT])
        if key.rounds:
            self._stream_lines(step, target)
            return
        rows = self._rows(step, 0, key.write.rows)
        key.write.store_rows(self.code, target, rows, partial(step.lanes.item, OUT), key.line_bytes)

    def _stream_lines(self, step: _MergeStep, target: Memory) -> None:
        """Each cell of the lines is transposed apart, and waits in scratch memory."""
        code, key, size = self.code, self.key, self.key.rule.dst.size
        cell, held = CELL_BYTES // size, Memory.at(self.held + key.held_bytes // 2)
        with code.loop(0, const(key.write.rows, I64), cell) as first:
            for index, cells in enumerate(interleave(self._rows(step, first, cell))):
                code.store(held, (first + index) * key.row_bytes, cells)
        with code.loop(0, const(key.rounds, I64)) as round_:
            self.prefetch()
            for lane in range(0, key.lanes, cell):
                line = [
                    held.load((round_ + row) * key.row_bytes + lane * size, self.body.dst_type.times(cell))
                    for row in range(0, key.write.rows, cell)
                ]
                code.store(target, step.lanes.item(OUT, round_ + lane), vector(line), streaming=True)

    def _rows(self, step: _MergeStep, first: Expr | int, count: int) -> list[Expr]:
        code, sample = self.code, self._row(step, first)
        if count == 1 or count * instructions(sample, self.vector_bytes) <= _MAX_UNROLLED_INSTRUCTIONS:
            return [code.let(self._row(step, first + index) if index else sample) for index in range(count)]
        held = Memory.at(self.held)
        with code.loop(0, const(count, I64)) as row:
            code.store(held, row * self.key.row_bytes, self._row(step, row + first))
        return [code.let(held.load(index * self.key.row_bytes, sample.type)) for index in range(count)]

    def _row(self, step: _MergeStep, index: Expr | int) -> Expr:
        key, lanes = self.key, self.key.lanes
        position = {track: first + step.rows.item(track, index) for track, first in step.position.items()}
        for track in key.gathered_operands:
            position[track] = vector([position[track] + step.lanes[track, lane] for lane in range(lanes)])
        valid = None
        if key.data_rows and isinstance(index, int):
            if index >= key.data_rows:
                return self.body.fill(position).spread(lanes)
        elif ("valid", 0) in key.row_columns:
            valid = step.rows.item("valid", index).to(self.body.dst_type).spread(lanes).differs(0)
        stored = step.source.load(
            step.rows.item(SRC, index), self.body.src_type.times(1 if key.spreads else lanes)
        )
        return self.body(stored.spread(lanes), position, valid)
