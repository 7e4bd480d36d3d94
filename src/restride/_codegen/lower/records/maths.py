"""What a scheme's declaration computes with. Each expression may be one number, or a vector of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from restride._base.dtypes import BFLOAT16, E2M1, E4M3, FLOAT16, FLOAT32, DType
from restride._codegen.ir import (
    F32,
    I32,
    U16,
    U32,
    Expr,
    Op,
    Type,
    const,
    intrinsic,
    maximum,
    minimum,
    select,
)
from restride._codegen.lower.casts import ROUNDS_TO_WHOLE, decode, encode, round_to_even
from restride._codegen.lower.quantise import BITS_OF_ZERO, corrected_product, divide
from restride._codegen.target import Native

_SIGN, _MAGNITUDE, _EXPONENT = 0x80000000, 0x7FFFFFFF, 0x7F800000


class Maths(NamedTuple):
    native: Native
    dtype: DType = FLOAT32
    """The model's float type, to which some libraries round every step."""

    def divide(self, value: Expr | float, divisor: Expr | float) -> Expr:
        value, divisor = (each if isinstance(each, Expr) else const(each, F32) for each in (value, divisor))
        lanes = max(value.type.lanes, divisor.type.lanes)
        return divide(value.spread(lanes), divisor.spread(lanes), self.native)

    def rounded(self, value: Expr, dtype: DType | None = None) -> Expr:
        """To the nearest of a float type, by default the model's. It must not be NaN."""
        dtype = dtype or self.dtype
        if dtype == BFLOAT16 and Op.FLOAT_TO_BFLOAT not in self.native:
            bits = value.view(U32)
            return (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(F32)
        if dtype.bits <= 8:
            magnitude, _, ruler = _measured(value, dtype)
            return ((magnitude + ruler - ruler).view(U32) | value.view(U32) & _SIGN).view(F32)
        return self.number(self.stored(value, dtype), dtype)

    def model_divisor(self, scale: Expr) -> list[Expr]:
        """What `quotient` needs to know of a scale."""
        if self.dtype != BFLOAT16:
            return self.divisor(scale, self.dtype)
        boost = select(scale < 2.0**-64, const(2.0**64, F32), 1.0)
        return [boost, self.divide(1, scale * boost)]

    def quotient(self, value: Expr, *divisor: Expr) -> Expr:
        """Of two numbers of the model's type, rounded to it."""
        if self.dtype != BFLOAT16:
            return self.rounded(self.steps(value, *divisor))
        # No quotient of 8 bits by 8 bits comes near a tie, so a product's last bits do not matter.
        return (functools.reduce(operator.mul, divisor, value).view(U32) + 0x7FFF & 0xFFFF0000).view(F32)

    def divisor(self, step: Expr, dtype: DType = FLOAT32) -> list[Expr]:
        """What `steps` needs to know of a group's step, which is a number of that dtype, and below 2**126.

        A product with the inverse, corrected once by its remainder, is the exact quotient unless that remainder
        underflows. So all but the steps of float16 are boosted.
        """
        if not {Op.MULTIPLY_ADD, Op.DIVIDE} <= self.native:
            return [step]
        boosts = [select(self.magnitude(step) < 2.0**32, const(2.0**64, F32), 1.0)] * (dtype != FLOAT16)
        step = functools.reduce(operator.mul, boosts, step)
        # Over a step of 0, these terms take all but 0 to an infinity, and never to a NaN.
        huge, is_zero = (step.view(U32) | const(2.0**100, F32).view(U32)).view(F32), step.equals(0.0)
        return [select(is_zero, huge, self.divide(1, step)), select(is_zero, huge, 0.0 - step), *boosts]

    def steps(self, value: Expr, *divisor: Expr) -> Expr:
        """How many make up a value: fewer than 2**31, or infinitely many of 0. It takes none to make 0."""
        if len(divisor) == 1:
            return select(value.equals(0.0), 0.0, self.divide(value, *divisor))
        inverse, negated, *boosts = divisor
        return corrected_product(functools.reduce(operator.mul, boosts, value), inverse, negated)

    def cast(self, number: Expr, dtype: DType) -> Expr:
        return encode(number, dtype, self.native, toward_zero=False, saturate=False)

    def stored(self, number: Expr, dtype: DType) -> Expr:
        """Its bits in a field. Floats of a byte saturate."""
        return encode(number, dtype, self.native, toward_zero=False, saturate=dtype.bits <= 8)

    def number(self, stored: Expr, dtype: DType) -> Expr:
        """What a field's bits stand for, as a float32 or an int32."""
        if dtype == E4M3 and Op.HALF_TO_FLOAT in self.native:
            # Moved into a float16, the same bits stand for a 256th of it, subnormals too.
            half = (stored.view(Type("int", 8)).to(Type("int", 16)) << 7).view(U16) & 0xBFFF
            half = select((half & 0x3F80).equals(0x3F80), 0x7E00, half)
            return intrinsic(Op.HALF_TO_FLOAT, F32.times(stored.type.lanes), half) * 256.0
        return decode(stored, dtype, self.native).to(I32 if dtype.is_integer else F32)

    @staticmethod
    def magnitude(value: Expr) -> Expr:
        return (value.view(U32) & _MAGNITUDE).view(F32)

    @staticmethod
    def is_finite(value: Expr) -> Expr:
        return (value.view(U32) & _MAGNITUDE) < _EXPONENT

    @staticmethod
    def exponent(value: Expr) -> Expr:
        """Of a number that is not negative, with float32's bias."""
        return value.view(I32) >> 23

    @staticmethod
    def power_of_two(exponent: Expr) -> Expr:
        """The reverse of `exponent`, from 0 to 254."""
        return maximum(exponent << 23, 1 << 22).view(F32)

    @staticmethod
    def whole(value: Expr) -> Expr:
        return round_to_even(value)

    @staticmethod
    def nearest(value: Expr, lowest: Expr | int, highest: Expr | int) -> Expr:
        """An int32, with ties to even."""
        return (minimum(maximum(value, lowest), highest) + ROUNDS_TO_WHOLE[32]).view(I32) - BITS_OF_ZERO

    def float_code(self, value: Expr, dtype: DType) -> Expr:
        """The code of a small float, saturated. It is quicker than a cast, since there is no NaN to keep."""
        if dtype == E4M3 and Op.FLOATS_TO_E4M3 in self.native:
            return intrinsic(Op.FLOATS_TO_E4M3, U16, value, const(0, F32)).to(I32)
        if dtype == E2M1:
            code = self.e2m1_code(self.magnitude(value))
        else:
            magnitude, binade, ruler = _measured(value, dtype)
            code = (magnitude + ruler).view(I32) + (binade >> 23 - dtype.mantissa_bits) & 0xFF
        return code | (value.view(U32) >> 32 - dtype.bits & 1 << dtype.bits - 1).view(I32)

    def e2m1_code(self, magnitude: Expr) -> Expr:
        """The codes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are the least of 2x, x + 2 and x / 2 + 4."""
        lines = []
        for slope, start in ((2.0, 0), (1.0, 2), (0.5, 4)):
            factor, addend = (const(each, magnitude.type) for each in (slope, ROUNDS_TO_WHOLE[32] + start))
            fused = intrinsic(Op.MULTIPLY_ADD, magnitude.type, magnitude, factor, addend)
            lines.append((fused if Op.MULTIPLY_ADD in self.native else magnitude * factor + addend).view(I32))
        return minimum(functools.reduce(minimum, lines), BITS_OF_ZERO + 7) & 7


def _measured(value: Expr, dtype: DType) -> tuple[Expr, Expr, Expr]:
    """For a small float: the saturated magnitude, the bits of its exponent, and a ruler.

    Next to the ruler, float32 are as far apart as the codes, so that adding it rounds and counts the steps. Its low
    byte cancels the exponent's bias.
    """
    dropped, smallest_normal = 23 - dtype.mantissa_bits, 128 - dtype.exponent_bias << 23
    magnitude = minimum(Maths.magnitude(value), dtype.largest_float)
    binade = maximum(magnitude.view(I32) & _EXPONENT, smallest_normal)
    return magnitude, binade, (binade + ((dropped << 23) + -(smallest_normal >> dropped) % 256)).view(F32)


class Terms(NamedTuple):
    """A weight is (level - zero) x scale + bias, in float32."""

    scale: Expr
    zero: Expr | int = 0
    bias: Expr | None = None
    factors: tuple[Expr, Expr] | None = None
    """Of a scale that has two: the group's own, and the tensor's."""

    def value(self, level: Expr, step: Callable[[Expr], Expr] = lambda product: product) -> Expr:
        zero = self.zero.to(F32) if isinstance(self.zero, Expr) else self.zero
        product = (level - zero if isinstance(zero, Expr) or zero else level) * self.scale
        return product if self.bias is None else step(product) + self.bias

    def lane(self, index: int) -> Terms:
        """One group's, from vectors that have several."""
        zero = self.zero.lane(index) if isinstance(self.zero, Expr) else self.zero
        return Terms(self.scale.lane(index), zero, None if self.bias is None else self.bias.lane(index))


Fields = Any
"""Has an attribute for each field of a group: a float32, an int32, or for a table a function of an index. It also has
`column`, whose low bits are the place of one of the group's weights in its record, and `maths`."""

Levels = DType | tuple[float, ...]
"""What a code stands for: itself in a dtype, or one of 16 numbers. An empty table is the layer's field `levels`."""


class Statistic(Enum):
    PEAK = auto()
    RANGE = auto()
    FIRST_PEAK = auto()
    """The peak has the sign of the first weight that reaches it. A group of 16-bit weights has at most 2**15."""


class Group(NamedTuple):
    """What is known of some weights when their scale is chosen."""

    maths: Maths
    peak: Expr
    """The largest magnitude."""
    low: Expr
    high: Expr
    """Only with `Statistic.RANGE`."""
    overall: Expr
    """The tensor's largest magnitude, if the scheme has a field for each expert."""


class Fitted(NamedTuple):
    fields: Mapping[str, Expr]
    terms: Sequence[Expr]
    """What it takes to find the group's codes."""


class Rounding(NamedTuple):
    fit: Callable[[Group], Fitted]
    code: Callable[..., Expr]
    """From `Maths`, a weight and the fitted terms to an int32."""
    statistic: Statistic = Statistic.PEAK
    global_steps: float = 0
    """If the global scale is this over the tensor's peak, in the model's type."""

    def least_peak(self, dtype: DType) -> float:
        """Below it that scale overflows, and small weights would be lost."""
        return self.global_steps / dtype.largest_float
