"""A tile as the GPU kernel sees it: rows of source words on the way in, and of destination words on the way out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from restride._lower.gpu.kernel import STAGE
from restride._lower.tiling import Extents, by_stride
from restride._nest import DST, SRC, Bound, Loop, Nest, reach
from restride._rule import Rule

_SECTOR_BYTES = 32
"""Memory is read in sectors, so a shorter gap is not worth skipping."""


class Geometry:
    def __init__(self, nest: Nest, rule: Rule, extents: Extents, src_word: int, dst_word: int) -> None:
        self.src_word, self.dst_word = src_word, dst_word
        self.nest, self.rule, self.extents = nest, rule, extents
        self._cut = [
            level
            for level, loop in enumerate(nest.loops)
            if 1 < extents[level] < loop.extent and loop.extent % extents[level]
        ]
        self.exists = (
            *nest.exists,
            *(Bound(f"cut{index}", nest.loops[level].extent) for index, level in enumerate(self._cut)),
        )
        counted = [
            Loop(loop.extent, loop.steps + {f"cut{self._cut.index(level)}": 1})
            if level in self._cut
            else loop
            for level, loop in enumerate(nest.loops)
        ]
        self.grid = self._grid(counted)
        tile = [Loop(extent, loop.steps) for loop, extent in zip(counted, extents, strict=True) if extent > 1]
        self._lay_out_stage(tile)

    def _grid(self, loops: Sequence[Loop]) -> list[Loop]:
        """Neighbours in the destination run side by side, so that a sector that they share is written once."""
        across = [
            Loop(-(-loop.extent // extent), loop.steps * extent)
            for loop, extent in zip(loops, self.extents, strict=True)
        ]
        along_dst, along_src = (
            [level for level in by_stride(loops, track) if across[level].extent > 1] for track in (DST, SRC)
        )
        return [across[level] for level in dict.fromkeys([*along_dst[:1], *along_src])]

    def _lay_out_stage(self, tile: list[Loop]) -> None:
        """The source's run is copied as it lies. Rows follow it, each as misaligned as it is in the source."""
        moving = [level for level in by_stride(tile, SRC) if tile[level].steps[SRC]]
        fetched = {level: self._without_padding(tile[level]) for level in moving}
        strides: dict[int, int] = {}
        self.run_bytes = self.rule.src.size
        while moving and abs(tile[moving[0]].steps[SRC]) < self.run_bytes + _SECTOR_BYTES:
            level = moving.pop(0)
            strides[level] = tile[level].steps[SRC]
            self.run_bytes += (fetched[level].extent - 1) * abs(strides[level])
        self.source_run = [fetched[level] for level in strides]
        self.run_lead = -reach(self.source_run, SRC)[0]

        starts = (loop.steps[SRC] for loop in (*self.grid, *(tile[level] for level in moving)))
        self.source_alignment = alignment = math.gcd(
            self.src_word, self.nest.origin[SRC] - self.run_lead, *starts
        )
        self.stage_bytes = -(-self.run_bytes // alignment) * alignment + self.src_word - alignment
        self.words_per_row = -(-self.stage_bytes // self.src_word)
        for level in moving:
            strides[level] = self.stage_bytes + (tile[level].steps[SRC] - self.stage_bytes) % self.src_word
            self.stage_bytes = strides[level] * fetched[level].extent
        self.stage_bytes += self.src_word - alignment

        self.loops = [
            Loop(loop.extent, loop.steps + {STAGE: strides.get(level, 0)}) for level, loop in enumerate(tile)
        ]
        self.fetch_rows = [Loop(fetched[level].extent, self.loops[level].steps) for level in moving]

    def _without_padding(self, loop: Loop) -> Loop:
        for bound in self.nest.valid:
            if bound.track in loop.steps:
                reachable = -(-(bound.limit - self.nest.origin[bound.track]) // loop.steps[bound.track])
                return Loop(max(1, min(loop.extent, reachable)), loop.steps)
        return loop

    @property
    def fetch_slots(self) -> int:
        return self.words_per_row * math.prod(loop.extent for loop in self.fetch_rows)

    @cached_property
    def _run(self) -> tuple[int, int]:
        """How many of the tile's loops make the destination's run, and its length in elements."""
        count, length = 0, 1
        for loop in self.loops:
            if loop.steps[DST] != length * self.rule.dst.size:
                break
            count, length = count + 1, length * loop.extent
            for bound in self.nest.exists:
                if bound.track in loop.steps and not any(
                    bound.track in other.steps for other in (*self.grid, *self.loops[count:])
                ):
                    # The whole of a ragged axis is in the run, and the next loop starts where it really ends.
                    length = bound.limit * self.run_place(bound, self.loops[:count])
        return count, length

    @property
    def run(self) -> list[Loop]:
        return self.loops[: self._run[0]]

    @property
    def run_length(self) -> int:
        return self._run[1]

    @property
    def store_rows(self) -> list[Loop]:
        """In the source's order, as a warp's rows then fall into different banks."""
        rows = self.loops[self._run[0] :]
        return [rows[level] for level in by_stride(rows, STAGE)]

    @property
    def run_places(self) -> list[int]:
        return [loop.steps[DST] // self.rule.dst.size for loop in self.run]

    def run_place(self, bound: Bound, run: Sequence[Loop]) -> int:
        """The elements of the run that one step of a counter is worth, or 0 if it does not move there."""
        places = (
            loop.steps[DST] // self.rule.dst.size // loop.steps[bound.track]
            for loop in run
            if bound.track in loop.steps
        )
        return next(places, 0)

    def ends_run(self, bound: Bound) -> bool:
        """Whether a bound can cut the run short."""
        return bool(self.run) and bound.track in self.run[-1].steps

    @property
    def words_are_whole(self) -> bool:
        size = self.rule.dst.size
        starts = [self.nest.origin[DST], *(loop.steps[DST] for loop in (*self.grid, *self.store_rows))]
        ends = [
            self.run_length,
            *(bound.limit * self.run_place(bound, self.run) for bound in self.exists if self.ends_run(bound)),
        ]
        return math.gcd(*starts, *(end * size for end in ends)) % self.dst_word == 0

    def stage_alignment(self, loops: Sequence[Loop]) -> int:
        """What divides the offset in shared memory of every position of some loops."""
        grid = (loop.steps[SRC] for loop in self.grid)
        return math.gcd(self.src_word, self.nest.origin[SRC], *grid, *(loop.steps[STAGE] for loop in loops))
