"""Asking for the lines of the next tile, a share in each turn of this one."""

from __future__ import annotations

import numpy as np

from restride._codegen.ir import Builder, Expr, Op, minimum
from restride._codegen.lower.cpu.arrangement import Indices
from restride._codegen.lower.cpu.table_rows import TableRow, TableRows

PREFETCH_COLUMNS = tuple(range(4))
"""Several lines to a row, so that the loop costs little."""


class Prefetcher:
    def __init__(
        self, code: Builder, tables: TableRows, track: str, address: Expr, shape: TableRow, turns: Expr
    ) -> None:
        """The address and the shape are the next tile's."""
        start, row_bytes = shape[track, "start"], tables.row_bytes(PREFETCH_COLUMNS)
        self._code, self._tables, self._address = code, tables, code.let(address)
        self._next, self._stop = code.variable(start), code.let(shape[track, "stop"])
        self._share = code.let(((self._stop - start) // row_bytes + turns - 1) // turns * row_bytes)

    def take_turn(self) -> None:
        code = self._code
        first = code.get(self._next)
        stop = code.let(minimum(first + self._share, self._stop))
        with self._tables.each(first, stop, PREFETCH_COLUMNS) as lines:
            for column in PREFETCH_COLUMNS:
                code.effect(Op.PREFETCH, self._address + lines[column])
        code.set(self._next, stop)


def lines_to_prefetch(offsets: Indices, line_bytes: int) -> Indices:
    """Rows of some of the offsets, in order, that touch every line that all do, however the tile is aligned."""
    offsets = np.sort(offsets)
    starts_run = np.diff(offsets, prepend=offsets[:1] - 2 * line_bytes) > line_bytes
    line = (offsets - offsets[starts_run][starts_run.cumsum() - 1]) // line_bytes
    lines = offsets[starts_run | (np.diff(line, prepend=0) > 0) | np.roll(starts_run, -1)]
    lines = np.append(lines, lines[-1:].repeat(-len(lines) % len(PREFETCH_COLUMNS)))
    return lines.reshape(-1, len(PREFETCH_COLUMNS))
