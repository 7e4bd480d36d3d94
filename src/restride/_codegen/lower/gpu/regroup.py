"""The tile kernel's step for narrow elements whose words run across several loops, such as bytes into 7 x 7 planes.

Gathering such a word takes a table, and its reads meet in the banks of shared memory. So the tile is first copied into
the destination's order. Each thread reads a word of one source row, and puts its elements down one by one:

    staged      row 0: a0 b0 c0 ...        thread 0 writes a0, b0, c0 ...
                row 1: a1 b1 c1 ...        thread 1 writes a1, b1, c1 ...
    regrouped   a0 a1 ... a48 b0 b1 ... b48 c0 c1 ...

Neighbouring threads write neighbouring bytes, which never conflict.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from restride._base.arithmetic import ceil_div
from restride._codegen.ir import I32, Builder, Expr, const, uint
from restride._codegen.lower.gpu.shared import STAGE, Stage
from restride._codegen.lower.indexing import Arguments, Unravel
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._describe.nest import Loop, Tracks

REGROUPED = "regrouped"
"""The track of offsets in the copy."""
_ALONG = "along"
_TRACKS = (STAGE, REGROUPED, _ALONG)


def regroup(code: Builder, stage: Stage, slots: Unravel, size: int, staged_at: Expr) -> None:
    count, step = WORD_BYTES // size, code.field("regroup_step", I32)
    start = {STAGE: staged_at, REGROUPED: code.field("regrouped_at", I32), _ALONG: const(0, I32)}
    with code.loop(stage.thread, code.field("regroup_slots", I32), stage.threads) as slot:
        position = slots.advance(code, start, slot)
        along = position[_ALONG]
        elements = stage.load_sliding(position[STAGE] + along * size, uint(8 * size), count, stage.swizzled)
        first, left = code.let(position[REGROUPED] + along * step), code.field("regroup_length", I32) - along
        with code.when(left >= count):
            for index, element in enumerate(elements):
                stage.store(first + step * index, element)
        with code.otherwise():
            for index, element in enumerate(elements[:-1]):
                with code.when(left > index):
                    stage.store(first + step * index, element)


def regroup_arguments(slots: Unravel, loops: Sequence[Loop], size: int, regrouped_at: int) -> Arguments:
    """`loops` are in the destination's order, but for the source's fastest, which comes last."""
    (*others, (extent, steps)), count = loops, WORD_BYTES // size
    walked = [*others, Loop(ceil_div(extent, count), Tracks({_ALONG: count}))]
    # A warp reads down a column, so the swizzle takes the lowest bits in which its rows differ.
    pitch = abs(others[0].steps[STAGE])
    return slots.arguments(walked, _TRACKS) | {
        "regroup_slots": math.prod(loop.extent for loop in walked),
        "regroup_length": extent,
        "regroup_step": steps[REGROUPED],
        "regrouped_at": regrouped_at,
        "swizzle": max((pitch & -pitch).bit_length() - 5, 3),
    }
