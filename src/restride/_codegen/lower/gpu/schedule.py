"""The GPU's schedule for a nest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from restride._base.arithmetic import ceil_div, power_of_two_from, round_down, round_up
from restride._base.symbols import hint, is_open, known_divisor, unround
from restride._codegen.ir import Op
from restride._codegen.lower import indexing
from restride._codegen.lower.gather import elements_are_aligned, gather_schedule, placed
from restride._codegen.lower.gpu.banks import best_spread
from restride._codegen.lower.gpu.cells import cell_schedule
from restride._codegen.lower.gpu.cost import bus_cost, core_cost
from restride._codegen.lower.gpu.drawn_cells import drawn_cell_schedule
from restride._codegen.lower.gpu.fetch import WORDS_PER_ROW, Fetching
from restride._codegen.lower.gpu.geometry import Geometry
from restride._codegen.lower.gpu.kernel import GpuTileKernel
from restride._codegen.lower.gpu.shared import STAGE
from restride._codegen.lower.gpu.store import PERIOD, ROWS, WORDS_SIDE_BY_SIDE, Storing, WordPattern
from restride._codegen.lower.gpu.tiles import (
    GpuKnobs,
    GroupLimits,
    TileOrder,
    grid_order,
    ranked_tiles,
    with_least_tile,
)
from restride._codegen.lower.indexing import Arguments, Unravel, rank_class
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import WORD_BYTES, Surfaces
from restride._codegen.lower.widening import widened
from restride._codegen.target import GpuCosts, GpuTarget
from restride._describe.nest import SRC, Bound, Loop, Nest, Tracks, reach
from restride._describe.rule import FILL
from restride._describe.work import Work

__all__ = ["GpuKnobs", "gpu_schedule", "lasting_schedule"]

_MAX_GROUPS = (1 << 31) - 1
_LARGE_BYTES = 32 << 20
"""Below this, a launch takes about as long as the kernel, and having few kernels matters more than their speed."""
_UNCACHED_BYTES = 128 << 20
"""From here on, the next kernel would find little of the result in any GPU's cache."""
_IDLE_CORES = 0.55
"""Their bill as a share of the bus's. On an H200, priority gains 2% well below this, and loses up to 5% above."""
_RELEASED_BYTES = 40 << 20
"""Of the source's end. An H200 sets 11 MB aside for lines with priority, and none of them are left after this."""
_GATHERED_BYTES = 16 << 20
"""Up to here even a gather takes less time than its call does on the host, and one serves all extents."""
_SHORT_SIDE = 4
"""A tile of which only one row in so many exists, as for a batch of one, still beats a gather."""


def gpu_schedule(work: Work, surfaces: Surfaces, target: GpuTarget, knobs: GpuKnobs = GpuKnobs()) -> Schedule:
    knobs = replace(knobs, threads=min(knobs.threads, target.max_threads))
    if knobs.driver_chooses:
        return gather_schedule(work, target.native, surfaces, knobs.threads, driver_chooses=True)
    return (
        cell_schedule(work, surfaces, target.native, knobs.threads)
        or drawn_cell_schedule(work, surfaces, target.native, knobs.threads)
        or _tile_schedule(work, surfaces, target, knobs)
        or gather_schedule(work, target.native, surfaces, knobs.threads)
    )


def lasting_schedule(work: Work, surfaces: Surfaces, target: GpuTarget, longest: int) -> Schedule | None:
    """For exported code, which must suit work unlike its sample. A tile has at most `longest` of an open loop."""
    order = TileOrder.DST_THEN_SRC_NEIGHBOURS if work.nest.is_open else 0
    knobs = GpuKnobs(order=order, threads=min(GpuKnobs().threads, target.max_threads))
    return cell_schedule(work, surfaces, target.native, knobs.threads) or _tile_schedule(
        work, surfaces, target, knobs, longest
    )


def _tile_schedule(
    work: Work, surfaces: Surfaces, target: GpuTarget, knobs: GpuKnobs, longest: int = 0
) -> Schedule | None:
    rule, nest = work.rule, placed(work.nest, work.rule, surfaces)
    if nest.lookups or not work.source.span or not elements_are_aligned(nest, rule, surfaces):
        return None
    traffic = hint(work.traffic) if longest else work.traffic
    if nest.is_open and not longest and traffic < _GATHERED_BYTES:
        return None
    if not (nest.is_open or any(surfaces.channels) or rule.src.bits < 8) and traffic >= _LARGE_BYTES:
        nest, rule = widened(nest, rule, longest_run=traffic)
    whole, least = with_least_tile(nest, rule, surfaces)
    nest, least = whole.with_numbers(unround), tuple(map(int, least))
    if longest:
        nest = _shortened(nest, whole, longest)
    words = [knobs.words] if knobs.words else _words_to_try(work, target)
    sizes = [GroupLimits.of(nest, rule, surfaces, target, replace(knobs, words=each)) for each in words]
    rooms = [_with_slack(each, whole) for each in sizes] if longest else sizes
    rank = partial(ranked_tiles, nest, rule, rooms, may_regroup=not whole.is_open)
    ranked = rank(least) or rank((1,) * len(least))
    ranked = [tile for tile in ranked if tile.words_are_whole or not (surfaces.dst_image or rule.drawing)]
    if not ranked:
        return None
    if longest and whole.is_open:
        # Strides that are whole words are mostly whole sectors too, though the sample's need not be.
        ranked.sort(key=lambda tile: not tile.words_are_whole)
    if min(wanted := (knobs.src_run, knobs.dst_run)) > 0:
        ranked.sort(
            key=lambda tile: sum(abs(math.log(a / b)) for a, b in zip(_runs(tile), wanted, strict=True))
        )
    ranked = ranked[min(knobs.choice, len(ranked) - 1) :]
    tile = (
        next(filter(None, (_over(whole, each, sizes[0], is_lasting=bool(longest)) for each in ranked)), None)
        if whole.is_open
        else ranked[0]
    )
    if tile is None or ((surfaces.dst_image or rule.drawing) and not tile.words_are_whole):
        return None
    limits = next(each for each in sizes if each.holds(tile))
    return _schedule_of(tile, work, surfaces, limits, target, knobs)


def _words_to_try(work: Work, target: GpuTarget) -> list[int]:
    """For each thread of a tile. Sampling a frame has more to set up. Words that pass through registers must be few."""
    if work.rule.loader:
        return [8]
    return [4, 8] if _is_large(work) and Op.COPY_TO_SHARED in target.native else [4]


def _is_large(work: Work) -> bool:
    return not (work.nest.is_open or is_open(work.traffic)) and work.traffic >= _LARGE_BYTES


def _shortened(sample: Nest, whole: Nest, longest: int) -> Nest:
    """The sample with short open loops, so that no tile found for it covers one of the whole nest's."""
    loops = (
        Loop(min(longest, power_of_two_from(loop.extent // 4 + 1)), loop.steps)
        if is_open(own.extent)
        else loop
        for loop, own in zip(sample.loops, whole.loops, strict=True)
    )
    return replace(sample, loops=tuple(loops))


def _with_slack(limits: GroupLimits, whole: Nest) -> GroupLimits:
    """Staged rows are as misaligned as the source's, so other strides than the sample's may take more room."""
    steps = [loop.steps[SRC] for loop in whole.loops if is_open(loop.steps[SRC])]
    is_aligned = known_divisor(*steps) % limits.words[0] == 0
    return limits if is_aligned else limits._replace(stage_bytes=limits.stage_bytes * 7 // 8)


def _over(nest: Nest, found: Geometry, limits: GroupLimits, *, is_lasting: bool) -> Geometry | None:
    """A tile that was found for sample extents, over a nest of open ones. A loop that it covers gets pinned."""

    def covers(loop: Loop, side: int) -> bool:
        if is_lasting and is_open(loop.extent):
            # With no other tile to turn to, it may hang over: a loop just longer than it wastes half, too.
            return side > _SHORT_SIDE and loop.extent <= side // 2
        return side > 1 and loop.extent <= side

    loops, extents = list(nest.loops), list(found.extents)
    for level, loop in enumerate(nest.loops):
        if covers(loop, extents[level]):
            extents[level] = int(loop.extent)
            loops[level] = Loop(extents[level], loop.steps)
    tile = Geometry(replace(nest, loops=tuple(loops)), found.rule, tuple(extents), limits.words)
    tile = (found.overlap and tile.overlapping()) or tile
    return tile if limits.holds(tile) and tile.is_usable else None


def _runs(tile: Geometry) -> tuple[int, int]:
    return tile.run_bytes, tile.run_length


def _schedule_of(
    tile: Geometry, work: Work, surfaces: Surfaces, limits: GroupLimits, target: GpuTarget, knobs: GpuKnobs
) -> Schedule | None:
    nest, rule = tile.nest, tile.rule
    grid = grid_order(tile, knobs.order, target.costs)
    if tile.count > _MAX_GROUPS:
        return None

    spare_counters = (Bound(f"cut{index}", 1) for index in range(len(tile.exists) - len(nest.exists), 2))
    exists = (*tile.exists, *spare_counters)
    words, store_rows = _word_pattern(tile, knobs.max_depth)
    padded = replace(nest, loops=(*tile.loops, *grid))
    moving = {track for loop in padded.loops for track in loop.steps}
    run_rank = 1 if tile.regrouping else rank_class(len(tile.run), 2 if words.are_regular else 4)
    prefetches = Op.PREFETCH in target.native and _leaves_parts_of_sectors(tile, work)
    key = GpuTileKernel(
        rule,
        target.native,
        indexing.index_type(padded, moving, work.source.span.stop, *surfaces.image_reaches),
        knobs.threads,
        _stage_bytes(tile, limits, work),
        grid=Unravel("grid", rank_class(len(grid), 4)),
        valid=tuple(bound.track for bound in nest.valid),
        exists=tuple(bound.track for bound in exists),
        channels=surfaces.channels,
        fetching=Fetching(
            Unravel("fetch", rank_class(len(tile.fetch_rows), 4), is_small=True),
            0 if Op.COPY_TO_SHARED in target.native else limits.fetch_turns,
            rule.loader,
            target.native,
            keeps_source=not prefetches and _gains_by_keeping_source(tile, work, target),
        ),
        storing=Storing(
            Unravel("store", rank_class(len(store_rows), 4), is_small=True),
            Unravel("run", run_rank, is_small=True),
            words,
            is_swizzled=not tile.regrouping,
            prefetches=prefetches,
        ),
        regrouping=tile.regrouping.key if tile.regrouping else None,
    )
    arguments = indexing.origin_arguments(nest.origin, key.tracks) | indexing.limit_arguments(
        (*nest.valid, *exists)
    )
    arguments |= (
        key.grid.arguments(grid, key.tracks) | surfaces.arguments() | _source_ends(work, surfaces, tile)
    )
    arguments |= _fetch_arguments(key, tile, exists) | _store_arguments(
        key, tile, exists, store_rows, target.costs
    )
    if tile.regrouping:
        arguments |= tile.regrouping.arguments
    shape = " x ".join(map(str, reversed(tile.extents))) or "1"
    kind = "whole" if words.are_whole else "overlapping" if tile.overlap else "shifted"
    summary = (
        f"{tile.count} tiles of {shape} through shared memory: {key.threads} threads, {kind} words"
        + ", regrouped" * bool(tile.regrouping)
    )
    return Schedule(key, arguments, tile.count, summary, runs=_runs(tile))


def _gains_by_keeping_source(tile: Geometry, work: Work, target: GpuTarget) -> bool:
    """Priority in the cache helps the bus, and costs the cores some instructions."""
    if Op.COPY_AND_KEEP not in target.native or work.rule.loader or not _is_large(work):
        return False
    is_bound_by_bus = core_cost(tile, target.costs) < _IDLE_CORES * bus_cost(tile, target.costs)
    return work.traffic >= _UNCACHED_BYTES and is_bound_by_bus


def _leaves_parts_of_sectors(tile: Geometry, work: Work) -> bool:
    """Whether a large destination has gaps inside sectors. Without gaps, neighbouring tiles fill the rest."""
    if not _is_large(work) or tile.overlap or tile.rule.drawing:
        return False
    ends = math.gcd(tile.run_alignment, tile.run_length * tile.rule.dst.size)
    stored = math.prod(axis.stored for axis in work.target.axes.values()) * work.rule.dst.size
    return ends % tile.dst_sector > 0 and work.target.span.length > stored


def _stage_bytes(tile: Geometry, limits: GroupLimits, work: Work) -> int:
    """Large work takes no more than it needs, which leaves room for more work-groups."""
    if not _is_large(work):
        return limits.stage_for(tile)
    needed = ceil_div(tile.stage_bytes, tile.rule.src_packing.per_byte) + WORD_BYTES
    return min(round_up(needed, 4 << 10), limits.stage_for(tile))


def _within_word(tile: Geometry, index: int) -> Tracks:
    """How far the tracks have moved at an element of the run's first word."""
    moved = Tracks()
    for loop, spacing in reversed(list(zip(tile.run, tile.run_spacings, strict=True))):
        moved, index = moved + loop.steps * (index // spacing), index % spacing
    return moved


def _word_pattern(tile: Geometry, max_depth: int) -> tuple[WordPattern, list[Loop]]:
    """The pattern, and the rows that are left once a thread takes several."""
    are_regular, rows = tile.words_are_regular, tile.store_rows
    spacings = zip(tile.run, tile.run_spacings, strict=True)
    inside = [loop for loop, spacing in spacings if spacing < tile.per_word or not are_regular]
    others = (*(bound.track for bound in tile.nest.valid), *tile.rule.tracks)
    varying = (STAGE, *(track for track in others if any(track in loop.steps for loop in inside)))
    unit, depth = tile.read_together(max_depth)
    if depth > 1:
        rows = [Loop(rows[0].extent // depth, rows[0].steps * depth), *rows[1:]]
    pattern = WordPattern(tile.words_are_whole, are_regular, varying, unit, depth, tile.words_slide)
    return _with_constants(pattern, tile), rows


def _with_constants(pattern: WordPattern, tile: Geometry) -> WordPattern:
    """With a few channels in each word, the kernel can know which element is which."""
    nest = tile.nest

    def values(track: str) -> list[int] | None:
        numbers = [nest.origin[track], *(loop.steps[track] for loop in tile.run)]
        if track not in pattern.varying or any(map(is_open, numbers)) or not tile.is_within_words(track):
            return None
        return [nest.origin[track] + _within_word(tile, index)[track] for index in range(tile.per_word)]

    padding = [False] * tile.per_word
    for track, limit in nest.valid:
        if is_open(limit) or not (counts := values(track)):
            return pattern
        padding = [known or not 0 <= count < limit for known, count in zip(padding, counts, strict=True)]
    offsets = tuple(
        (
            track,
            tuple(
                0 if is_padding and track != FILL else each
                for each, is_padding in zip(found, padding, strict=True)
            ),
        )
        for track in tile.rule.tracks
        if (found := values(track))
    )
    return pattern._replace(padding=tuple(padding) if nest.valid else (), offsets=offsets)


def _source_ends(work: Work, surfaces: Surfaces, tile: Geometry) -> Arguments:
    """The bytes that may be read, and those among them that make whole words. Images and frames have only those."""
    span, word = work.source.in_bytes.span, tile.src_word // work.source.per_byte
    start, stop = (end + (surfaces.misalignments or (0, 0))[0] for end in (span.start, span.stop))
    if surfaces.src_image or work.rule.loader:
        start, stop = round_down(start, word), round_up(stop, word)
    return {
        "first_byte": start,
        "past_bytes": stop,
        "first_word": round_up(start, word),
        "past_words": round_down(stop, word),
    }


def _fetch_arguments(key: GpuTileKernel, tile: Geometry, exists: Sequence[Bound]) -> Arguments:
    arguments = key.fetching.rows.arguments(tile.fetch_rows, key.tracks) | WORDS_PER_ROW.arguments(
        tile.words_per_row
    )
    arguments |= {
        "fetch_rows": tile.fetch_row_count,
        "fetch_slots": tile.fetch_slots,
        "run_bytes": tile.run_bytes,
        "run_lead": tile.run_lead,
    }
    if key.fetching.keeps_source:
        tile_bytes = tile.fetch_row_count * tile.run_bytes // tile.rule.src_packing.per_byte
        arguments["first_releasing"] = tile.count - _RELEASED_BYTES // max(tile_bytes, 1)
    unfetched = [loop for loop in tile.loops if not loop.steps[SRC]]
    for track in key.valid:
        arguments[f"first_needed_{track}"] = -reach((*tile.source_run, *unfetched), track)[1]
    for bound in exists:
        cut = next(
            (loop for loop in tile.source_run if bound.track in tile.cuts and bound.track in loop.steps),
            None,
        )
        arguments[f"last_full_{bound.track}"] = bound.limit - cut.extent if cut else 0
        arguments[f"run_stride_{bound.track}"] = max(cut.steps[SRC], 0) if cut else 0
    return arguments


def _store_arguments(
    key: GpuTileKernel, tile: Geometry, exists: Sequence[Bound], rows: list[Loop], costs: GpuCosts
) -> Arguments:
    row_loops, run_loops, pattern, *_ = key.storing
    row_count = math.prod(loop.extent for loop in rows)
    spread = best_spread(tile, rows, pattern, costs, is_image=bool(key.channels[1]))

    arguments = row_loops.arguments(rows, key.tracks) | run_loops.arguments(
        tile.run[: run_loops.rank], key.tracks, tile.run_spacings
    )
    arguments |= WORDS_SIDE_BY_SIDE.arguments(spread.side_by_side) | ROWS.arguments(row_count)
    arguments |= {
        "store_slots": round_up(tile.words_per_run, spread.side_by_side) * row_count,
        "first_store_slots": round_up(tile.run_length // tile.per_word, spread.side_by_side) * row_count,
        "row_stride": spread.row_stride,
        "run_length": tile.run_length,
        "run_share": tile.run_share,
        "swizzle": spread.swizzle,
        "overlap_mask": tile.dst_sector - 1 if tile.overlap else 0,
        "edges_from": tile.nest.loops[tile.overlap[0]].extent - tile.run[-1].extent if tile.overlap else 0,
    }
    for bound in exists:
        spacing = tile.run_spacing(bound, tile.run) if tile.ends_run(bound) else tile.run_length
        arguments |= {
            f"run_spacing_{bound.track}": spacing,
            f"run_span_{bound.track}": ceil_div(tile.run_length, spacing),
        }
    if not pattern.are_regular:
        arguments |= PERIOD.arguments(tile.run_spacings[-1])
        arguments |= {f"period_{track}": tile.run[-1].steps[track] for track in key.tracks}
    for bit in (1 << power for power in range(tile.per_word.bit_length() - 1)):
        arguments |= {f"word{bit}_{track}": _within_word(tile, bit)[track] for track in pattern.varying}
    if pattern.depth > 1:
        arguments |= {f"layer_{track}": tile.store_rows[0].steps[track] for track in key.tracks}
    return arguments
