"""Finding the whole lines in a transpose's destination, which merge can stream without scratch memory.

NumPy's large arrays start 16 bytes into a line of 64. A row of 256 floats in one of them is

    12 floats | 15 whole lines of 16 | 4 floats

So the loop along the row is made to start 4 floats early and to end 12 late, and a bound leaves those out. Tiles of 16
then fall on lines. The first and the last are ragged, and get plain stores.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from restride._base.arithmetic import round_up
from restride._codegen.lower.tiling import Extents, by_stride
from restride._describe.nest import DST, SRC, Bound, Loop, Nest

_FEWEST_LINES_BETWEEN_ENDS = 6
"""A line with plain stores must first be read, which shorter rows do not repay."""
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
