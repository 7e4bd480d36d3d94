"""Choosing the cheapest way to see a tile as rows of lanes.

Take 1024 float32 RGB pixels from HWC to CHW, with 32-byte vectors. Of the 28 possible choices, the best two are:

    lanes: 8 pixels; rows: R, G, B   load 8 pixels, shuffle them into 3 rows, store each whole   3520 cycles
    lanes: 8 values as they lie      load one vector, store its lanes one by one                 4800 cycles

A choice says which loops make the lanes, how many lanes a vector has, and how records are read and written.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np

from restride._codegen.lower.cpu.arrangement import Arranger, Choice, Points, Steps, stretches_of
from restride._codegen.lower.cpu.grid import Shape
from restride._codegen.lower.cpu.table_rows import OUT
from restride._codegen.lower.cpu.transposes import CELL_BYTES, Read, Write
from restride._codegen.lower.tiling import by_stride
from restride._codegen.target import CpuTarget
from restride._describe.nest import SRC, Nest
from restride._describe.rule import Rule

_MAX_ROWS = 1 << 13
_MAX_LANE_LOOPS = 8
"""Eight loops are enough to fill any vector, and trying more would only slow planning down."""
_BLOCK_BYTES = (16, 32, 64)
"""Strides of blocked layouts such as NCHW16c. There are only three, so we can afford a kernel for each."""


def ranked_choices(
    nest: Nest, shape: Shape, rule: Rule, target: CpuTarget, *, in_lines: bool
) -> Iterator[Choice]:
    """The choices that a shape allows, cheapest first."""
    tiles = {
        levels: Arranger(nest, shape, levels, (SRC, OUT, *rule.tracks), rule)
        for levels in _lane_levels(nest, shape)
    }
    choices = [
        choice
        for levels, tile in tiles.items()
        if len(tile.rows) <= _MAX_ROWS
        for choice in _choices(tile.rows, tile.lanes, levels, rule, target, in_lines=in_lines)
    ]
    # Arranging is slow, so queue each choice by a lower bound, and price it exactly when it reaches the front.
    queue = sorted(
        (cycles(tiles[choice.lane_levels].fewest_steps(choice), choice, rule, target), index, False)
        for index, choice in enumerate(choices)
    )
    while queue:
        _, index, is_exact = heapq.heappop(queue)
        choice = choices[index]
        if is_exact:
            yield choice
        elif arrangement := tiles[choice.lane_levels].arrange(choice):
            heapq.heappush(queue, (cycles(arrangement.steps(rule), choice, rule, target), index, True))


def _lane_levels(nest: Nest, shape: Shape) -> list[tuple[int, ...]]:
    """The sets of loops that could make the lanes: those that are neighbours in the source or the destination."""
    counters = [*(track for track, _ in shape.windows), *(lookup.counter for lookup in nest.lookups)]
    found: dict[tuple[int, ...], None] = {}
    for track in (SRC, OUT):
        order = [level for level in by_stride(nest.loops, track) if shape.extents[level] > 1]
        for stop in range(1, min(len(order), _MAX_LANE_LOOPS) + 1):
            for start in range(stop):
                levels = order[start:stop]
                # Loops that share a counter go together. Repeat, since a loop we add may have another counter.
                for _ in counters:
                    shared = {
                        name for name in counters for level in levels if name in nest.loops[level].steps
                    }
                    # Also those of which this shape has one step, since other shapes may have more.
                    every = by_stride(nest.loops, track)
                    partners = (level for level in every if shared & nest.loops[level].steps.keys())
                    levels = list(dict.fromkeys([*levels, *partners]))
                found[tuple(levels)] = None
    return list(found) or [()]


def _choices(
    rows: Points, lanes: Points, levels: tuple[int, ...], rule: Rule, target: CpuTarget, *, in_lines: bool
) -> Iterator[Choice]:
    src_cell, dst_cell = CELL_BYTES // rule.src.size, CELL_BYTES // rule.dst.size
    vector_bytes = target.vector_bytes
    src_stride, dst_stride = (
        int(lanes[track][1] - lanes[track][0]) // size if len(lanes) > 1 else 0
        for track, size in ((SRC, rule.src.size), (OUT, rule.dst.size))
    )
    offsets = np.sort(rows[SRC][rows.valid]) // rule.src.size
    if not len(offsets):
        return
    # `near` spans the rows that a single 16-byte load would reach, and `reach` spans them all.
    near = int(offsets[np.searchsorted(offsets, offsets[0] + src_cell) - 1] - offsets[0]) + 1
    reach = int(offsets[-1] - offsets[0]) + 1
    spreads = src_stride == 0 and len(lanes) > 1
    reads: list[Read | None] = [None] * (src_stride == 1 or spreads)
    if src_stride not in (0, 1) and abs(src_stride) < src_cell:
        reads.append(Read(min(abs(src_stride), reach), src_stride))
    if src_stride * rule.src.size in _BLOCK_BYTES and near == src_cell:
        reads.append(Read(src_cell, src_stride, fills_cell=True))
    reads += [Read(rows) for rows in (16, 8, 4, 2, 1) if rows <= min(src_cell, reach) and rows < 2 * near][:2]

    shortest = int(stretches_of(np.diff(np.sort(rows[OUT])) == rule.dst.size).lengths.min())
    long_records = [
        rows for rows in (4, 8, 16) if dst_cell < rows <= shortest and rows >= vector_bytes // CELL_BYTES
    ]
    writes = [Write(dst_stride, is_dense=True)] * (1 <= dst_stride <= dst_cell or dst_stride in long_records)
    scattered = [rows for rows in (16, 8, 4, 2, 1) if rows <= min(dst_cell, shortest)]
    writes += [Write(rows, is_dense=False) for rows in (*scattered[:1], *long_records)]

    if in_lines:
        writes = [Write(target.line_bytes // rule.dst.size, is_dense=False, is_line=True)]

    widest = vector_bytes // min(rule.src.size, rule.dst.size)
    for read in reads:
        for write in writes:
            is_plain = write == Write(1, is_dense=True)
            narrowest = max(src_cell if read else 1, 1 if is_plain else dst_cell)
            most = 2 * widest if is_plain and not read else widest
            if write.rows > dst_cell:
                most = min(most, vector_bytes // rule.dst.size)
            yield from (
                Choice(levels, count, read, write, spreads and not read)
                for count in (128, 64, 32, 16, 8, 4, 2)
                if narrowest <= count <= most
            )


def cycles(steps: Steps, choice: Choice, rule: Rule, target: CpuTarget) -> float:
    """A rough count of the cycles that a tile takes when its data is in the cache."""
    (_, lanes, read, write, _), costs = choice, target.costs
    src_registers, dst_registers, float_registers = (
        max(1, lanes * size / target.vector_bytes) for size in (rule.src.size, rule.dst.size, 4)
    )

    def network(width: int, registers: float, *, rearranges: bool) -> float:
        return costs.shuffle * (width.bit_length() - 1 + rearranges) * width * registers

    split = 0.0
    if read:
        cells = read.network * lanes * rule.src.size / CELL_BYTES
        is_square = read.rows * rule.src.size == CELL_BYTES
        record_load = costs.full_record_load if is_square else costs.short_record_load
        loads = costs.cell_load * cells if read.stride else lanes * record_load
        shuffles = network(read.network, src_registers, rearranges=not is_square)
        split = costs.step + loads + shuffles + read.rows * src_registers

    per_register = 0 if rule.keeps_values else costs.cast + rule.computes + steps.adjacent_operands
    arithmetic = float_registers * per_register
    gathers = costs.gathered_lane * lanes * steps.gathered_operands
    per_row = costs.row + costs.row_load * src_registers + arithmetic + len(rule.tracks) + gathers
    stores = costs.record_store * lanes * max(1, write.rows * rule.dst.size / target.vector_bytes)
    if write.is_dense:
        cells = write.network * lanes * rule.dst.size / CELL_BYTES
        stores_whole_vectors = write.rows == 1 or write.rows * rule.dst.size > CELL_BYTES
        stores = write.rows * dst_registers if stores_whole_vectors else cells
    shuffles = network(write.network, dst_registers, rearranges=write.rows < write.network)
    merge = costs.step + write.rows * per_row + shuffles + stores
    return steps.blocks * (steps.windows * split + steps.groups * merge)
