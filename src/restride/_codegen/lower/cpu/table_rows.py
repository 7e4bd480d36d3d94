"""The names in the tile kernel's tables, and how the kernel reads them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from restride._codegen.ir import I64, Builder, Expr, Memory, Type, const
from restride._codegen.lower.schedule import TABLES
from restride._describe.nest import DST, SRC

OUT = "out"
"""The track on which merge stores: into scratch memory if the tile is flushed, else into the destination."""
RAW = "raw"
"""The source's own offsets, where SRC has those of its unpacked copy."""

UNPACK, FILLS, TURNS, RUNS, SPLIT, MERGE = "unpack", "fills", "turns", "runs", "split", "merge"
IS_RAGGED, SHARES = "is ragged", "shares of prefetching"
SHAPE_COLUMNS = (
    *itertools.product((UNPACK, FILLS, TURNS, RUNS, SRC, DST), ("start", "stop")),
    IS_RAGGED,
    SHARES,
)
"""What the kernel reads about each shape of tile. The tables SRC and DST have its lines in those arrays."""
TURN_COLUMNS = (*itertools.product((SPLIT, MERGE), ("start", "stop")), "lines")
"""A turn takes some steps of split, then some of merge, and then streams some lines of the tile before."""
SPAN_COLUMNS = (OUT, DST, "length")
UNPACK_COLUMNS = (SRC, RAW, "length")

Columns = tuple[Hashable, ...]


class TableRow:
    """One row of a table. An offset that the table does not list is 0."""

    def __init__(self, address: Expr, columns: Columns, entry: Type) -> None:
        self._memory, self._entry = Memory.at(address), entry
        self._offsets = {column: index * entry.size for index, column in enumerate(columns)}

    def __getitem__(self, column: Hashable) -> Expr:
        if column not in self._offsets:
            return const(0, I64)
        return self._memory.load(self._offsets[column], self._entry).to(I64)

    def item(self, name: str, index: Expr | int) -> Expr:
        """The column (name, index), of a series that starts at 0."""
        if (name, 0) not in self._offsets:
            return const(0, I64)
        return self._memory.load(index * self._entry.size + self._offsets[name, 0], self._entry).to(I64)


class TableRows:
    """All the tables. They lie in one block, and refer to one another by offsets in it."""

    def __init__(self, code: Builder, entry: Type) -> None:
        self._code, self._entry = code, entry
        self.address = code.field(TABLES, I64)

    def at(self, offset: Expr, columns: Columns) -> TableRow:
        return TableRow(self.address + offset, columns, self._entry)

    def row_bytes(self, columns: Columns) -> int:
        return len(columns) * self._entry.size

    @contextmanager
    def each(self, start: Expr, stop: Expr, columns: Columns) -> Iterator[TableRow]:
        with self._code.loop(self.address + start, self.address + stop, self.row_bytes(columns)) as address:
            yield TableRow(address, columns, self._entry)
