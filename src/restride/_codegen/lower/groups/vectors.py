"""Quantising many groups with a CPU's vectors."""

from __future__ import annotations

from collections.abc import Sequence

from restride._base.dtypes import Packing
from restride._codegen.ir import (
    F32,
    I32,
    I64,
    U8,
    U16,
    U32,
    Expr,
    Memory,
    Op,
    address_of,
    any_lane,
    const,
    maximum,
    minimum,
    select,
    shuffle,
    vector,
)
from restride._codegen.lower.bits import pack_lanes
from restride._codegen.lower.casts import decode
from restride._codegen.lower.groups.scalars import ScalarGroups
from restride._codegen.lower.groups.scales import Scale, largest_of_each, reduce_in_pairs
from restride._codegen.lower.quantise import JUST_BELOW_HALF, saturated
from restride._format.groups import DIVIDE, TIES_AWAY, TIES_UP

_AT_ONCE = 32
"""How many weights are quantised in one step."""


class VectorGroups(ScalarGroups):
    def patches(self, first: Expr, end: Expr, to_scratch: Expr) -> None:
        """On a CPU, all patches from one offset to another. Codes that are apart get a byte each."""
        code, key, codes = self._code, self._key, self._key.codes
        assert codes
        lanes, shift, nbytes = (
            self._vector_bytes // 4,
            key.patch_bytes.bit_length() - 1,
            codes.group * key.dtype.size,
        )
        last = code.let(end - 1 >> shift)
        with code.loop(first >> shift, last + 1, lanes) as batch:
            numbers = [code.let(minimum(batch + lane, last)) for lane in range(lanes)]
            scale = self._scales_of([number * nbytes for number in numbers])
            self._store_scales(vector([number.to(I32) for number in numbers]), scale)
            of_batch = [code.let(each) for each in (scale.stored, *self._vector_terms(scale))]
            with code.loop(batch, minimum(batch + lanes, last + 1)) as number:
                stored, *terms = (each.lane(number - batch) for each in of_batch)
                target = Memory.at(code.let(to_scratch + (number << shift)))
                self._quantise_group(code.let(number * nbytes), terms, target)
                if codes.follow_scale:
                    code.store(target, 0, stored)

    def _scales_of(self, starts: Sequence[Expr]) -> Scale:
        """Of as many groups as a vector has floats."""
        code, key = self._code, self._key
        assert key.codes
        loaded = self._unsigned.times(self._vector_bytes // key.dtype.size)
        offsets = range(0, key.codes.group * key.dtype.size, loaded.size)
        groups = ([self._weights.load(start + at, loaded) for at in offsets] for start in starts)
        kinds = self._signed, self._unsigned
        maxima = [
            [code.let(reduce_in_pairs(maximum, [each.view(kind) for each in group])) for kind in kinds]
            for group in groups
        ]
        above, below = self._reaches(*map(largest_of_each, zip(*maxima, strict=True)))
        # LLVM takes a variable of booleans apart lane by lane.
        is_negative = code.variable((below > above).to(self._unsigned))
        if self._has_signed_scale:
            with code.when(any_lane(below.equals(above))):
                length, stride = const(key.codes.group, I64), const(key.dtype.size, I64)
                signs = [
                    self._is_peak_negative(start, length, stride, above.lane(lane), below.lane(lane))
                    for lane, start in enumerate(starts)
                ]
                code.set(is_negative, vector([sign.to(self._unsigned) for sign in signs]))
        return self._fit(above, below, code.get(is_negative).differs(0))

    def _vector_terms(self, scale: Scale) -> list[Expr]:
        """GGUF's are a factor and an addend. Both are 0 where the inverse is NaN, which spares each weight a test."""
        fit, inverse = self._key.fit, scale.factor
        if fit.quantiser == DIVIDE:
            return self._terms(scale)
        half = const(fit.zero_point + 0.5 if fit.quantiser == TIES_UP else JUST_BELOW_HALF, F32)
        return [select(inverse.differs(inverse), 0.0, term) for term in (inverse, half)]

    def _codes_of(self, weights: Expr, terms: Sequence[Expr]) -> Expr:
        key = self._key
        assert key.codes
        if key.fit.quantiser == DIVIDE:
            return self._code_of(weights, *terms).to(U8)
        values, (inverse, half) = decode(weights, key.dtype, self._native), terms
        if key.fit.quantiser == TIES_AWAY:
            # This scale is never negative, so a product has the sign of its weight.
            half = (values.view(U32) & 1 << 31 | half.view(U32)).view(F32)
        return saturated((values * inverse + half).to(I32), key.codes.dtype, self._vector_bytes).view(U8)

    def _quantise_group(self, start: Expr, terms: Sequence[Expr], target: Memory) -> None:
        code, key, codes = self._code, self._key, self._key.codes
        assert codes
        source = Memory.at(address_of(self._weights) + start)
        for line in range(0, codes.group * key.dtype.size, 64):
            code.effect(Op.PREFETCH, address_of(self._weights) + start + code.value("ahead", I64) + line)
        for first in range(0, codes.group, _AT_ONCE):
            made = self._codes_of(source.load(first * key.dtype.size, self._unsigned.times(_AT_ONCE)), terms)
            per_byte = 1 if codes.are_apart else codes.dtype.per_byte
            if per_byte > 1 and codes.pair_distance > 1:
                low, high = (shuffle(made, made, range(at, at + _AT_ONCE // 2)) for at in (0, _AT_ONCE // 2))
                made = (low.view(U16) | high.view(U16) << 4).view(U8)
            else:
                made = pack_lanes(made, Packing(per_byte))
            code.store(target, codes.follow_scale * key.scale_dtype.size + first // per_byte, made)
