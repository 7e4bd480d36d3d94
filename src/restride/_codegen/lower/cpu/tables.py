"""The tables that the tile kernel runs down, worked out for one shape of tile at a time."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from restride._base.arithmetic import ceil_div
from restride._codegen.lower.cpu.arrangement import Arrangement, Indices
from restride._codegen.lower.cpu.flush import ALL_LINES
from restride._codegen.lower.cpu.kernel import CpuTileKernel
from restride._codegen.lower.cpu.merge import Merging
from restride._codegen.lower.cpu.prefetch import lines_to_prefetch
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
)
from restride._describe.nest import DST, SRC
from restride._describe.rule import FILL

_STRIP_BYTES = 2 << 10
_LINES_IN_A_TURN = 16
"""Prefetched or streamed. With more, a core runs out of buffers for them and waits."""
_SPAN_COST_IN_BYTES = 200
"""Filling this many more bytes takes about as long as starting another span."""

Table = Mapping[Hashable, ArrayLike]


class Tables:
    def __init__(self, key: CpuTileKernel) -> None:
        self._usual = self._key = key
        self._data = bytearray()
        self.stage_bytes = 0
        self.run_lengths: list[set[int]] = []
        self.run_starts: set[int] = set()

    def __bytes__(self) -> bytes:
        return bytes(self._data)

    def add_integers(self, values: Sequence[int]) -> int:
        return self._append(np.array(values, np.int64)).start

    def add_shape(self, tile: Arrangement, *, is_ragged: bool) -> int:
        """Write all that the kernel needs for one shape, and return where it starts."""
        self._key = key = (is_ragged and self._usual.ragged) or self._usual
        runs, fills = self._spans(tile)
        self.run_lengths.append(set(runs["length"].tolist()))
        self.run_starts.update(runs[DST].tolist())
        tables = dict.fromkeys((UNPACK, SPLIT, MERGE, RUNS, SRC, DST), range(0))
        tables[FILLS] = self._add(SPAN_COLUMNS, fills)
        if key.flushes:
            tables[RUNS] = self._add(SPAN_COLUMNS, runs)

        per_strip = self._blocks_per_strip(tile)
        if len(tile.blocks):
            tables[MERGE] = self._add(self._merging.columns, self._merge_steps(tile, per_strip))
            if key.unpacks:
                tables[UNPACK] = self._add(UNPACK_COLUMNS, _source_runs(tile, key.rule.src.size))
            if key.read:
                tables[SPLIT] = self._add(key.split_columns, self._split_steps(tile, per_strip))
        prefetched = (track for track in key.prefetched if track == SRC or not self._merging.write.is_line)
        tables |= {track: self._append(self._lines(tile, track)) for track in prefetched}
        streamed = (
            int(runs["length"].sum())
            * key.streams
            // (self._merging.line_bytes * key.rule.dst_packing.per_byte)
        )
        tables[TURNS] = self._add(TURN_COLUMNS, self._turns(tile, per_strip, tables, streamed))
        rounds = len(tile.blocks) * len(tile.groups) * self._merging.rounds
        turns = len(tables[TURNS]) // (len(TURN_COLUMNS) * key.entry.size)
        shape: dict[Hashable, int] = {IS_RAGGED: is_ragged, SHARES: rounds or turns}
        for name, table in tables.items():
            shape |= {(name, "start"): table.start, (name, "stop"): table.stop}
        return self._add(SHAPE_COLUMNS, shape).start

    def _append(self, values: NDArray[Any]) -> range:
        start = len(self._data)
        self._data += values.tobytes()
        return range(start, len(self._data))

    def _add(self, columns: Columns, table: Table) -> range:
        stacked = np.stack(np.broadcast_arrays(*(table[column] for column in columns)), axis=-1)
        return self._append(stacked.astype(f"i{self._key.entry.size}"))

    def _add_patterns(self, columns: Columns, table: Table) -> Indices:
        """Where each of a table's rows is. Most are alike, and those are stored once."""
        rows = np.stack([table[column] for column in columns], axis=-1).astype(f"i{self._key.entry.size}")
        starts: dict[bytes, int] = {}
        for row in rows:
            if row.tobytes() not in starts:
                starts[row.tobytes()] = self._append(row).start
        return np.array([starts[row.tobytes()] for row in rows])

    @property
    def _merging(self) -> Merging:
        return self._key.merging

    @property
    def _out(self) -> str:
        return OUT if self._key.flushes else DST

    @property
    def _row_bytes(self) -> int:
        return self._merging.lanes * self._key.rule.src.size

    def _staged_bytes_per_block(self, tile: Arrangement) -> int:
        return len(tile.windows) * self._key.read.rows * self._row_bytes if self._key.read else 0

    def _blocks_per_strip(self, tile: Arrangement) -> int:
        staged = self._staged_bytes_per_block(tile)
        if not staged:
            return max(len(tile.blocks), 1)
        per_line = ceil_div(self._merging.line_bytes, self._merging.row_bytes)
        count = max(_STRIP_BYTES // staged // per_line, 1) * per_line
        self.stage_bytes = max(self.stage_bytes, count * staged)
        return count

    def _lines(self, tile: Arrangement, track: str) -> NDArray[Any]:
        key = self._key
        if track == DST:
            offsets = np.add.outer(tile.rows[DST], tile.lanes[DST]).ravel() >> key.rule.dst_packing.shift
        else:
            offsets = _of_data(tile, RAW if key.unpacks else SRC) >> key.rule.src_packing.shift
        return lines_to_prefetch(offsets, self._merging.line_bytes).astype(f"i{key.entry.size}")

    def _turns(self, tile: Arrangement, per_strip: int, tables: Mapping[str, range], streamed: int) -> Table:
        """A turn ends with its strip, or once it has done enough work to prefetch and stream some more lines."""
        read, strip_of_block = self._key.read, np.arange(len(tile.blocks)) // per_strip
        strips = np.append(strip_of_block.repeat(len(tile.windows)), strip_of_block.repeat(len(tile.groups)))
        order = np.argsort(strips, kind="stable")
        merges = order >= len(tile.blocks) * len(tile.windows)
        work = np.where(merges, self._merging.write.rows, read.rows if read else 0).cumsum()

        lines = streamed + (len(tables[SRC]) + len(tables[DST])) // self._key.entry.size
        ends_turn = np.diff(strips[order]) | np.diff(work * lines // (work[-1:] * _LINES_IN_A_TURN))
        stops = np.flatnonzero(ends_turn) + 1
        due = work[stops - 1] * streamed // work[-1:]
        turns: dict[Hashable, ArrayLike] = {"lines": np.append(np.diff(due, prepend=0), ALL_LINES)}
        for name, is_own in ((SPLIT, ~merges), (MERGE, merges)):
            taken = np.append(0, is_own).cumsum()[[0, *stops, len(order)]]
            offsets = tables[name].start + taken * (len(tables[name]) // max(taken[-1], 1))
            turns |= {(name, "start"): offsets[:-1], (name, "stop"): offsets[1:]}
        return turns

    def _split_steps(self, tile: Arrangement, per_strip: int) -> Table:
        block, window = np.indices((len(tile.blocks), len(tile.windows))).reshape(2, -1)
        lanes = tile.lanes[SRC][tile.blocks]
        staged = self._staged_bytes_per_block(tile)
        steps: dict[Hashable, ArrayLike] = {
            SRC: lanes[block, 0] + tile.windows[window],
            "stage": block % per_strip * staged + window * (staged // len(tile.windows)),
        }
        if "lanes" in self._key.split_columns:
            patterns = self._add_patterns(self._key.split_lane_columns, _from_first({SRC: lanes}))
            steps["lanes"] = patterns[block]
        return steps

    def _merge_steps(self, tile: Arrangement, per_strip: int) -> Table:
        key, merging = self._key, self._merging
        # A row of padding loads what the group's first row of data does, which is known to be there.
        valid = tile.rows.valid[tile.groups]
        loaded = np.where(
            valid, tile.groups, np.take_along_axis(tile.groups, valid.argmax(axis=1)[:, None], axis=1)
        )
        rows = {track: tile.rows[track][loaded] for track in (SRC, *key.rule.tracks)}
        if FILL in rows:
            rows[FILL] = tile.rows[FILL][tile.groups]
        lanes = {track: tile.lanes[track][tile.blocks] for track in (SRC, *key.rule.tracks)}
        rows[OUT], lanes[OUT] = tile.rows[self._out][tile.groups], tile.lanes[self._out][tile.blocks]
        if key.read:
            window = np.searchsorted(tile.windows, rows[SRC], side="right") - 1
            within = (rows[SRC] - tile.windows[window]) // key.rule.src.size
            rows[SRC] = (window * key.read.rows + within) * self._row_bytes
            in_strip = np.arange(len(tile.blocks))[:, None] % per_strip
            lanes[SRC] = in_strip * self._staged_bytes_per_block(tile)

        group, block = self._merge_order(tile, per_strip)
        steps: dict[Hashable, ArrayLike] = {
            track: rows[track][group, 0] + lanes[track][block, 0] for track in rows
        }
        if merging.row_columns:
            flags = {("valid", row): column for row, column in enumerate(valid.T)}
            steps["rows"] = self._add_patterns(merging.row_columns, _from_first(rows) | flags)[group]
        if merging.lane_columns:
            steps["lanes"] = self._add_patterns(merging.lane_columns, _from_first(lanes))[block]
        return steps

    def _merge_order(self, tile: Arrangement, per_strip: int) -> tuple[Indices, Indices]:
        """The group and the block of each step, ordered so that a line of the tile is written all at once."""
        group, block = np.indices((len(tile.groups), len(tile.blocks))).reshape(2, -1)
        write, line_bytes = self._merging.write, self._merging.line_bytes
        stored = write.rows * (self._merging.row_bytes if write.is_dense else self._key.rule.dst.size)
        order = np.lexsort((group, block, group // max(line_bytes // stored, 1), block // per_strip))
        return group[order], block[order]

    def _spans(self, tile: Arrangement) -> tuple[dict[Hashable, Indices], dict[Hashable, Indices]]:
        """The runs that the tile makes in the destination, and the spans to fill before merging."""
        size = self._key.rule.dst.size
        out, dst = (np.add.outer(tile.rows[track], tile.lanes[track]) for track in (OUT, DST))
        dst_of = np.zeros(out.max(initial=0) // size + 1, np.int64)
        dst_of[out // size] = dst

        def spans(offsets: Indices) -> dict[Hashable, Indices]:
            covered = np.zeros(len(dst_of) + 2, bool)
            covered[offsets // size + 1] = True
            starts, stops = np.flatnonzero(covered[1:] != covered[:-1]).reshape(-1, 2).T
            return {
                OUT: starts * size if self._key.flushes else dst_of[starts],
                DST: dst_of[starts],
                "length": (stops - starts) * size,
            }

        merged_rows = np.zeros(len(tile.rows), bool)
        merged_rows[tile.groups] = True
        runs, fills = spans(out), spans(out[~np.logical_and.outer(merged_rows, tile.lanes.valid)])
        return runs, min(runs, fills, key=lambda table: int((table["length"] + _SPAN_COST_IN_BYTES).sum()))


def _from_first(offsets: Mapping[str, Indices]) -> dict[Hashable, ArrayLike]:
    return {
        (track, index): column - values[:, 0]
        for track, values in offsets.items()
        for index, column in enumerate(values.T)
    }


def _of_data(tile: Arrangement, track: str) -> Indices:
    """A track's value at each element that is not padding."""
    return np.add.outer(tile.rows[track][tile.rows.valid], tile.lanes[track][tile.lanes.valid]).ravel()


def _source_runs(tile: Arrangement, size: int) -> Table:
    """The stretches of the source to copy into scratch memory. Within each, the two are a constant apart."""
    staged = _of_data(tile, SRC)
    order = np.argsort(staged, kind="stable")
    staged, raw = staged[order], _of_data(tile, RAW)[order]
    firsts = np.flatnonzero(np.diff(raw - staged, prepend=raw[0] - staged[0] - 1))
    lasts = np.append(firsts[1:], len(raw)) - 1
    return {SRC: staged[firsts], RAW: raw[firsts], "length": raw[lasts] + size - raw[firsts]}
