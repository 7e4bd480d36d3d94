"""The CPU's tile kernel.

A tile is seen as *rows* of *lanes*: a vector holds neighbouring lanes of one row. These stages move it:

    unpack  copies a source whose elements share bytes into scratch memory, with a byte for each,
            or samples a frame into it;
    split   transposes records of the source into rows, unless rows lie in the source as they are;
    merge   loads a group of rows, applies the rule, interleaves them and stores the records;
    flush   takes a tile that merge left in scratch memory to the destination: to stream it in whole lines,
            to pack elements that share bytes, or to draw it into a frame.

Where each record is a whole line of the destination, merge streams it from the registers, and nothing is flushed.

The kernel knows no shapes. Each stage runs down a table of steps that `tables` has worked out, so that odd
extents, padding and blocks that do not nest cost it nothing. Where a step would not fit, the table moves it
back over its neighbour: no load or store is masked, and none strays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from restride._ir import (
    I64,
    U8,
    Builder,
    Expr,
    Kernel,
    Memory,
    Type,
    const,
    intrinsic,
    minimum,
    select,
    vector,
)
from restride._lower.bits import pack_lanes, unpack_lanes
from restride._lower.body import Body
from restride._lower.casts import Native
from restride._lower.cpu.grid import Tile, TileFinder
from restride._lower.cpu.transposes import LINE_BYTES, Read, Write, part
from restride._lower.frames.drawer import Drawer
from restride._lower.frames.sampler import Sampler
from restride._nest import DST, SRC
from restride._rule import FILL, Rule

OUT = "out"
"""The track on which merge stores: into scratch memory if the tile is flushed, else into the destination."""
RAW = "raw"
"""The source's own offsets, where SRC has those of its unpacked copy."""

UNPACK, SPLIT, MERGE, FILLS, RUNS = "unpack", "split", "merge", "fills", "runs"
SHAPE_COLUMNS = (
    *((table, column) for table in (UNPACK, SPLIT, MERGE, FILLS, RUNS) for column in ("start", "stop")),
    (SPLIT, "strip"),
    (MERGE, "strip"),
    "strips",
)
"""What the kernel reads about each shape of tile. A strip is as much as is split before it is merged."""
SPAN_COLUMNS = (OUT, DST, "length")
UNPACK_COLUMNS = (SRC, RAW, "length")

Columns = tuple[Hashable, ...]


@dataclass(frozen=True)
class TileKernel:
    rule: Rule
    native: Native
    vector_bytes: int
    lanes: int
    read: Read | None
    write: Write
    gathered_operands: tuple[str, ...]
    adjacent_operands: tuple[str, ...]
    """The operands that differ between the lanes of one vector: in any way, or by one value each."""
    finder: TileFinder
    entry: Type
    """The type of the tables' entries."""
    flushes: bool
    """If not, merge stores straight into the destination."""
    streams: bool
    """The destination is written past the cache."""
    prefetches: bool

    @property
    def has_padding(self) -> bool:
        return self.rule.has(FILL)

    @property
    def unpacks(self) -> bool:
        return self.rule.src_granule > 1

    @property
    def prefetched(self) -> tuple[str, ...]:
        """The arrays of which the next tile is asked for while this one is merged."""
        wanted = {SRC: not self.rule.sampling, DST: not (self.streams or self.rule.drawing)}
        return tuple(track for track in wanted if self.prefetches and wanted[track])

    def prefetch_columns(self, track: str) -> Columns:
        """Lines of the next tile that each merge step asks for, with some to spare for ragged rows."""
        touched = self.write.rows * self.lanes * self.rule.element_bytes[track == DST]
        return tuple(("prefetch", track, line) for line in range(math.ceil(touched * 9 / (8 * LINE_BYTES))))

    @property
    def split_columns(self) -> Columns:
        return (SRC, "stage", *(() if self.read and self.read.stride else ("lanes",)))

    @property
    def merge_columns(self) -> Columns:
        patterns = ("rows",) * bool(self.row_columns) + ("lanes",) * bool(self.lane_columns)
        return (
            SRC,
            OUT,
            *self.rule.tracks,
            *patterns,
            *(column for track in self.prefetched for column in self.prefetch_columns(track)),
        )

    @property
    def row_columns(self) -> Columns:
        """Where the rows of a group lie from its first, and whether each holds data."""
        rows = range(self.write.rows)
        offsets = [(track, row) for track in (SRC, *self.rule.tracks) for row in rows[1:]]
        return (*offsets, *(("valid", row) for row in rows if self.has_padding and len(rows) > 1))

    @property
    def lane_columns(self) -> Columns:
        """Where the lanes of a vector lie from its first."""
        tracks = (*self.gathered_operands, *(() if self.write.is_dense else (OUT,)))
        return tuple((track, lane) for track in tracks for lane in range(1, self.lanes))

    @property
    def split_lane_columns(self) -> Columns:
        return tuple((SRC, lane) for lane in range(1, self.lanes))

    def build(self) -> Kernel:
        return _Writer(self).kernel()


class _Record:
    """One row of a table. An offset that the table does not list is 0."""

    def __init__(self, address: Expr, columns: Columns, entry: Type) -> None:
        self._memory, self._entry = Memory.at(address), entry
        self._offsets = {column: index * entry.size for index, column in enumerate(columns)}

    def __getitem__(self, column: Hashable) -> Expr:
        if column not in self._offsets:
            return const(0, I64)
        return self._memory.load(self._offsets[column], self._entry).to(I64)


class _Writer:
    def __init__(self, key: TileKernel) -> None:
        self.key, self.code = key, Builder()
        self.body = Body(self.code, key.rule, key.native, dict.fromkeys(key.adjacent_operands, key.lanes))
        self.tables = self.code.field("tables_address", I64)
        self.src, self.dst, self.scratch = (intrinsic(name, I64) for name in (SRC, DST, "scratch"))

    def kernel(self) -> Kernel:
        code = self.code
        first, last = intrinsic("first", I64), intrinsic("last", I64)
        with self.key.finder.each_tile(code, self.tables, first, last) as (tile, following):
            shape = self._record(tile.shape, SHAPE_COLUMNS)
            out = code.let(self.scratch if self.key.flushes else self.dst + tile.origin[DST])
            if self.key.has_padding:
                self._fill(shape, out)
            source, rule = self._source(shape, tile), self.key.rule
            arrays = {SRC: (self.src, rule.src_packing.shift), DST: (self.dst, rule.dst_packing.shift)}
            ahead = {
                track: code.let(start + (following[track] >> shift))
                for track, (start, shift) in arrays.items()
                if track in self.key.prefetched
            }
            with code.loop(0, code.let(shape["strips"])) as strip:
                if self.key.read:
                    with self._strip(shape, SPLIT, strip, self.key.split_columns, source) as step:
                        self._split(self.key.read, *step)
                rows = self._stage if self.key.read else source
                with self._strip(shape, MERGE, strip, self.key.merge_columns, rows) as (step, start):
                    for track, address in ahead.items():
                        for column in self.key.prefetch_columns(track):
                            code.effect("prefetch", address + step[column])
                    self._merge(step, start, out, tile)
            if self.key.flushes:
                (self._draw if self.key.rule.drawing else self._flush)(shape, tile)
        code.effect("store_fence")
        return code.finish("tiles")

    @property
    def _stage(self) -> Expr:
        return self.scratch + self.code.field("stage", I64)

    def _record(self, offset: Expr, columns: Columns) -> _Record:
        return _Record(self.tables + offset, columns, self.key.entry)

    @contextmanager
    def _records(self, start: Expr, stop: Expr, columns: Columns) -> Iterator[_Record]:
        with self.code.loop(
            self.tables + start, self.tables + stop, len(columns) * self.key.entry.size
        ) as address:
            yield _Record(address, columns, self.key.entry)

    @contextmanager
    def _strip(
        self, shape: _Record, table: str, strip: Expr, columns: Columns, source: Expr
    ) -> Iterator[tuple[_Record, Expr]]:
        """Each step of one strip, with the address that it reads from."""
        length = shape[table, "strip"]
        start = shape[table, "start"] + strip * length
        self.code.let(source)
        with self._records(start, minimum(start + length, shape[table, "stop"]), columns) as step:
            yield step, source + step[SRC]

    def _source(self, shape: _Record, tile: Tile) -> Expr:
        """Where the tile starts, in the source or once it has been brought into scratch memory."""
        if not self.key.unpacks:
            return self.src + tile.origin[SRC]
        start = self.code.let(self.scratch + self.code.field("unpacked", I64))
        with self._records(shape[UNPACK, "start"], shape[UNPACK, "stop"], UNPACK_COLUMNS) as run:
            begin = tile.origin[SRC] + run[RAW]
            first, end = (
                self.code.let(begin & -self.key.rule.src_granule),
                self.code.let(begin + run["length"]),
            )
            to_scratch = self.code.let(start + run[SRC] - begin)
            (self._sample if self.key.rule.sampling else self._unpack)(first, end, to_scratch)
        return start

    def _unpack(self, first: Expr, end: Expr, to_scratch: Expr) -> None:
        code, packing = self.code, self.key.rule.src_packing
        source = Memory.at(code.let(self.src + (first >> packing.shift)))
        target = Memory.at(code.let(first + to_scratch))

        def unpack(offset: Expr, width: int) -> None:
            code.store(
                target, offset << packing.shift, unpack_lanes(source.load(offset, U8.times(width)), packing)
            )

        self._in_pieces(end - first + (packing.per_byte - 1) >> packing.shift, unpack)

    def _sample(self, first: Expr, end: Expr, to_scratch: Expr) -> None:
        code, sampling = self.code, self.key.rule.sampling
        assert sampling
        with code.loop(first, end, sampling.word) as word:
            target = Memory.at(code.let(word + to_scratch))
            Sampler(code, sampling, self.key.vector_bytes // 4).word(word, partial(code.store, target))

    def _draw(self, shape: _Record, tile: Tile) -> None:
        code, drawing = self.code, self.key.rule.drawing
        assert drawing
        with (
            self._records(shape[RUNS, "start"], shape[RUNS, "stop"], SPAN_COLUMNS) as run,
            code.loop(0, run["length"], drawing.word) as word,
        ):
            staged = Memory.at(code.let(self.scratch + run[OUT] + word))
            Drawer(code, drawing).word(tile.origin[DST] + run[DST] + word, staged.load)

    def _split(self, read: Read, step: _Record, start: Expr) -> None:
        pattern = self._record(step["lanes"], self.key.split_lane_columns)
        row_type = self.body.src_type.times(self.key.lanes)
        stage = Memory.at(self._stage + step["stage"])
        for index, row in enumerate(
            read.load_rows(Memory.at(start), row_type, lambda lane: pattern[SRC, lane])
        ):
            self.code.store(stage, index * row_type.size, row)

    def _merge(self, step: _Record, start: Expr, out: Expr, tile: Tile) -> None:
        key, lanes = self.key, self.key.lanes
        rows, pattern = (
            self._record(step["rows"], key.row_columns),
            self._record(step["lanes"], key.lane_columns),
        )
        firsts = {track: tile.origin[track] + step[track] for track in key.rule.tracks}

        def row(index: int) -> Expr:
            position = {track: first + rows[track, index] for track, first in firsts.items()}
            for track in key.gathered_operands:
                position[track] = vector([position[track] + pattern[track, lane] for lane in range(lanes)])
            valid = None
            if ("valid", index) in key.row_columns:
                valid = rows["valid", index].to(self.body.dst_type).spread(lanes).differs(0)
            stored = Memory.at(start).load(rows[SRC, index], self.body.src_type.times(lanes))
            return self.code.let(self.body(stored, position, valid))

        values = [row(index) for index in range(key.write.rows)]
        key.write.store_rows(self.code, Memory.at(out + step[OUT]), values, lambda lane: pattern[OUT, lane])

    def _fill(self, shape: _Record, out: Expr) -> None:
        size = self.key.rule.dst.size
        count = self.key.vector_bytes // size
        # The two halves of a complex number may have different fills.
        halves = vector([const(lane % 2 * size, I64) for lane in range(count)])
        pattern = self.code.let(self.body.fill({FILL: halves}).spread(count).view(U8))
        with self._records(shape[FILLS, "start"], shape[FILLS, "stop"], SPAN_COLUMNS) as span:
            self._write_span(out + span[OUT], span["length"], lambda _, width: part(pattern, 0, width))

    def _flush(self, shape: _Record, tile: Tile) -> None:
        """A line that two tiles share waits in scratch memory, before its run, for the second to finish it."""
        code, width, packing = self.code, self.key.vector_bytes, self.key.rule.dst_packing
        with self._records(shape[RUNS, "start"], shape[RUNS, "stop"], SPAN_COLUMNS) as run:
            begin = code.let(self.dst + (tile.origin[DST] + run[DST] >> packing.shift))
            end = code.let(begin + (run["length"] + (packing.per_byte - 1) >> packing.shift))
            to_scratch = code.let(self.scratch + run[OUT] - (begin << packing.shift))

            def staged(address: Expr) -> Memory:
                return Memory.at((address << packing.shift) + to_scratch)

            def piece(address: Expr, size: int) -> Expr:
                return pack_lanes(staged(address).load(0, U8.times(size * packing.per_byte)), packing)

            def copy(start: Expr, stop: Expr) -> None:
                self._write_span(start, stop - start, lambda offset, size: piece(start + offset, size))

            if packing.per_byte > 1:
                with code.loop(run["length"], end - begin << packing.shift) as spare:
                    code.store(staged(begin), spare, const(0, U8))
            if not self.key.streams:
                copy(begin, end)
                return
            rounded_up = minimum(begin + (LINE_BYTES - 1) & -LINE_BYTES, end)
            first_line = code.let(select(tile.joins_previous, begin & -LINE_BYTES, rounded_up))
            past_lines = code.let(first_line + (end - first_line & -LINE_BYTES))
            with code.when(begin < first_line):
                copy(begin, first_line)
            with code.loop(first_line, past_lines, LINE_BYTES) as line:
                for offset in range(0, LINE_BYTES, width):
                    code.store(Memory.at(line), offset, piece(line + offset, width), streaming=True)
            with code.when(past_lines < end):
                with code.when(tile.joins_next):
                    line_type = U8.times(LINE_BYTES * packing.per_byte)
                    code.store(staged(begin), -line_type.size, staged(end).load(-line_type.size, line_type))
                with code.otherwise():
                    copy(past_lines, end)

    def _write_span(self, start: Expr, length: Expr, piece: Callable[[Expr, int], Expr]) -> None:
        target = Memory.at(self.code.let(start))
        self._in_pieces(length, lambda offset, width: self.code.store(target, offset, piece(offset, width)))

    def _in_pieces(self, length: Expr, act: Callable[[Expr, int], None]) -> None:
        """Cover exactly `length` bytes with the widest pieces that fit; the last may overlap the one before."""
        code = self.code

        def with_widths(widths: Sequence[int]) -> None:
            width = widths[0]
            with code.when(length >= width):
                with code.loop(0, length - width, width) as offset:
                    act(offset, width)
                act(length - width, width)
            if widths[1:]:
                with code.otherwise():
                    with_widths(widths[1:])

        with_widths([width for width in (64, 32, 16, 8, 4, 2, 1) if width <= self.key.vector_bytes])
