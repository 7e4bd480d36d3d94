"""The tile kernel's step for narrow elements whose words run across several loops, such as bytes into 7 x 7 planes.

Gathering such a word takes a table, and its reads meet in the banks of shared memory. So the tile is first copied into
the destination's order. Each thread reads a word of one source row, and puts its elements down one by one:

    staged      row 0: a0 b0 c0 ...        thread 0 writes a0, b0, c0 ...
                row 1: a1 b1 c1 ...        thread 1 writes a1, b1, c1 ...
    regrouped   a0 a1 ... a48 b0 b1 ... b48 c0 c1 ...

Neighbouring threads write neighbouring bytes, which never conflict. Storing the copy then takes one read for a word.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._codegen.ir import I32, Builder, const, uint
from restride._codegen.lower.bits import split_bits, word_type
from restride._codegen.lower.gpu.shared import STAGE, UNSWIZZLED, Stage
from restride._codegen.lower.indexing import Arguments, Position, Unravel, rank_class
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._describe.nest import Loop

REGROUPED = "regrouped"
"""The track of offsets in the copy."""
_ALONG = "along"
_TRACKS = (STAGE, REGROUPED, _ALONG)


class RegroupKey(NamedTuple):
    slots: Unravel
    is_aligned: bool

    def write(self, code: Builder, stage: Stage, size: int, start: Position) -> None:
        """`start` says where the tile's first element is, as staged and in the copy."""
        count, step = WORD_BYTES // size, code.field("regroup_step", I32)
        with code.loop(stage.thread, code.field("regroup_slots", I32), stage.threads) as slot:
            position = self.slots.advance(code, {**start, _ALONG: const(0, I32)}, slot)
            if self.is_aligned:
                elements = split_bits(
                    stage.load(stage.swizzled(position[STAGE]), word_type(WORD_BYTES)), 8 * size
                )
            else:
                elements = stage.load_sliding(position[STAGE], uint(8 * size), count, lambda byte: byte, 4)
            elements = [*map(code.let, elements)]
            first, left = code.let(position[REGROUPED]), code.field("regroup_length", I32) - position[_ALONG]
            with code.when(left >= count):
                for index, element in enumerate(elements):
                    stage.store(first + step * index, element)
            with code.otherwise():
                for index, element in enumerate(elements[:-1]):
                    with code.when(left > index):
                        stage.store(first + step * index, element)


class Regrouping(NamedTuple):
    loops: Sequence[Loop]
    """In the destination's order, but for the source's fastest, which comes last."""
    start: int
    """Of the copy, in the stage."""
    is_aligned: bool
    """Every row is staged from the start of a word."""

    @property
    def key(self) -> RegroupKey:
        return RegroupKey(Unravel("regroup", rank_class(len(self.loops), 2), is_small=True), self.is_aligned)

    @property
    def arguments(self) -> Arguments:
        *others, (extent, steps) = self.loops
        count = WORD_BYTES // steps[STAGE]
        walked = [*others, Loop(ceil_div(extent, count), (steps + {_ALONG: 1}) * count)]
        # A warp reads down a column, so the swizzle takes the lowest bits in which its rows differ.
        pitch = abs(others[0].steps[STAGE])
        return self.key.slots.arguments(walked, _TRACKS) | {
            "regroup_slots": math.prod(loop.extent for loop in walked),
            "regroup_length": extent,
            "regroup_step": steps[REGROUPED],
            "regrouped_at": self.start,
            "swizzle": max((pitch & -pitch).bit_length() - 5, 3) if self.is_aligned else UNSWIZZLED,
        }
