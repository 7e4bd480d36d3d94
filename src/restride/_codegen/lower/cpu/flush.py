"""The tile kernel's flush stage, which takes a tile from scratch memory to the destination.

A core reads and writes memory fastest when it does both at once. So a tile that is streamed leaves a few lines at a
time, between the steps that make the next tile in a second buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride._base.dtypes import Packing
from restride._codegen.ir import BOOL, I64, U8, Builder, Expr, Memory, Op, Variable, const, minimum, select
from restride._codegen.lower.bits import pack_lanes
from restride._codegen.lower.cpu.grid import Tile
from restride._codegen.lower.cpu.table_rows import OUT, RUNS, SPAN_COLUMNS, TableRow, TableRows
from restride._describe.nest import DST

ALL_LINES = 1 << 20
"""More than any tile has."""


def in_pieces(code: Builder, length: Expr, widest: int, act: Callable[[Expr, int], None]) -> None:
    """Cover exactly `length` bytes with the widest pieces that fit; the last may overlap the one before."""

    def with_widths(widths: Sequence[int]) -> None:
        width = widths[0]
        with code.when(length >= width):
            if width == widest:
                with code.loop(0, length - width, width) as offset:
                    act(offset, width)
            elif width > 1:
                act(const(0, I64), width)
            act(length - width, width)
        if widths[1:]:
            with code.otherwise():
                with_widths(widths[1:])

    with_widths([width for width in (64, 32, 16, 8, 4, 2, 1) if width <= widest])


class Flusher(NamedTuple):
    code: Builder
    tables: TableRows
    dst: Expr
    packing: Packing
    vector_bytes: int

    def flush(self, shape: TableRow, tile: Tile, buffer: Expr) -> None:
        with self.tables.each(shape[RUNS, "start"], shape[RUNS, "stop"], SPAN_COLUMNS) as run:
            self.copy(*self.locate(run, tile.origin[DST], buffer))

    def locate(self, run: TableRow, origin: Expr, buffer: Expr) -> tuple[Expr, Expr, Expr]:
        """The addresses between which a run belongs, and what leads from those to its bytes in the buffer."""
        code, (per_byte, shift) = self.code, (self.packing.per_byte, self.packing.shift)
        begin = code.let(self.dst + (origin + run[DST] >> shift))
        end = code.let(begin + (run["length"] + (per_byte - 1) >> shift))
        if per_byte > 1:
            with code.loop(run["length"], end - begin << shift) as spare:
                code.store(Memory.at(buffer + run[OUT]), spare, const(0, U8))
        return begin, end, code.let(buffer + run[OUT] - (begin << shift))

    def staged(self, address: Expr, to_buffer: Expr) -> Memory:
        return Memory.at((address << self.packing.shift) + to_buffer)

    def piece(self, address: Expr, to_buffer: Expr, size: int) -> Expr:
        unpacked = self.staged(address, to_buffer).load(0, U8.times(size * self.packing.per_byte))
        return pack_lanes(unpacked, self.packing)

    def copy(self, begin: Expr, end: Expr, to_buffer: Expr) -> None:
        def store(offset: Expr, size: int) -> None:
            self.code.store(Memory.at(begin), offset, self.piece(begin + offset, to_buffer, size))

        in_pieces(self.code, end - begin, self.vector_bytes, store)


class _Waiting(NamedTuple):
    """The tile that has been made, and how far it has been streamed."""

    buffer: Variable
    origin: Variable
    run: Variable
    past_runs: Variable
    line: Variable
    past_lines: Variable
    to_buffer: Variable
    joins_previous: Variable
    joins_next: Variable


class Streamer:
    def __init__(self, flusher: Flusher, line_bytes: int, first: Expr, second: Expr) -> None:
        """The last two are the addresses of the buffers."""
        code = flusher.code
        self._flusher, self._code, self._line_bytes, self._both = flusher, code, line_bytes, first + second
        self._waiting = _Waiting(*map(code.variable, (second, *[const(0, I64)] * 6, *[const(0, BOOL)] * 2)))

    def free_buffer(self) -> Expr:
        return self._both - self._code.get(self._waiting.buffer)

    def take(self, shape: TableRow, tile: Tile) -> None:
        """The tile in the free buffer is made, and the one before it has left."""
        code, waiting = self._code, self._waiting
        code.set(waiting.buffer, self.free_buffer())
        code.set(waiting.origin, tile.origin[DST])
        code.set(waiting.run, shape[RUNS, "start"])
        code.set(waiting.past_runs, shape[RUNS, "stop"])
        code.set(waiting.joins_previous, tile.joins_previous)
        code.set(waiting.joins_next, tile.joins_next)

    def stream(self, lines: Expr, making: Tile | None = None) -> None:
        """So many more of the waiting tile, or all that it has left."""
        code, waiting, width = self._code, self._waiting, self._flusher.vector_bytes
        allowance = code.variable(lines * self._line_bytes)
        with code.repeat_while(goes_on := code.variable(const(1, BOOL))):
            first, to_buffer, allowed = map(code.get, (waiting.line, waiting.to_buffer, allowance))
            past = code.let(minimum(first + allowed, code.get(waiting.past_lines)))
            with code.loop(first, past, self._line_bytes) as line:
                for offset in range(0, self._line_bytes, width):
                    piece = self._flusher.piece(line + offset, to_buffer, width)
                    code.store(Memory.at(line), offset, piece, streaming=True)
            code.set(waiting.line, past)
            code.set(allowance, allowed - (past - first))
            has_runs = code.get(waiting.run) < code.get(waiting.past_runs)
            code.set(goes_on, has_runs & (past < first + allowed))
            with code.when(code.get(goes_on)):
                self._start_run(making)

    def _start_run(self, making: Tile | None) -> None:
        """Its ends get plain stores, unless they share their lines with this thread's neighbouring tiles."""
        code, flusher, waiting, line_bytes = self._code, self._flusher, self._waiting, self._line_bytes
        row, buffer = code.get(waiting.run), code.get(waiting.buffer)
        code.set(waiting.run, row + flusher.tables.row_bytes(SPAN_COLUMNS))
        begin, end, to_buffer = flusher.locate(
            flusher.tables.at(row, SPAN_COLUMNS), code.get(waiting.origin), buffer
        )
        rounded_up = minimum(begin + (line_bytes - 1) & -line_bytes, end)
        first_line = code.let(select(code.get(waiting.joins_previous), begin & -line_bytes, rounded_up))
        past_lines = code.let(first_line + (end - first_line & -line_bytes))
        with code.when(begin < first_line):
            flusher.copy(begin, first_line, to_buffer)
        with code.when(past_lines < end):
            with code.when(code.get(waiting.joins_next)):
                # The line waits just before the same run of the next tile, which will finish it.
                line_type = U8.times(line_bytes * flusher.packing.per_byte)
                unfinished = flusher.staged(end, to_buffer).load(-line_type.size, line_type)
                to_free_buffer = to_buffer + (self.free_buffer() - buffer)
                code.store(flusher.staged(begin, to_free_buffer), -line_type.size, unfinished)
            with code.otherwise():
                flusher.copy(past_lines, end, to_buffer)
        if making:
            # A plain store that misses the cache would hold up all stores behind it.
            distance = making.origin[DST] - code.get(waiting.origin) >> flusher.packing.shift
            for edge, inside, is_joined in ((begin, 0, making.joins_previous), (end, -1, making.joins_next)):
                with code.when(~is_joined & (edge + distance & line_bytes - 1).differs(0)):
                    code.effect(Op.PREFETCH, edge + distance + inside)
        code.set(waiting.line, first_line)
        code.set(waiting.past_lines, past_lines)
        code.set(waiting.to_buffer, to_buffer)
