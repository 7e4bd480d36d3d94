"""A tile as the GPU kernel sees it: rows of source words on the way in, and of destination words on the way out."""

from __future__ import annotations

import math
from collections.abc import Sequence

from restride._base.arithmetic import ceil_div, round_up
from restride._base.lazy import lazy
from restride._base.symbols import hint, is_known, known_divisor
from restride._codegen.lower.gpu.regroup import REGROUPED, Regrouping
from restride._codegen.lower.gpu.shared import BANK_BYTES, STAGE
from restride._codegen.lower.gpu.store import MAX_PERIOD, SECTOR_BYTES
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.lower.tiling import Extents, by_stride
from restride._describe.nest import DST, SRC, Bound, Loop, Nest, Tracks, reach
from restride._describe.rule import Rule

LINE_BYTES = 128
_FEWEST_REGROUPED = 8
"""With fewer rows between two neighbours of the source, regrouping has conflicts and a table has none."""
_MAX_ELEMENTS_AT_ONCE = 256
"""The code for each is written out."""


class Geometry:
    """Its offsets and lengths count as the nest's do: in elements, where those share bytes."""

    regrouping: Regrouping | None = None
    """If the tile is regrouped, its own loops count in the copy."""

    def __init__(
        self,
        nest: Nest,
        rule: Rule,
        extents: Extents,
        words: tuple[int, int],
        overlap: tuple[int, int] | None = None,
    ) -> None:
        """`overlap` is a level, and how many more steps of it a tile stages than it owns."""
        self.src_word, self.dst_word = words
        self.nest, self.rule, self.extents, self.overlap = nest, rule, extents, overlap
        ragged = [
            level
            for level, loop in enumerate(nest.loops)
            if extents[level] > 1 and not is_known(loop.extent % extents[level], 0)
        ]
        cuts = {
            level: f"cut{index}" for index, level in enumerate(dict.fromkeys([*(overlap or ())[:1], *ragged]))
        }
        self.cuts = set(cuts.values())
        """The counters of the loops whose last tile is short."""
        self.exists = (
            *nest.exists,
            *(Bound(track, nest.loops[level].extent) for level, track in cuts.items()),
        )
        counted = [
            Loop(loop.extent, loop.steps + {cuts[level]: 1}) if level in cuts else loop
            for level, loop in enumerate(nest.loops)
        ]
        self.grid = [
            Loop(ceil_div(loop.extent, extent), loop.steps * extent)
            for loop, extent in zip(counted, extents, strict=True)
            if not is_known(extent, loop.extent)
        ]
        staged = list(extents)
        if overlap:
            staged[overlap[0]] += overlap[1]
        self._lay_out_stage(
            [Loop(extent, loop.steps) for loop, extent in zip(counted, staged, strict=True) if extent > 1]
        )

    def regrouped(self) -> Geometry | None:
        """With a second copy in the stage, in the destination's order, if its words would need a table."""
        rule, size = self.rule, self.rule.src.size
        along = next((loop for loop in self.loops if loop.steps[STAGE] == size), None)
        if self.words_are_regular or not (along and self._can_regroup(along)):
            return None
        others = [loop for loop in self.loops if loop is not along]
        is_aligned = self._steps_together(along, WORD_BYTES // size) * size == WORD_BYTES
        if not is_aligned and others[0].steps[STAGE] % (2 * WORD_BYTES) == 0:
            # Such rows need a swizzle, and misaligned reads have none.
            return None
        # Each run of the copy is as misaligned as it is in the destination, so that a word is one aligned read.
        steps, end, word = {}, size, self.per_word * size
        for loop in self.loops:
            steps[loop] = end + (loop.steps[DST] // rule.dst.size * size - end) % word
            end = steps[loop] * loop.extent
        tile = Geometry(self.nest, rule, self.extents, (self.src_word, self.dst_word), self.overlap)
        tile.loops = [Loop(loop.extent, Tracks({**loop.steps, STAGE: steps[loop]})) for loop in self.loops]
        loops = [Loop(loop.extent, loop.steps + {REGROUPED: steps[loop]}) for loop in (*others, along)]
        tile.regrouping = Regrouping(
            loops, round_up(self.stage_bytes + 2 * WORD_BYTES, BANK_BYTES), is_aligned
        )
        tile.stage_bytes = tile.regrouping.start + word + end
        return tile

    def _can_regroup(self, along: Loop) -> bool:
        rule, size = self.rule, self.rule.src.size
        return (
            not (self.nest.valid or rule.tracks or rule.loader or rule.drawing)
            and rule.src_unit == rule.dst_unit == 1
            and size <= 2
            and self.per_word * size >= 4
            and along.extent * size >= WORD_BYTES
            and along.steps[DST] >= _FEWEST_REGROUPED * rule.dst.size
            and self.run_length == math.prod(loop.extent for loop in self.run)
        )

    def overlapping(self) -> Geometry | None:
        """Tiles that stage a little of the next one's run can meet at the boundaries of sectors."""
        if (
            self.run_alignment % self.dst_sector == 0
            or not self.run
            or any(map(self.ends_run, self.nest.exists))
        ):
            return None
        level = [level for level, extent in enumerate(self.extents) if extent > 1][len(self.run) - 1]
        steps = ceil_div(self.dst_sector - self.rule.dst.size, self.run[-1].steps[DST])
        if is_known(self.extents[level], self.nest.loops[level].extent) or 3 * steps > self.extents[level]:
            return None
        return Geometry(self.nest, self.rule, self.extents, (self.src_word, self.dst_word), (level, steps))

    @lazy
    def count(self) -> int:
        return math.prod(loop.extent for loop in self.grid)

    @property
    def is_usable(self) -> bool:
        """Its runs are more than an element long, and start on bytes."""
        is_long = self.run_length > 1 or self.nest.positions == 1
        return is_long and self.run_alignment % self.rule.dst_packing.per_byte == 0

    @property
    def dst_sector(self) -> int:
        return SECTOR_BYTES * self.rule.dst_packing.per_byte

    def _lay_out_stage(self, tile: list[Loop]) -> None:
        """The source's run is copied as it lies. Rows follow it, each as misaligned as it is in the source."""
        moving = [level for level in by_stride(tile, SRC) if tile[level].steps[SRC]]
        fetched = {level: self._without_padding(tile[level]) for level in moving}
        strides: dict[int, int] = {}
        self.run_bytes = self.rule.src.size
        skipped = max(SECTOR_BYTES * self.rule.src_packing.per_byte, self.src_word)
        while moving:
            gap = abs(tile[moving[0]].steps[SRC]) - self.run_bytes
            # Rows are right however near they lie, so only joining them needs a guard.
            if hint(gap) >= skipped or gap >= skipped:
                break
            level = moving.pop(0)
            strides[level] = tile[level].steps[SRC]
            self.run_bytes += (fetched[level].extent - 1) * abs(strides[level])
        self.source_run = [fetched[level] for level in strides]
        self.run_lead = -reach(self.source_run, SRC)[0]

        starts = (loop.steps[SRC] for loop in (*self.grid, *(tile[level] for level in moving)))
        alignment = known_divisor(self.src_word, self.nest.origin[SRC] - self.run_lead, *starts)
        self.stage_bytes = round_up(self.run_bytes, alignment) + self.src_word - alignment
        self.words_per_row = ceil_div(self.stage_bytes, self.src_word)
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
                reachable = ceil_div(bound.limit - self.nest.origin[bound.track], loop.steps[bound.track])
                # Room for padding does no harm, so only leaving it out needs a guard.
                is_shorter = hint(reachable) < loop.extent and reachable < loop.extent
                return Loop(max(1, reachable), loop.steps) if is_shorter else loop
        return loop

    @property
    def fetch_row_count(self) -> int:
        return math.prod(loop.extent for loop in self.fetch_rows)

    @property
    def fetch_slots(self) -> int:
        return self.words_per_row * self.fetch_row_count

    @lazy
    def _run(self) -> tuple[int, int]:
        """How many of the tile's loops make the destination's run, and its length in elements."""
        count, length = 0, 1
        for loop in self.loops:
            if loop.steps[DST] != length * self.rule.dst.size or length > MAX_PERIOD:
                break
            count, length = count + 1, length * loop.extent
            if self.cuts & loop.steps.keys():
                break
            for bound in self.nest.exists:
                if bound.track in loop.steps and not any(
                    bound.track in other.steps for other in (*self.grid, *self.loops[count:])
                ):
                    # The whole of a ragged axis is in the run, and the next loop starts where it really ends.
                    length = bound.limit * self.run_spacing(bound, self.loops[:count])
        return count, length

    @property
    def run(self) -> list[Loop]:
        return self.loops[: self._run[0]]

    @property
    def run_length(self) -> int:
        return self._run[1]

    @property
    def run_share(self) -> int:
        """The elements from the start of a run to that of the next tile's."""
        return self.run_length - (self.overlap[1] * self.run_spacings[-1] if self.overlap else 0)

    @lazy
    def store_rows(self) -> list[Loop]:
        """In the source's order, as a warp's rows then fall into different banks."""
        rows = self.loops[self._run[0] :]
        return [rows[level] for level in by_stride(rows, STAGE)]

    @property
    def store_row_count(self) -> int:
        return math.prod(loop.extent for loop in self.loops[self._run[0] :])

    @property
    def run_spacings(self) -> list[int]:
        return [loop.steps[DST] // self.rule.dst.size for loop in self.run]

    def run_spacing(self, bound: Bound, run: Sequence[Loop]) -> int:
        """The elements of the run that one step of a counter is worth, or 0 if it does not move there."""
        spacings = (
            loop.steps[DST] // self.rule.dst.size // loop.steps[bound.track]
            for loop in run
            if bound.track in loop.steps
        )
        return next(spacings, 0)

    def ends_run(self, bound: Bound) -> bool:
        """Whether a bound can cut the run short."""
        return bool(self.run) and bound.track in self.run[-1].steps

    @property
    def src_alignment(self) -> int:
        """What divides the offset at which any row of the source starts."""
        return known_divisor(
            self.nest.origin[SRC], *(loop.steps[SRC] for loop in (*self.grid, *self.fetch_rows))
        )

    @lazy
    def run_alignment(self) -> int:
        """What divides the offset at which any run starts."""
        return known_divisor(
            self.nest.origin[DST], *(loop.steps[DST] for loop in (*self.grid, *self.store_rows))
        )

    @lazy
    def words_are_whole(self) -> bool:
        ends = [
            self.run_length,
            *(
                bound.limit * self.run_spacing(bound, self.run)
                for bound in self.exists
                if self.ends_run(bound)
            ),
        ]
        alignment = known_divisor(self.run_alignment, *(end * self.rule.dst.size for end in ends))
        return alignment % self.dst_word == 0 and not self.overlap

    @property
    def per_word(self) -> int:
        return self.dst_word // self.rule.dst.size

    @property
    def words_per_run(self) -> int:
        """The most whole words that a tile stores of one run, unless it is the first of tiles that overlap."""
        owned = round_up(self.run_share, self.dst_sector // self.rule.dst.size)
        return max(min(owned, self.run_length) // self.per_word, 1)

    @property
    def words_are_regular(self) -> bool:
        nested = all(
            self.per_word % spacing == 0 or spacing % self.per_word == 0 for spacing in self.run_spacings
        )
        if len(self.run) < 2 or (self.words_are_whole and nested) or self.regrouping:
            return True
        # Words that are shifted may still hold whole periods of the run.
        period = self.run_spacings[-1]
        return (
            self.per_word % period == 0 and nested and self.run_alignment % (period * self.rule.dst.size) == 0
        )

    @property
    def words_slide(self) -> bool:
        """Whether a word's narrow elements are neighbours in the stage, but too misaligned to read at once."""
        rule = self.rule
        if self.regrouping:
            return False
        if not (self.run and self.words_are_regular) or rule.src_packing.per_byte > 1 or rule.src.size > 2:
            return False
        is_in_one_loop = len(self.run) < 2 or self.run_spacings[1] % self.per_word == 0
        are_neighbours = is_in_one_loop and is_known(self.run[0].steps[STAGE], rule.src.size)
        return are_neighbours and self.per_word >= 4 * math.prod(self.read_together(1))

    def is_within_words(self, track: str) -> bool:
        """Whether a track takes the same values in every word."""
        inside = [
            loop
            for loop, spacing in zip(self.run, self.run_spacings, strict=True)
            if self.per_word % (spacing * loop.extent) == 0
        ]
        outside = (*self.loops[len(inside) :], *self.grid)
        return self.words_are_regular and not any(track in loop.steps for loop in outside)

    def read_together(self, max_depth: int) -> tuple[int, int]:
        """How many of a word's elements, or else of neighbouring rows' elements, one read can bring."""
        if self.regrouping:
            return min(self.per_word, WORD_BYTES // self.rule.src.size), 1
        if not (self.run and self.words_are_whole and self.words_are_regular):
            return 1, 1
        if (unit := self._steps_together(self.run[0], self.per_word)) > 1 or not self.store_rows:
            return unit, 1
        # A thread that makes more words than its share would leave others idle.
        deepest = max(max_depth * self.rule.dst.size // max(self.rule.src.size, self.rule.dst.size), 1)
        deepest = 1 if self.rule.drawing else deepest
        deepest = min(deepest * self.rule.src_packing.per_byte, _MAX_ELEMENTS_AT_ONCE // self.per_word)
        return 1, self._steps_together(self.store_rows[0], deepest)

    def _steps_together(self, loop: Loop, most: int) -> int:
        if loop.steps[STAGE] != self.rule.src.size:
            return 1
        # Steps that are taken together must all exist, or none.
        limits = ((limit, loop.steps[track]) for track, limit in self.exists if track in loop.steps)
        ends = (limit // step if is_known(limit % step, 0) else 1 for limit, step in limits)
        others = (other.steps[STAGE] for other in self.loops if other is not loop)
        widest = min(self.src_word, WORD_BYTES * self.rule.src_packing.per_byte)
        alignment = known_divisor(
            widest, self.nest.origin[SRC], *(each.steps[SRC] for each in self.grid), *others
        )
        return known_divisor(most, alignment // self.rule.src.size, loop.extent, *ends)
