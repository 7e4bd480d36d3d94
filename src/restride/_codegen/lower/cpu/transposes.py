"""Register transposes between *records*, which lie together in memory, and *rows*, which fill vectors.

Only the shuffles that every CPU does quickly are used. A vector is a series of 16-byte *cells*, and no
element moves from one cell to another: cells find their places by being loaded and stored one at a time.

With four elements in a cell, four rows become four records in two rounds of zipping halves:

    a0 a1 a2 a3      a0 c0 a1 c1      a0 b0 c0 d0
    b0 b1 b2 b3      a2 c2 a3 c3      a1 b1 c1 d1
    c0 c1 c2 c3      b0 d0 b1 d1      a2 b2 c2 d2
    d0 d1 d2 d3      b2 d2 b3 d3      a3 b3 c3 d3

Records of 3, 5, 6 ... elements go through the network for the next power of two, with one more shuffle
that opens or closes the gaps. Arm needs no network for dense records of 2 to 4: it has *structure* loads and stores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride._base.arithmetic import power_of_two_from
from restride._codegen.ir import Builder, Expr, Memory, Type, shuffle, uint, vector

CELL_BYTES, MOST_ROWS_IN_REGISTERS = 16, 16

LaneOffset = Callable[[int], Expr]
"""Where the record of each lane lies, in bytes from the first."""


class Read(NamedTuple):
    """Loads one record for each lane."""

    rows: int
    """The elements in a record. A power of two, unless there is a stride."""
    stride: int | None = None
    """The elements from one record to the next, if the kernel knows that. Short records then share loads."""
    fills_cell: bool = False

    @property
    def network(self) -> int:
        return self.rows if self.fills_cell else power_of_two_from(abs(self.stride or self.rows))

    def load_rows(self, memory: Memory, row_type: Type, offset_of: LaneOffset) -> list[Expr]:
        cell = CELL_BYTES * 8 // row_type.bits
        per_cell = cell // self.network
        vectors = []
        for index in range(self.network):
            firsts = range(index * per_cell, row_type.lanes, cell)
            loads = [
                self._load_cell(memory, row_type, range(first, first + per_cell), offset_of)
                for first in firsts
            ]
            vectors.append(_rearrange(vector([value for value, _ in loads]), [order for _, order in loads]))
        return interleave(vectors, unit=per_cell)[: self.rows]

    def _load_cell(
        self, memory: Memory, row_type: Type, lanes: range, offset_of: LaneOffset
    ) -> tuple[Expr, list[int | None]]:
        """A cell that holds the records of some lanes, and the order that would sort it by row."""
        size, cell = row_type.bits // 8, CELL_BYTES * 8 // row_type.bits
        if self.stride:
            starts = [lane * self.stride for lane in lanes]
            # The last cell is loaded early enough to end where the last record does.
            window = min(*starts, max(0, (row_type.lanes - 1) * self.stride) + self.rows - cell)
            value, starts = (
                memory.load(window * size, row_type.times(cell)),
                [start - window for start in starts],
            )
        else:
            record = row_type.times(cell) if self.rows == cell else uint(self.rows * row_type.bits)
            value = vector([memory.load(offset_of(lane), record) for lane in lanes]).view(row_type.times(1))
            starts = list(range(0, cell, self.rows))
        return value, [
            start + row if row < self.rows else None for row in range(self.network) for start in starts
        ]


class Write(NamedTuple):
    """Stores one record for each lane."""

    rows: int
    """The elements in a record. A power of two, unless the records are dense."""
    is_dense: bool
    """Each record starts where the one before ends."""
    is_line: bool = False
    """Each record, or else all dense ones together, make whole lines of the destination. Merge streams them there."""

    @property
    def network(self) -> int:
        return power_of_two_from(self.rows)

    def store_rows(
        self, code: Builder, memory: Memory, rows: Sequence[Expr], offset_of: LaneOffset, line_bytes: int
    ) -> None:
        if self.rows == 1 and self.is_dense:
            code.store(memory, 0, rows[0], streaming=self.is_line)
            return
        lanes, size = rows[0].type.lanes, rows[0].type.bits // 8
        cell = CELL_BYTES // size
        if self.rows > cell:
            count = lanes if self.is_dense else min(lanes, self.rows)
            for offset, whole in _long_records(rows, line_bytes):
                for first in range(0, lanes, count):
                    lane, within = divmod(offset + first * size, self.rows * size)
                    target = offset if self.is_dense else offset_of(lane) + within
                    code.store(memory, target, part(whole, first, count), streaming=self.is_line)
            return
        per_cell = cell // self.network
        vectors = interleave([*rows, *[rows[0]] * (self.network - self.rows)])
        if self.rows < self.network:
            used = [lane for lane in range(cell) if lane % self.network < self.rows]
            order = [*used, *[None] * (cell - len(used))]
            vectors = [_rearrange(records, [order] * (lanes // cell)) for records in vectors]

        for lane in range(0, lanes, per_cell):
            records = part(vectors[lane % cell // per_cell], lane - lane % cell, cell)
            if self.is_dense:
                # What a cell holds beyond its records is overwritten by the next, and cut off at the end.
                kept = part(records, 0, min(cell, (lanes - lane) * self.rows))
                code.store(memory, lane * self.rows * size, kept, streaming=self.is_line)
            elif per_cell == 1:
                code.store(memory, offset_of(lane), records)
            else:
                for index in range(per_cell):
                    code.store(
                        memory, offset_of(lane + index), records.view(uint(self.rows * size * 8)).lane(index)
                    )


def load_structures(memory: Memory, row_type: Type, count: int) -> list[Expr]:
    """Dense records of `count` elements, written as LLVM expects for Arm's ld2, ld3 and ld4."""
    whole = memory.load(0, row_type.times(count * row_type.lanes))
    return [shuffle(whole, whole, range(row, whole.type.lanes, count)) for row in range(count)]


def store_structures(code: Builder, memory: Memory, rows: Sequence[Expr]) -> None:
    lanes, padded = rows[0].type.lanes, [*rows, *rows[: len(rows) % 2]]
    halves = vector(padded[: len(padded) // 2]), vector(padded[len(padded) // 2 :])
    code.store(
        memory, 0, shuffle(*halves, (row * lanes + lane for lane in range(lanes) for row in range(len(rows))))
    )


def _long_records(rows: Sequence[Expr], line_bytes: int) -> list[tuple[int, Expr]]:
    """Records of several cells as whole vectors, for which cells do change vectors, and where those would lie."""
    lanes, size = rows[0].type.lanes, rows[0].type.bits // 8
    cell = CELL_BYTES // size
    networks = [interleave(rows[first : first + cell]) for first in range(0, len(rows), cell)]
    in_order, cells = [each for parts in zip(*networks, strict=True) for each in parts], lanes // cell
    vectors = {
        (index * len(rows) + first) * CELL_BYTES: whole
        for first in range(0, len(in_order), cells)
        for index, whole in enumerate(interleave(in_order[first : first + cells], cell, within=lanes))
    }
    # Vectors that are less than a line are stored in order, so that few lines are open at once.
    return sorted(vectors.items()) if cells * CELL_BYTES < line_bytes else list(vectors.items())


def part(whole: Expr, start: int, lanes: int) -> Expr:
    return shuffle(whole, whole, range(start, start + lanes))


def interleave(rows: Sequence[Expr], unit: int = 1, within: int = 0) -> list[Expr]:
    """Within each cell, or so many lanes, the results end to end hold unit 0 of every row, then unit 1, and so on."""
    vectors, half = list(rows), len(rows) // 2
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [
            _zip_halves(first, second, upper, unit, within) for first, second in pairs for upper in (0, 1)
        ]
    return vectors


def _zip_halves(first: Expr, second: Expr, upper: int, unit: int, within: int) -> Expr:
    lanes, cell = first.type.lanes, within or CELL_BYTES * 8 // first.type.bits
    order = [
        which + start + lane
        for half_start in range(upper * cell // 2, lanes, cell)
        for start in range(half_start, half_start + cell // 2, unit)
        for which in (0, lanes)
        for lane in range(unit)
    ]
    return shuffle(first, second, order)


def _rearrange(cells: Expr, orders: Sequence[Sequence[int | None]]) -> Expr:
    """Reorder the lanes of each cell, each by its own order."""
    picks = (
        None if lane is None else index * len(order) + lane
        for index, order in enumerate(orders)
        for lane in order
    )
    return shuffle(cells, cells, picks)
