"""The CPU's default schedule for a nest."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from restride._arithmetic import ceil_div, round_up
from restride._ir import I32, I64
from restride._lower.casts import Native
from restride._lower.cpu.arrangement import (
    Arrangement,
    Choice,
    arrange,
    operands_in_lanes,
    ranked_choices,
    rows_and_lanes,
)
from restride._lower.cpu.grid import Grid, Shape, TileFinder, tile_count
from restride._lower.cpu.kernel import LINE_BYTES, OUT, RAW, TileKernel
from restride._lower.cpu.scratch import SCRATCH_BYTES, with_output_in_scratch, with_source_in_scratch
from restride._lower.cpu.tables import Tables
from restride._lower.gather import gather_schedule
from restride._lower.options import Options, knob
from restride._lower.schedule import Schedule
from restride._lower.tiling import Extents, by_stride, grow_tile, run_elements, tile_loops
from restride._lower.widening import widened
from restride._nest import DST, SRC, Nest, reach
from restride._rule import Rule
from restride._work import Work

_MAX_SHAPES, _MAX_DISTINCT_SHAPES = 4096, 64
_MAX_PERIOD = 1 << 12
_FEW_TILES = 8
_PREFETCH_FROM_BYTES = 4 << 20
"""Less may well be in the cores' own caches."""
_LONG_RUN_BYTES, _WIDE_SPREAD = 1 << 10, 16
_RUN_BYTES = 4 << 10
"""A tile stops growing once its runs are this long on both sides."""


class CpuTarget(NamedTuple):
    vector_bytes: int
    native: Native
    streams_quickly: bool = True
    """If not, plain stores into prefetched lines are faster, unless those are scattered."""


@dataclass(frozen=True)
class CpuOptions(Options):
    tile_bytes: int = knob(64 << 10, 32 << 10, 128 << 10, 16 << 10, 256 << 10)
    """Of the wider side."""
    dst_weight: float = knob(0.25, 1, 4)
    """How much longer the destination's runs should be than the source's."""
    stream_from: int = knob(16 << 20, 0, 1 << 62)
    """With this many bytes read and written, the result would not stay in the cache anyway."""
    choice: int = knob(0, 1, 2)
    """Which arrangement of lanes to take, counting from the one that looks cheapest."""
    vector_bytes: int = knob(64, 32)
    follows_dst: int = knob(0, 1)
    """Whether tiles run in the destination's order, and not the source's."""
    max_threads: int = knob(0, 1, 8, 4, 2)


def cpu_schedule(work: Work, target: CpuTarget, options: CpuOptions = CpuOptions()) -> Schedule:
    target = target._replace(vector_bytes=min(target.vector_bytes, options.vector_bytes))
    schedule = _tile_schedule(*widened(work.nest, work.rule), target, options) or gather_schedule(
        work, target.native
    )
    return replace(schedule, max_threads=options.max_threads)


def _tile_schedule(nest: Nest, rule: Rule, target: CpuTarget, options: CpuOptions) -> Schedule | None:
    if not (nest.steps_by(SRC, rule.src.size) and nest.steps_by(DST, rule.dst.size)):
        return None
    is_unpacked = rule.src_granule > 1
    if is_unpacked and any(lookup.array == SRC for lookup in nest.lookups):
        return None
    extents = _tile_extents(nest, rule, options)
    if extents is None:
        return None
    grid = Grid.over(nest, extents, DST if options.follows_dst else SRC)
    shapes = list(grid.shapes()) if grid.shape_count <= _MAX_SHAPES else []
    distinct = list(dict.fromkeys(shapes))
    if not 0 < len(distinct) <= _MAX_DISTINCT_SHAPES:
        return None

    nest = with_output_in_scratch(nest, grid.largest_extents, rule.dst.size, rule.dst_packing.per_byte)
    if is_unpacked:
        nest = with_source_in_scratch(nest, grid.largest_extents, rule.src.size, rule.src_granule)
    tracks = (SRC, DST, OUT, *[RAW] * is_unpacked, *rule.tracks)
    typical = max(distinct, key=lambda shape: _share_of_data(nest, shape))
    choices = ranked_choices(nest, typical, rule, tracks, target.vector_bytes)
    for choice in choices[options.choice :] + choices[: options.choice]:
        arranged = {}
        for shape in distinct:
            if arrangement := arrange(*rows_and_lanes(nest, shape, choice.lane_levels, tracks), choice, rule):
                arranged[shape] = arrangement
            else:
                break
        else:
            return _assemble(grid, nest, shapes, arranged, choice, rule, target, options)
    return None


def _tile_extents(nest: Nest, rule: Rule, options: CpuOptions) -> Extents | None:
    capacity = options.tile_bytes // max(rule.src.size, rule.dst.size)
    # A tile that is made in scratch memory should fit the first-level cache, with its output if that is there too.
    if rule.sampling:
        capacity //= 4
    elif min(rule.src_packing.per_byte, rule.dst_packing.per_byte) > 1:
        capacity //= 8
    phases = [lookup.counter for lookup in nest.lookups]
    start = tuple(
        extent
        if any(phase in steps for phase in phases) or (rule.drawing and steps[DST] < rule.dst_granule)
        else 1
        for extent, steps in nest.loops
    )
    if math.prod(start) > _MAX_PERIOD:
        return None

    def in_intervals(extents: Extents) -> Extents:
        """A tile that moves along a bounded axis takes all of that axis's finer loops."""
        completed = list(extents)
        for bound in (*nest.valid, *nest.exists):
            levels = [
                level
                for level in by_stride(nest.loops, bound.track)
                if bound.track in nest.loops[level].steps
            ]
            while levels and completed[levels[-1]] == 1:
                levels.pop()
            for level in levels[:-1]:
                completed[level] = nest.loops[level].extent
        return tuple(completed)

    def fits(extents: Extents) -> bool:
        elements = math.prod(in_intervals(extents))
        runs = [
            run_elements(nest.loops, extents, track) * size
            for track, size in zip((SRC, DST), rule.element_bytes, strict=True)
        ]
        return elements <= capacity and (min(runs) <= _RUN_BYTES or elements <= capacity // 4)

    grown = grow_tile(nest, rule, fits, dst_weight=options.dst_weight, start=start)
    if rule.src_granule == rule.dst_granule == 1:
        grown = tuple(_evened(loop.extent, extent) for loop, extent in zip(nest.loops, grown, strict=True))
    return in_intervals(grown)


def _evened(whole: int, extent: int) -> int:
    """A tile prefetches the next as if that had its own shape, so a loop with few tiles is cut into equal ones."""
    count = tile_count(whole, extent)
    if count > _FEW_TILES:
        return extent
    return min(round_up(ceil_div(whole, count), max(extent // 8, 1)), whole)


def _share_of_data(nest: Nest, shape: Shape) -> float:
    loops = tile_loops(nest, shape.extents)
    spans = {track: reach(loops, track)[1] + 1 for track, _ in shape.windows}
    return math.prod(
        len(range(max(window.start, 0), min(window.stop, spans[track]))) / spans[track]
        for track, window in shape.windows
    )


def _assemble(
    grid: Grid,
    staged: Nest,
    shapes: list[Shape],
    arranged: dict[Shape, Arrangement],
    choice: Choice,
    rule: Rule,
    target: CpuTarget,
    options: CpuOptions,
) -> Schedule | None:
    nest, largest = grid.nest, tile_loops(staged, grid.largest_extents)
    tracks = (SRC, DST, *rule.tracks)
    strides = {
        track: set().union(*(tile.lane_strides(track) for tile in arranged.values())) for track in rule.tracks
    }
    gathered, adjacent = operands_in_lanes(rule, strides)
    farthest = max(
        int(abs(points[track]).max(initial=0))
        for tile in arranged.values()
        for points in (tile.rows, tile.lanes)
        for track in points.tracks
    )
    key = TileKernel(
        rule,
        target.native,
        target.vector_bytes,
        choice.lanes,
        choice.read,
        choice.write,
        gathered_operands=gathered,
        adjacent_operands=adjacent,
        finder=TileFinder.for_grid(grid, tracks),
        entry=I32 if farthest < 1 << 29 else I64,
        streams=_streams(grid, rule, target, options),
        prefetches=nest.positions * sum(rule.element_bytes) >= _PREFETCH_FROM_BYTES,
    )
    per_byte = rule.dst_packing.per_byte
    tables = Tables(key)
    offsets = {shape: tables.add_shape(arrangement) for shape, arrangement in arranged.items()}
    starts = (nest.origin[DST], *(loop.steps[DST] for loop in grid.loops), *tables.run_starts)
    lengths = set().union(*tables.run_lengths) if rule.drawing else ()
    if math.gcd(*starts, *lengths) % rule.dst_granule:
        return None

    # Scratch memory holds the output, then the rows that split makes, then any unpacked source.
    stage = round_up(reach(largest, OUT)[1] + LINE_BYTES, LINE_BYTES)
    below, above = (abs(end) + rule.src_granule for end in reach(largest, SRC)) if key.unpacks else (0, 0)
    unpacked = round_up(stage + tables.stage_bytes + below, LINE_BYTES)
    if unpacked + above + LINE_BYTES > SCRATCH_BYTES:
        return None

    grid_table = tables.add_words(key.finder.table(grid, [offsets[shape] for shape in shapes]))
    arguments = key.finder.arguments(
        grid, grid_table, runs_join=_runs_join(grid, tables.run_lengths, per_byte)
    )
    arguments |= {"stage": stage, "unpacked": unpacked}
    return Schedule(
        key, arguments, grid.tiles, _summary(grid, choice, streams=key.streams), {"tables": bytes(tables)}
    )


def _streams(grid: Grid, rule: Rule, target: CpuTarget, options: CpuOptions) -> bool:
    if rule.drawing or not options.stream_from:
        return not rule.drawing
    if grid.nest.positions * sum(rule.element_bytes) < options.stream_from:
        return False
    run = run_elements(grid.nest.loops, grid.extents, DST) * rule.dst.size
    spread = reach(tile_loops(grid.nest, grid.extents), DST)[1] / (math.prod(grid.extents) * rule.dst.size)
    is_scattered = run < _LONG_RUN_BYTES and spread > _WIDE_SPREAD
    return target.streams_quickly or is_scattered


def _runs_join(grid: Grid, run_lengths: list[set[int]], per_byte: int) -> bool:
    """Whether each run of a tile ends where the same run of the next tile starts."""
    if not grid.levels or any(bound.track in grid.loops[0].steps for bound in grid.nest.exists):
        return False
    whole, step = grid.nest.loops[grid.levels[0]], grid.loops[0].steps[DST]
    last = whole.extent * whole.steps[DST] - (grid.loops[0].extent - 1) * step
    return min(step, last) >= LINE_BYTES * per_byte and all(
        lengths <= {step} or lengths <= {last} for lengths in run_lengths
    )


def _summary(grid: Grid, choice: Choice, *, streams: bool) -> str:
    stages = [f"split into {choice.read.rows} rows"] if choice.read else []
    stages += [
        f"merge {choice.write.rows} rows of {choice.lanes} lanes",
        "streaming stores" if streams else "plain stores",
    ]
    return f"{grid.tiles} tiles of {' x '.join(map(str, reversed(grid.extents))) or 1}: {', '.join(stages)}"
