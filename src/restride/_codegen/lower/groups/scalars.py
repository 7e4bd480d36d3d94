"""Quantising one group in one thread's registers, as a GPU does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial

from restride._base.dtypes import Packing
from restride._codegen.ir import BOOL, I32, I64, U32, Expr, Type, const, maximum, select, vector
from restride._codegen.lower.bits import split_bits, word_type
from restride._codegen.lower.groups.scales import ScaleFinder, reduce_in_pairs
from restride._codegen.lower.surfaces import WORD_BYTES

_ALWAYS = const(1, BOOL)

Store = Callable[[Expr, Expr], None]


class ScalarGroups(ScaleFinder):
    def element(self, offset: Expr, type_: Type, packing: Packing) -> Expr:
        """For the gather. With codes it is slow, since it makes a whole patch for each element."""
        key = self._key
        if key.codes is None:
            return self._scale_of_any_group(offset >> key.patch_bytes.bit_length() - 1)
        within, found = offset.to(I32) & key.patch_bytes - 1, self._code.variable(const(0, U32))
        byte = within >> packing.shift

        def keep(start: Expr, piece: Expr) -> None:
            for lane in range(piece.type.lanes):
                is_wanted = (byte & -4).equals(start + 4 * lane)
                self._code.set(found, select(is_wanted, piece.lane(lane), self._code.get(found)))

        self.patch(offset, keep, stores_scale=within.equals(0))
        bits = type_.bits // packing.per_byte
        shift = ((within << 3 >> packing.shift) & 31).view(U32)
        return (self._code.get(found) >> shift & (1 << bits) - 1).to(type_)

    def patch(self, offset: Expr, store: Store, stores_scale: Expr = _ALWAYS) -> None:
        """One group, by one thread. `store` is given each word with its offset in the patch."""
        code, key, codes = self._code, self._key, self._key.codes
        assert codes
        number, nbytes = (
            code.let((offset >> key.patch_bytes.bit_length() - 1).to(I32)),
            codes.group * key.dtype.size,
        )
        start = code.let(number.to(I64) * nbytes)
        words = [
            code.let(self._weights.load(start + at, word_type(WORD_BYTES)))
            for at in range(0, nbytes, WORD_BYTES)
        ]
        lanes = [word.lane(lane) for word in words for lane in range(word.type.lanes)]
        weights = [weight for lane in lanes for weight in split_bits(lane, key.dtype.bits)]

        # The bits below a weight in its lane do not change which is the largest.
        tops = [lane << shift for lane in lanes for shift in range(0, 32, key.dtype.bits)]
        above, below = (
            (reduce_in_pairs(maximum, [top.view(kind) for top in tops]).view(U32) >> 32 - key.dtype.bits).to(
                self._unsigned
            )
            for kind in (I32, U32)
        )
        above, below = self._reaches(above, below)
        is_negative = code.variable(below > above)
        if self._has_signed_scale:
            with code.when(below.equals(above)):
                code.set(
                    is_negative,
                    functools.reduce(partial(self._earlier_peak, above), weights[::-1], const(0, BOOL)),
                )
        scale = self._fit(above, below, code.get(is_negative))
        with code.when(stores_scale):
            self._store_scales(number, scale)

        terms = list(map(code.let, self._terms(scale)))
        order = [
            first + index + pair * codes.pair_distance
            for first in range(0, codes.group, 2 * codes.pair_distance)
            for index in range(codes.pair_distance)
            for pair in (0, 1)
        ]
        fields = [(scale.stored.to(U32), 16)] * codes.follow_scale
        packed = _packed(fields + [(self._code_of(weights[at], *terms), codes.dtype.bits) for at in order])
        packed += [const(0, U32)] * (-len(packed) % 4)
        for first in range(0, len(packed), 4):
            store(const(4 * first, I32), vector(packed[first : first + 4]))


def _packed(fields: Sequence[tuple[Expr, int]]) -> list[Expr]:
    """Values of so many bits each, in lanes of 32. A GPU multiplies and adds in one instruction."""
    lanes, position = [], 0
    for value, bits in fields:
        if position % 32 == 0:
            lanes.append(const(0, U32))
        lanes[-1], position = lanes[-1] + value * (1 << position % 32), position + bits
    return lanes
