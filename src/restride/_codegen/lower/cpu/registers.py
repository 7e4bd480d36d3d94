"""The CPU's kernel for open extents. It has no tables: a tile stays in registers, and strides are arguments.

A tile is `lanes` steps of one loop, *along*; `depth` steps of another, *across*; and the whole of any short loops.
For HWC to CHW with three channels, the lanes run along H and W, and each channel is a row:

    r g b r g b r g b ...   -- Read -->   r r r ...
                                          g g g ...   -- the rule, and a store for each row
                                          b b b ...

At the end of a loop the tile moves back over its neighbour. A tile that is only partly data is done an element
at a time, unless the kernel has a `Variant` for just that case, as it does for the last block of channels.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from restride._codegen.ir import (
    I32,
    I64,
    Builder,
    Expr,
    Kernel,
    Memory,
    Op,
    all_of,
    const,
    minimum,
    parameter,
    select,
    vector,
)
from restride._codegen.lower import indexing
from restride._codegen.lower.body import Body
from restride._codegen.lower.cpu.transposes import CELL_BYTES, Read, Write, load_structures, store_structures
from restride._codegen.lower.indexing import Position
from restride._codegen.target import CpuTarget
from restride._describe.nest import DST, SRC
from restride._describe.rule import Rule

ALONG, ACROSS = "along", "across"
"""The first two of a tile's loops, and the counters that say where a block of tiles starts in them."""

Row = tuple[int, ...]
"""An index into each of a tile's loops. That along the lanes is 0."""
Variant = tuple[int | None, ...]
"""For each counter, how far it is from its limit at the tile's start; None if the whole tile is within that."""


class TileLoop(NamedTuple):
    extent: int
    steps: tuple[int | None, ...]
    """For each track. None is an argument."""


@dataclass(frozen=True)
class RegisterTile:
    rule: Rule
    target: CpuTarget
    loops: tuple[TileLoop, ...]
    valid: tuple[str, ...]
    exists: tuple[str, ...]
    variants: tuple[Variant, ...]

    @property
    def counters(self) -> tuple[str, ...]:
        return (*self.valid, *self.exists)

    @property
    def tracks(self) -> tuple[str, ...]:
        return (SRC, DST, *self.rule.tracks, *self.counters)


@dataclass(frozen=True)
class RegisterKernel(RegisterTile):
    grid: indexing.Unravel
    prefetch_bytes: int
    """How far ahead in each lane's run of the source; 0 for not at all."""

    def build(self) -> Kernel:
        return _RegisterWriter(self).kernel()


class TileWriter:
    """Writes the code for one tile. A subclass says how tiles are walked."""

    def __init__(self, key: RegisterTile) -> None:
        self.key, self.code, self.lanes = key, Builder(), key.loops[0].extent
        self.steps = [dict(zip(key.tracks, loop.steps, strict=True)) for loop in key.loops]
        adjacent = (
            name
            for name, dtype, inline in key.rule.operands
            if not inline and self.steps[0][name] == dtype.size
        )
        self.adjacent = dict.fromkeys(adjacent, self.lanes)

    def _step(self, level: int, track: str) -> Expr:
        step = self.steps[level][track]
        return self.code.field(f"step{level}_{track}", I64) if step is None else const(step, I64)

    def _moved(self, start: Position, level: int, count: Expr | int) -> Position:
        tracks = (track for track in self.key.tracks if self.steps[level][track] != 0)
        return {**start, **{track: start[track] + self._step(level, track) * count for track in tracks}}

    def _is_case(self, tile: Position, variant: Variant) -> Expr:
        code, conditions = self.code, []
        for counter, left in zip(self.key.counters, variant, strict=True):
            if left is None:
                conditions.append(indexing.is_below(tile[counter], code.field(f"whole_{counter}", I64)))
            else:
                conditions += [
                    tile[counter] >= 0,
                    indexing.limit(code, counter, I64).equals(tile[counter] + left),
                ]
        return all_of(conditions)

    def _tile(self, tile: Position, variant: Variant, masked: Sequence[str] = ()) -> None:
        """The `masked` counters may end in any row but the first. Rows past that read the first again."""
        code, key, lanes = self.code, self.key, self.lanes
        body = Body(code, key.rule, key.target.native, self.adjacent, key.target.vector_bytes)
        left = dict(zip(key.counters, variant, strict=True))

        def is_within(row: Row, counters: Sequence[str]) -> bool:
            return all((end := left[name]) is None or self._offset(row, name)[1] < end for name in counters)

        every = itertools.product([0], *(range(loop.extent) for loop in key.loops[1:]))
        rows = [row for row in every if is_within(row, key.exists)]
        loaded = dict(self._read(tile, [row for row in rows if is_within(row, key.valid)], body, masked))
        values = {}
        for row in rows:
            position = dict(self._at(tile, row, masked))
            for track in key.rule.tracks:
                if self.steps[0][track] != 0 and track not in self.adjacent:
                    position[track] = vector([self._moved(position, 0, lane)[track] for lane in range(lanes)])
            is_data = self._holds(tile, row, [name for name in masked if name in key.valid])
            value = body(loaded[row], position, is_data) if row in loaded else body.fill(position)
            values[row] = code.let(value.spread(lanes))
        for base, placed in self._neighbours(rows, DST):
            exists = self._holds(tile, base, [name for name in masked if name in key.exists])
            with nullcontext() if exists is None else code.when(exists):
                self._write(parameter(DST) + self._at(tile, base)[DST], placed, values)

    def _at(self, tile: Position, row: Row, masked: Sequence[str] = ()) -> Position:
        position = tile
        for level, index in enumerate(row):
            position = self._moved(position, level, index) if index else position
        if (holds := self._holds(tile, row, masked)) is None:
            return position
        return {
            track: value if value is tile[track] else select(holds, value, tile[track])
            for track, value in position.items()
        }

    def _holds(self, tile: Position, row: Row, counters: Sequence[str]) -> Expr | None:
        """Whether a row is within the counters' limits. None if it moves none of them."""
        moved = {name: tile[name] + offset for name in counters if (offset := self._offset(row, name)[1])}
        return indexing.within_bounds(self.code, moved, moved) if moved else None

    def _offset(self, row: Row, track: str) -> tuple[Row, int]:
        """The indices whose steps are arguments, and how far the others move a track."""
        steps = [each[track] for each in self.steps]
        pairs = list(zip(row, steps, strict=True))
        return tuple(index * (step is None) for index, step in pairs), sum(
            i * (step or 0) for i, step in pairs
        )

    def _neighbours(self, rows: Sequence[Row], track: str) -> Iterator[tuple[Row, list[tuple[int, Row]]]]:
        """The rows that are constant distances apart on a track, in order, after the row that they count from."""
        placed = sorted((*self._offset(row, track), row) for row in rows)
        for base, group in itertools.groupby(placed, key=lambda each: each[0]):
            yield base, [each[1:] for each in group]

    def _read(
        self, tile: Position, rows: Sequence[Row], body: Body, masked: Sequence[str]
    ) -> Iterator[tuple[Row, Expr]]:
        size, step, row_type = body.src_type.size, self.steps[0][SRC], body.src_type.times(self.lanes)
        for base, waiting in self._neighbours(rows, SRC):
            start, past = parameter(SRC) + self._at(tile, base, masked)[SRC], waiting[-1][0] + size
            reach = (past - waiting[0][0]) // size
            if step and abs(step) < CELL_BYTES:
                read = Read(min(abs(step) // size, reach), step // size)
            else:
                read = Read(1 << min(reach, CELL_BYTES // size).bit_length() - 1)
            while waiting:
                first = min(waiting[0][0], past - read.rows * size)
                memory = Memory.at(start + first)
                if step == size:
                    vectors = [memory.load(0, row_type)]
                elif read.stride == read.rows and read.rows in self.key.target.structures:
                    vectors = load_structures(memory, row_type, read.rows)
                else:
                    vectors = read.load_rows(memory, row_type, lambda lane: self._step(0, SRC) * lane)
                while waiting and waiting[0][0] < first + read.rows * size:
                    offset, row = waiting.pop(0)
                    yield row, vectors[(offset - first) // size]

    def _write(self, start: Expr, placed: Sequence[tuple[int, Row]], values: Mapping[Row, Expr]) -> None:
        target, size = self.key.target, self.key.rule.dst.size
        cell, vector_cells = CELL_BYTES // size, target.vector_bytes // CELL_BYTES
        for _, run in itertools.groupby(enumerate(placed), key=lambda each: each[1][0] - each[0] * size):
            offsets, rows = zip(*(each for _, each in run), strict=True)
            count = len(rows)
            if self.steps[0][DST] == count * size and count in target.structures:
                store_structures(self.code, Memory.at(start + offsets[0]), [values[row] for row in rows])
                continue
            is_long = count in (4, 8, 16) and count >= vector_cells and self.lanes <= cell * vector_cells
            write = Write(1 << min(count, cell).bit_length() - 1, is_dense=False)
            if self.steps[0][DST] == count * size and (count <= cell or is_long):
                write = Write(count, is_dense=True)
            for first in (min(each, count - write.rows) for each in range(0, count, write.rows)):
                write.store_rows(
                    self.code,
                    Memory.at(start + offsets[first]),
                    [values[row] for row in rows[first : first + write.rows]],
                    lambda lane: self._step(0, DST) * lane,
                    target.line_bytes,
                )

    def _element(self, position: Position) -> None:
        code, key = self.code, self.key
        body = Body(code, key.rule, key.target.native)
        with code.when(indexing.within_bounds(code, position, key.exists)) if key.exists else nullcontext():
            src, dst = (Memory.at(parameter(track) + position[track]) for track in (SRC, DST))
            with code.when(indexing.within_bounds(code, position, key.valid)):
                code.store(dst, 0, body(src.load(0, body.src_type), position, None))
            if key.valid:
                with code.otherwise():
                    code.store(dst, 0, body.fill(position))


class _RegisterWriter(TileWriter):
    key: RegisterKernel

    def kernel(self) -> Kernel:
        code, key = self.code, self.key
        has_whole_tiles = code.field("has_whole_tiles", I64).differs(0)
        with code.loop(parameter("first").to(I32), parameter("last").to(I32)) as number:
            block = key.grid.advance(code, indexing.origin(code, (*key.tracks, ALONG, ACROSS), I64), number)
            for value in block.values():
                code.let(value)
            with self._each_tile(block, 1, ACROSS) as across:
                for value in (line := self._moved(block, 1, self._moved_back(across, 1))).values():
                    code.let(value)
                with self._each_tile(block, 0, ALONG) as along, ExitStack() as branches:
                    tile = self._moved(line, 0, self._moved_back(along, 0))
                    for variant in key.variants:
                        with code.when(has_whole_tiles & self._is_case(tile, variant)):
                            self._prefetch(tile, across)
                            self._tile(tile, variant)
                        branches.enter_context(code.otherwise())
                    self._elements(block, (along, across))
        return code.finish("registers")

    def _extent(self, level: int) -> Expr:
        return self.code.field(f"extent{level}", I64)

    def _each_tile(self, block: Position, level: int, counter: str) -> AbstractContextManager[Expr]:
        stop = minimum(block[counter] + self.code.field(f"block{level}", I64), self._extent(level))
        return self.code.loop(block[counter], stop, self.key.loops[level].extent)

    def _moved_back(self, index: Expr, level: int) -> Expr:
        """Below 0 if the loop is shorter than a tile, in which case there are no whole tiles."""
        extent = self.key.loops[level].extent
        return index if extent == 1 else minimum(index, self._extent(level) - extent)

    def _prefetch(self, tile: Position, across: Expr) -> None:
        """Each lane reads a run of its own, which is more than a CPU follows by itself. They ask by turns."""
        key, depth = self.key, self.key.loops[1].extent
        if not key.prefetch_bytes:
            return
        turns = min(key.target.line_bytes // CELL_BYTES, self.lanes)
        first = (across // depth & turns - 1) * (self.lanes // turns)
        start = parameter(SRC) + tile[SRC] + key.prefetch_bytes + first * self._step(0, SRC)
        for lane in range(self.lanes // turns):
            self.code.effect(Op.PREFETCH, start + self._step(0, SRC) * lane)

    def _elements(self, position: Position, starts: Sequence[Expr]) -> None:
        code, key = self.code, self.key
        with ExitStack() as loops:
            for level, (extent, _) in reversed(list(enumerate(key.loops))):
                first, stop = const(0, I64), const(extent, I64)
                if level < len(starts):
                    first, stop = starts[level], minimum(starts[level] + extent, self._extent(level))
                position = self._moved(position, level, loops.enter_context(code.loop(first, stop)))
            self._element(position)
