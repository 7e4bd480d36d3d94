"""How a tile lies in a thread's scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from restride._base.arithmetic import ceil_div
from restride._codegen.lower.cpu.table_rows import OUT, RAW
from restride._codegen.lower.tiling import Extents, by_stride
from restride._describe.nest import DST, SRC, Loop, Nest, Tracks

TILE_BYTES = 7 << 18
SCRATCH_BYTES = TILE_BYTES + (512 << 10)
"""Each thread's: for a tile, and then for a frame's strips, which outlast it. Only what is used gets real memory."""


def with_output_in_scratch(nest: Nest, extents: Extents, size: int, per_byte: int, line: int) -> Nest:
    """Add the track OUT. A line before each run takes what the previous tile left over."""
    strides = _runs_side_by_side(nest.loops, extents, DST, size, line, room=line * per_byte, keeps_order=True)
    loops = (
        Loop(loop.extent, loop.steps + {OUT: stride})
        for loop, stride in zip(nest.loops, strides, strict=True)
    )
    return replace(nest, loops=tuple(loops))


def with_source_in_scratch(nest: Nest, extents: Extents, size: int, unit: int, line: int) -> Nest:
    """Make SRC the offsets in a copy of the tile, and RAW the source's own. A run is copied in whole units."""
    strides = _runs_side_by_side(nest.loops, extents, SRC, size, line, room=2 * unit, keeps_order=False)
    loops = (
        Loop(loop.extent, Tracks({**loop.steps, RAW: loop.steps[SRC], SRC: stride}))
        for loop, stride in zip(nest.loops, strides, strict=True)
    )
    return replace(nest, loops=tuple(loops))


def _runs_side_by_side(
    loops: Sequence[Loop], extents: Extents, track: str, size: int, line: int, *, room: int, keeps_order: bool
) -> list[int]:
    """Strides that lay a tile out as on a track, but with its runs only `room` apart.

    Long runs are an odd number of lines apart, so that they spread over all sets of the cache.
    """
    strides, span, in_run = [loop.steps[track] for loop in loops], size, True
    for level in by_stride(loops, track):
        stride = strides[level]
        if extents[level] == 1 or not stride:
            continue
        continues = 0 < stride <= span if keeps_order else abs(stride) <= span + room
        if in_run and not continues:
            in_run = False
            if span >= line or not keeps_order:
                span = (ceil_div(span + room, line) | 1) * line
            else:
                span += size * room // line
        strides[level] = stride if in_run else span
        span += (extents[level] - 1) * abs(strides[level])
    return strides
