"""Elements that stay neighbours, and whose bits stay as they are, can move as one wider element."""

from __future__ import annotations

from dataclasses import replace

from restride._base.dtypes import UNPACKED, unsigned
from restride._base.symbols import is_open, known_divisor
from restride._describe.nest import DST, SRC, Loop, Nest, Tracks, merge_loops
from restride._describe.rule import FILL, Rule

_WIDEST_BYTES = 8
_SHORT_RUN_BYTES = 32
"""Longer runs move as vectors anyway, and their kernel then serves every length."""


def widened(nest: Nest, rule: Rule) -> tuple[Nest, Rule]:
    size, per_byte = rule.src.size, rule.src_packing.per_byte
    is_plain = rule.keeps_values and not (
        rule.swap_src or rule.swap_dst or rule.tracks or nest.lookups or rule.loader or rule.drawing
    )
    if not (is_plain and nest.loops and rule.src_packing == rule.dst_packing):
        return nest, rule
    (extent, steps), *outer = nest.loops
    if steps != Tracks({SRC: size, DST: size}) or (rule.src.bits < 8 and (per_byte == 1 or rule.has(FILL))):
        return nest, rule
    widest = _WIDEST_BYTES if not is_open(extent) and extent * size <= _SHORT_RUN_BYTES * per_byte else size
    offsets = (each[track] for each in (nest.origin, *(loop.steps for loop in outer)) for track in (SRC, DST))
    width = known_divisor(widest * per_byte, extent * size, *offsets)
    if width <= size or width < per_byte:
        return nest, rule

    def in_bytes(tracks: Tracks) -> Tracks:
        return Tracks({**tracks, SRC: tracks[SRC] // per_byte, DST: tracks[DST] // per_byte})

    loops = (Loop(extent * size // width, steps * (width // size)), *outer)
    word = unsigned(8 * width // per_byte)
    return (
        replace(
            nest,
            loops=merge_loops(Loop(count, in_bytes(by)) for count, by in loops),
            origin=in_bytes(nest.origin),
        ),
        replace(rule, src=word, dst=word, src_packing=UNPACKED, dst_packing=UNPACKED),
    )
