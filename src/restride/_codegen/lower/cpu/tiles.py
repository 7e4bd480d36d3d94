"""Choosing the CPU's tile, and whether it is written past the cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from restride._base.arithmetic import ceil_div, round_up
from restride._codegen.lower.cpu.grid import Grid, tile_count
from restride._codegen.lower.knobs import Knobs, knob
from restride._codegen.lower.tiling import Extents, by_stride, grow_tile, run_elements, tile_loops
from restride._codegen.target import SKYLAKE, CpuCosts, CpuTarget
from restride._describe.nest import DST, SRC, Nest, reach
from restride._describe.rule import Grouping, Rule

_MAX_PERIOD = 1 << 12
_FEW_TILES = 8
_LONG_RUN_BYTES, _WIDE_SPREAD = 1 << 10, 16
_FEWEST_STREAMED_LINES = 8
_RUN_BYTES = 4 << 10
"""A tile stops growing once its runs are this long on both sides."""
_LINE_TILE_FLATNESS = 16
"""Streaming whole lines is as fast in short runs as in long ones, and reading is not."""


@dataclass(frozen=True)
class CpuKnobs(Knobs):
    tile_bytes: int = knob(64 << 10, 32 << 10, 128 << 10, 16 << 10, 256 << 10)
    """Of the wider side. A large conversion may take twice as much."""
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
    in_lines: int = knob(1, 0)
    """Whether merge streams whole lines itself, where that is possible."""
    prefetch_from: int = 4 << 20
    """Fewer bytes may well be in the cores' own caches."""


def ranked_tiles(nest: Nest, rule: Rule, knobs: CpuKnobs, costs: CpuCosts = SKYLAKE) -> list[Extents]:
    """Tiles to try, best first. One more doubling may finish a loop, and so join many runs into one."""
    variants = [knobs]
    if rule.src_unit == rule.dst_unit == 1 and _is_large(nest, rule, knobs):
        variants = [
            replace(knobs, tile_bytes=knobs.tile_bytes * larger, dst_weight=knobs.dst_weight / flatter)
            for larger in (1, 2)
            for flatter in (1, 4)
        ]
    tiles = dict.fromkeys(_grown(nest, rule, variant) for variant in variants)
    return sorted((tile for tile in tiles if tile is not None), key=partial(_cost, nest, rule, costs))


def _cost(nest: Nest, rule: Rule, costs: CpuCosts, extents: Extents) -> float:
    """What short runs and a crowded cache add to the time of an element."""
    weights = {SRC: costs.short_src_run, DST: costs.short_dst_run}
    short_runs = sum(
        weights[track] * size / math.sqrt(run_elements(nest.loops, extents, track) * size)
        for track, size in zip((SRC, DST), rule.element_bytes, strict=True)
    )
    both_sides = sum(rule.element_bytes)
    return short_runs / both_sides + math.prod(extents) * both_sides * costs.tile_byte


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
    (src_bytes, dst_bytes), dst_weight = rule.element_bytes, knobs.dst_weight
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
    """A tile prefetches the next as if that had its own shape, so a loop with few tiles is cut into equal ones."""
    count = tile_count(whole, extent)
    if count > _FEW_TILES:
        return extent
    return min(round_up(ceil_div(whole, count), max(extent // 8, 1)), whole)


def line_tile_extents(
    nest: Nest, rule: Rule, usual: Extents, line_bytes: int, knobs: CpuKnobs
) -> Extents | None:
    """A tile that makes whole lines of the destination, for a large transpose whose usual tile has short runs there."""
    is_plain = rule.src_unit == rule.dst_unit == 1 and not (nest.valid or nest.exists or nest.lookups)
    if not (is_plain and _is_large(nest, rule, knobs) and _has_short_runs(nest, rule, usual)):
        return None
    line = _one_line(nest, rule.dst.size, line_bytes)
    if line is None:
        return None
    # Vectors that overlap at the end of the source's fastest loop would stream many lines twice.
    (lanes, steps), per_line = nest.loops[by_stride(nest.loops, SRC)[0]], math.prod(line)
    if steps[DST] < line_bytes or (lanes % per_line and lanes < 2 * per_line):
        return None

    def fits(extents: Extents) -> bool:
        return math.prod(extents) * max(rule.src.size, rule.dst.size) <= knobs.tile_bytes

    grown = grow_tile(nest, rule, fits, dst_weight=knobs.dst_weight / _LINE_TILE_FLATNESS, start=line)
    return tuple(
        extent if loop.steps[DST] % line_bytes else _evened(loop.extent, extent)
        for loop, extent in zip(nest.loops, grown, strict=True)
    )


def _one_line(nest: Nest, size: int, line_bytes: int) -> Extents | None:
    """The tile that makes one line of the destination, if such tiles make all of it."""
    extents, length = [1] * len(nest.loops), size
    for level in by_stride(nest.loops, DST):
        extent, steps = nest.loops[level]
        if length < line_bytes and steps[DST] == length:
            extents[level] = min(extent, line_bytes // length)
            length *= extents[level]
            if extent % extents[level] or line_bytes % length:
                return None
        elif steps[DST] % line_bytes:
            return None
    return tuple(extents) if length == line_bytes and nest.origin[DST] % line_bytes == 0 else None


def should_stream(grid: Grid, rule: Rule, target: CpuTarget, knobs: CpuKnobs) -> bool:
    if rule.drawing or not _is_large(grid.nest, rule, knobs):
        return False
    # Between gaps, only the lines that a run fills could be streamed, and the others must be read anyway.
    if _dense_bytes(grid.nest, rule) < _FEWEST_STREAMED_LINES * target.line_bytes:
        return False
    spread = reach(tile_loops(grid.nest, grid.extents), DST)[1] / (math.prod(grid.extents) * rule.dst.size)
    is_scattered = _has_short_runs(grid.nest, rule, grid.extents) and spread > _WIDE_SPREAD
    return target.streams_quickly or is_scattered or not knobs.stream_from


def _dense_bytes(nest: Nest, rule: Rule) -> int:
    """How far the destination goes without a gap."""
    length = rule.dst.size
    for extent, steps in (nest.loops[level] for level in by_stride(nest.loops, DST)):
        if abs(steps[DST]) <= length:
            length += (extent - 1) * abs(steps[DST])
    return length // rule.dst_packing.per_byte


def _is_large(nest: Nest, rule: Rule, knobs: CpuKnobs) -> bool:
    return nest.positions * sum(rule.element_bytes) >= knobs.stream_from


def _has_short_runs(nest: Nest, rule: Rule, extents: Extents) -> bool:
    return run_elements(nest.loops, extents, DST) * rule.dst.size < _LONG_RUN_BYTES
