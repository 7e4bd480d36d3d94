"""The CPU's tile kernel.

A tile is seen as *rows* of *lanes*: a vector holds neighbouring lanes of one row. These stages move it:

    unpack  copies a source whose elements share bytes into scratch memory, with a byte for each,
            or has a loader compute it there;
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

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from restride._codegen.ir import (
    I64,
    U8,
    Builder,
    Expr,
    Kernel,
    Memory,
    Op,
    Type,
    const,
    minimum,
    parameter,
    select,
    vector,
)
from restride._codegen.lower.bits import pack_lanes, unpack_lanes
from restride._codegen.lower.body import Body
from restride._codegen.lower.cpu.grid import Tile, TileFinder
from restride._codegen.lower.cpu.merge import Merger, Merging
from restride._codegen.lower.cpu.pool import SCRATCH_HEADER_BYTES
from restride._codegen.lower.cpu.table_rows import (
    FILLS,
    IS_RAGGED,
    MERGE,
    OUT,
    RAW,
    RUNS,
    SHAPE_COLUMNS,
    SPAN_COLUMNS,
    SPLIT,
    UNPACK,
    UNPACK_COLUMNS,
    Columns,
    TableRow,
    TableRows,
)
from restride._codegen.lower.cpu.transposes import Read, part
from restride._codegen.lower.frames.drawer import Drawer
from restride._codegen.lower.ids import Slices
from restride._codegen.lower.indexing import Position
from restride._codegen.lower.loaders import loader_for
from restride._codegen.target import Native
from restride._describe.nest import DST, SRC
from restride._describe.rule import FILL, Rule


@dataclass(frozen=True)
class CpuTileKernel:
    native: Native
    vector_bytes: int
    read: Read | None
    merging: Merging
    finder: TileFinder
    entry: Type
    """The type of the tables' entries."""
    flushes: bool
    """If not, merge stores straight into the destination."""
    streams: bool
    """The destination is written past the cache."""
    slices: Slices | None = None
    ragged: CpuTileKernel | None = None
    """How to split and merge the tiles at the edges, if they are too narrow for this one's vectors."""

    @property
    def rule(self) -> Rule:
        return self.merging.rule

    @property
    def unpacks(self) -> bool:
        return self.rule.src_unit > 1

    @property
    def scratch_lead(self) -> int:
        """Flush keeps a line, unpacked, before the first run. This much of it does not fit the pool's header."""
        return max(self.merging.line_bytes * self.rule.dst_packing.per_byte - (SCRATCH_HEADER_BYTES - 64), 0)

    @property
    def split_columns(self) -> Columns:
        return (SRC, "stage", *(() if self.read and self.read.stride else ("lanes",)))

    @property
    def split_lane_columns(self) -> Columns:
        return tuple((SRC, lane) for lane in range(self.merging.lanes))

    def build(self) -> Kernel:
        return _TileWriter(self, Builder()).kernel()


class _TileWriter:
    def __init__(self, key: CpuTileKernel, code: Builder) -> None:
        self.key, self.code = key, code
        side_by_side = dict.fromkeys(key.merging.adjacent_operands, key.merging.lanes)
        self.body = Body(self.code, key.rule, key.native, side_by_side, key.vector_bytes)
        self.tables = TableRows(self.code, key.entry)
        self.src, self.dst = parameter(SRC), parameter(DST)
        self.scratch = parameter("scratch") + key.scratch_lead

    def kernel(self) -> Kernel:
        code, key = self.code, self.key
        with self._each_tile(parameter("first"), parameter("last")) as (tile, following):
            shape = self.tables.at(tile.shape, SHAPE_COLUMNS)
            out = code.let(self.scratch if key.flushes else self.dst + tile.origin[DST])
            if key.rule.has(FILL) and not key.rule.drawing:
                self._fill(shape, out)
            source = code.let(self._source(shape, tile))
            with code.when(shape[IS_RAGGED].equals(0)) if key.ragged else nullcontext():
                self.split_and_merge(shape, source, tile, following, out)
            if key.ragged:
                with code.otherwise():
                    _TileWriter(key.ragged, code).split_and_merge(shape, source, tile, following, out)
            if key.flushes:
                (self._draw if key.rule.drawing else self._flush)(shape, tile)
        code.effect(Op.STORE_FENCE)
        return code.finish("tiles")

    def split_and_merge(
        self, shape: TableRow, source: Expr, tile: Tile, following: Position, out: Expr
    ) -> None:
        code, key, merger = self.code, self.key, self._merger(tile, following, out)
        with code.loop(0, code.let(shape["strips"])) as strip:
            if key.read:
                with self._strip(shape, SPLIT, strip, key.split_columns, source) as step:
                    self._split(key.read, *step)
            rows = self._stage if key.read else source
            with self._strip(shape, MERGE, strip, key.merging.columns, rows) as step:
                merger.merge(*step)

    @contextmanager
    def _each_tile(self, first: Expr, last: Expr) -> Iterator[tuple[Tile, Position]]:
        code, finder, slices = self.code, self.key.finder, self.key.slices
        with finder.each_tile(code, self.tables.address, first, last) as (tile, following):
            if not slices:
                yield tile, following
                return
            _, own, is_wanted = slices.locate(code, tile.number, finder.tracks, I64)
            _, ahead, _ = slices.locate(code, minimum(tile.number + 1, last - 1), finder.tracks, I64)
            with code.when(is_wanted):
                origin = {track: code.let(tile.origin[track] + own[track]) for track in own}
                yield (
                    tile._replace(origin=origin),
                    {track: following[track] + ahead[track] for track in ahead},
                )

    @property
    def _stage(self) -> Expr:
        return self.scratch + self.code.field("stage", I64)

    def _merger(self, tile: Tile, following: Position, out: Expr) -> Merger:
        code, key = self.code, self.key
        arrays = {SRC: (self.src, key.rule.src_packing.shift), DST: (self.dst, key.rule.dst_packing.shift)}
        ahead = {
            track: code.let(start + (following[track] >> shift))
            for track, (start, shift) in arrays.items()
            if track in key.merging.prefetched
        }
        held = self.scratch + code.field("held", I64)
        return Merger(
            code, key.merging, self.body, self.tables, key.vector_bytes, held, tile.origin, out, ahead
        )

    @contextmanager
    def _strip(
        self, shape: TableRow, table: str, strip: Expr, columns: Columns, source: Expr
    ) -> Iterator[tuple[TableRow, Expr]]:
        """Each step of one strip, with the address that it reads from."""
        length = shape[table, "strip"]
        start = shape[table, "start"] + strip * length
        self.code.let(source)
        with self.tables.each(start, minimum(start + length, shape[table, "stop"]), columns) as step:
            yield step, source + step[SRC]

    def _source(self, shape: TableRow, tile: Tile) -> Expr:
        """Where the tile starts, in the source or once it has been brought into scratch memory."""
        if not self.key.unpacks:
            return self.src + tile.origin[SRC]
        start = self.code.let(self.scratch + self.code.field("unpacked", I64))
        with self.tables.each(shape[UNPACK, "start"], shape[UNPACK, "stop"], UNPACK_COLUMNS) as run:
            begin = tile.origin[SRC] + run[RAW]
            first, end = (
                self.code.let(begin & -self.key.rule.src_unit),
                self.code.let(begin + run["length"]),
            )
            to_scratch = self.code.let(start + run[SRC] - begin)
            loader = self.key.rule.loader and loader_for(
                self.code, self.key.rule.loader, self.key.native, self.key.vector_bytes
            )
            (loader.patches if loader else self._unpack)(first, end, to_scratch)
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

    def _draw(self, shape: TableRow, tile: Tile) -> None:
        code, drawing = self.code, self.key.rule.drawing
        assert drawing
        with (
            self.tables.each(shape[RUNS, "start"], shape[RUNS, "stop"], SPAN_COLUMNS) as run,
            code.loop(0, run["length"], drawing.patch_bytes) as patch,
        ):
            staged = Memory.at(code.let(self.scratch + run[OUT] + patch))
            Drawer(code, drawing).patch(tile.origin[DST] + run[DST] + patch, staged.load)

    def _split(self, read: Read, step: TableRow, start: Expr) -> None:
        pattern = self.tables.at(step["lanes"], self.key.split_lane_columns)
        row_type = self.body.src_type.times(self.key.merging.lanes)
        stage = Memory.at(self._stage + step["stage"])
        for index, row in enumerate(read.load_rows(Memory.at(start), row_type, partial(pattern.item, SRC))):
            self.code.store(stage, index * row_type.size, row)

    def _fill(self, shape: TableRow, out: Expr) -> None:
        size = self.key.rule.dst.size
        count = self.key.vector_bytes // size
        # The two halves of a complex number may have different fills.
        fills = max(self.key.rule.operand(FILL).inline, 1)
        halves = vector([const(lane % fills * size, I64) for lane in range(count)])
        pattern = self.code.let(self.body.fill({FILL: halves}).spread(count).view(U8))
        with self.tables.each(shape[FILLS, "start"], shape[FILLS, "stop"], SPAN_COLUMNS) as span:
            self._write_span(out + span[OUT], span["length"], lambda _, width: part(pattern, 0, width))

    def _flush(self, shape: TableRow, tile: Tile) -> None:
        """A line that two tiles share waits in scratch memory, before its run, for the second to finish it."""
        code, width, packing = self.code, self.key.vector_bytes, self.key.rule.dst_packing
        line_bytes = self.key.merging.line_bytes
        with self.tables.each(shape[RUNS, "start"], shape[RUNS, "stop"], SPAN_COLUMNS) as run:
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
            rounded_up = minimum(begin + (line_bytes - 1) & -line_bytes, end)
            first_line = code.let(select(tile.joins_previous, begin & -line_bytes, rounded_up))
            past_lines = code.let(first_line + (end - first_line & -line_bytes))
            with code.when(begin < first_line):
                copy(begin, first_line)
            with code.loop(first_line, past_lines, line_bytes) as line:
                for offset in range(0, line_bytes, width):
                    code.store(Memory.at(line), offset, piece(line + offset, width), streaming=True)
            with code.when(past_lines < end):
                with code.when(tile.joins_next):
                    line_type = U8.times(line_bytes * packing.per_byte)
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
