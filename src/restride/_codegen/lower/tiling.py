"""Cutting a nest into tiles whose rows are long in the source and in the destination alike.

Memory is fast only in long runs. A tile therefore takes the source's fastest loops and the destination's
fastest loops, doubling whichever run is shorter until the tile is as large as the device would like.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from restride._base.symbols import magnitude
from restride._describe.nest import DST, SRC, Loop, Nest
from restride._describe.rule import Rule

Extents = tuple[int, ...]
"""How much of each of a nest's loops one tile covers."""


def grow_tile(
    nest: Nest, rule: Rule, fits: Callable[[Extents], bool], *, dst_weight: float = 1, start: Extents = ()
) -> Extents:
    """The largest tile that `fits`, with destination runs about `dst_weight` times as long as the source's."""
    loops = nest.loops
    extents = start or (1,) * len(loops)
    src_bytes, dst_bytes = rule.element_bytes
    sides = {DST: dst_bytes / dst_weight, SRC: src_bytes}
    while sides:
        growing = {track: _loop_to_grow(loops, extents, track) for track in sides}
        track = min(sides, key=lambda track: sides[track] * growing[track][1])
        level = growing[track][0]
        larger = None if level is None else _doubled(loops, extents, level)
        if larger and fits(larger):
            extents = larger
        else:
            del sides[track]
    return extents


def by_stride(loops: Sequence[Loop], track: str) -> list[int]:
    """The levels of the loops, fastest on a track first. Loops that do not move it come last."""
    steps = [loop.steps for loop in loops]
    return sorted(
        range(len(loops)), key=lambda level: (track not in steps[level], magnitude(steps[level][track]))
    )


def tile_loops(nest: Nest, extents: Extents) -> tuple[Loop, ...]:
    return tuple(Loop(extent, loop.steps) for loop, extent in zip(nest.loops, extents, strict=True))


def run_elements(loops: Sequence[Loop], extents: Extents, track: str) -> int:
    return _loop_to_grow(loops, extents, track)[1]


def _loop_to_grow(loops: Sequence[Loop], extents: Extents, track: str) -> tuple[int | None, int]:
    """The fastest loop that the tile does not cover, and the elements in the run that it would lengthen."""
    elements = 1
    for level in by_stride(loops, track):
        elements *= extents[level]
        if extents[level] < loops[level].extent:
            return level, elements
    return None, elements


def _doubled(loops: Sequence[Loop], extents: Extents, level: int) -> Extents:
    doubled = min(2 * extents[level], loops[level].extent)
    return (*extents[:level], doubled, *extents[level + 1 :])
