"""Seeing a tile as rows of lanes.

Some of the tile's loops become the lanes and the others the rows. All the rest is found from the offsets
themselves: which lanes can share a vector, which rows a record, and how many steps that takes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import ceil_div, round_up
from restride._base.lazy import lazy
from restride._codegen.lower.cpu.grid import Shape
from restride._codegen.lower.cpu.table_rows import OUT
from restride._codegen.lower.cpu.transposes import Read, Write
from restride._describe.nest import SRC, Nest
from restride._describe.rule import Rule

Indices = NDArray[np.int64]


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
                marks_padding = any(bound.track == counter for bound in nest.valid)
                holds, values = valid if marks_padding else exists, along(counter)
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
    spreads: bool = False
    """The source is broadcast along the lanes, so nothing needs reading but one element for each row."""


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

    def differs_by_row(self, track: str) -> bool:
        """Whether a track moves between the rows of a record."""
        return bool(np.diff(self.rows[track][self.groups]).any())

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
        _, count, read, write, spreads = choice
        if not (rows.valid.any() and lanes.valid.any()):
            return Arrangement(rows, lanes, empty.reshape(0, count), empty.reshape(0, write.rows), empty)
        src_stride = read.stride and read.stride * rule.src.size if read else 0 if spreads else rule.src.size
        out_stride = write.rows * rule.dst.size if write.is_dense else None
        blocks = _blocks(lanes, self._stretches(src_stride, out_stride), count)
        if blocks is None or (groups := self._groups(write.rows)) is None:
            return None
        windows = self._windows(read.rows) if read else empty
        return None if windows is None else Arrangement(rows, lanes, blocks, groups, windows)


def stretches_of(continues: NDArray[np.bool_]) -> Stretches:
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


def _even_stretches(lanes: Points, src_stride: int | None, out_stride: int | None) -> Stretches | None:
    """Of the lanes with data, in which neighbours are so many bytes apart. None allows any distance."""
    strides = {SRC: src_stride, OUT: out_stride}
    conditions = [
        np.diff(lanes[track][lanes.valid]) == stride
        for track, stride in strides.items()
        if stride is not None
    ]
    return stretches_of(np.logical_and.reduce(conditions)) if conditions else None


def _blocks(lanes: Points, stretches: Stretches | None, count: int) -> Indices | None:
    valid = np.flatnonzero(lanes.valid)
    if stretches is None:
        # Lanes that are loaded and stored one by one may as well repeat.
        return valid.take(np.arange(round_up(len(valid), count)), mode="clip").reshape(-1, count)
    pieces = _chop(stretches, count)
    return None if pieces is None else valid[pieces]


def _groups(rows: Points, size: int, count: int) -> Indices | None:
    order = np.argsort(rows[OUT], kind="stable")
    pieces = _chop(stretches_of(np.diff(rows[OUT][order]) == size), count)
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
