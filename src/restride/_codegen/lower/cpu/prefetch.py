"""Asking for the lines of the next tile, a share in each turn of this one."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from restride._codegen.ir import Builder, Expr, Op, minimum
from restride._codegen.lower.cpu.arrangement import Indices
from restride._codegen.lower.cpu.table_rows import TableRow, TableRows

PREFETCH_COLUMNS = tuple(range(4))
"""Several lines to a row, so that the loop costs little."""


def prefetching(
    code: Builder, tables: TableRows, addresses: Mapping[str, Expr], shape: TableRow, shares: Expr
) -> Callable[[], None]:
    """A function that takes the next of so many shares. The addresses and the shape are the next tile's."""
    row_bytes, arrays = tables.row_bytes(PREFETCH_COLUMNS), []
    for track, address in addresses.items():
        start, end = shape[track, "start"], code.let(shape[track, "stop"])
        share = ((end - start) // row_bytes + shares - 1) // shares * row_bytes
        arrays.append((code.let(address), code.variable(start), code.let(share), end))

    def take_share() -> None:
        for address, next_row, share, end in arrays:
            first = code.get(next_row)
            stop = code.let(minimum(first + share, end))
            with tables.each(first, stop, PREFETCH_COLUMNS) as lines:
                for column in PREFETCH_COLUMNS:
                    code.effect(Op.PREFETCH, address + lines[column])
            code.set(next_row, stop)

    return take_share


def lines_to_prefetch(offsets: Indices, line_bytes: int) -> Indices:
    """Rows of some of the offsets, in order, that touch every line that all do, however the tile is aligned."""
    offsets = np.sort(offsets)
    starts_run = np.diff(offsets, prepend=offsets[:1] - 2 * line_bytes) > line_bytes
    line = (offsets - offsets[starts_run][starts_run.cumsum() - 1]) // line_bytes
    lines = offsets[starts_run | (np.diff(line, prepend=0) > 0) | np.roll(starts_run, -1)]
    lines = np.append(lines, lines[-1:].repeat(-len(lines) % len(PREFETCH_COLUMNS)))
    return lines.reshape(-1, len(PREFETCH_COLUMNS))
