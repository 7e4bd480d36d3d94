"""Choosing the schedule of work that has ids.

Where both sides have long runs in common, as a token's heads do, teams move those straight across. A page that is
really transposed takes the tiles that a plain conversion of one page would, and its ids only move their grid.
"""

from __future__ import annotations

from dataclasses import replace

from restride._codegen.lower import indexing
from restride._codegen.lower.cpu.kernel import CpuTileKernel
from restride._codegen.lower.cpu.schedule import CpuKnobs, cpu_schedule
from restride._codegen.lower.gather import elements_are_aligned, gather_schedule, placed
from restride._codegen.lower.gpu.kernel import GpuTileKernel
from restride._codegen.lower.gpu.schedule import gpu_schedule
from restride._codegen.lower.ids import Ids, Slices
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import WORD_BYTES, Surfaces
from restride._codegen.lower.teams import team_schedule
from restride._codegen.target import CpuTarget, Target
from restride._describe.nest import DST, SRC
from restride._describe.placement import Placement
from restride._describe.work import Work

_LEAST_SLICE_BYTES = {"cpu": 1 << 10, "gpu": 8 << 10}
"""Read and written. Less does not repay the start of a tile."""
_LONG_RUN_BYTES = 64
"""From here on, a GPU's threads fill whole sectors without a trip through shared memory."""
_MAX_TILES, _GATHERING_THREADS = (1 << 31) - 1, 256
_ALWAYS, _NEVER = 1, 1 << 62


def indexed_schedule(work: Work, target: Target, surfaces: Surfaces) -> Schedule:
    is_cpu = isinstance(target, CpuTarget)
    is_plain = not any(surfaces.channels) and (
        is_cpu or elements_are_aligned(placed(work.nest, work.rule, surfaces), work.rule, surfaces)
    )
    if is_plain and work.source.span and work.target.span:
        tiles = _tile_schedule(work, target, surfaces) if is_cpu or not _has_long_runs(work) else None
        if schedule := tiles or team_schedule(work, target, surfaces):
            return schedule
    threads = 0 if isinstance(target, CpuTarget) else min(_GATHERING_THREADS, target.max_threads)
    return gather_schedule(work, target.native, surfaces, threads)


def _has_long_runs(work: Work) -> bool:
    rule = work.rule
    return any(
        dict(steps) == {SRC: rule.src.size, DST: rule.dst.size}
        and extent * rule.dst.size >= _LONG_RUN_BYTES
        and extent % (WORD_BYTES // max(rule.src.size, rule.dst.size)) == 0
        for extent, steps in work.nest.loops[:1]
    )


def _tile_schedule(work: Work, target: Target, surfaces: Surfaces) -> Schedule | None:
    axes, rule = {index.axis for index in work.indexes}, work.rule
    across = work.nest_over(work.written.without(work.written.axes.keys() - axes), may_overshoot=False)
    one, is_cpu = _one_slice(work), isinstance(target, CpuTarget)
    if (
        across.valid
        or across.lookups
        or rule.src_unit > 1
        or rule.dst_unit > 1
        or rule.fill_bounds is not None
    ):
        return None
    if one.nest.is_open or one.traffic < _LEAST_SLICE_BYTES["cpu" if is_cpu else "gpu"]:
        return None
    key: CpuTileKernel | GpuTileKernel
    slices = Slices(Ids.of(across), indexing.Unravel("slice", max(len(across.loops), 1)))
    if isinstance(target, CpuTarget):
        # Whether the cache holds the result is a question of all slices.
        knobs = CpuKnobs(
            stream_from=_ALWAYS if work.traffic >= target.costs.cache_bytes else _NEVER,
            prefetch_from=_ALWAYS if work.traffic >= CpuKnobs.prefetch_from else _NEVER,
        )
        lie_alike = across.steps_by(DST, target.line_bytes)
        schedule = cpu_schedule(
            one, target, knobs, surfaces.dst_into(target.line_bytes) if lie_alike else None
        )
        if not isinstance(schedule.key, CpuTileKernel):
            return None
        key, tracks = replace(schedule.key, slices=slices), schedule.key.finder.tracks
    else:
        if not all(across.steps_by(track, WORD_BYTES) for track in (SRC, DST)):
            return None
        schedule = gpu_schedule(one, surfaces, target)
        if not isinstance(schedule.key, GpuTileKernel):
            return None
        index_type = max(schedule.key.index_type, indexing.index_type_up_to(*indexing.ends_of(work)))
        # An operand that is the same in all words of a slice may be another in the next slice.
        storing = schedule.key.storing._replace(words=schedule.key.storing.words._replace(offsets=()))
        key = replace(schedule.key, slices=slices, index_type=index_type, storing=storing)
        tracks = (SRC, DST, *rule.tracks)
    if (units := schedule.units * across.positions) > _MAX_TILES:
        return None
    arguments = {**schedule.arguments, **slices.arguments(across, tracks, schedule.units)}
    return replace(
        schedule, key=key, arguments=arguments, units=units, summary=f"for each id, {schedule.summary}"
    )


def _one_slice(work: Work) -> Work:
    """At offset 0 of the arrays that ids move. Its source is still the whole, which says how far a kernel may read."""
    axes = {index.axis for index in work.indexes}
    moved = {(lookup.array, index.axis) for index in work.nest.indexes for lookup in index.lookups}

    def unpadded(name: str, placement: Placement) -> Placement:
        own = {axis: each._replace(lead=0) for axis, each in placement.axes.items() if (name, axis) in moved}
        return replace(placement, axes={**placement.axes, **own})

    inputs = {name: unpadded(name, each) for name, each in work.inputs.items()}
    return Work({**work.sizes, **dict.fromkeys(axes, 1)}, work.rule, work.target.without(axes), inputs)
