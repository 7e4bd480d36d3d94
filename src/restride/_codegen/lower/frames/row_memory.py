"""When a picture is enlarged, several rows of the result blend the same two rows. A CPU's thread remembers those."""

from __future__ import annotations

from collections.abc import Callable

from restride._codegen.ir import F32, I64, Builder, Expr, Memory, const, parameter
from restride._codegen.lower.cpu.scratch import ROW_MEMORY_BYTES, SCRATCH_BYTES
from restride._codegen.lower.frames.reader import Pixel

_SLOTS, _SLOT_BYTES = 512, 256
"""A slot holds a vector of each channel. An even and an odd row have one for each vector of their columns."""
_TAGS = _SLOTS * _SLOT_BYTES
_SIDE_BITS = 18


class RowMemory:
    def __init__(self, code: Builder, lanes: int, channels: int) -> None:
        """It starts empty."""
        self._code, self._row_type, self._channels = code, F32.times(lanes), channels
        self._memory = Memory.at(parameter("scratch") + (SCRATCH_BYTES - ROW_MEMORY_BYTES))
        with code.loop(0, const(_SLOTS, I64), 8) as slot:
            code.store(self._memory, slot * I64.size + _TAGS, const(-1, I64.times(8)))

    def recall(self, picture: Expr, row: Expr, x: Expr, make: Callable[[], Pixel]) -> Pixel:
        """A row of the frame, resized, from column `x` of the result. That may be less than a vector before 0."""
        code, row_type = self._code, self._row_type
        column, row = (x + row_type.lanes).to(I64), row.to(I64)
        slot = code.let((column >> row_type.lanes.bit_length() - 1 << 1 | row & 1) & _SLOTS - 1)
        tag, tag_at = (picture.to(I64) << _SIDE_BITS | column) << _SIDE_BITS | row, slot * I64.size + _TAGS
        places = [slot * _SLOT_BYTES + channel * row_type.size for channel in range(self._channels)]
        with code.when(self._memory.load(tag_at, I64).differs(tag)):
            for place, values in zip(places, make(), strict=True):
                code.store(self._memory, place, values.spread(row_type.lanes))
            code.store(self._memory, tag_at, tag)
        return [code.let(self._memory.load(place, row_type)) for place in places]
