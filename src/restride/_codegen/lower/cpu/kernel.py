"""The CPU's tile kernel.

A tile is seen as *rows* of *lanes*: a vector holds neighbouring lanes of one row. These stages move it:

    unpack  copies a source whose elements share bytes into scratch memory, with a byte for each,
            or has a loader compute it there;
    split   transposes records of the source into rows, unless rows lie in the source as they are;
    merge   loads a group of rows, applies the rule, interleaves them and stores the records;
    flush   takes a tile that merge left in scratch memory to the destination: to stream it in whole lines,
            to pack elements that share bytes, or to draw it into a frame.

Where a step makes whole lines of the destination, merge streams them there, and nothing is flushed.

Split and merge go in short *turns*. Between two, a few lines of the next tile are prefetched and a few of the one
before are streamed, so that memory is read and written all the time.

The kernel knows no shapes. Each stage runs down a table of steps that `tables` has worked out, so that odd
extents, padding and blocks that do not nest cost it nothing. Where a step would not fit, the table moves it
back over its neighbour: no load or store is masked, and none strays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
    vector,
)
from restride._codegen.lower.bits import unpack_lanes
from restride._codegen.lower.body import Body
from restride._codegen.lower.cpu.flush import ALL_LINES, Flusher, Streamer, in_pieces
from restride._codegen.lower.cpu.grid import Following, Tile, TileFinder
from restride._codegen.lower.cpu.merge import Merger, Merging
from restride._codegen.lower.cpu.pool import SCRATCH_HEADER_BYTES
from restride._codegen.lower.cpu.prefetch import prefetching
from restride._codegen.lower.cpu.table_rows import (
    FILLS,
    IS_RAGGED,
    MERGE,
    OUT,
    RAW,
    RUNS,
    SHAPE_COLUMNS,
    SHARES,
    SPAN_COLUMNS,
    SPLIT,
    TURN_COLUMNS,
    TURNS,
    UNPACK,
    UNPACK_COLUMNS,
    Columns,
    TableRow,
    TableRows,
)
from restride._codegen.lower.cpu.transposes import Read, part
from restride._codegen.lower.frames.drawer import Drawer
from restride._codegen.lower.ids import Slices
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
    prefetched: tuple[str, ...]
    """The arrays of which the next tile is asked for while this one is made."""
    slices: Slices | None = None
    ragged: CpuTileKernel | None = None
    """How to split and merge the tiles at the edges, if this one's vectors or whole lines do not fit them."""

    @property
    def rule(self) -> Rule:
        return self.merging.rule

    @property
    def unpacks(self) -> bool:
        return self.rule.src_unit > 1

    @property
    def has_two_buffers(self) -> bool:
        """One tile is streamed from scratch memory while the next is made there."""
        return self.flushes and self.streams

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
        flusher = Flusher(code, self.tables, self.dst, key.rule.dst_packing, key.vector_bytes)
        loader = key.rule.loader and loader_for(code, key.rule.loader, key.native, key.vector_bytes)
        streamer = None
        if key.has_two_buffers:
            second = self.scratch + code.field("second_buffer", I64)
            streamer = Streamer(flusher, key.merging.line_bytes, self.scratch, second)
        with self._each_tile(parameter("first"), parameter("last")) as (tile, following):
            shape = self.tables.at(tile.shape, SHAPE_COLUMNS)
            buffer = streamer.free_buffer() if streamer else self.scratch
            out = code.let(buffer if key.flushes else self.dst + tile.origin[DST])
            if key.rule.has(FILL) and not key.rule.drawing:
                self._fill(shape, out)
            source = code.let(self._source(shape, tile, loader.patches if loader else self._unpack))
            self._take_turns(shape, tile, following, source, out, streamer)
            if streamer:
                streamer.take(shape, tile)
            elif key.rule.drawing:
                self._draw(shape, tile)
            elif key.flushes:
                flusher.flush(shape, tile, buffer)
        if streamer:
            streamer.stream(const(ALL_LINES, I64))
        code.effect(Op.STORE_FENCE)
        return code.finish("tiles")

    def _take_turns(
        self,
        shape: TableRow,
        tile: Tile,
        following: Following,
        source: Expr,
        out: Expr,
        streamer: Streamer | None,
    ) -> None:
        code, key = self.code, self.key
        writers = [self, _TileWriter(key.ragged, code)] if key.ragged else [self]
        prefetch = self._prefetching(shape, following)
        usual, *ragged = (
            partial(each.split_and_merge, each._merger(tile, out, prefetch), source) for each in writers
        )
        with self.tables.each(shape[TURNS, "start"], shape[TURNS, "stop"], TURN_COLUMNS) as turn:
            with code.when(shape[IS_RAGGED].equals(0)) if ragged else nullcontext():
                usual(turn)
            if ragged:
                with code.otherwise():
                    ragged[0](turn)
            if streamer:
                streamer.stream(turn["lines"], tile)

    def split_and_merge(self, merger: Merger, source: Expr, turn: TableRow) -> None:
        key = self.key
        if not key.merging.rounds:
            merger.prefetch()
        if key.read:
            with self.tables.each(turn[SPLIT, "start"], turn[SPLIT, "stop"], key.split_columns) as step:
                self._split(key.read, step, source + step[SRC])
        rows = self.code.let(self._stage if key.read else source)
        with self.tables.each(turn[MERGE, "start"], turn[MERGE, "stop"], key.merging.columns) as step:
            merger.merge(step, rows + step[SRC])

    @contextmanager
    def _each_tile(self, first: Expr, last: Expr) -> Iterator[tuple[Tile, Following]]:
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
                    following._replace(
                        origin={track: following.origin[track] + ahead[track] for track in ahead}
                    ),
                )

    @property
    def _stage(self) -> Expr:
        return self.scratch + self.code.field("stage", I64)

    def _merger(self, tile: Tile, out: Expr, prefetch: Callable[[], None]) -> Merger:
        code, key = self.code, self.key
        held = self.scratch + code.field("held", I64)
        return Merger(
            code, key.merging, self.body, self.tables, key.vector_bytes, held, tile.origin, out, prefetch
        )

    def _prefetching(self, shape: TableRow, following: Following) -> Callable[[], None]:
        rule, next_shape = self.key.rule, self.tables.at(following.shape, SHAPE_COLUMNS)
        arrays = {SRC: (self.src, rule.src_packing.shift), DST: (self.dst, rule.dst_packing.shift)}
        addresses = {
            track: start + (following.origin[track] >> shift)
            for track, (start, shift) in arrays.items()
            if track in self.key.prefetched
        }
        return prefetching(self.code, self.tables, addresses, next_shape, shape[SHARES])

    def _source(self, shape: TableRow, tile: Tile, unpack: Callable[[Expr, Expr, Expr], None]) -> Expr:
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
            unpack(first, end, to_scratch)
        return start

    def _unpack(self, first: Expr, end: Expr, to_scratch: Expr) -> None:
        code, packing = self.code, self.key.rule.src_packing
        source = Memory.at(code.let(self.src + (first >> packing.shift)))
        target = Memory.at(code.let(first + to_scratch))

        def unpack(offset: Expr, width: int) -> None:
            code.store(
                target, offset << packing.shift, unpack_lanes(source.load(offset, U8.times(width)), packing)
            )

        in_pieces(code, end - first + (packing.per_byte - 1) >> packing.shift, self.key.vector_bytes, unpack)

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
        code, size = self.code, self.key.rule.dst.size
        count = self.key.vector_bytes // size
        # The two halves of a complex number may have different fills.
        fills = max(self.key.rule.operand(FILL).inline, 1)
        halves = vector([const(lane % fills * size, I64) for lane in range(count)])
        pattern = code.let(self.body.fill({FILL: halves}).spread(count).view(U8))
        with self.tables.each(shape[FILLS, "start"], shape[FILLS, "stop"], SPAN_COLUMNS) as span:
            target = Memory.at(code.let(out + span[OUT]))
            in_pieces(
                code,
                span["length"],
                self.key.vector_bytes,
                lambda offset, width: code.store(target, offset, part(pattern, 0, width)),
            )
