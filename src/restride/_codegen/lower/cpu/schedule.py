"""The CPU's default schedule for a nest."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from restride._base.arithmetic import round_up
from restride._codegen.ir import I32, I64
from restride._codegen.lower.cpu.arrangement import Arrangement, Arranger, Choice, operands_in_lanes
from restride._codegen.lower.cpu.choices import ranked_choices
from restride._codegen.lower.cpu.grid import Grid, Shape, TileFinder
from restride._codegen.lower.cpu.kernel import CpuTileKernel
from restride._codegen.lower.cpu.lines import shapes_in_lines
from restride._codegen.lower.cpu.merge import Merging
from restride._codegen.lower.cpu.open_schedule import scattering_schedule, structure_schedule
from restride._codegen.lower.cpu.runs import run_schedule
from restride._codegen.lower.cpu.scratch import TILE_BYTES, with_output_in_scratch, with_source_in_scratch
from restride._codegen.lower.cpu.table_rows import OUT, RAW
from restride._codegen.lower.cpu.tables import Tables
from restride._codegen.lower.cpu.tiles import CpuKnobs, TileChoice, prefetched, ranked_tiles, should_stream
from restride._codegen.lower.frames.drawer import in_rows
from restride._codegen.lower.gather import gather_schedule
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.tiling import tile_loops
from restride._codegen.lower.widening import widened
from restride._codegen.target import CpuTarget
from restride._describe.nest import DST, SRC, Loop, Nest, merge_loops, reach
from restride._describe.rule import Rule
from restride._describe.work import Work

__all__ = ["CpuKnobs", "cpu_schedule"]

_MAX_SHAPES, _MAX_DISTINCT_SHAPES = 4096, 64
_SHORT_RECORD = 4
"""Up to this many rows there are so few ways to pad that each may have its own kernel."""


class _Group(NamedTuple):
    """Shapes of tile that are moved in the same way."""

    choice: Choice
    tiles: dict[Shape, Arrangement]

    def merging(self, rule: Rule, line_bytes: int) -> Merging:
        (_, lanes, _, write, spreads), tiles = self.choice, self.tiles.values()
        strides = {track: set().union(*(tile.lane_strides(track) for tile in tiles)) for track in rule.tracks}
        by_row = tuple(track for track in rule.tracks if any(tile.differs_by_row(track) for tile in tiles))
        valid = np.concatenate([tile.rows.valid[tile.groups] for tile in tiles])
        count = int(valid[:1].sum())
        is_padded_alike = (
            count < write.rows <= _SHORT_RECORD and (valid == (np.arange(write.rows) < count)).all()
        )
        return Merging(
            rule, lanes, write, *operands_in_lanes(rule, strides), by_row, line_bytes, spreads,
            data_rows=count if is_padded_alike else None,
        )  # fmt: skip


def cpu_schedule(
    work: Work, target: CpuTarget, knobs: CpuKnobs = CpuKnobs(), into_line: int | None = None
) -> Schedule:
    """`into_line` is how far into a line the destination starts, if that is known."""
    nest, rule = widened(_forwards(in_rows(work).nest, work.rule), work.rule)
    # All knobs but one are those of tiles.
    if replace(knobs, max_threads=0) == CpuKnobs() and (
        simple := run_schedule(nest, rule, target) or scattering_schedule(nest, rule, target)
    ):
        return replace(simple, max_threads=knobs.max_threads or simple.max_threads)
    knobs = knobs.on(target)
    target = target._replace(vector_bytes=knobs.vector_bytes)
    tiles = ranked_tiles(nest, rule, knobs, target, into_line)
    tried = (_tile_schedule(nest, rule, tile, target, knobs, into_line) for tile in tiles)
    direct = None if knobs.choice else structure_schedule(work, target)
    schedule = direct or next(filter(None, tried), None) or gather_schedule(work, target.native)
    return replace(schedule, max_threads=knobs.max_threads)


def _forwards(nest: Nest, rule: Rule) -> Nest:
    """With loops turned round so that the destination is written upwards, in which way alone it has runs."""
    free = {SRC, DST, *rule.tracks} if rule.src_unit == rule.dst_unit == 1 else set()
    turned = [loop for loop in nest.loops if loop.steps[DST] < 0 and loop.steps.keys() <= free]
    origin = sum((loop.steps * (loop.extent - 1) for loop in turned), nest.origin)
    loops = (Loop(loop.extent, loop.steps * -1) if loop in turned else loop for loop in nest.loops)
    return replace(nest, loops=merge_loops(loops), origin=origin) if turned else nest


def _tile_schedule(
    nest: Nest, rule: Rule, tile: TileChoice, target: CpuTarget, knobs: CpuKnobs, into_line: int | None
) -> Schedule | None:
    if not (nest.steps_by(SRC, rule.src.size) and nest.steps_by(DST, rule.dst.size)):
        return None
    is_unpacked = rule.src_unit > 1
    if is_unpacked and any(lookup.array == SRC for lookup in nest.lookups):
        return None
    nest = tile.lines.aligned(nest) if tile.lines else nest
    grid = Grid.over(nest, tile.extents, DST if knobs.follows_dst else SRC)
    shapes = list(grid.shapes()) if grid.shape_count <= _MAX_SHAPES else []
    distinct = list(dict.fromkeys(shapes))
    if not 0 < len(distinct) <= _MAX_DISTINCT_SHAPES:
        return None

    largest, line = grid.largest_extents, target.line_bytes
    nest = with_output_in_scratch(nest, largest, rule.dst.size, rule.dst_packing.per_byte, line)
    if is_unpacked:
        nest = with_source_in_scratch(nest, largest, rule.src.size, rule.src_unit, line)
    tracks = (SRC, DST, OUT, *[RAW] * is_unpacked, *rule.tracks)

    def arranged(shapes: Sequence[Shape], choice: Choice) -> dict[Shape, Arrangement]:
        tiles = {
            shape: Arranger(nest, shape, choice.lane_levels, tracks, rule).arrange(choice) for shape in shapes
        }
        return {shape: tile for shape, tile in tiles.items() if tile}

    def choices(shapes: Sequence[Shape], *, in_lines: bool) -> Iterator[Choice]:
        typical = max(shapes, key=lambda shape: _share_of_data(nest, shape))
        return ranked_choices(nest, typical, rule, target, in_lines=in_lines)

    # A second choice for the ragged tiles takes as long to compile as the first, which only large work repays.
    may_have_two = nest.positions * sum(rule.element_bytes) >= min(knobs.prefetch_from, knobs.stream_from)
    ranked = choices(distinct, in_lines=bool(tile.lines))
    passed_over = list(itertools.islice(ranked, knobs.choice))
    for choice in itertools.chain(ranked, passed_over):
        groups = [_Group(choice, arranged(distinct, choice))]
        left = [shape for shape in distinct if shape not in groups[0].tiles]
        if left and may_have_two:
            seconds = (_Group(each, arranged(left, each)) for each in choices(left, in_lines=False))
            groups += itertools.islice((each for each in seconds if len(each.tiles) == len(left)), 1)
        if not left or groups[1:]:
            if into_line is not None and knobs.in_lines and should_stream(grid, rule, target, knobs):
                groups = _streaming(grid, groups, rule, line, into_line)
            return _assemble(grid, nest, shapes, groups, rule, target, knobs)
    return None


def _streaming(grid: Grid, groups: list[_Group], rule: Rule, line: int, into_line: int) -> list[_Group]:
    """With merge streaming its dense records itself, if nearly all are whole lines."""
    (choice, tiles), *ragged = groups
    in_lines = rule.dst_unit == 1 and shapes_in_lines(grid, choice, tiles, rule.dst.size, line, into_line)
    if not in_lines or (ragged and len(in_lines) < len(tiles)):
        return groups
    if others := {shape: tile for shape, tile in tiles.items() if shape not in in_lines}:
        ragged = [_Group(choice, others)]
    streaming = choice._replace(write=choice.write._replace(is_line=True))
    return [_Group(streaming, {shape: tiles[shape] for shape in in_lines}), *ragged]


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
    groups: Sequence[_Group],
    rule: Rule,
    target: CpuTarget,
    knobs: CpuKnobs,
) -> Schedule | None:
    nest, largest = grid.nest, tile_loops(staged, grid.largest_extents)
    tracks, line = (SRC, DST, *rule.tracks), target.line_bytes
    choice, arranged = (
        groups[0].choice,
        {shape: tile for group in groups for shape, tile in group.tiles.items()},
    )
    farthest = max(
        int(abs(points[track]).max(initial=0))
        for tile in arranged.values()
        for points in (tile.rows, tile.lanes)
        for track in points.tracks
    )
    streams = should_stream(grid, rule, target, knobs)
    crowding = (_crowds_the_cache(tile, target) for tile in arranged.values())
    needs_scratch = streams or rule.dst_unit > 1 or any(crowding)
    streams |= choice.write.is_line
    has_plain_stores = not streams or (choice.write.is_line and len(groups) > 1)
    key = CpuTileKernel(
        target.native,
        target.vector_bytes,
        choice.read,
        groups[0].merging(rule, line),
        finder=TileFinder.for_grid(grid, tracks),
        entry=I32 if farthest < 1 << 29 else I64,
        flushes=needs_scratch and not choice.write.is_line,
        streams=streams,
        prefetched=prefetched(grid, rule, knobs, has_plain_stores=has_plain_stores),
    )
    for second in groups[1:]:
        key = replace(key, ragged=replace(key, read=second.choice.read, merging=second.merging(rule, line)))
    tables = Tables(key)
    offsets = {
        shape: tables.add_shape(tile, is_ragged=shape not in groups[0].tiles)
        for shape, tile in arranged.items()
    }
    starts = (nest.origin[DST], *(loop.steps[DST] for loop in grid.loops), *tables.run_starts)
    lengths = set().union(*tables.run_lengths) if rule.drawing else ()
    if math.gcd(*starts, *lengths) % rule.dst_unit:
        return None

    # Scratch memory holds the output, then the rows of one merge step, those that split makes, and any unpacked source.
    second_buffer = round_up(reach(largest, OUT)[1] + line, line) + line * rule.dst_packing.per_byte
    held = second_buffer * (1 + key.has_two_buffers)
    stage = round_up(held + max(each.merging.held_bytes for each in (key, key.ragged or key)), line)
    below, above = (abs(end) + rule.src_unit for end in reach(largest, SRC)) if key.unpacks else (0, 0)
    unpacked = round_up(stage + tables.stage_bytes + below, line)
    if key.scratch_lead + unpacked + above + line > TILE_BYTES:
        return None

    grid_table = tables.add_integers(key.finder.table(grid, [offsets[shape] for shape in shapes]))
    runs_join = _runs_join(grid, tables.run_lengths, line * rule.dst_packing.per_byte)
    arguments = key.finder.arguments(grid, grid_table, runs_join=runs_join)
    arguments |= {"second_buffer": second_buffer, "held": held, "stage": stage, "unpacked": unpacked}
    return Schedule(
        key,
        arguments,
        grid.tiles,
        _summary(grid, key),
        bytes(tables),
    )


def _crowds_the_cache(tile: Arrangement, target: CpuTarget) -> bool:
    """Whether a vector's records fall into so few sets that their lines are gone before the next step fills them."""
    lines = set((tile.lanes[DST][tile.blocks[:1]] // target.line_bytes).ravel().tolist())
    per_set = Counter(line % target.costs.cache_sets for line in lines)
    return max(per_set.values(), default=0) >= target.costs.cache_ways


def _runs_join(grid: Grid, run_lengths: list[set[int]], line_length: int) -> bool:
    """Whether each run of a tile ends where the same run of the next tile starts."""
    if not grid.levels or any(bound.track in grid.loops[0].steps for bound in grid.nest.exists):
        return False
    whole, step = grid.nest.loops[grid.levels[0]], grid.loops[0].steps[DST]
    last = whole.extent * whole.steps[DST] - (grid.loops[0].extent - 1) * step
    return min(step, last) >= line_length and all(
        lengths <= {step} or lengths <= {last} for lengths in run_lengths
    )


def _summary(grid: Grid, key: CpuTileKernel) -> str:
    write = key.merging.write
    stages = [f"split into {key.read.rows} rows"] if key.read else []
    stages.append(f"merge {write.rows} rows of {key.merging.lanes} lanes")
    if key.streams:
        stages.append("whole lines" if write.is_line else "streaming stores")
    else:
        stages.append("plain stores through scratch memory" if key.flushes else "plain stores")
    return f"{grid.tiles} tiles of {' x '.join(map(str, reversed(grid.extents))) or 1}: {', '.join(stages)}"
