"""Which loops make a block and which a run, and how large a team is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride._base.arithmetic import ceil_div, power_of_two_from
from restride._base.symbols import hint, is_known, larger, magnitude
from restride._codegen.ir import uint
from restride._codegen.lower import indexing
from restride._codegen.lower.gather import placed
from restride._codegen.lower.ids import Ids
from restride._codegen.lower.indexing import LookupDigits, Unravel
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import WORD_BYTES, Surfaces
from restride._codegen.lower.teams.kernel import ALONG, PARTS, Team, TeamKernel
from restride._codegen.lower.teams.runs import RunSide
from restride._codegen.target import CpuTarget, Target
from restride._describe.nest import DST, SRC, Loop, Nest, Tracks, merge_loops
from restride._describe.rule import Rule
from restride._describe.scaling import FOUND, ScalingWork
from restride._describe.work import MEMBERS, ListWork, Work

_MOST_LANES, _RUNS_IN_A_CPU_PART = 32, 256
_WARP, _FEWEST_THREADS, _MOST_THREADS = 32, 128, 256
_LARGEST_INTERLEAVED_TEAM = 16
"""This leaves 16 teams side by side, whose halves fill a sector."""


class _Run(NamedTuple):
    along: Loop
    lanes: int
    multiples: Sequence[int] = ()
    """The numbers that the lanes must divide."""
    overlaps: bool = False
    """They do not divide its loop, so the last run moves back over its neighbour."""

    def is_contiguous(self, track: str, rule: Rule) -> bool:
        size = (rule.src if track == SRC else rule.dst).size
        return self.lanes == 1 or is_known(self.along.steps[track], size)


def team_schedule(work: Work, target: Target, surfaces: Surfaces) -> Schedule | None:
    """For buffers. None if elements that share bytes make no whole runs, or if ids move the fastest loop."""
    rule, scaling = work.rule, work.scaling if isinstance(work, ScalingWork) else None
    nest, vector_bytes = placed(work.nest, rule, surfaces), getattr(target, "vector_bytes", 0)
    ids = Ids.of(nest)
    room, alignment = (work.room, work.alignment) if isinstance(work, ListWork) else (0, WORD_BYTES)
    dividers = {*ids.tracks, *FOUND * bool(scaling)}
    inner = [loop for loop in nest.loops if not dividers & loop.steps.keys()]
    outer = [loop for loop in nest.loops if dividers & loop.steps.keys()]
    if not (scaling or room) and not (inner and inner[0] is nest.loops[0]):
        return None
    if (run := _best_run(nest, rule, inner, outer if scaling else [], vector_bytes)) is None:
        return None
    lanes_are_blocks = any(run.along is loop for loop in outer)
    valid, exists = (tuple(bound.track for bound in bounds) for bounds in (nest.valid, nest.exists))
    outer_counters = _moving((*valid, *exists), outer)
    # Threads that are neighbours should be so in memory: in the destination's if a run lies whole there.
    order = DST if run.lanes > 1 and run.is_contiguous(DST, rule) else SRC
    inner, outer = _in_runs(inner, run, order), _in_runs(outer, run, SRC if scaling else DST)
    runs, blocks = (math.prod(loop.extent for loop in loops) for loops in (inner, outer))
    team = _team(target, runs, pools=bool(scaling), interleaves=_is_source_across_blocks(nest, dividers))
    part_runs = team.size * team.turns if team.threads else _RUNS_IN_A_CPU_PART
    parts = 1 if scaling else larger(ceil_div(runs, part_runs), 1)

    tracks = (
        SRC,
        DST,
        *rule.tracks,
        *valid,
        *exists,
        *(each.counter for each in nest.lookups),
        *ids.tracks,
        *[ALONG] * run.overlaps,
        *[MEMBERS] * bool(room),
    )
    src, dst = (_side(track, nest, rule, run, surfaces, vector_bytes) for track in (SRC, DST))
    key = TeamKernel(
        rule,
        target.native,
        vector_bytes,
        indexing.index_type(nest, tracks, *indexing.ends_of(work)),
        indexing.index_type_up_to(blocks * parts, runs),
        team,
        src._replace(word_bytes=min(src.word_bytes, alignment)),
        dst,
        # A loop to spare lets one kernel serve a single token too.
        Unravel("block", max(len(outer), 1 + bool(scaling))),
        Unravel("run", max(len(inner), 1)),
        tracks,
        _moving(tracks, inner),
        valid,
        exists,
        outer_counters,
        tuple(map(LookupDigits.of, nest.lookups)),
        ids,
        scaling,
        lanes_are_blocks,
        room,
    )
    arguments = {
        "units": blocks * parts,
        "block_runs": runs,
        "part_runs": part_runs,
        "last_run": run.along.extent - run.lanes,
        **PARTS.arguments(parts),
    }
    arguments |= key.blocks.arguments(outer, tracks) | key.runs.arguments(inner, tracks) | ids.arguments(nest)
    arguments |= indexing.origin_arguments(nest.origin, tracks)
    arguments |= indexing.limit_arguments((*nest.valid, *nest.exists))
    arguments |= {f"lane_{track}": run.along.steps[track] for track in tracks}
    for digits, lookup in zip(key.lookups, nest.lookups, strict=True):
        arguments |= digits.arguments(lookup)
    groups = ceil_div(blocks * parts, team.threads // team.size or 1)
    return Schedule(key, arguments, groups, f"teams of {team.size} take runs of {run.lanes} in registers")


def can_store_codes(work: ScalingWork) -> bool:
    """Whether teams can, on any device. Blocks must follow the destination's digits, and share none of its bytes."""
    nest = work.nest
    if any(lookup.array != SRC for lookup in nest.lookups):
        return False
    inner = [loop for loop in nest.loops if not loop.steps.keys() & {*FOUND, *Ids.of(nest).tracks}]
    return _best_run(nest, work.rule, inner, [], 0) is not None


def _moving(tracks: Sequence[str], loops: Sequence[Loop]) -> tuple[str, ...]:
    return tuple(track for track in tracks if any(track in loop.steps for loop in loops))


def _best_run(
    nest: Nest, rule: Rule, inner: Sequence[Loop], outer: Sequence[Loop], vector_bytes: int
) -> _Run | None:
    """A CPU's lanes may also lie along one of the `outer` loops."""
    most = min(vector_bytes, _MOST_LANES) or int(WORD_BYTES / max(rule.element_bytes))
    most = max(most, rule.src_unit, rule.dst_unit)
    may_overlap = vector_bytes and rule.src_unit == rule.dst_unit == 1
    candidates = [
        *(_longest_run(nest, loop, most, ()) for loop in inner),
        *(_overlapping_run(loop, most) for loop in inner if may_overlap and loop.steps.keys() <= {SRC, DST}),
        *(_longest_run(nest, loop, most, FOUND) for loop in outer if vector_bytes),
    ]
    units = {SRC: rule.src_unit, DST: rule.dst_unit}

    def is_whole(run: _Run) -> bool:
        """Runs were ranked by hints, so that only the one which is taken leaves guards."""
        fits = (
            run.along.extent >= run.lanes
            if run.overlaps
            else all(each % run.lanes == 0 for each in run.multiples)
        )
        return fits and all(
            run.lanes >= unit and run.is_contiguous(track, rule) and _starts_on(nest, run, track, unit)
            for track, unit in units.items()
            if unit > 1
        )

    def merit(run: _Run) -> tuple[int, ...]:
        return run.is_contiguous(SRC, rule), run.is_contiguous(DST, rule), run.lanes

    # Without vectors, a run that is scattered on both sides saves nothing.
    runs = [run for run in candidates if run.lanes > 1 and (vector_bytes or any(merit(run)[:2]))]
    ranked = [*sorted(runs, key=merit, reverse=True), _Run(Loop(1, Tracks()), 1)]
    return next(filter(is_whole, ranked), None)


def _longest_run(nest: Nest, along: Loop, most: int, may_move: Sequence[str]) -> _Run:
    """A run is all data or all padding, and has one value of each operand."""
    numbers, limits = [along.extent], dict((*nest.valid, *nest.exists))
    for track in along.steps.keys() - {SRC, DST, *may_move}:
        if track not in limits or not is_known(along.steps[track], 1):
            return _Run(along, 1)
        numbers += (
            limits[track],
            nest.origin[track],
            *(each.steps[track] for each in nest.loops if each is not along),
        )
    return _Run(along, math.gcd(most, *map(hint, numbers)), numbers)


def _overlapping_run(along: Loop, most: int) -> _Run:
    """At most half a full run, so that one which divides the loop is preferred unless it is much shorter."""
    return _Run(along, 1 << min(most // 2, max(hint(along.extent), 1)).bit_length() - 1, overlaps=True)


def _starts_on(nest: Nest, run: _Run, track: str, multiple: int) -> bool:
    """Whether every run does."""
    starts = [nest.origin[track], *(loop.steps[track] for loop in nest.loops if loop is not run.along)]
    starts += (digit.stride for each in nest.all_lookups if each.array == track for digit in each.digits)
    return all(start % multiple == 0 for start in starts)


def _side(track: str, nest: Nest, rule: Rule, run: _Run, surfaces: Surfaces, vector_bytes: int) -> RunSide:
    dtype, packing = (rule.src, rule.src_packing) if track == SRC else (rule.dst, rule.dst_packing)
    is_contiguous = run.is_contiguous(track, rule)
    word = min(dtype.size * (run.lanes if is_contiguous else 1) // packing.per_byte, WORD_BYTES)
    word = 0 if vector_bytes else 1 if surfaces.misalignments is None else word
    step = 0 if is_contiguous else run.along.steps[track]
    while word > 1 and not (_starts_on(nest, run, track, word * packing.per_byte) and step % word == 0):
        word //= 2
    return RunSide(track, run.lanes, uint(8 * dtype.size), packing, is_contiguous, word)


def _in_runs(loops: Sequence[Loop], run: _Run, order: str) -> list[Loop]:
    """With a step for each run, fastest on a track first."""
    counted = (
        Loop(ceil_div(loop.extent, run.lanes), (loop.steps + {ALONG: int(run.overlaps)}) * run.lanes)
        if loop is run.along
        else loop
        for loop in loops
    )
    return sorted(
        merge_loops(counted), key=lambda loop: (order not in loop.steps, magnitude(loop.steps[order]))
    )


def _is_source_across_blocks(nest: Nest, dividers: set[str]) -> bool:
    moving = [loop for loop in nest.loops if SRC in loop.steps]
    return bool(moving and dividers & min(moving, key=lambda loop: magnitude(loop.steps[SRC])).steps.keys())


def _team(target: Target, runs: int, *, pools: bool, interleaves: bool) -> Team:
    if isinstance(target, CpuTarget):
        return Team()
    allowed = min(_MOST_THREADS, 1 << target.max_threads.bit_length() - 1)
    turns = 4 if hint(runs) >= 2 * _WARP else 2 if hint(runs) >= 8 else 1
    largest = _WARP if not pools else _LARGEST_INTERLEAVED_TEAM if interleaves else _MOST_THREADS
    size = min(power_of_two_from(ceil_div(hint(runs), turns)), largest, allowed)
    threads = allowed if pools and interleaves else min(max(size, _FEWEST_THREADS), allowed)
    spacing = threads // size if pools and interleaves else 1
    is_full = hint(runs) % (size * turns) == 0 and runs % (size * turns) == 0
    return Team(size, turns, threads, spacing, not pools or runs <= size * turns, is_full)
