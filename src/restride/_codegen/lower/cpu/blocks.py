"""The CPU's schedule for exported code, which has no tables, no scratch memory and no second chance to search.

Its tiles are those of `registers`. It walks them a *block* at a time: a box of all loops that fits the second-level
cache, and whose sides are worked out at each call so that it has long runs in both arrays. Reversing the axes of a
20 x 21 x 22 x 19 x 18 x 17 array, a block takes all of the first and the last axis, and some of their neighbours.

While it moves one block, the kernel prefetches the next one's runs, each from start to end. So memory sees
both arrays in order, however the tiles jump about in them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import UNPACKED
from restride._base.symbols import is_known, is_open, larger, positive, smaller
from restride._codegen.ir import (
    I64,
    Builder,
    Expr,
    Kernel,
    Op,
    Variable,
    all_of,
    const,
    maximum,
    minimum,
    parameter,
    select,
    streaming,
)
from restride._codegen.lower import indexing
from restride._codegen.lower.cpu.open_schedule import constant_step, is_plain, lanes_of, roles, variants_of
from restride._codegen.lower.cpu.packed import packings_of, takes_whole_bytes
from restride._codegen.lower.cpu.registers import RegisterTile, TileLoop, TileWriter
from restride._codegen.lower.cpu.streams import Destination, stores_lines, when_to_stream
from restride._codegen.lower.indexing import Arguments, Position
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.tiling import by_stride
from restride._codegen.lower.widening import widened
from restride._codegen.target import CpuTarget
from restride._describe.nest import DST, SRC, Loop, Nest, Tracks, reach
from restride._describe.rule import Rule
from restride._describe.work import Work

_BLOCK_BYTES = 128 << 10
"""Of the source and the destination together."""
_STRETCH_BYTES = 1024
"""So much is moved between one batch of prefetches and the next."""
_PREFETCH_FROM_BYTES = 2 << 20
_STREAMED_BLOCK_BYTES, _STREAMED_SRC_RUN_BYTES = 64 << 10, 1024
"""Streamed lines need no neighbours, so such a block has long runs in the source alone."""
_PAGE_BYTES, _ALIASED_ROWS = 4096, 16
"""Rows that are whole pages apart compete for a few sets of the cache, so a block has few of them."""
_MAX_ROWS = 36
"""Four records of a 3 x 3 filter."""


@dataclass(frozen=True)
class BlockedTileKernel(RegisterTile):
    walked: tuple[int, ...]
    """The tile's extent in each loop that blocks divide, innermost first: along, across, and then ones."""
    masked: tuple[str, ...]
    """The counters that may end in any row of a tile."""
    may_overread: bool
    """Rows past that end are loaded with their neighbours, which is safe unless the source ends there."""
    stretch: int
    """How far along the tiles go between prefetches; 0 if there are none."""
    may_stream: bool

    def build(self) -> Kernel:
        return _BlockWriter(self).kernel()


class _Cut(NamedTuple):
    """A loop as blocks divide it. The last block also takes what is less than a tile."""

    loop: Loop
    length: int
    blocks: int


def block_schedule(
    work: Work, target: CpuTarget, destination: Destination | None = None, *, is_narrow: bool = False
) -> Schedule | None:
    """Narrow tiles have the fewest lanes. With no vectors a tile is one element, and there are no guards."""
    nest, rule = widened(work.nest, work.rule)
    if (
        not is_plain(nest, replace(rule, src_packing=UNPACKED, dst_packing=UNPACKED))
        or rule.fill_bounds is not None
    ):
        return None
    if target.vector_bytes:
        along, across, short, outer, depth = roles(nest, rule, is_small=True, max_rows=_MAX_ROWS)
        lanes = lanes_of(along, [Loop(depth, across.steps), *short], rule, target, is_small=is_narrow)
        if along.extent < lanes or across.extent < depth:
            return None
    else:
        loops = [*nest.loops, *[Loop(1, Tracks())] * (2 - len(nest.loops))]
        along, across, *outer = loops
        short, lanes, depth = [], 1, 1
    tile, walked = [Loop(lanes, along.steps), Loop(depth, across.steps), *short], [along, across, *outer]
    sides = (lanes, depth, *[1] * len(outer))
    if not takes_whole_bytes(nest, rule, walked, tile):
        return None
    streams, phase = 0, 0
    # A phase could start a tile inside a byte.
    if destination and not packings_of(rule) and stores_lines(tile, nest, rule, target.line_bytes):
        streams, phase = when_to_stream(work, nest, walked, tile, destination, target.line_bytes)
    cuts = _cuts(
        [along._replace(extent=positive(along.extent - phase)), *walked[1:]], sides, short, rule, streams
    )

    bounds = (*nest.valid, *nest.exists)
    tracks = (SRC, DST, *rule.tracks, *(bound.track for bound in bounds))
    masked = _masked_counters(nest, tile)
    tile_bytes = math.prod(loop.extent for loop in tile) * (rule.src.size + rule.dst.size)
    key = BlockedTileKernel(
        rule,
        target,
        tuple(
            TileLoop(extent, tuple(constant_step(steps[each]) for each in tracks)) for extent, steps in tile
        ),
        tuple(bound.track for bound in nest.valid),
        tuple(bound.track for bound in nest.exists),
        ((None,) * len(bounds),) if masked else variants_of(bounds, tile, is_small=True) if lanes > 1 else (),
        sides,
        masked,
        any(constant_step(steps[SRC]) is not None for _, steps in short if steps.keys() & {*masked}),
        stretch=ceil_div(_STRETCH_BYTES, tile_bytes) * lanes if lanes > 1 else 0,
        may_stream=is_open(streams),
    )
    arguments = indexing.origin_arguments(nest.origin, tracks) | indexing.limit_arguments(bounds)
    for level, (loop, length, count) in enumerate(cuts):
        arguments |= {f"extent{level}": loop.extent, f"length{level}": length, f"blocks{level}": count}
        arguments |= {f"loop{level}_{track}": loop.steps[track] for track in tracks}
    arguments |= {
        f"step{level}_{track}": loop.steps[track] for level, loop in enumerate(tile) for track in tracks
    }
    arguments |= {"extent0": along.extent, "streams": streams, "phase": phase}
    if key.stretch:
        ends = [*bounds, (SRC, work.source.in_bytes.span.stop)] if key.may_overread else bounds
        arguments |= {f"whole_{track}": larger(end - reach(tile, track)[1], 0) for track, end in ends}
        arguments |= _prefetch_arguments(key, cuts, short, smaller(work.traffic // _PREFETCH_FROM_BYTES, 1))
        arguments[f"{DST}_pieces"] *= 1 - streams
    rows = math.prod(loop.extent for loop in tile[1:])
    summary = f"tiles of {rows} x {lanes} elements" if lanes > 1 else "an element at a time"
    return Schedule(key, arguments, math.prod(cut.blocks for cut in cuts), summary)


def _cuts(
    walked: Sequence[Loop], sides: Sequence[int], short: Sequence[Loop], rule: Rule, streams: int
) -> list[_Cut]:
    """The source's run gets the root of a block's elements, and the destination's all the room that is left."""
    plain, streamed = (
        each // (rule.src.size + rule.dst.size) for each in (_BLOCK_BYTES, _STREAMED_BLOCK_BYTES)
    )
    room = positive(plain + streams * (streamed - plain))
    src_room = positive(
        math.isqrt(plain) + streams * (_STREAMED_SRC_RUN_BYTES // rule.src.size - math.isqrt(plain))
    )
    loops, sides = [*walked, *short], [*sides, *(loop.extent for loop in short)]
    tiles = [positive(loop.extent // side) for loop, side in zip(loops, sides, strict=True)]
    taken, run = [1] * len(loops), 1
    for level in by_stride(loops, SRC):
        taken[level] = smaller(larger(src_room // sides[level] // run, 1), tiles[level])
        run *= taken[level] * sides[level]
    for level in by_stride(loops, DST):
        others = math.prod(sides) * math.prod(taken[:level] + taken[level + 1 :])
        most = room // others
        if level == 0 and constant_step(step := loops[0].steps[SRC]) is None:
            most = smaller(most, max(_ALIASED_ROWS // sides[0], 1) + step % _PAGE_BYTES * _PAGE_BYTES)
        taken[level] = smaller(larger(most, taken[level]), tiles[level])
    counts = [positive(ceil_div(tiles[level], taken[level])) for level in range(len(walked))]
    return [
        _Cut(loop, positive(ceil_div(whole, count)) * side, count)
        for loop, side, whole, count in zip(walked, sides, tiles, counts, strict=False)
    ]


def _masked_counters(nest: Nest, tile: Sequence[Loop]) -> tuple[str, ...]:
    """Those that only short loops move, if no variant can say where they end.

    A row must be stored on its own to be left out.
    """
    found = []
    for bound in (*nest.valid, *nest.exists):
        moving = [steps for _, steps in tile if bound.track in steps]
        is_short = all(bound.track not in steps for _, steps in tile[:2])
        is_constant = all(constant_step(steps[bound.track]) for steps in moving)
        is_apart = bound.track in dict(nest.valid) or all(
            constant_step(steps[DST]) is None for steps in moving
        )
        if moving and is_short and is_constant and is_apart:
            found.append(bound)
    return tuple(dict(found)) if any(is_open(bound.limit) for bound in found) else ()


def _prefetch_arguments(
    key: BlockedTileKernel, cuts: Sequence[_Cut], short: Sequence[Loop], is_large: int
) -> Arguments:
    # A loop's only block is all of it, with what is less than a tile.
    box = [
        Loop(positive(larger(length, loop.extent // count)), loop.steps) for loop, length, count in cuts
    ] + [*short]
    across = math.prod(
        ceil_div(loop.extent, side) for loop, side in zip(box[1:], key.walked[1:], strict=False)
    )
    stretches = positive(ceil_div(box[0].extent, key.stretch) * across)
    arguments: Arguments = {}
    for track, run in ((SRC, key.rule.src.size), (DST, key.rule.dst.size)):
        runs = 1
        for place, level in enumerate(by_stride(box, track)):
            extent, step = box[level].extent, box[level].steps[track]
            # A loop lengthens the run if its step leaves no gap. This says so in arithmetic, which needs no guard.
            joined = (extent - 1) * (1 if is_known(step, 0) else smaller(run // step, 1))
            count = positive(extent - joined)
            arguments |= {f"{track}_runs{place}": count, f"{track}_run_step{place}": step}
            run, runs = positive(run + joined * step), runs * count
        lines = positive(ceil_div(run, key.target.line_bytes))
        pieces = positive(larger(stretches // runs, 1))
        arguments |= {
            f"{track}_run": run,
            f"{track}_piece": ceil_div(lines, pieces) * key.target.line_bytes,
            f"{track}_pieces": runs * pieces * is_large,
        }
    return arguments


class _Prefetcher:
    """Goes through the lines of a block on one side, a few *pieces* of its runs at each call."""

    def __init__(self, code: Builder, key: BlockedTileKernel, track: str, start: Expr, calls: Expr) -> None:
        self._code, self._track, self._line_bytes = code, track, key.target.line_bytes
        self._pieces = code.let((self._number("pieces") + calls - 1) // calls)
        self._start, self._within = code.variable(start), code.variable(const(0, I64))
        self._indices = [code.variable(const(0, I64)) for _ in (*key.walked, *key.loops[2:])]

    def _number(self, name: str) -> Expr:
        return self._code.field(f"{self._track}_{name}", I64)

    def advance(self) -> None:
        code, last = self._code, self._number("run") - 1
        with code.loop(0, self._pieces):
            start, first = parameter(self._track) + code.get(self._start), code.get(self._within)
            code.set(self._within, stop := code.let(first + self._number("piece")))
            with code.loop(first, minimum(stop, last), self._line_bytes) as within:
                code.effect(Op.PREFETCH, start + within)
            with code.when(stop >= last):
                code.effect(Op.PREFETCH, start + last)
                code.set(self._within, const(0, I64))
                self._next_run(self._indices)

    def _next_run(self, indices: Sequence[Variable], place: int = 0) -> None:
        """As an odometer turns."""
        code, count, step = self._code, self._number(f"runs{place}"), self._number(f"run_step{place}")
        index = code.get(indices[place])
        with code.when((count > 1) & (index + 1 < count)):
            code.set(indices[place], index + 1)
            code.set(self._start, code.get(self._start) + step)
        with code.otherwise():
            with code.when(count > 1):
                code.set(indices[place], const(0, I64))
                code.set(self._start, code.get(self._start) - index * step)
            if place + 1 < len(indices):
                self._next_run(indices, place + 1)


class _BlockWriter(TileWriter):
    key: BlockedTileKernel

    def kernel(self) -> Kernel:
        code, key = self.code, self.key
        origin = indexing.origin(code, key.tracks, I64)
        with code.loop(parameter("first"), parameter("last")) as number, ExitStack() as loops:
            ahead: Position = origin
            for level, (start, _) in enumerate(self._ranges(number + 1)):
                ahead = self._walked(ahead, level, start)
            (first, stop), *outer = ranges = [(code.let(a), code.let(b)) for a, b in self._ranges(number)]
            prefetchers = self._prefetchers(ahead, ranges) if key.stretch else []
            line: Position = origin
            for level, (start, end) in reversed(list(enumerate(outer, 1))):
                index = loops.enter_context(code.loop(start, end, key.walked[level]))
                line = self._walked(line, level, self._moved_back(index, level))
                for value in line.values():
                    code.let(value)
            if key.stretch:
                first = loops.enter_context(code.loop(first, stop, key.stretch))
                stop = code.let(minimum(first + key.stretch, stop))
                for each in prefetchers:
                    each.advance()
            along = loops.enter_context(code.loop(first, stop, self.lanes))
            tile = self._walked(line, 0, self._moved_back(maximum(along, 0) if key.may_stream else along, 0))
            self._any_tile(tile)
        if not key.may_stream:
            return code.finish("blocks")
        with code.when(code.field("streams", I64).differs(0)):
            code.effect(Op.STORE_FENCE)
        return streaming(code.finish("blocks"))

    def _prefetchers(self, ahead: Position, ranges: Sequence[tuple[Expr, Expr]]) -> list[_Prefetcher]:
        """They must get through the next block during this one, which may be shorter."""
        calls = const(1, I64)
        for (start, stop), stride in zip(ranges, (self.key.stretch, *self.key.walked[1:]), strict=True):
            calls *= stop - start if stride == 1 else (stop - start + (stride - 1)) // stride
        return [_Prefetcher(self.code, self.key, track, ahead[track], calls) for track in (SRC, DST)]

    def _ranges(self, number: Expr) -> list[tuple[Expr, Expr]]:
        """Where a block starts and stops in each loop."""
        ranges = []
        for level in range(len(self.key.walked)):
            extent, length, count = (
                self.code.field(f"{name}{level}", I64) for name in ("extent", "length", "blocks")
            )
            rest = number // count
            index, number = number - rest * count, rest
            start = index * length
            if level or not self.key.may_stream:
                ranges.append((start, select(index + 1 < count, start + length, extent)))
                continue
            # The first block has one more tile, for what lies before the phase.
            phase = self.code.field("phase", I64)
            first = select(index.equals(0) & (phase > 0), phase - self.lanes, start + phase)
            ranges.append((first, select(index + 1 < count, start + phase + length, extent)))
        return ranges

    def _walked(self, start: Position, level: int, count: Expr) -> Position:
        return {
            track: value + count * self.code.field(f"loop{level}_{track}", I64)
            for track, value in start.items()
        }

    def _moved_back(self, index: Expr, level: int) -> Expr:
        side = self.key.walked[level]
        return index if side == 1 else minimum(index, self.code.field(f"extent{level}", I64) - side)

    def _any_tile(self, tile: Position) -> None:
        code, key = self.code, self.key
        for value in tile.values():
            code.let(value)
        with ExitStack() as branches:
            for variant in key.variants:
                with code.when(self._is_case(tile, variant)):
                    self._tile(tile, variant)
                branches.enter_context(code.otherwise())
            if key.masked:
                with code.when(self._can_mask(tile)):
                    self._tile(tile, key.variants[0], key.masked)
                branches.enter_context(code.otherwise())
            for level, (extent, _) in reversed(list(enumerate(key.loops))):
                tile = self._moved(tile, level, branches.enter_context(code.loop(0, const(extent, I64))))
            self._element(tile)

    def _can_mask(self, tile: Position) -> Expr:
        key = self.key
        whole = [name for name in key.counters if name not in key.masked] + [SRC] * key.may_overread
        return indexing.within_bounds(self.code, tile, key.masked) & all_of(
            indexing.is_below(tile[name], self.code.field(f"whole_{name}", I64)) for name in whole
        )
