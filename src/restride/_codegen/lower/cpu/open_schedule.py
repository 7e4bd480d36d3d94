"""The CPU's schedule for open extents: which loops make a tile in registers, and which tiles make a block."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from restride._base.arithmetic import ceil_div
from restride._base.symbols import is_known_below, is_open, larger, smaller
from restride._codegen.lower import indexing
from restride._codegen.lower.cpu.registers import ACROSS, ALONG, RegisterKernel, TileLoop, Variant
from restride._codegen.lower.cpu.transposes import CELL_BYTES
from restride._codegen.lower.gather import gather_schedule
from restride._codegen.lower.schedule import NeedsExactSizesError, Schedule
from restride._codegen.lower.tiling import by_stride
from restride._codegen.lower.widening import widened
from restride._codegen.target import CpuTarget
from restride._describe.nest import DST, SRC, Bound, Loop, Nest, Tracks, reach
from restride._describe.rule import Rule
from restride._describe.work import Work

_SMALL_ELEMENTS = 1 << 14
"""So few take microseconds even one at a time, so one kernel serves them all, however short its loops are."""
_GATHERED_ELEMENTS, _TILED_BYTES = 1 << 19, 256 << 20
"""Beyond these, a search for the exact extents pays for itself in one call."""
_MAX_RECORD, _MAX_ROWS = 16, 32
_MAX_CONSTANT_STEP = 256
_BLOCK_BYTES, _TRANSPOSED_RUN_BYTES = 32 << 10, 512
_PREFETCH_BYTES = 256
_ONCE = Loop(1, Tracks())


def open_schedule(work: Work, target: CpuTarget) -> Schedule:
    nest, rule = widened(work.nest, work.rule)
    if is_plain(nest, rule):
        if work.traffic > _TILED_BYTES:
            raise NeedsExactSizesError
        return _register_schedule(nest, rule, target)
    if nest.positions > _GATHERED_ELEMENTS:
        raise NeedsExactSizesError
    return gather_schedule(work, target.native)


def structure_schedule(work: Work, target: CpuTarget) -> Schedule | None:
    """Where one instruction parts or joins a pixel's channels, nothing is gained by a trip through scratch memory."""
    nest, rule = widened(work.nest, work.rule)
    if not (target.structures and is_plain(nest, rule)):
        return None
    along, *_, depth = roles(nest, rule, is_small=False)
    records = along.steps[SRC] // rule.src.size, along.steps[DST] // rule.dst.size
    is_dense = all(each == 1 or each in target.structures for each in records) and max(records) > 1
    return (
        _register_schedule(nest, rule, target)
        if is_dense and depth == 1 and along.extent >= CELL_BYTES
        else None
    )


def scattering_schedule(nest: Nest, rule: Rule, target: CpuTarget) -> Schedule | None:
    """Where gaps part all the destination's elements, each takes a store. Within the cache, tables only add to that."""
    is_cached = nest.positions * (rule.src.size + rule.dst.size) < target.costs.cache_bytes
    is_scattered = nest.loops and all(abs(loop.steps[DST]) > rule.dst.size for loop in nest.loops)
    if not (is_cached and is_scattered and is_plain(nest, rule)) or rule.loader or rule.drawing:
        return None
    return _register_schedule(nest, rule, target) if nest.positions > _SMALL_ELEMENTS else None


def is_plain(nest: Nest, rule: Rule) -> bool:
    is_aligned = nest.steps_by(SRC, rule.src.size) and nest.steps_by(DST, rule.dst.size)
    return is_aligned and rule.src_unit == rule.dst_unit == 1 and not nest.lookups


def _register_schedule(nest: Nest, rule: Rule, target: CpuTarget) -> Schedule:
    is_small = bool(nest.positions <= _SMALL_ELEMENTS)
    along, across, short, outer, depth = roles(nest, rule, is_small=is_small)
    lanes = lanes_of(along, [Loop(depth, across.steps), *short], rule, target, is_small=is_small)
    tile = [Loop(lanes, along.steps), Loop(depth, across.steps), *short]

    size = max(rule.src.size, rule.dst.size) * math.prod(loop.extent for loop in short)
    longest = max((_TRANSPOSED_RUN_BYTES if depth > 1 else _BLOCK_BYTES) // size // lanes, 1) * lanes
    block = [longest, larger(_BLOCK_BYTES // size // depth // smaller(along.extent, longest), 1) * depth]
    grid = [
        Loop(ceil_div(loop.extent, length), Tracks({counter: length}))
        for loop, length, counter in zip((along, across), block, (ALONG, ACROSS), strict=True)
    ] + outer

    bounds = (*nest.valid, *nest.exists)
    tracks = (SRC, DST, *rule.tracks, *(bound.track for bound in bounds))
    key = RegisterKernel(
        rule,
        target,
        tuple(
            TileLoop(extent, tuple(constant_step(steps[track]) for track in tracks)) for extent, steps in tile
        ),
        tuple(bound.track for bound in nest.valid),
        tuple(bound.track for bound in nest.exists),
        variants_of(bounds, tile, is_small=is_small),
        grid=indexing.Unravel("grid", indexing.rank_class(len(grid), 4)),
        prefetch_bytes=_PREFETCH_BYTES if depth > 1 and not is_small else 0,
    )
    arguments = indexing.origin_arguments(nest.origin, (*tracks, ALONG, ACROSS)) | indexing.limit_arguments(
        bounds
    )
    arguments |= key.grid.arguments(grid, (*tracks, ALONG, ACROSS))
    arguments |= {
        f"step{level}_{track}": loop.steps[track] for level, loop in enumerate(tile) for track in tracks
    }
    arguments |= {f"whole_{track}": larger(limit - reach(tile, track)[1], 0) for track, limit in bounds}
    arguments |= {"extent0": along.extent, "extent1": across.extent, "block0": block[0], "block1": block[1]}
    arguments["has_whole_tiles"] = smaller(along.extent // lanes, across.extent // depth)
    rows = math.prod(loop.extent for loop in tile[1:])
    blocks = math.prod(loop.extent for loop in grid)
    return Schedule(key, arguments, blocks, f"tiles of {rows} rows of {lanes} lanes in registers")


def roles(
    nest: Nest, rule: Rule, *, is_small: bool, max_rows: int = _MAX_ROWS
) -> tuple[Loop, Loop, list[Loop], list[Loop], int]:
    """The loops along and across, the short ones, the others, and how many steps across a tile takes.

    The lanes run along the destination's fastest loop that is not short. If the source has another, a tile takes
    enough steps of that to fill a cell.
    """
    loops, short = list(nest.loops), list[int]()

    def first_long(track: str) -> tuple[int | None, int]:
        record = 1
        for level in by_stride(loops, track):
            extent, steps = loops[level]
            if level not in short:
                rows = math.prod(loops[each].extent for each in short)
                most = min(_MAX_RECORD // record, max_rows // rows)
                is_last = len(short) == len(loops) - 1
                if is_last or track not in steps or (is_small and is_open(extent)) or extent > most:
                    return level, record
                short.append(level)
                loops[level] = Loop(int(extent), steps)
            record *= loops[level].extent
        return None, record

    (along, _), (across, record) = first_long(DST), first_long(SRC)
    others = [level for level in by_stride(loops, DST) if level != along and level not in short]
    depth = 1
    if across in others and is_known_below(abs(loops[across].steps[SRC]), CELL_BYTES):
        rows = math.prod(loops[level].extent for level in short)
        depth = max(min(CELL_BYTES // rule.src.size // record, max_rows // rows), 1)
        others.sort(key=lambda level: level != across)
    first, *outer = [loops[level] for level in others] or [_ONCE]
    depth = _at_most(depth, first.extent, 1, is_small=is_small)
    lanes = _ONCE if along is None else loops[along]
    return lanes, first, [loops[level] for level in short if level != along], outer, depth


def lanes_of(along: Loop, rows: Sequence[Loop], rule: Rule, target: CpuTarget, *, is_small: bool) -> int:
    fewest = CELL_BYTES // min(rule.src.size, rule.dst.size)
    most = target.vector_bytes // min(rule.src.size, rule.dst.size)
    if constant_step(along.steps[DST]) == rule.dst.size and math.prod(loop.extent for loop in rows) <= 8:
        # There are registers enough to store each row as a whole line.
        most = max(most, target.line_bytes // rule.dst.size)
    return _at_most(fewest if is_small else most, along.extent, fewest, is_small=is_small)


def _at_most(count: int, extent: int, fewest: int, *, is_small: bool) -> int:
    while count > fewest and not (is_small and is_open(extent)) and extent < count:
        count //= 2
    return count


def constant_step(step: int) -> int | None:
    """Short steps shape the code, since they say which elements lie together."""
    return None if is_open(step) or abs(step) > _MAX_CONSTANT_STEP else int(step)


def variants_of(bounds: Sequence[Bound], tile: Sequence[Loop], *, is_small: bool) -> tuple[Variant, ...]:
    """A counter that only short loops move within a tile ends in the same row of every last tile."""
    cases: list[list[int | None]] = []
    for track, limit in bounds:
        steps = [constant_step(loop.steps[track]) for loop in tile]
        cases.append([None])
        if steps[:2] == [0, 0] and None not in steps and any(steps) and not (is_small and is_open(limit)):
            span = reach(tile, track)[1] + 1
            left = int(limit % span)
            cases[-1] = [None] * (not is_known_below(limit, span)) + [left] * (left > 0)
    return tuple(itertools.islice(itertools.product(*cases), 4))
