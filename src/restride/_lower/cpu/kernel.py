"""The CPU's tile kernel.

A tile is seen as *rows* of *lanes*: a vector holds neighbouring lanes of one row. These stages move it:

    unpack  copies a source whose elements share bytes into scratch memory, with a byte for each,
            or samples a frame into it;
    split   transposes records of the source into rows, unless rows lie in the source as they are;
    merge   loads a group of rows, applies the rule, interleaves them and stores the records;
    flush   takes a tile that merge left in scratch memory to the destination: to stream it in whole lines,
            to pack elements that share bytes, or to draw it into a frame.

Where each record is a whole line of the destination, merge streams it there, and nothing is flushed.

The kernel knows no shapes. Each stage runs down a table of steps that `tables` has worked out, so that odd
extents, padding and blocks that do not nest cost it nothing. Where a step would not fit, the table moves it
back over its neighbour: no load or store is masked, and none strays.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from restride._arithmetic import round_up
from restride._ir import (
    I64,
    U8,
    Builder,
    Expr,
    Kernel,
    Memory,
    Type,
    const,
    instructions,
    intrinsic,
    minimum,
    select,
    vector,
)
from restride._lower.bits import pack_lanes, unpack_lanes
from restride._lower.body import Body
from restride._lower.casts import Native
from restride._lower.cpu.grid import Tile, TileFinder
from restride._lower.cpu.transposes import CELL_BYTES, LINE_BYTES, Read, Write, part, stream_lines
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

_MAX_UNROLLED_INSTRUCTIONS = 400
"""Rows that would take more are made in a loop. They are then slow enough to hide it, and LLVM is done sooner."""
_MAX_UNROLLED_PREFETCHES = 20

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
    def held_bytes(self) -> int:
        """The scratch memory of a merge step: for its rows, and for the cells of whole lines."""
        return 2 * self.write.rows * self.lanes * self.rule.dst.size

    @property
    def prefetched(self) -> tuple[str, ...]:
        """The arrays of which the next tile is asked for while this one is merged."""
        wanted = {SRC: not self.rule.sampling, DST: not (self.streams or self.rule.drawing)}
        return tuple(track for track in wanted if self.prefetches and wanted[track])

    def prefetch_columns(self, track: str) -> Columns:
        """Lines of the next tile that each merge step asks for, with some to spare for ragged rows."""
        touched = self.write.rows * self.lanes * self.rule.element_bytes[track == DST]
        shares = CELL_BYTES // self.rule.dst.size if self.write.is_line else 1
        lines = round_up(math.ceil(touched * 9 / (8 * LINE_BYTES)), shares)
        return tuple((f"{track} ahead", line) for line in range(lines))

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
        names = (SRC, *self.rule.tracks, *["valid"] * self.has_padding) if self.write.rows > 1 else ()
        return tuple(itertools.product(names, range(self.write.rows)))

    @property
    def lane_columns(self) -> Columns:
        """Where the lanes of a vector lie from its first."""
        tracks = (*self.gathered_operands, *(() if self.write.is_dense else (OUT,)))
        return tuple(itertools.product(tracks, range(self.lanes)))

    @property
    def split_lane_columns(self) -> Columns:
        return tuple((SRC, lane) for lane in range(self.lanes))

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

    def item(self, name: str, index: Expr | int) -> Expr:
        """The column (name, index), of a series that starts at 0."""
        if isinstance(index, int) or (name, 0) not in self._offsets:
            return self[name, index]
        return self._memory.load(index * self._entry.size + self._offsets[name, 0], self._entry).to(I64)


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
                    self._merge(step, start, out, tile, partial(self._prefetch, step, ahead))
            if self.key.flushes:
                (self._draw if self.key.rule.drawing else self._flush)(shape, tile)
        code.effect("store_fence")
        return code.finish("tiles")

    @property
    def _held(self) -> Expr:
        return self.scratch + self.code.field("held", I64)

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
        for index, row in enumerate(read.load_rows(Memory.at(start), row_type, partial(pattern.item, SRC))):
            self.code.store(stage, index * row_type.size, row)

    def _prefetch(self, step: _Record, ahead: Mapping[str, Expr], share: Expr | int, shares: int) -> None:
        """Ask for one of so many shares of a step's lines."""
        for track, address in ahead.items():
            count = len(self.key.prefetch_columns(track)) // shares
            if count <= _MAX_UNROLLED_PREFETCHES:
                for index in range(count):
                    self.code.effect("prefetch", address + step.item(f"{track} ahead", share * count + index))
                continue
            with self.code.loop(0, const(count, I64)) as line:
                self.code.effect("prefetch", address + step.item(f"{track} ahead", line + share * count))

    def _merge(
        self, step: _Record, start: Expr, out: Expr, tile: Tile, prefetch: Callable[[Expr | int, int], None]
    ) -> None:
        key, lanes = self.key, self.key.lanes
        rows, pattern = (
            self._record(step["rows"], key.row_columns),
            self._record(step["lanes"], key.lane_columns),
        )
        firsts = {track: tile.origin[track] + step[track] for track in key.rule.tracks}

        def row(index: Expr | int) -> Expr:
            position = {track: first + rows.item(track, index) for track, first in firsts.items()}
            for track in key.gathered_operands:
                position[track] = vector([position[track] + pattern[track, lane] for lane in range(lanes)])
            valid = None
            if ("valid", 0) in key.row_columns:
                valid = rows.item("valid", index).to(self.body.dst_type).spread(lanes).differs(0)
            stored = Memory.at(start).load(rows.item(SRC, index), self.body.src_type.times(lanes))
            return self.body(stored, position, valid)

        target, offset_of = Memory.at(out + step[OUT]), partial(pattern.item, OUT)
        if key.write.is_line:
            held = Memory.at(self._held + key.held_bytes // 2)
            row_type = self.body.dst_type.times(lanes)
            stream_lines(
                self.code,
                target,
                partial(self._rows, row),
                offset_of,
                row_type=row_type,
                held=held,
                meanwhile=prefetch,
            )
        else:
            prefetch(0, 1)
            key.write.store_rows(self.code, target, self._rows(row, 0, key.write.rows), offset_of)

    def _rows(self, row: Callable[[Expr | int], Expr], first: Expr | int, count: int) -> list[Expr]:
        code, sample = self.code, row(first)
        if count == 1 or count * instructions(sample, self.key.vector_bytes) <= _MAX_UNROLLED_INSTRUCTIONS:
            return [code.let(row(first + index)) for index in range(count)]
        held, size = Memory.at(self._held), sample.type.size
        with code.loop(0, const(count, I64)) as index:
            code.store(held, index * size, row(index + first))
        return [code.let(held.load(index * size, sample.type)) for index in range(count)]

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
