"""Finding whole lines in the destination, which merge can stream without scratch memory.

A transpose's tiles are cut to fit them. NumPy's large arrays start 16 bytes into a line of 64. A row of 256
floats in one of them is

    12 floats | 15 whole lines of 16 | 4 floats

So the loop along the row is made to start 4 floats early and to end 12 late, and a bound leaves those out. Tiles of 16
then fall on lines. The first and the last are ragged, and get plain stores.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from restride._base.arithmetic import round_up
from restride._codegen.lower.cpu.arrangement import Arrangement, Choice
from restride._codegen.lower.cpu.grid import Grid, Shape
from restride._codegen.lower.tiling import Extents, by_stride
from restride._describe.nest import DST, SRC, Bound, Loop, Nest

_FEWEST_LINES_BETWEEN_ENDS = 6
"""A line with plain stores must first be read, which shorter rows do not repay."""
_MOST_PLAIN_TILES = 1 / 16
_COUNTER = "along_row"


class Lines(NamedTuple):
    extents: Extents
    """Of the tile that makes one line."""
    level: int
    """The loop along a row."""
    lead: int | None
    """If rows start or end within lines, by so many steps the first line starts before its row."""

    def aligned(self, nest: Nest) -> Nest:
        if self.lead is None:
            return nest
        loops, (extent, steps) = list(nest.loops), nest.loops[self.level]
        steps += {_COUNTER: 1}
        loops[self.level] = Loop(round_up(self.lead + extent, self.extents[self.level]), steps)
        return replace(nest, loops=tuple(loops), exists=(Bound(_COUNTER, extent),)).shifted(
            steps * -self.lead
        )


def find_lines(nest: Nest, size: int, line_bytes: int, into_line: int | None) -> Lines | None:
    """None unless the nest is a transpose, and all its rows lie alike among the lines."""
    if into_line is None or nest.valid or nest.exists or nest.lookups:
        return None
    extents, length, row = [1] * len(nest.loops), size, 0
    for level in by_stride(nest.loops, DST):
        extent, steps = nest.loops[level]
        if length < line_bytes and steps[DST] == length:
            extents[level], row = min(extent, line_bytes // length), level
            length *= extents[level]
            if line_bytes % length:
                return None
        elif steps[DST] % line_bytes:
            return None
    # Vectors that overlap at the end of the source's fastest loop would stream many lines twice.
    (lanes, steps), per_line = nest.loops[by_stride(nest.loops, SRC)[0]], math.prod(extents)
    if length != line_bytes or steps[DST] < line_bytes or (lanes % per_line and lanes < 2 * per_line):
        return None

    extent, steps = nest.loops[row]
    lead, within_step = divmod((into_line + nest.origin[DST]) % line_bytes, steps[DST])
    has_ends = bool(lead or extent % extents[row])
    if within_step or (has_ends and extent < _FEWEST_LINES_BETWEEN_ENDS * extents[row]):
        return None
    return Lines(tuple(extents), row, lead if has_ends else None)


def shapes_in_lines(
    grid: Grid, choice: Choice, tiles: Mapping[Shape, Arrangement], size: int, line_bytes: int, into_line: int
) -> list[Shape]:
    """Those whose dense records happen to fill whole lines at every step, and each line once.

    The others would get plain stores, so there are none unless those are few.
    """
    write, origin = choice.write, into_line + grid.nest.origin[DST]
    offsets = (origin, choice.lanes * write.rows * size, *(loop.steps[DST] for loop in grid.loops))
    if not write.is_dense or write.rows < write.network or math.gcd(*offsets) % line_bytes:
        return []

    def makes_lines(tile: Arrangement) -> bool:
        starts = np.add.outer(tile.rows[DST][tile.groups[:, 0]], tile.lanes[DST][tile.blocks[:, 0]])
        covers_once = tile.groups.size * tile.blocks.size == len(tile.rows) * len(tile.lanes)
        return covers_once and not (starts % line_bytes).any()

    found = [shape for shape, tile in tiles.items() if makes_lines(tile)]
    shapes = list(grid.shapes())
    is_nearly_all = set(found) == set(shapes) or (
        shapes[0] in found and grid.share_at_edges <= _MOST_PLAIN_TILES
    )
    return found if is_nearly_all else []
