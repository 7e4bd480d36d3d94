"""The CPU's schedule for runs: elements that lie side by side in both arrays, as in a cast, a crop or a broadcast.

While the work fits the cache, they need no tiles and no tables. A store that straddles two lines takes twice as long
there, so all but a run's first and last vectors are aligned, and those two overlap their neighbours:

    lines     |       |       |       |       |
    the run        xxxxxxxxxxxxxxxxxxxxxxx
    stores         <first->
                      <------><------>
                                  <-last->
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from restride._base.arithmetic import ceil_div
from restride._codegen.ir import I32, I64, Builder, Expr, Kernel, Memory, Op, const, minimum, parameter
from restride._codegen.lower import indexing
from restride._codegen.lower.body import Body
from restride._codegen.lower.cpu.open_schedule import is_plain
from restride._codegen.lower.cpu.registers import ACROSS, ALONG
from restride._codegen.lower.indexing import Position
from restride._codegen.lower.schedule import MEMMOVE, Schedule
from restride._codegen.target import CpuTarget
from restride._describe.nest import DST, SRC, Loop, Nest, Tracks
from restride._describe.rule import Rule

_UNIT_BYTES = range(1 << 10, 64 << 10)
"""Of the destination. A unit of work is several runs, or a piece of a long one."""
_MEMMOVE_FROM_BYTES = 1 << 10
"""The C library knows how this CPU copies without first reading the destination."""
_MEMMOVE_BYTES_PER_THREAD = 512 << 10
"""It is so quick within a core's own cache that less is not worth sharing."""


@dataclass(frozen=True)
class RunKernel:
    rule: Rule
    target: CpuTarget
    grid: indexing.Unravel
    lanes: int
    """0 for memmove."""
    spreads: bool
    """A run repeats one element of the source."""

    def build(self) -> Kernel:
        code, tracks = Builder(), (SRC, DST, *self.rule.tracks)
        length = code.field("length", I64)

        def moved(start: Position, loop: str, count: Expr) -> Position:
            return {
                track: code.let(start[track] + count * code.field(f"{loop}_{track}", I64)) for track in tracks
            }

        with code.loop(parameter("first").to(I32), parameter("last").to(I32)) as number:
            unit = self.grid.advance(code, indexing.origin(code, (*tracks, ALONG, ACROSS), I64), number)
            # All pieces of a run are equally long, so the last is moved back.
            start = moved(unit, ALONG, minimum(unit[ALONG], code.field("last_piece", I64)))
            stop = minimum(unit[ACROSS] + code.field("runs", I64), code.field("all_runs", I64))
            with code.loop(unit[ACROSS], stop) as run:
                position = moved(start, ACROSS, run)
                src, dst = (code.let(parameter(track) + position[track]) for track in (SRC, DST))
                if self.lanes:
                    self._vectors(code, position, src, dst, length)
                else:
                    code.effect(Op.CALL, code.field(MEMMOVE, I64), dst, src, length * self.rule.dst.size)
        return code.finish("runs")

    def _vectors(self, code: Builder, position: Position, src: Expr, dst: Expr, length: Expr) -> None:
        rule, lanes = self.rule, self.lanes
        body = Body(code, rule, self.target.native, {}, self.target.vector_bytes)

        def converted(index: Expr) -> Expr:
            stored = Memory.at(src).load(
                index * rule.src.size, body.src_type.times(1 if self.spreads else lanes)
            )
            return body(stored.spread(lanes), position, None)

        def store(index: Expr) -> None:
            code.store(Memory.at(dst), index * rule.dst.size, first if self.spreads else converted(index))

        code.store(Memory.at(dst), 0, first := code.let(converted(const(0, I64))))
        aligned = lanes - (dst & lanes * rule.dst.size - 1) // rule.dst.size
        with code.loop(aligned, length - lanes, lanes) as index:
            store(index)
        store(length - lanes)


def run_schedule(nest: Nest, rule: Rule, target: CpuTarget) -> Schedule | None:
    traffic = nest.positions * (rule.src.size + rule.dst.size)
    if (
        traffic >= target.costs.cache_bytes
        or nest.valid
        or nest.exists
        or not (nest.loops and is_plain(nest, rule))
    ):
        return None
    along, *others = nest.loops
    across, *outer = others or [Loop(1, Tracks())]
    lanes, spreads = min(2 * target.vector_bytes, target.line_bytes) // rule.dst.size, SRC not in along.steps
    run_bytes = along.extent * rule.dst.size
    is_run = along.steps == Tracks({SRC: 0 if spreads else rule.src.size, DST: rule.dst.size})
    if not is_run or along.extent <= lanes or (outer and run_bytes * across.extent < _UNIT_BYTES.start):
        return None
    is_copy = rule.keeps_values and rule.src.bits >= 8 and rule.swap_src == rule.swap_dst and not spreads
    if is_copy and run_bytes >= _MEMMOVE_FROM_BYTES:
        lanes = 0

    pieces, runs = ceil_div(run_bytes, _UNIT_BYTES.stop), max(_UNIT_BYTES.stop // run_bytes, 1)
    length, tracks = ceil_div(along.extent, pieces), (SRC, DST, *rule.tracks, ALONG, ACROSS)
    loops = [
        Loop(pieces, Tracks({ALONG: length})),
        Loop(ceil_div(across.extent, runs), Tracks({ACROSS: runs})),
        *outer,
    ]
    grid = indexing.Unravel("grid", indexing.rank_class(len(loops), 4))
    arguments = {
        **indexing.origin_arguments(nest.origin, tracks),
        **grid.arguments(loops, tracks),
        **{f"{ALONG}_{track}": along.steps[track] for track in tracks},
        **{f"{ACROSS}_{track}": across.steps[track] for track in tracks},
        "length": length, "last_piece": along.extent - length, "runs": runs, "all_runs": across.extent,
    }  # fmt: skip
    way = f"in vectors of {lanes} lanes" if lanes else "by memmove"
    return Schedule(
        RunKernel(rule, target, grid, lanes, spreads),
        arguments,
        math.prod(loop.extent for loop in loops),
        f"{nest.positions // along.extent} runs of {along.extent}, {way}",
        max_threads=0 if lanes else max(traffic // _MEMMOVE_BYTES_PER_THREAD, 1),
    )
