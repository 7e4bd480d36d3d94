"""The GPU's schedule for drawing frames whose rows are aligned.

A thread takes 8 x 2 pixels. It loads them as whole words of the tensor and stores whole words of the planes, so
it needs no shared memory and no store of a single byte.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from restride._base.arithmetic import ceil_div, round_down
from restride._codegen.ir import F32, I32, I64, Builder, Expr, Kernel, Op, Type, const, intrinsic
from restride._codegen.lower import indexing
from restride._codegen.lower.bits import join_bits, split_bits, word_type
from restride._codegen.lower.body import Body
from restride._codegen.lower.frames.drawer import Drawer
from restride._codegen.lower.gather import elements_are_aligned, placed
from restride._codegen.lower.gpu.cells import parted, positions_of
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import WORD_BYTES, Surfaces
from restride._codegen.target import Native
from restride._describe.nest import DST, SRC, Loop, Tracks, reach
from restride._describe.rule import Rule
from restride._describe.work import Work
from restride._format.pixels import UPRIGHT

_BLOCKS, _ROW_ALIGNMENT = 4, 8


@dataclass(frozen=True)
class DrawnCellKernel:
    rule: Rule
    native: Native
    index_type: Type
    threads: int
    grid: indexing.Unravel
    load_bytes: int
    elements: tuple[tuple[int, Tracks] | None, ...]
    """For each of the cell's, the load that brings it, and its offsets there and in the operands. Padding has none."""

    def build(self) -> Kernel:
        code, rule = Builder(), self.rule
        assert rule.drawing
        source, body = code.memory(SRC, "input"), Body(code, rule, self.native)
        number = intrinsic(Op.GROUP, I32) * self.threads + intrinsic(Op.THREAD, I32)
        with code.when(number < code.field("cells", I32)):
            cell = self.grid.advance(
                code, indexing.origin(code, (SRC, DST, *rule.tracks), self.index_type), number
            )
            starts = (
                code.field(f"load{load}", self.index_type)
                for load in sorted({each[0] for each in self.elements if each})
            )
            loads = [code.let(source.load(cell[SRC] + start, word_type(self.load_bytes))) for start in starts]

            def value(load: int, offsets: Tracks) -> Expr:
                stored = split_bits(loads[load], rule.src.bits)[offsets[SRC] // rule.src.size]
                return body(stored, {track: cell[track] + offsets[track] for track in rule.tracks}, None)

            fill = body.fill({track: const(0, I64) for track in rule.tracks})
            _CellDrawer(code, rule.drawing).cell(
                cell[DST], [(value(*each) if each else fill).view(F32) for each in self.elements]
            )
        return code.finish("drawn_cells", self.threads)


class _CellDrawer(Drawer):
    def cell(self, offset: Expr, values: Sequence[Expr]) -> None:
        (y, x), count = self._locate(offset), len(values) // _BLOCKS
        blocks = [
            self._samples(values[block * count :][:count], y, x + 2 * block) for block in range(_BLOCKS)
        ]
        for plane, dy in sorted({(sample.component.plane, sample.dy) for sample in blocks[0]}):
            in_row = [
                sample
                for samples in blocks
                for sample in sorted(samples, key=lambda sample: sample.offset)
                if (sample.component.plane, sample.dy) == (plane, dy)
            ]
            start, size = self._start(in_row[0].component, y, dy, x), in_row[0].stored.type.size
            at_once = math.gcd(len(in_row), _ROW_ALIGNMENT // size)
            for first in range(0, len(in_row), at_once):
                word = join_bits([sample.stored for sample in in_row[first : first + at_once]])
                self._code.store(self._planes.memory(plane), start + first * size, word)


def drawn_cell_schedule(work: Work, surfaces: Surfaces, native: Native, threads: int) -> Schedule | None:
    rule, nest = work.rule, placed(work.nest, work.rule, surfaces)
    if (
        not (rule.drawing and rule.drawing.has_aligned_rows and rule.drawing.pixels.has_no_gaps)
        or rule.drawing.orientation != UPRIGHT
        or nest.is_open
    ):
        return None
    inside, grid = parted(nest, DST, rule.dst_unit)
    is_plain = rule.src.bits >= 8 and not surfaces.src_image and elements_are_aligned(nest, rule, surfaces)
    if not (is_plain and grid) or work.sizes["W"] % (2 * _BLOCKS):
        return None
    (extent, steps), *outer = grid
    if steps[DST] != rule.dst_unit or extent % _BLOCKS:
        return None
    grid = [Loop(extent // _BLOCKS, steps * _BLOCKS), *outer]
    cells = math.prod(loop.extent for loop in grid)
    load_bytes = math.gcd(WORD_BYTES, nest.origin[SRC], *(loop.steps[SRC] for loop in grid))
    tracks, elements = (SRC, DST, *rule.tracks), positions_of(nest, [*inside, Loop(_BLOCKS, steps)])
    starts = sorted({round_down(offsets[SRC], load_bytes) for _, offsets in elements if offsets is not None})

    # The loads of the first cell and of the last must stay within the tensor.
    (low, high), span = reach(grid, SRC), work.source.span
    if (
        low + starts[0] < span.start
        or high + starts[-1] + load_bytes > span.stop
        or cells + threads >= 1 << 31
    ):
        return None

    def in_loads(offsets: Tracks) -> tuple[int, Tracks]:
        start = round_down(offsets[SRC], load_bytes)
        return starts.index(start), offsets + {SRC: -start}

    unravel = indexing.Unravel("grid", indexing.rank_class(len(grid), 2))
    loaded = tuple(None if offsets is None else in_loads(offsets) for _, offsets in elements)
    key = DrawnCellKernel(
        rule, native, indexing.index_type(nest, tracks), threads, unravel, load_bytes, loaded
    )
    arguments = {"cells": cells, **{f"load{index}": start for index, start in enumerate(starts)}}
    arguments |= key.grid.arguments(grid, tracks) | indexing.origin_arguments(nest.origin, tracks)
    return Schedule(key, arguments, ceil_div(cells, threads), f"{cells} cells of 8 x 2 pixels in registers")
