"""When exported code streams its result past the cache.

That saves reading each line before it is written, but only if a tile stores whole lines. So the tiles are moved along
by a *phase*. For floats that start 16 bytes into a line of 64, the phase is 12: tiles start at 12, 28, 44 and so on,
and one more at 0 has plain stores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride._base.symbols import is_known_below, smaller
from restride._codegen.lower.cpu.open_schedule import constant_step
from restride._describe.nest import DST, Loop, Nest
from restride._describe.rule import Rule
from restride._describe.work import Work

_LEAST_BYTES = 1 << 20
"""A result that is known to be smaller gets no code for streaming."""
_PHASED_ROW_BYTES = 4096
"""With a phase, a row's ends mix both kinds of stores in one line, which is so slow that only long rows repay it."""


class Destination(NamedTuple):
    """What only the exported code knows, as symbols."""

    misalignment: int
    """How far into a line it starts."""
    stream_from_bytes: int


def stores_lines(tile: Sequence[Loop], nest: Nest, rule: Rule, line_bytes: int) -> bool:
    """Whether a tile's lanes hold dense records that add up to whole lines."""
    (lanes, along), *rows = tile
    if nest.exists or not (record := constant_step(along[DST])) or record.bit_count() > 1:
        return False
    inside = (extent for extent, steps in rows if is_known_below(steps[DST], record))
    return math.prod(inside) * rule.dst.size == record and lanes * record % line_bytes == 0


def when_to_stream(
    work: Work,
    nest: Nest,
    walked: Sequence[Loop],
    tile: Sequence[Loop],
    destination: Destination,
    line_bytes: int,
) -> tuple[int, int]:
    """1 for a call that streams, else 0; and the phase. Both are arithmetic, which needs no guards."""
    extent, (lanes, along) = walked[0].extent, tile[0]
    record, nbytes = int(along[DST]), work.target.in_bytes.span.stop
    if is_known_below(nbytes, _LEAST_BYTES):
        return 0, 0
    lead = -(destination.misalignment + nest.origin[DST]) % line_bytes
    others = (steps[DST] for _, steps in (*walked[1:], *tile[2:]) if not is_known_below(steps[DST], record))
    is_short = 1 // (1 + extent * record // _PHASED_ROW_BYTES)
    faults = lead % record + lead * is_short + sum(step % line_bytes for step in others)
    is_worthwhile = smaller(nbytes // destination.stream_from_bytes, extent // (2 * lanes))
    streams = smaller(is_worthwhile, 1 // (1 + faults))
    return streams, streams * (lead // record)
