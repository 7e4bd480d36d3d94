"""Elements that stay neighbours, and whose bits stay as they are, can move as one wider element."""

from __future__ import annotations

from dataclasses import replace

from restride._base.dtypes import UNPACKED, unsigned
from restride._base.symbols import is_open, known_divisor
from restride._describe.nest import DST, SRC, Bound, Loop, Nest, Tracks, merge_loops
from restride._describe.rule import FILL, Rule

_WIDEST_BYTES = 8
_SHORT_RUN_BYTES = 32
"""Longer runs move as vectors anyway, and their kernel then serves every length."""


def widened(nest: Nest, rule: Rule, longest_run: int = _SHORT_RUN_BYTES) -> tuple[Nest, Rule]:
    size, per_byte = rule.src.size, rule.src_packing.per_byte
    is_plain = rule.keeps_values and not (
        rule.swap_src or rule.swap_dst or rule.tracks or nest.lookups or rule.loader or rule.drawing
    )
    if not (is_plain and nest.loops and rule.src_packing == rule.dst_packing):
        return nest, rule
    (extent, steps), *outer = nest.loops
    # A bound may count along the run, if it never ends within a wider element.
    bounds = [bound for bound in (*nest.valid, *nest.exists) if bound.track in steps and not nest.is_open]
    along = Tracks({SRC: size, DST: size} | {bound.track: 1 for bound in bounds})
    if steps != along or (rule.src.bits < 8 and (per_byte == 1 or rule.has(FILL))):
        return nest, rule
    widest = _WIDEST_BYTES if not is_open(extent) and extent * size <= longest_run * per_byte else size
    moves = (nest.origin, *(loop.steps for loop in outer))
    offsets = (each[track] * (size // step) for each in moves for track, step in along.items())
    width = known_divisor(
        widest * per_byte, extent * size, *offsets, *(bound.limit * size for bound in bounds)
    )
    if width <= size or width < per_byte:
        return nest, rule

    units = {SRC: per_byte, DST: per_byte} | {bound.track: width // size for bound in bounds}

    def recounted(tracks: Tracks) -> Tracks:
        return Tracks({track: value // units.get(track, 1) for track, value in tracks.items()})

    loops = (Loop(extent * size // width, steps * (width // size)), *outer)
    valid, exists = (
        tuple(Bound(track, limit // units.get(track, 1)) for track, limit in each)
        for each in (nest.valid, nest.exists)
    )
    word = unsigned(8 * width // per_byte)
    return (
        Nest(
            merge_loops(Loop(count, recounted(by)) for count, by in loops),
            recounted(nest.origin),
            valid,
            exists,
        ),
        replace(rule, src=word, dst=word, src_packing=UNPACKED, dst_packing=UNPACKED),
    )
