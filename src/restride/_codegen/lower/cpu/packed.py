"""Tiles over arrays whose elements share bytes.

The tile is written as if each element had a byte, which is how the nest counts. If all its loads and stores take whole
bytes, they can then unpack and pack as they go.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from restride._base.dtypes import Packing
from restride._base.symbols import is_known, known_divisor
from restride._codegen.ir import U8, Expr, Memory, Store, Type, uint
from restride._codegen.lower.bits import elements_of, join_bits, pack_lanes, split_bits, unpack_lanes, word_of
from restride._describe.nest import DST, SRC, Loop, Nest
from restride._describe.rule import Rule


def packings_of(rule: Rule) -> dict[str, Packing]:
    """Of the sides whose elements share bytes."""
    sides = {SRC: rule.src_packing, DST: rule.dst_packing}
    return {track: packing for track, packing in sides.items() if packing.per_byte > 1}


def takes_whole_bytes(nest: Nest, rule: Rule, walked: Sequence[Loop], tile: Sequence[Loop]) -> bool:
    """The tile's first two loops are parts of those that are walked."""
    for track, packing in packings_of(rule).items():
        starts = [nest.origin[track], *(steps[track] for _, steps in walked[2:])]
        starts += [extent * steps[track] for extent, steps in walked[:2]]
        starts += [extent if is_known(steps[track], 1) else steps[track] for extent, steps in tile]
        has_run = any(is_known(steps[track], 1) for _, steps in tile)
        if nest.valid or nest.exists or not has_run or known_divisor(*starts) % packing.per_byte:
            return False
    return True


class PackedView(NamedTuple):
    """For `ir.specialised`."""

    packing: Packing

    def offset(self, offset: Expr) -> Expr:
        return offset >> self.packing.shift

    def load(self, memory: Memory, offset: Expr, type_: Type) -> Expr:
        size = type_.size // self.packing.per_byte
        if type_.lanes == 1:
            return join_bits(elements_of(memory.load(self.offset(offset), uint(8 * size)), U8, self.packing))
        return unpack_lanes(memory.load(self.offset(offset), U8.times(size)), self.packing).view(type_)

    def store(self, memory: Memory, offset: Expr, value: Expr) -> Store:
        if value.type.lanes == 1:
            packed = word_of(split_bits(value, 8), self.packing)
        else:
            packed = pack_lanes(value.view(U8), self.packing)
        return Store(memory, self.offset(offset), packed, streaming=False)
