"""Choosing the CPU's tile, and whether it is written past the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from restride._base.arithmetic import ceil_div, round_up
from restride._codegen.lower.cpu.grid import Grid, tile_count
from restride._codegen.lower.cpu.lines import Lines, find_lines
from restride._codegen.lower.knobs import Knobs, knob
from restride._codegen.lower.tiling import Extents, by_stride, grow_tile, run_elements, tile_loops
from restride._codegen.target import CpuCosts, CpuTarget
from restride._describe.nest import DST, SRC, Loop, Nest, reach
from restride._describe.rule import Grouping, Rule

_MAX_PERIOD = 1 << 12
_FEW_TILES = 8
_LONG_RUN_BYTES, _WIDE_SPREAD = 1 << 10, 16
_FEWEST_STREAMED_LINES = 8
_FOLLOWED_RUNS = 32
"""A Xeon's own prefetcher follows so many."""
_RUN_BYTES = 4 << 10
"""A tile stops growing once its runs are this long on both sides."""
_TILE_BYTES, _DST_WEIGHTS = [size << 10 for size in (8, 16, 32, 64, 128)], (1 / 16, 1 / 4, 1, 4)
_LINE_TILE_FLATNESS = 4
"""Streaming whole lines suffers less from short runs than reading does."""
_LINE_TILE_BYTES = 24 << 10
"""Larger tiles of whole lines were up to a fifth slower on an Ice Lake, and seldom faster."""


@dataclass(frozen=True)
class CpuKnobs(Knobs):
    tile_bytes: int = knob(64 << 10, 32 << 10, 128 << 10, 16 << 10, 256 << 10)
    """Of the wider side. For large work the cost model chooses this and the next, unless they were changed."""
    dst_weight: float = knob(0.25, 1, 4)
    """How much longer the destination's runs should be than the source's."""
    stream_from: int = knob(16 << 20, 0, 1 << 62)
    """With this many bytes read and written, the result would not stay in the cache. By default, as the target says."""
    choice: int = knob(0, 1, 2)
    """Which arrangement of lanes to take, counting from the one that looks cheapest."""
    vector_bytes: int = knob(64, 32)
    follows_dst: int = knob(0, 1)
    """Whether tiles run in the destination's order, and not the source's."""
    max_threads: int = knob(0, 1, 8, 4, 2)
    in_lines: int = knob(1, 0, 2)
    """Whether merge streams whole lines itself: never, where the cost model says so, or wherever it can."""
    prefetch_from: int = 4 << 20
    """Fewer bytes may well be in the cores' own caches."""

    def on(self, target: CpuTarget) -> CpuKnobs:
        """With what depends on the processor settled."""
        is_default = self.stream_from == CpuKnobs.stream_from
        return replace(
            self,
            vector_bytes=min(target.vector_bytes, self.vector_bytes),
            stream_from=target.costs.cache_bytes if is_default else self.stream_from,
        )


class TileChoice(NamedTuple):
    extents: Extents
    lines: Lines | None = None
    """If merge makes whole lines of the destination, and streams them itself."""


def ranked_tiles(
    nest: Nest, rule: Rule, knobs: CpuKnobs, target: CpuTarget, into_line: int | None
) -> list[TileChoice]:
    """Tiles to try, best first. Only large work repays the time that it takes to compare several."""
    if isinstance(rule.loader, Grouping):
        knobs = replace(knobs, tile_bytes=knobs.tile_bytes * target.costs.cache_for_groups)
    usual = _grown(nest, rule, knobs)
    if not (usual and rule.src_unit == rule.dst_unit == 1 and _is_large(nest, rule, knobs)):
        return [TileChoice(usual)] if usual else []
    sizes = _TILE_BYTES if knobs.tile_bytes == CpuKnobs.tile_bytes else [knobs.tile_bytes]
    weights = _DST_WEIGHTS if knobs.dst_weight == CpuKnobs.dst_weight else [knobs.dst_weight]
    variants = [replace(knobs, tile_bytes=size, dst_weight=weight) for size in sizes for weight in weights]
    tiles = [TileChoice(_grown(nest, rule, each) or usual) for each in variants]
    may_make_lines = knobs.in_lines and _has_short_runs(nest, rule, usual)
    if may_make_lines and (lines := find_lines(nest, rule.dst.size, target.line_bytes, into_line)):
        grown = [_grown_in_lines(nest, rule, lines, each) for each in variants]
        most = max(_LINE_TILE_BYTES // max(rule.src.size, rule.dst.size), math.prod(grown[0]))
        tiles += (TileChoice(extents, lines) for extents in grown if math.prod(extents) <= most)
    ranked = sorted(dict.fromkeys(tiles), key=partial(tile_cost, nest, rule, target, into_line == 0))
    return sorted(ranked, key=lambda tile: knobs.in_lines == 2 and not tile.lines)


def tile_cost(nest: Nest, rule: Rule, target: CpuTarget, is_aligned: bool, tile: TileChoice) -> float:
    """The share that a tile's shape adds to the time of a copy."""
    costs, nbytes = target.costs, math.prod(tile.extents) * sum(rule.element_bytes)
    src_share, dst_share = (size / sum(rule.element_bytes) for size in rule.element_bytes)
    return (
        costs.tile / nbytes
        + costs.tile_byte * nbytes
        + src_share / _repeats(nest) * _reading_cost(nest, rule, costs, tile.extents)
        + dst_share * _writing_cost(nest, rule, target, is_aligned, tile)
    )


def _reading_cost(nest: Nest, rule: Rule, costs: CpuCosts, extents: Extents) -> float:
    elements = run_elements(nest.loops, extents, SRC)
    run, are_many = elements * rule.src.size, math.prod(extents) > elements * _FOLLOWED_RUNS
    # The next tile lies further along the destination, which may or may not continue the source's runs.
    are_left = _first_cut(nest, extents, SRC) != _first_cut(nest, extents, DST)
    shortness = costs.short_src_run + costs.many_src_runs * are_many + costs.left_src_run * are_left
    return shortness / math.sqrt(run) + costs.src_run / run


def _writing_cost(nest: Nest, rule: Rule, target: CpuTarget, is_aligned: bool, tile: TileChoice) -> float:
    (extents, lines), costs, line = tile, target.costs, target.line_bytes
    run = run_elements(nest.loops, extents, DST) * rule.dst.size
    if lines:
        return costs.short_run_of_lines / math.sqrt(run)
    starts = (nest.origin[DST], *(loop.steps[DST] for loop in nest.loops if loop.steps[DST] >= run))
    cuts_lines = not is_aligned or math.gcd(*starts) % line != 0
    # Tiles that follow one another along the destination share their lines, so only the ends of all are cut.
    joined = _first_cut(nest, extents, DST)
    row_of_tiles = [
        loop if at == joined else Loop(extents[at], loop.steps) for at, loop in enumerate(nest.loops)
    ]
    of_cache = 2 * math.prod(extents) * rule.dst.size / (costs.cache_sets * costs.cache_ways * line)
    return (
        costs.scratch
        + costs.spilled_scratch * (of_cache > 1)
        + costs.crowded_scratch * min(max(math.log2(2 * of_cache), 0), 2)
        + costs.short_dst_run / math.sqrt(run)
        + costs.dst_run / run
        + costs.cut_lines * cuts_lines / _dense_bytes(row_of_tiles, rule)
    )


def _first_cut(nest: Nest, extents: Extents, track: str) -> int | None:
    """The fastest loop on a track that has several tiles."""
    levels = by_stride(nest.loops, track)
    return next((at for at in levels if tile_count(nest.loops[at].extent, extents[at]) > 1), None)


def _grown(nest: Nest, rule: Rule, knobs: CpuKnobs) -> Extents | None:
    capacity = knobs.tile_bytes // max(rule.src.size, rule.dst.size)
    # A tile that is made in scratch memory should fit the first-level cache, with its output if that is there too.
    if rule.loader or rule.drawing:
        capacity //= 4
    elif min(rule.src_packing.per_byte, rule.dst_packing.per_byte) > 1:
        capacity //= 8
    phases = [lookup.counter for lookup in nest.lookups]
    start = tuple(
        extent
        if any(phase in steps for phase in phases) or rule.is_within_patch(steps[SRC], steps[DST])
        else 1
        for extent, steps in nest.loops
    )
    if math.prod(start) > _MAX_PERIOD:
        return None
    (src_bytes, dst_bytes), dst_weight = rule.element_bytes, knobs.dst_weight * _repeats(nest)
    if isinstance(rule.loader, Grouping):
        # Scales are found for a vector of groups at once, so a run has as many. Packed codes still need long runs.
        start = tuple(
            min(extent, knobs.vector_bytes // 4) if steps[SRC] == rule.src_unit else least
            for least, (extent, steps) in zip(start, nest.loops, strict=True)
        )
        capacity *= 8 if rule.dst_unit > 1 else 1
    elif rule.src_packing.per_byte > 1:
        # Most of the time goes to writing what a packed source expands to.
        dst_weight *= (dst_bytes / src_bytes) ** 2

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

    grown = grow_tile(nest, rule, fits, dst_weight=dst_weight, start=start)
    if rule.src_unit == rule.dst_unit == 1:
        grown = tuple(_evened(loop.extent, extent) for loop, extent in zip(nest.loops, grown, strict=True))
    return in_intervals(grown)


def _evened(whole: int, extent: int) -> int:
    """A loop with few tiles is cut into equal ones, since a short last one would have short runs."""
    count = tile_count(whole, extent)
    if count > _FEW_TILES:
        return extent
    return min(round_up(ceil_div(whole, count), max(extent // 8, 1)), whole)


def _grown_in_lines(nest: Nest, rule: Rule, lines: Lines, knobs: CpuKnobs) -> Extents:
    def fits(extents: Extents) -> bool:
        # With more lines of a row, a ragged tile at its end would take some whole ones with it.
        spares_lines = lines.lead is None or extents[lines.level] == lines.extents[lines.level]
        return spares_lines and math.prod(extents) * max(rule.src.size, rule.dst.size) <= knobs.tile_bytes

    weight = knobs.dst_weight / _LINE_TILE_FLATNESS
    grown = grow_tile(nest, rule, fits, dst_weight=weight, start=lines.extents)
    return tuple(
        extent if in_line > 1 else _evened(loop.extent, extent)
        for loop, extent, in_line in zip(nest.loops, grown, lines.extents, strict=True)
    )


def should_stream(grid: Grid, rule: Rule, target: CpuTarget, knobs: CpuKnobs) -> bool:
    if rule.drawing or not _is_large(grid.nest, rule, knobs):
        return False
    # Between gaps, only the lines that a run fills could be streamed, and the others must be read anyway.
    if _dense_bytes(grid.nest.loops, rule) < _FEWEST_STREAMED_LINES * target.line_bytes:
        return False
    spread = reach(tile_loops(grid.nest, grid.extents), DST)[1] / (math.prod(grid.extents) * rule.dst.size)
    is_scattered = _has_short_runs(grid.nest, rule, grid.extents) and spread > _WIDE_SPREAD
    return target.streams_quickly or is_scattered or not knobs.stream_from


def prefetched(grid: Grid, rule: Rule, knobs: CpuKnobs, *, has_plain_stores: bool) -> tuple[str, ...]:
    """Within the last-level cache, a CPU follows long runs on both sides best by itself."""
    nest, (src_bytes, dst_bytes) = grid.nest, rule.element_bytes
    sides = (SRC, src_bytes * _repeats(nest)), (DST, dst_bytes)
    shortest = min(run_elements(nest.loops, grid.extents, track) * size for track, size in sides)
    if nest.positions * sum(rule.element_bytes) < knobs.prefetch_from or (
        shortest >= _RUN_BYTES and not _is_large(nest, rule, knobs)
    ):
        return ()
    wanted = {SRC: not rule.loader, DST: has_plain_stores and not rule.drawing}
    return tuple(track for track in wanted if wanted[track])


def _dense_bytes(loops: Sequence[Loop], rule: Rule) -> int:
    """How far the destination goes without a gap."""
    length = rule.dst.size
    for extent, steps in (loops[level] for level in by_stride(loops, DST)):
        if abs(steps[DST]) <= length:
            length += (extent - 1) * abs(steps[DST])
    return length // rule.dst_packing.per_byte


def _repeats(nest: Nest) -> int:
    """How often each element of a broadcast source is read. Its runs matter so much the less."""
    return math.prod(loop.extent for loop in nest.loops if loop.steps.keys() == {DST})


def _is_large(nest: Nest, rule: Rule, knobs: CpuKnobs) -> bool:
    return nest.positions * sum(rule.element_bytes) >= knobs.stream_from


def _has_short_runs(nest: Nest, rule: Rule, extents: Extents) -> bool:
    return run_elements(nest.loops, extents, DST) * rule.dst.size < _LONG_RUN_BYTES
