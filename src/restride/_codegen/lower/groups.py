"""The loader that finds the scale of a group of weights, and quantises the group while it is in registers.

Floats are compared by their bits. As signed integers, the largest is the most positive value; as unsigned
ones, the most negative. So nothing is decoded until a group is down to two values, and neither an infinity
nor a NaN can be missed, since they have the largest bits of their sign.

From those two values to the scale is a long chain of steps. A GPU thread takes it for one group, and a CPU for
a vector of groups.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from restride._base.dtypes import DTYPES, FLOAT16, FLOAT32, Packing
from restride._codegen.ir import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U8,
    U16,
    U32,
    Builder,
    Expr,
    Memory,
    Op,
    Type,
    address_of,
    any_lane,
    const,
    intrinsic,
    maximum,
    minimum,
    select,
    shuffle,
    uint,
    vector,
)
from restride._codegen.lower.bits import join_bits, pack_lanes, split_bits, word_type
from restride._codegen.lower.casts import ROUNDS_TO_WHOLE, decode, encode, swap_bytes, to_integer
from restride._codegen.lower.indexing import Divisor
from restride._codegen.lower.quantise import divide, quantise
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.target import Native
from restride._describe.job import ALARM
from restride._describe.rule import DST_SCALE, Operand, Rule
from restride._format.groups import (
    COMPANIONS,
    DIVIDE,
    FOUND_SCALES,
    MIDDLE_CODE,
    WEIGHTS,
    Fit,
    Grouping,
    Reads,
)

GROUPS_PER_ROW = Divisor("groups_per_row", is_value=True)

_AT_ONCE = 32
"""How many weights a CPU quantises in one step."""
_BITS_OF_ZERO = 0x4B400000
"""Those of the float that rounds to whole numbers. Adding n to that float adds n to its bits."""
_HUGE = 2.0**100
_NAN, _ALWAYS = const(0x7FC00000, U32).view(F32), const(1, BOOL)

Store = Callable[[Expr, Expr], None]


class _Scale(NamedTuple):
    stored: Expr
    factor: Expr
    """What the quantiser takes: the scale as it is stored, or for GGUF the inverse of the unrounded one."""
    zero_point: Expr


class GroupLoader:
    def __init__(self, code: Builder, key: Grouping, native: Native, vector_bytes: int = 0) -> None:
        """A GPU has no vectors."""
        self._code, self._key, self._native, self._vector_bytes = code, key, native, vector_bytes
        self._weights = code.memory(WEIGHTS, "input")
        self._compared = FLOAT32 if key.dtype.bits > 32 else key.dtype
        self._signed, self._unsigned = Type("int", self._compared.bits), uint(self._compared.bits)
        self._sign = 1 << self._compared.bits - 1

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
            (_tree(maximum, [top.view(kind) for top in tops]).view(U32) >> 32 - key.dtype.bits).to(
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

        quantised, per_lane = self._quantiser(scale), 32 // codes.dtype.bits
        order = [
            first + index + pair * codes.pair_distance
            for first in range(0, codes.group, 2 * codes.pair_distance)
            for index in range(codes.pair_distance)
            for pair in (0, 1)
        ]
        packed = [
            _sum_of_fields(
                [quantised(weights[at]) for at in order[first : first + per_lane]], codes.dtype.bits
            )
            for first in range(0, codes.group, per_lane)
        ]
        if codes.follow_scale:
            halves = [
                scale.stored,
                *(half for lane in packed for half in split_bits(lane, 16)),
                const(0, U16),
            ]
            packed = [join_bits(halves[first : first + 2]) for first in range(0, len(halves), 2)]
        packed += [const(0, U32)] * (-len(packed) % 4)
        for first in range(0, len(packed), 4):
            store(const(4 * first, I32), vector(packed[first : first + 4]))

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
            quantiser_terms = [code.variable(each) for each in (scale.stored.to(U32), *self._terms(scale))]
            with code.loop(batch, minimum(batch + lanes, last + 1)) as number:
                # Each turn finds its group's terms in the first lane.
                stored, *terms = (code.get(each) for each in quantiser_terms)
                for variable, value in zip(quantiser_terms, (stored, *terms), strict=True):
                    code.set(variable, shuffle(value, value, [*range(1, lanes), 0]))
                target = Memory.at(code.let(to_scratch + (number << shift)))
                self._quantise_group(code.let(number * nbytes), [each.lane(0) for each in terms], target)
                if codes.follow_scale:
                    code.store(target, 0, stored.lane(0).to(U16))

    def _scales_of(self, starts: Sequence[Expr]) -> _Scale:
        """Of as many groups as a vector has floats."""
        code, key = self._code, self._key
        assert key.codes
        loaded = self._unsigned.times(self._vector_bytes // key.dtype.size)
        offsets = range(0, key.codes.group * key.dtype.size, loaded.size)
        groups = [[self._weights.load(start + at, loaded) for at in offsets] for start in starts]
        above, below = self._reaches(
            *(
                _largest_of_each([_tree(maximum, [each.view(kind) for each in group]) for group in groups])
                for kind in (self._signed, self._unsigned)
            )
        )
        is_negative = code.variable(below > above)
        if self._has_signed_scale:
            with code.when(any_lane(below.equals(above))):
                length, stride = const(key.codes.group, I64), const(key.dtype.size, I64)
                signs = [
                    self._is_peak_negative(start, length, stride, above.lane(lane), below.lane(lane))
                    for lane, start in enumerate(starts)
                ]
                code.set(is_negative, vector(signs))
        return self._fit(above, below, code.get(is_negative))

    def _quantise_group(self, start: Expr, terms: Sequence[Expr], target: Memory) -> None:
        code, key, codes = self._code, self._key, self._key.codes
        assert codes
        source = Memory.at(address_of(self._weights) + start)
        for line in range(0, codes.group * key.dtype.size, 64):
            code.effect(Op.PREFETCH, address_of(self._weights) + start + code.value("ahead", I64) + line)
        for first in range(0, codes.group, _AT_ONCE):
            made = self._code_of(
                source.load(first * key.dtype.size, self._unsigned.times(_AT_ONCE)), *terms
            ).to(U8)
            per_byte = 1 if codes.are_apart else codes.dtype.per_byte
            if per_byte > 1 and codes.pair_distance > 1:
                low, high = (shuffle(made, made, range(at, at + _AT_ONCE // 2)) for at in (0, _AT_ONCE // 2))
                made = (low.view(U16) | high.view(U16) << 4).view(U8)
            else:
                made = pack_lanes(made, Packing(per_byte))
            code.store(target, codes.follow_scale * key.scale_dtype.size + first // per_byte, made)

    def _scale_of_any_group(self, number: Expr) -> Expr:
        """Of any length and strides. The last of a row may be short."""
        code, key = self._code, self._key
        row, index = (each.to(I64) for each in GROUPS_PER_ROW.divmod(code, number))
        group, stride = code.value("group", I64), code.value("stride", I64)
        start = code.let(row * code.value("row_stride", I64) + index * group * stride)
        length = code.let(minimum(code.value("columns", I64) - index * group, group))
        run = max(self._vector_bytes, WORD_BYTES) // self._compared.size
        in_runs = code.let(length & -run if key.reads is Reads.RUNS else const(0, I64))

        def largest(
            floors: Sequence[Expr], first: Expr, stop: Expr, step: int, read: Callable[[Expr], list[Expr]]
        ) -> list[Expr]:
            maxima = [code.variable(floor) for floor in floors]
            with code.loop(first, stop, step) as at:
                weights = read(start + at * stride)
                for so_far in maxima:
                    code.set(
                        so_far,
                        _tree(
                            maximum,
                            [code.get(so_far), *(each.view(so_far.type.times(1)) for each in weights)],
                        ),
                    )
            return [_largest_of_each([code.get(each)]) for each in maxima]

        extremes = [const(0, self._signed), const(0, self._unsigned)]
        if key.reads is Reads.RUNS:
            floors = [floor.spread(run if self._vector_bytes else 1) for floor in extremes]
            extremes = largest(floors, const(0, I64), in_runs, run, partial(self._run, run))
        above, below = self._reaches(*largest(extremes, in_runs, length, 1, lambda at: [self._weight(at)]))
        is_negative = (
            self._is_peak_negative(start, length, stride, above, below)
            if self._has_signed_scale
            else below > above
        )
        scale = self._fit(above, below, is_negative)
        self._store_scales(number, scale)
        return scale.stored

    def _run(self, count: int, offset: Expr) -> list[Expr]:
        """As one vector on a CPU, and one by one from whole words on a GPU."""
        dtype = self._key.dtype
        if self._vector_bytes:
            return [self._comparable(self._weights.load(offset, uint(dtype.bits).times(count)))]
        words = [
            self._weights.load(offset + at, word_type(WORD_BYTES))
            for at in range(0, count * dtype.size, WORD_BYTES)
        ]
        return [self._comparable(stored) for word in words for stored in split_bits(word, dtype.bits)]

    def _weight(self, offset: Expr) -> Expr:
        dtype = self._key.dtype
        piece = U8 if self._key.reads is Reads.BYTES else uint(dtype.bits)
        pieces = [self._weights.load(offset + within, piece) for within in range(0, dtype.size, piece.size)]
        return self._comparable(join_bits(pieces))

    def _comparable(self, stored: Expr) -> Expr:
        """A float64 is rounded to float32, as it will be when it is quantised."""
        stored = swap_bytes(stored) if self._key.is_swapped else stored
        return stored.view(F64).to(F32).view(U32) if stored.type.bits > 32 else stored

    def _reaches(self, as_signed: Expr, as_unsigned: Expr) -> tuple[Expr, Expr]:
        """From a group's two largest values, the bits of how far it reaches above 0, and below."""
        above = maximum(as_signed.view(self._signed), 0).view(self._unsigned)
        return self._code.let(above), self._code.let(maximum(as_unsigned, self._sign) ^ self._sign)

    @property
    def _has_signed_scale(self) -> bool:
        return self._key.fit in (Fit.SYMMETRIC, Fit.Q4_0)

    def _is_peak_negative(self, start: Expr, length: Expr, stride: Expr, above: Expr, below: Expr) -> Expr:
        """Of two values that differ only in their sign, zeros too, the first counts. That takes a second look."""
        code = self._code
        is_negative = code.variable(below > above)
        with code.when(below.equals(above)), code.loop(1, length + 1) as from_end:
            weight = self._weight(start + (length - from_end) * stride)
            code.set(is_negative, self._earlier_peak(above, code.get(is_negative), weight))
        return code.get(is_negative)

    def _earlier_peak(self, peak: Expr, is_negative: Expr, weight: Expr) -> Expr:
        return select((weight & self._sign - 1).equals(peak), weight >= self._sign, is_negative)

    def _fit(self, above: Expr, below: Expr, is_negative: Expr) -> _Scale:
        key, native, let = self._key, self._native, self._code.let
        highest, lowest, peak = (
            decode(bits, self._compared, native) for bits in (above, below, maximum(above, below))
        )
        if key.fit is Fit.ASYMMETRIC:
            scale = divide(highest + lowest, const(15, F32), native)
        elif key.fit is Fit.Q8_0:
            scale = divide(peak, const(127, F32), native)
        else:
            scale = peak * select(is_negative, const(1 / 8, F32), -1 / 8)
        scale = select(peak <= FLOAT32.largest_float, scale, _NAN)
        stored = let(encode(scale, key.scale_dtype, native, toward_zero=False, saturate=False))
        rounded = let(decode(stored, key.scale_dtype, native))
        with self._code.when(any_lane(_is_not_finite(rounded))):
            self._code.store(self._code.memory(ALARM, "output"), 0, const(1, U8))
        zero_point = const(key.fit.zero_point, U8).spread(stored.type.lanes)
        if key.fit is Fit.ASYMMETRIC:
            steps = to_integer(divide(lowest, rounded, native), DTYPES["uint4"], toward_zero=False)
            zero_point = let(select(rounded.equals(0.0), MIDDLE_CODE, steps))
        return _Scale(
            stored, rounded if key.fit.quantiser == DIVIDE else let(_inverse(scale, native)), zero_point
        )

    def _store_scales(self, numbers: Expr, scale: _Scale) -> None:
        """With their companions, unless the codes are made here and so nothing will need those."""
        code, key = self._code, self._key
        found = {FOUND_SCALES: scale.stored} if key.codes and not key.codes.follow_scale else {}
        if key.fit is Fit.ASYMMETRIC:
            found[COMPANIONS] = scale.zero_point
        elif key.fit.quantiser != DIVIDE and not key.codes:
            found[COMPANIONS] = scale.factor
        row, index = GROUPS_PER_ROW.divmod(code, numbers)
        step = numbers.type.times(1)
        slots = row * code.value("slots_per_row", step) + index * code.value("slots_per_group", step)
        for name, values in found.items():
            for lane in range(numbers.type.lanes):
                value = values.lane(lane)
                code.store(code.memory(name, "output"), slots.lane(lane).to(I64) * value.type.size, value)

    @property
    def _multiplies(self) -> bool:
        """Whether a product, corrected once by its remainder, can stand for the quotient. See `quantise`."""
        key = self._key
        return (
            key.fit.quantiser == DIVIDE
            and key.scale_dtype == FLOAT16
            and {Op.MULTIPLY_ADD, Op.DIVIDE} <= self._native
        )

    def _terms(self, scale: _Scale) -> list[Expr]:
        """What `_code_of` needs of a group."""
        factor, zero_point = scale.factor, scale.zero_point.to(I32)
        if not self._multiplies:
            return [zero_point, factor]
        # Over a scale of 0, these terms take all but 0 to an infinity, as a division would, and never to a NaN.
        huge = (factor.view(U32) | const(_HUGE, F32).view(U32)).view(F32)
        is_zero = factor.equals(0.0)
        return [
            zero_point,
            select(is_zero, huge, const(1, F32) / factor),
            select(is_zero, huge, 0.0 - factor),
        ]

    def _quantiser(self, scale: _Scale) -> Callable[[Expr], Expr]:
        terms = list(map(self._code.let, self._terms(scale)))
        return lambda weight: self._code_of(weight, *terms)

    def _code_of(self, weights: Expr, zero_point: Expr, factor: Expr, *negated_scale: Expr) -> Expr:
        key, values = self._key, decode(weights, self._key.dtype, self._native)
        assert key.codes
        if self._key.fit is not Fit.ASYMMETRIC:
            zero_point = const(key.fit.zero_point, I32)
        if not negated_scale:
            operand = Operand(DST_SCALE, FLOAT32)
            rule = Rule(key.dtype, key.codes.dtype, (operand,), quantiser=key.fit.quantiser)
            return quantise(values, factor, zero_point, rule, self._native).view(U8).to(U32)
        factor, negated = (each.spread(values.type.lanes) for each in (factor, *negated_scale))
        product = values * factor
        remainder = intrinsic(Op.MULTIPLY_ADD, values.type, product, negated, values)
        quotient = intrinsic(Op.MULTIPLY_ADD, values.type, remainder, factor, product)
        # A negative infinity's bits are clamped first, since they would overflow.
        lowest = _BITS_OF_ZERO - zero_point
        whole = maximum((quotient + ROUNDS_TO_WHOLE[32]).view(I32), lowest)
        return minimum(whole - lowest, key.codes.dtype.highest).view(U32)


def _tree(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return combine(_tree(combine, values[:half]), _tree(combine, values[half:])) if half else values[0]


def _largest_of_each(vectors: Sequence[Expr]) -> Expr:
    """A vector with the largest lane of each. Each round halves the lanes that each has, and joins pairs of them."""
    width = vectors[0].type.lanes
    while width > 1:
        pairs = list(zip(vectors[::2], vectors[1::2] or vectors, strict=True))
        lanes, width = range(vectors[0].type.lanes * min(len(vectors), 2)), width // 2
        halves = [[lane for lane in lanes if lane // width % 2 == half] for half in (0, 1)]
        vectors = [maximum(shuffle(*pair, halves[0]), shuffle(*pair, halves[1])) for pair in pairs]
    return vectors[0]


def _sum_of_fields(fields: Sequence[Expr], bits: int) -> Expr:
    """As `join_bits`. A GPU multiplies and adds in one instruction, but takes two to shift and combine."""
    return functools.reduce(operator.add, (field * (1 << index * bits) for index, field in enumerate(fields)))


def _inverse(scale: Expr, native: Native) -> Expr:
    """GGUF's. Where it overflows, gguf writes codes of 0 beside a scale that is stored as 0, and so does a NaN."""
    inverse = divide(const(1, F32), scale, native)
    return select(scale.equals(0.0), 0.0, select(_is_not_finite(inverse), _NAN, inverse))


def _is_not_finite(number: Expr) -> Expr:
    return (number.view(U32) & 0x7FFFFFFF) >= 0x7F800000
