"""From a group of weights to its scale, and with that to its codes.

Floats are compared by their bits. As signed integers, the largest is the most positive value; as unsigned
ones, the most negative. So nothing is decoded until a group is down to two values, and neither an infinity
nor a NaN can be missed, since they have the largest bits of their sign.

From those two values to the scale is a long chain of steps. A GPU thread takes it for one group, and a CPU for
a vector of groups.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from restride._base.dtypes import DTYPES, FLOAT16, FLOAT32
from restride._codegen.ir import (
    F32,
    F64,
    I32,
    I64,
    U8,
    U32,
    Builder,
    Expr,
    Op,
    Type,
    any_lane,
    const,
    maximum,
    minimum,
    select,
    shuffle,
    uint,
)
from restride._codegen.lower.bits import join_bits, split_bits, word_type
from restride._codegen.lower.casts import ROUNDS_TO_WHOLE, decode, encode, swap_bytes, to_integer
from restride._codegen.lower.indexing import Divisor
from restride._codegen.lower.quantise import (
    BITS_OF_ZERO,
    corrected_product,
    divide,
    rounded,
    saturated,
    scaled,
    to_code,
)
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.target import Native
from restride._describe.job import ALARM
from restride._describe.rule import Rule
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

_HUGE = 2.0**100
_NAN = const(0x7FC00000, U32).view(F32)


class Scale(NamedTuple):
    stored: Expr
    factor: Expr
    """What the quantiser takes: the scale as it is stored, or for GGUF the inverse of the unrounded one."""
    zero_point: Expr


class ScaleFinder:
    """All that a CPU and a GPU have in common."""

    def __init__(self, code: Builder, key: Grouping, native: Native, vector_bytes: int = 0) -> None:
        """A GPU has no vectors."""
        self._code, self._key, self._native, self._vector_bytes = code, key, native, vector_bytes
        self._weights = code.memory(WEIGHTS, "input")
        self._compared = FLOAT32 if key.dtype.bits > 32 else key.dtype
        self._signed, self._unsigned = Type("int", self._compared.bits), uint(self._compared.bits)
        self._sign = 1 << self._compared.bits - 1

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
                        reduce_in_pairs(
                            maximum,
                            [code.get(so_far), *(each.view(so_far.type.times(1)) for each in weights)],
                        ),
                    )
            return [largest_of_each([code.get(each)]) for each in maxima]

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

    def _fit(self, above: Expr, below: Expr, is_negative: Expr) -> Scale:
        key, native, let = self._key, self._native, self._code.let
        highest, lowest, peak = (
            decode(bits, self._compared, native) for bits in (above, below, maximum(above, below))
        )
        if key.fit is Fit.ASYMMETRIC:
            scale = divide(highest + lowest, const(15, F32), native)
        elif key.fit in (Fit.POSITIVE, Fit.Q8_0):
            scale = divide(peak, const(127 if key.fit is Fit.Q8_0 else 7.5, F32), native)
        else:
            scale = peak * select(is_negative, const(1 / 8, F32), -1 / 8)
        scale = select(peak <= FLOAT32.largest_float, scale, _NAN)
        stored = let(encode(scale, key.scale_dtype, native, toward_zero=False, saturate=False))
        decoded = let(decode(stored, key.scale_dtype, native))
        with self._code.when(any_lane(_is_not_finite(decoded))):
            self._code.store(self._code.memory(ALARM, "output"), 0, const(1, U8))
        zero_point = const(key.fit.zero_point, U8).spread(stored.type.lanes)
        if key.fit is Fit.ASYMMETRIC:
            steps = to_integer(divide(lowest, decoded, native), DTYPES["uint4"], toward_zero=False)
            zero_point = let(select(decoded.equals(0.0), MIDDLE_CODE, steps))
        return Scale(
            stored, decoded if key.fit.quantiser == DIVIDE else let(_inverse(scale, native)), zero_point
        )

    def _store_scales(self, numbers: Expr, scale: Scale) -> None:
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
        """Whether a product, corrected once by its remainder, can stand for the quotient. See `scaled`."""
        key = self._key
        return (
            key.fit.quantiser == DIVIDE
            and key.scale_dtype == FLOAT16
            and {Op.MULTIPLY_ADD, Op.DIVIDE} <= self._native
        )

    def _terms(self, scale: Scale) -> list[Expr]:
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

    def _code_of(self, weights: Expr, zero_point: Expr, factor: Expr, *negated_scale: Expr) -> Expr:
        key, values = self._key, decode(weights, self._key.dtype, self._native)
        assert key.codes
        if self._key.fit is not Fit.ASYMMETRIC:
            zero_point = const(key.fit.zero_point, I32)
        if not negated_scale:
            rule = Rule(key.dtype, key.codes.dtype, quantiser=key.fit.quantiser)
            quotient = scaled(values, factor, rule.quantiser, self._native)
            return to_code(quotient, zero_point, rule, self._native, self._vector_bytes).view(U8).to(U32)
        quotient = corrected_product(values, factor, *negated_scale)
        if values.type.lanes > 1:
            return saturated(rounded(quotient, zero_point), key.codes.dtype, self._vector_bytes)
        # A negative infinity's bits are clamped first, since they would overflow.
        lowest = BITS_OF_ZERO - zero_point
        whole = maximum((quotient + ROUNDS_TO_WHOLE[32]).view(I32), lowest)
        return minimum(whole - lowest, key.codes.dtype.highest).view(U32)


def reduce_in_pairs(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return (
        combine(reduce_in_pairs(combine, values[:half]), reduce_in_pairs(combine, values[half:]))
        if half
        else values[0]
    )


def largest_of_each(vectors: Sequence[Expr]) -> Expr:
    """A vector with the largest lane of each. Each round halves the lanes that each has, and joins pairs of them."""
    width = vectors[0].type.lanes
    while width > 1:
        pairs = list(zip(vectors[::2], vectors[1::2] or vectors, strict=True))
        lanes, width = range(vectors[0].type.lanes * min(len(vectors), 2)), width // 2
        halves = [[lane for lane in lanes if lane // width % 2 == half] for half in (0, 1)]
        vectors = [maximum(shuffle(*pair, halves[0]), shuffle(*pair, halves[1])) for pair in pairs]
    return vectors[0]


def _inverse(scale: Expr, native: Native) -> Expr:
    """GGUF's. Where it overflows, gguf writes codes of 0 beside a scale that is stored as 0, and so does a NaN."""
    inverse = divide(const(1, F32), scale, native)
    return select(scale.equals(0.0), 0.0, select(_is_not_finite(inverse), _NAN, inverse))


def _is_not_finite(number: Expr) -> Expr:
    return (number.view(U32) & 0x7FFFFFFF) >= 0x7F800000
