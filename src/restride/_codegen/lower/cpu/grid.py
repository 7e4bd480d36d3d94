"""The grid of tiles, and the few shapes that its tiles have.

Most tiles are alike. They differ only at the end of a loop that was cut, and around the edges of padding.
Counters tell which case a tile is in: each has a few thresholds, and the thresholds that a tile has passed
add up to the number of its shape. The host works out every shape; the kernel only has to count.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from restride._base.lazy import lazy
from restride._codegen.ir import I64, Builder, Expr, Memory, const, select
from restride._codegen.lower.tiling import Extents, by_stride, tile_loops
from restride._describe.nest import DST, Bound, Loop, Nest, Tracks, reach

_MAX_THRESHOLDS = 4
_NEVER = (1 << 63) - 1
_ALL = range(-_NEVER, _NEVER)


class Shape(NamedTuple):
    extents: Extents
    windows: tuple[tuple[str, range], ...]
    """For each bound's counter, the values within the tile at which the bound holds."""


class Counter(NamedTuple):
    track: str
    thresholds: tuple[int, ...]
    cases: tuple[int | range, ...]
    """One more than the thresholds: a cut loop's extents, or a bound's windows."""
    level: int | None = None
    """The loop that was cut, if it counts that loop's tiles."""


@dataclass(frozen=True)
class Grid:
    nest: Nest
    extents: Extents
    """Of the first tile. The last tile along a loop takes what is left, up to half as much again."""
    levels: tuple[int, ...]
    """The nest's loops that have several tiles, in the order they are run, fastest first."""

    @classmethod
    def over(cls, nest: Nest, extents: Extents, order: str) -> Grid:
        """Tiles run along the destination first, and then in the order of a track."""
        counts = [tile_count(loop.extent, extent) for loop, extent in zip(nest.loops, extents, strict=True)]
        extents = tuple(
            loop.extent if count == 1 else extent
            for loop, extent, count in zip(nest.loops, extents, counts, strict=True)
        )
        along_dst, along_track = (
            [level for level in by_stride(nest.loops, track) if counts[level] > 1] for track in (DST, order)
        )
        return cls(nest, extents, tuple(dict.fromkeys([*along_dst[:1], *along_track])))

    @lazy
    def loops(self) -> tuple[Loop, ...]:
        def across(level: int, counter: str) -> Loop:
            loop, extent = self.nest.loops[level], self.extents[level]
            return Loop(tile_count(loop.extent, extent), loop.steps * extent + {counter: 1})

        return tuple(map(across, self.levels, self._tile_counters))

    @property
    def _tile_counters(self) -> list[str]:
        return [f"cut{level}" for level in self.levels]

    @property
    def tiles(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    @lazy
    def counters(self) -> tuple[Counter, ...]:
        cuts = [
            Counter(track, (loop.extent - 1,), (self.extents[level], last), level)
            for level, loop, track in zip(self.levels, self.loops, self._tile_counters, strict=True)
            if (last := self._last_extent(level)) != self.extents[level]
        ]
        return (*cuts, *map(self._bound_counter, (*self.nest.valid, *self.nest.exists)))

    @property
    def shape_count(self) -> int:
        return math.prod(len(counter.cases) for counter in self.counters)

    @property
    def share_at_edges(self) -> float:
        """About how many of the tiles have another shape than the first."""
        return sum(
            len(counter.thresholds)
            / math.prod(loop.extent for loop in self.loops if counter.track in loop.steps)
            for counter in self.counters
        )

    @property
    def largest_extents(self) -> Extents:
        return tuple(max(extent, self._last_extent(level)) for level, extent in enumerate(self.extents))

    def shapes(self) -> Iterator[Shape]:
        """In the order of their numbers. Some of them may never occur."""
        for cases in itertools.product(*(counter.cases for counter in self.counters)):
            chosen = list(zip(self.counters, cases, strict=True))
            cuts = {counter.level: case for counter, case in chosen if isinstance(case, int)}
            windows = tuple((counter.track, case) for counter, case in chosen if isinstance(case, range))
            yield Shape(tuple(cuts.get(level, extent) for level, extent in enumerate(self.extents)), windows)

    def _last_extent(self, level: int) -> int:
        whole, extent = self.nest.loops[level].extent, self.extents[level]
        return whole - (tile_count(whole, extent) - 1) * extent

    def _bound_counter(self, bound: Bound) -> Counter:
        """A tile covers an interval of the counter, so just one start can straddle each end of the bound."""
        lowest = self.nest.origin[bound.track]
        highest = lowest + reach(self.loops, bound.track)[1]
        span = reach(tile_loops(self.nest, self.largest_extents), bound.track)[1] + 1
        first, last = (
            self._start_of_tile_at(bound.track, 0),
            self._start_of_tile_at(bound.track, bound.limit - 1),
        )

        def window(start: int) -> range:
            if not first <= start <= last:
                return range(0)
            clipped = range(max(-start, 0), min(bound.limit - start, span))
            return _ALL if first < start < last or len(clipped) == span else clipped

        starts = sorted({start for start in (lowest, first, first + 1, last, last + 1) if start <= highest})
        changes = [next(same) for _, same in itertools.groupby(starts, key=window)]
        return Counter(bound.track, tuple(changes[1:]), tuple(map(window, changes)))

    def _start_of_tile_at(self, track: str, value: int) -> int:
        start = self.nest.origin[track]
        for loop in sorted(
            (loop for loop in self.loops if track in loop.steps), key=lambda loop: -loop.steps[track]
        ):
            start += max(0, min((value - start) // loop.steps[track], loop.extent - 1)) * loop.steps[track]
        return start


def tile_count(whole: int, extent: int) -> int:
    return (whole + extent // 2) // extent


class Tile(NamedTuple):
    """What a kernel knows about the tile that it is at."""

    number: Expr
    origin: dict[str, Expr]
    shape: Expr
    """Where the tables describe its shape."""
    joins_previous: Expr
    """This thread has just written the tile whose runs end where this one's start."""
    joins_next: Expr


class Following(NamedTuple):
    origin: dict[str, Expr]
    shape: Expr


@dataclass(frozen=True)
class TileFinder:
    """Finds a tile by its number. All tracks are the lanes of one vector, so one kernel serves any grid.

    Its table holds vectors: the origin, the weight of each counter, the thresholds, then for each loop its
    steps with its extent in the last lane. After them stands the offset of each shape.
    """

    tracks: tuple[str, ...]
    width: int

    @classmethod
    def for_grid(cls, grid: Grid, tracks: tuple[str, ...]) -> TileFinder:
        return cls(tracks, 8 if len(tracks) + len(grid.counters) < 8 else 32)

    def table(self, grid: Grid, shape_offsets: Sequence[int]) -> list[int]:
        lanes = [*self.tracks, *(counter.track for counter in grid.counters)]

        def lay_out(values: Tracks, last: int = 0) -> list[int]:
            return [*(values[track] for track in lanes), *[0] * (self.width - len(lanes) - 1), last]

        cases = [len(counter.cases) for counter in grid.counters]
        weights = Tracks(
            {counter.track: math.prod(cases[index + 1 :]) for index, counter in enumerate(grid.counters)}
        )
        table = lay_out(grid.nest.origin) + lay_out(weights)
        for index in range(_MAX_THRESHOLDS):
            padded = {
                counter.track: (*counter.thresholds, *[_NEVER] * _MAX_THRESHOLDS) for counter in grid.counters
            }
            table += lay_out(Tracks({track: thresholds[index] for track, thresholds in padded.items()}))
        for loop in grid.loops:
            table += lay_out(loop.steps, loop.extent)
        return table + list(shape_offsets)

    def arguments(self, grid: Grid, table_offset: int, *, runs_join: bool) -> dict[str, int]:
        return {
            "grid": table_offset,
            "grid_rank": len(grid.loops),
            "joined": grid.loops[0].extent if runs_join else 1,
        }

    @contextmanager
    def each_tile(
        self, code: Builder, tables: Expr, first: Expr, last: Expr
    ) -> Iterator[tuple[Tile, Following]]:
        """Each tile in a range, with the one that follows it."""
        table, vector = Memory.at(tables + code.field("grid", I64)), I64.times(self.width)
        loops = (2 + _MAX_THRESHOLDS) * vector.size
        shapes = code.let(code.field("grid_rank", I64) * vector.size + loops)

        def locate(number: Expr) -> Expr:
            position, rest = code.variable(table.load(0, vector)), code.variable(number)
            with code.loop(loops, shapes, vector.size) as loop:
                extent, remaining = table.load(loop + vector.size - 8, I64), code.get(rest)
                code.set(rest, remaining // extent)
                code.set(
                    position,
                    code.get(position) + table.load(loop, vector) * (remaining - code.get(rest) * extent),
                )
            return code.get(position)

        def shape_at(position: Expr) -> Expr:
            weights, passed = table.load(vector.size, vector), const(0, vector)
            for index in range(_MAX_THRESHOLDS):
                passed = passed + select(
                    position >= table.load((2 + index) * vector.size, vector), weights, 0
                )
            number = functools.reduce(operator.add, map(passed.lane, range(len(self.tracks), self.width - 1)))
            return table.load(shapes + number * 8, I64)

        def origin_of(position: Expr) -> dict[str, Expr]:
            return {track: code.let(position.lane(lane)) for lane, track in enumerate(self.tracks)}

        # Each round finds the tile after its own, so there is one before the first tile.
        next_position, next_shape = code.variable(const(0, vector)), code.variable(const(0, I64))
        with code.loop(first - 1, last) as number:
            position, shape = code.get(next_position), code.get(next_shape)
            code.set(next_position, following := locate(select(number + 1 < last, number + 1, number)))
            code.set(next_shape, shape_at(following))
            with code.when(number >= first):
                joined = code.field("joined", I64)
                along = number - number // joined * joined
                tile = Tile(
                    number,
                    origin_of(position),
                    shape,
                    joins_previous=code.let((along > 0) & (number > first)),
                    joins_next=code.let((along + 1 < joined) & (number + 1 < last)),
                )
                yield tile, Following(origin_of(following), code.get(next_shape))
