"""Quantising as the source of a CPU's tiles, which transpose the codes while they are in the cache.

All weights are one long row here. A patch is the codes of a group, and the group's other fields are stored on the way.
"""

from __future__ import annotations

from restride._base.dtypes import Packing
from restride._codegen.ir import I32, I64, U8, Builder, Expr, Memory, Type
from restride._codegen.lower.bits import pack_lanes
from restride._codegen.lower.records.encoding import Encode, EncodeBatches
from restride._codegen.lower.records.slots import Row
from restride._codegen.lower.records.sweep import Machine
from restride._codegen.target import Native
from restride._describe.rule import Grouping

AHEAD = "ahead"
"""The value that says how many bytes ahead to prefetch."""
_PORTABLE_VECTOR_BYTES = 16


class GroupLoader:
    def __init__(self, code: Builder, key: Grouping, native: Native, vector_bytes: int) -> None:
        assert isinstance(key.encode, Encode)
        self._code, self._encode, self._group = code, key.encode, key.group
        self._batches, self._shift = EncodeBatches(key.encode, False), key.patch_bytes.bit_length() - 1
        self._row = Row.only(code, Machine(native, vector_bytes or _PORTABLE_VECTOR_BYTES, 0))

    def patches(self, first: Expr, end: Expr, to_scratch: Expr) -> None:
        """All from one offset to another."""
        code = self._code
        self._row.divert(self._encode.dst.codes[0].memory, Memory.at(to_scratch))
        first, last = (code.let((each >> self._shift).to(I32)) for each in (first, end - 1))
        self._batches.write_groups(self._row, self._group, first, last + 1, code.value(AHEAD, I64))

    def element(self, offset: Expr, type_: Type, packing: Packing) -> Expr:
        """For the gather. It is slow, since it fits a whole group for each element."""
        row, encode, bits = self._row, self._encode, self._encode.dst.codes[0].dtype.bits
        column = (offset * (8 // bits)).to(I32)
        start = column & -self._group
        stored, terms = encode.fit(self._code, self._batches.measured(row, [start], self._group))
        row.store_shared(encode.dst.shared, start, self._group, stored)
        [weights] = row.load_each(encode.src, column, type_.bits // bits)
        return pack_lanes(encode.codes_of(row, weights, terms).to(U8), Packing(8 // bits)).view(type_)
