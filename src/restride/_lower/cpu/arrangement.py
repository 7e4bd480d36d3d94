"""Seeing a tile as rows of lanes, and choosing the cheapest way to do so.

Some of the tile's loops become the lanes and the others the rows. All the rest is found from the offsets
themselves: which lanes can share a vector, which rows a record, and how many steps that takes.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._arithmetic import ceil_div, round_up
from restride._lazy import lazy
from restride._lower.cpu.grid import Shape
from restride._lower.cpu.records import OUT
from restride._lower.cpu.transposes import CELL_BYTES, LINE_BYTES, Read, Write
from restride._lower.tiling import by_stride
from restride._nest import SRC, Nest
from restride._rule import Rule

Indices = NDArray[np.int64]

_MAX_ROWS = 1 << 13
_MAX_LANE_LOOPS = 8
"""So many of the fastest loops fill any vector, and to try more would make planning slow."""
_BLOCK_BYTES = (16, 32, 64)
"""Layouts have so few strides like these that each may have a kernel of its own."""


class Points:
    """The positions of some of a tile's loops, as one array for each track. Those that do not exist are left out."""

    def __init__(
        self, nest: Nest, shape: Shape, levels: Sequence[int], tracks: Sequence[str], *, are_rows: bool
    ) -> None:
        def along(track: str) -> Indices:
            values = np.zeros(1, np.int64)
            for level in levels:
                values = np.add.outer(
                    np.arange(shape.extents[level]) * nest.loops[level].steps[track], values
                ).ravel()
            return values

        def owns(counter: str) -> bool:
            moving = [
                level
                for level, loop in enumerate(nest.loops)
                if counter in loop.steps and shape.extents[level] > 1
            ]
            return moving[0] in levels if moving else are_rows

        self._tracks = {track: along(track) for track in tracks}
        for lookup in nest.lookups:
            if owns(lookup.counter):
                self._tracks[lookup.array] += lookup.offset(
                    along(lookup.counter) + nest.origin[lookup.counter]
                )

        exists, valid = np.ones((2, len(self._tracks[SRC])), bool)
        for counter, window in shape.windows:
            if owns(counter):
                holds, values = valid if counter.startswith("valid") else exists, along(counter)
                holds &= (values >= window.start) & (values < window.stop)
        self._tracks = {track: values[exists] for track, values in self._tracks.items()}
        self.valid = valid[exists]

    def __getitem__(self, track: str) -> Indices:
        return self._tracks[track]

    @property
    def tracks(self) -> Iterable[str]:
        return self._tracks

    def __len__(self) -> int:
        return len(self.valid)


class Stretches(NamedTuple):
    starts: Indices
    lengths: Indices


class Choice(NamedTuple):
    lane_levels: tuple[int, ...]
    lanes: int
    read: Read | None
    write: Write


class Steps(NamedTuple):
    """What a tile's cost depends on, besides the choice."""

    blocks: int
    groups: int
    windows: int
    gathered_operands: int = 0
    adjacent_operands: int = 0


@dataclass(frozen=True)
class Arrangement:
    """One shape of tile under one choice."""

    rows: Points
    lanes: Points
    blocks: Indices
    """The lanes of each vector."""
    groups: Indices
    """The rows of each record that is written."""
    windows: Indices
    """The source offset, as of a row, of each record that is read."""

    def lane_strides(self, track: str) -> set[int]:
        """How far a track moves between neighbouring lanes of a vector."""
        return set(np.diff(self.lanes[track][self.blocks]).ravel().tolist())

    def steps(self, rule: Rule) -> Steps:
        operands = operands_in_lanes(rule, {track: self.lane_strides(track) for track in rule.tracks})
        return Steps(len(self.blocks), len(self.groups), len(self.windows), *map(len, operands))


def operands_in_lanes(rule: Rule, strides: Mapping[str, set[int]]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The operands that a vector must gather lane by lane, and those whose values it can load at once."""
    moving = [rule.operand(track) for track, each in strides.items() if each - {0}]
    adjacent = tuple(name for name, dtype, inline in moving if strides[name] == {dtype.size} and not inline)
    return tuple(operand.name for operand in moving if operand.name not in adjacent), adjacent


class Arranger:
    """One shape of tile as rows of lanes. Choices have much in common, so each part is worked out once."""

    def __init__(
        self, nest: Nest, shape: Shape, lane_levels: Sequence[int], tracks: Sequence[str], rule: Rule
    ) -> None:
        row_levels = [
            level for level, extent in enumerate(shape.extents) if extent > 1 and level not in lane_levels
        ]
        self.rows = Points(nest, shape, row_levels, tracks, are_rows=True)
        self.lanes = Points(nest, shape, lane_levels, tracks, are_rows=False)
        self._rule = rule
        self._stretches = cache(partial(_even_stretches, self.lanes))
        self._groups = cache(partial(_groups, self.rows, rule.dst.size))
        self._windows = cache(partial(_windows, self.rows, rule.src.size))

    def fewest_steps(self, choice: Choice) -> Steps:
        lanes, rows, offsets = self._data
        windows = ceil_div(offsets, choice.read.rows) if choice.read else 0
        return Steps(ceil_div(lanes, choice.lanes), ceil_div(rows, choice.write.rows), windows)

    @lazy
    def _data(self) -> tuple[int, int, int]:
        """How many lanes and rows hold data, and at how many offsets of the source those rows lie."""
        offsets = self.rows[SRC][self.rows.valid]
        return int(self.lanes.valid.sum()), len(offsets), len(set(offsets.tolist()))

    def arrange(self, choice: Choice) -> Arrangement | None:
        """None if this shape of tile does not allow the choice."""
        rows, lanes, rule, empty = self.rows, self.lanes, self._rule, np.zeros(0, np.int64)
        _, count, read, write = choice
        if not (rows.valid.any() and lanes.valid.any()):
            return Arrangement(rows, lanes, empty.reshape(0, count), empty.reshape(0, write.rows), empty)
        src_stride = (read.stride or 0 if read else 1) * rule.src.size
        out_stride = write.is_dense * write.rows * rule.dst.size
        blocks = _blocks(lanes, self._stretches(src_stride, out_stride), count)
        if blocks is None or (groups := self._groups(write.rows)) is None:
            return None
        windows = self._windows(read.rows) if read else empty
        return None if windows is None else Arrangement(rows, lanes, blocks, groups, windows)


def ranked_choices(
    nest: Nest, shape: Shape, rule: Rule, vector_bytes: int, *, in_lines: bool
) -> Iterator[Choice]:
    """The choices that a shape allows, cheapest first. Each is worked out only once its lowest possible cost is due."""
    tiles = {
        levels: Arranger(nest, shape, levels, (SRC, OUT, *rule.tracks), rule)
        for levels in _lane_levels(nest, shape)
    }
    choices = [
        choice
        for levels, tile in tiles.items()
        if len(tile.rows) <= _MAX_ROWS
        for choice in _choices(tile.rows, tile.lanes, levels, rule, vector_bytes, in_lines=in_lines)
    ]
    queue = sorted(
        (_cycles(tiles[choice.lane_levels].fewest_steps(choice), choice, rule, vector_bytes), index, False)
        for index, choice in enumerate(choices)
    )
    while queue:
        _, index, is_exact = heapq.heappop(queue)
        choice = choices[index]
        if is_exact:
            yield choice
        elif arrangement := tiles[choice.lane_levels].arrange(choice):
            heapq.heappush(queue, (_cycles(arrangement.steps(rule), choice, rule, vector_bytes), index, True))


def _lane_levels(nest: Nest, shape: Shape) -> list[tuple[int, ...]]:
    """Neighbouring loops of the source or of the destination. Loops that share a counter stay together."""
    counters = [*(track for track, _ in shape.windows), *(lookup.counter for lookup in nest.lookups)]
    found: dict[tuple[int, ...], None] = {}
    for track in (SRC, OUT):
        order = [level for level in by_stride(nest.loops, track) if shape.extents[level] > 1]
        for stop in range(1, min(len(order), _MAX_LANE_LOOPS) + 1):
            for start in range(stop):
                levels = order[start:stop]
                # A partner may bring another counter, and with it partners of its own.
                for _ in counters:
                    shared = {
                        name for name in counters for level in levels if name in nest.loops[level].steps
                    }
                    partners = (level for level in order if shared & nest.loops[level].steps.keys())
                    levels = list(dict.fromkeys([*levels, *partners]))
                found[tuple(levels)] = None
    return list(found) or [()]


def _choices(
    rows: Points, lanes: Points, levels: tuple[int, ...], rule: Rule, vector_bytes: int, *, in_lines: bool
) -> Iterator[Choice]:
    src_cell, dst_cell = CELL_BYTES // rule.src.size, CELL_BYTES // rule.dst.size
    src_stride, dst_stride = (
        int(lanes[track][1] - lanes[track][0]) // size if len(lanes) > 1 else 0
        for track, size in ((SRC, rule.src.size), (OUT, rule.dst.size))
    )
    offsets = np.sort(rows[SRC][rows.valid]) // rule.src.size
    if not len(offsets):
        return
    # What one load of a cell can bring: the rows within a cell of the first.
    near = int(offsets[np.searchsorted(offsets, offsets[0] + src_cell) - 1] - offsets[0]) + 1
    reach = int(offsets[-1] - offsets[0]) + 1
    reads: list[Read | None] = [None] * (src_stride == 1)
    if src_stride not in (0, 1) and abs(src_stride) < src_cell:
        reads.append(Read(min(abs(src_stride), reach), src_stride))
    if src_stride * rule.src.size in _BLOCK_BYTES and near == src_cell:
        reads.append(Read(src_cell, src_stride, fills_cell=True))
    reads += [Read(rows) for rows in (16, 8, 4, 2, 1) if rows <= min(src_cell, reach) and rows < 2 * near][:2]

    shortest = int(_stretches(np.diff(np.sort(rows[OUT])) == rule.dst.size).lengths.min())
    long_records = [
        rows for rows in (4, 8, 16) if dst_cell < rows <= shortest and rows >= vector_bytes // CELL_BYTES
    ]
    writes = [Write(dst_stride, is_dense=True)] * (1 <= dst_stride <= dst_cell or dst_stride in long_records)
    writes += [Write(rows, is_dense=False) for rows in (16, 8, 4, 2, 1) if rows <= min(dst_cell, shortest)][
        :1
    ]

    if in_lines:
        writes = [Write(LINE_BYTES // rule.dst.size, is_dense=False, is_line=True)]

    widest = vector_bytes // min(rule.src.size, rule.dst.size)
    for read in reads:
        for write in writes:
            is_plain = write == Write(1, is_dense=True)
            narrowest = max(src_cell if read else 1, 1 if is_plain else dst_cell)
            most = 2 * widest if is_plain and not read else widest
            if write.rows > dst_cell:
                most = min(most, vector_bytes // rule.dst.size)
            yield from (
                Choice(levels, count, read, write)
                for count in (128, 64, 32, 16, 8, 4, 2)
                if narrowest <= count <= most
            )


def _stretches(continues: NDArray[np.bool_]) -> Stretches:
    """In a stretch, each item continues the one before."""
    ends = np.flatnonzero(np.concatenate([[True], ~continues, [True]]))
    return Stretches(ends[:-1], ends[1:] - ends[:-1])


def _chop(stretches: Stretches, width: int) -> Indices | None:
    """Each stretch in pieces of `width`, the last moved back to fit. None if a stretch is too short."""
    starts, lengths = stretches
    if lengths.min() < width:
        return None
    counts = ceil_div(lengths, width)
    within = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)) * width
    firsts = np.repeat(starts, counts) + np.minimum(within, np.repeat(lengths - width, counts))
    pieces: Indices = np.add.outer(firsts, np.arange(width))
    return pieces


def _even_stretches(lanes: Points, src_stride: int, out_stride: int) -> Stretches | None:
    """Of the lanes with data, in which neighbours are so many bytes apart. A stride of 0 allows any distance."""
    strides = {SRC: src_stride, OUT: out_stride}
    conditions = [np.diff(lanes[track][lanes.valid]) == stride for track, stride in strides.items() if stride]
    return _stretches(np.logical_and.reduce(conditions)) if conditions else None


def _blocks(lanes: Points, stretches: Stretches | None, count: int) -> Indices | None:
    valid = np.flatnonzero(lanes.valid)
    if stretches is None:
        # Lanes that are loaded and stored one by one may as well repeat.
        return valid.take(np.arange(round_up(len(valid), count)), mode="clip").reshape(-1, count)
    pieces = _chop(stretches, count)
    return None if pieces is None else valid[pieces]


def _groups(rows: Points, size: int, count: int) -> Indices | None:
    order = np.argsort(rows[OUT], kind="stable")
    pieces = _chop(_stretches(np.diff(rows[OUT][order]) == size), count)
    if pieces is None:
        return None
    groups = order[pieces]
    with_data: Indices = groups[rows.valid[groups].any(axis=1)]
    return with_data


def _windows(rows: Points, size: int, count: int) -> Indices | None:
    offsets, width = np.sort(rows[SRC][rows.valid]), count * size
    latest = offsets[-1] + size - width
    if latest < offsets[0]:
        return None
    first_beyond = np.searchsorted(offsets, offsets + width).tolist()
    firsts = [0]
    while (beyond := first_beyond[firsts[-1]]) < len(offsets):
        firsts.append(beyond)
    starts: Indices = np.minimum(offsets[firsts], latest)
    return starts


def _cycles(steps: Steps, choice: Choice, rule: Rule, vector_bytes: int) -> float:
    """A rough count of the cycles that a tile takes when its data is in the cache."""
    _, lanes, read, write = choice
    src_registers, dst_registers, float_registers = (
        max(1, lanes * size / vector_bytes) for size in (rule.src.size, rule.dst.size, 4)
    )

    def network(width: int, registers: float, *, rearranges: bool) -> float:
        return 0.5 * (width.bit_length() - 1 + rearranges) * width * registers

    split = 0.0
    if read:
        cells = read.network * lanes * rule.src.size / CELL_BYTES
        is_square = read.rows * rule.src.size == CELL_BYTES
        loads = 0.6 * cells if read.stride else lanes * (0.9 if is_square else 1.3)
        split = (
            2
            + loads
            + network(read.network, src_registers, rearranges=not is_square)
            + read.rows * src_registers
        )

    arithmetic = 0 if rule.keeps_values else float_registers * (2 + rule.computes + steps.adjacent_operands)
    per_row = (
        0.4 + 0.5 * src_registers + arithmetic + len(rule.tracks) + 1.5 * lanes * steps.gathered_operands
    )
    stores = write.rows if write.is_line else 1.2 * lanes
    if write.is_dense:
        cells = write.network * lanes * rule.dst.size / CELL_BYTES
        stores = (
            write.rows * dst_registers
            if write.rows == 1 or write.rows * rule.dst.size > CELL_BYTES
            else cells
        )
    merge = (
        2
        + write.rows * per_row
        + network(write.network, dst_registers, rearranges=write.rows < write.network)
        + stores
    )
    return steps.blocks * (steps.windows * split + steps.groups * merge)
