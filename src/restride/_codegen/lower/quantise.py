"""From real numbers to integer codes."""

from __future__ import annotations

from restride._base.dtypes import DTYPES, FLOAT16, DType
from restride._codegen.ir import (
    F32,
    I32,
    U32,
    U64,
    Expr,
    Op,
    Type,
    const,
    intrinsic,
    maximum,
    minimum,
    select,
    uint,
)
from restride._codegen.lower.casts import ROUNDS_TO_WHOLE, to_integer
from restride._codegen.target import Native
from restride._describe.rule import DST_SCALE, Rule
from restride._format.groups import DIVIDE, TIES_UP

_JUST_BELOW_HALF = 0.5 - 2.0**-25
"""Adding a whole half would carry this very number up to 1."""


def quantise(value: Expr, scale: Expr, zero_point: Expr, rule: Rule, native: Native) -> Expr:
    """The code, as an integer that is within the range of the rule's dtype."""
    dtype = rule.dst
    if rule.quantiser != DIVIDE:
        product = value * scale
        if rule.quantiser == TIES_UP:
            shifted = product + (zero_point.to(F32) + 0.5)
        else:
            shifted = product + select(product < 0.0, const(-_JUST_BELOW_HALF, F32), _JUST_BELOW_HALF)
        return to_integer(shifted, dtype, toward_zero=True)

    is_shared = scale.type.lanes < value.type.lanes
    if is_shared and Op.MULTIPLY_ADD in native and rule.operand(DST_SCALE).dtype == FLOAT16:
        quotient = _divide_by_half(value, scale)
    else:
        quotient = divide(value, scale, native)
    if dtype.bits > 16:
        return _add_wide(quotient, zero_point, dtype, toward_zero=rule.toward_zero)
    zero_point = zero_point.to(I32)
    number = Type("int" if dtype.kind == "int" else "uint", 8 * dtype.size)
    if dtype.bits <= 8 and Op.ROUND_TO_SHORT in native and not rule.toward_zero:
        code = intrinsic(Op.ROUND_TO_SHORT, Type("int", 16), quotient).to(I32) + zero_point
        return maximum(minimum(code, dtype.highest), dtype.lowest).to(number)
    quotient = select(quotient.differs(quotient), 0.0, quotient)
    quotient = maximum(quotient, (dtype.lowest - zero_point).to(F32))
    quotient = minimum(quotient, (dtype.highest - zero_point).to(F32))
    whole = quotient.to(I32) if rule.toward_zero else (quotient + ROUNDS_TO_WHOLE[32]).view(I32)
    return (whole + zero_point).to(number)


def divide(value: Expr, scale: Expr, native: Native) -> Expr:
    """Rounded correctly, also where a device's division is not, unless it is too small for any code to tell."""
    if Op.DIVIDE in native:
        return value / scale
    (dividend, above), (divisor, below) = _mantissa_and_exponent(value), _mantissa_and_exponent(scale)
    dividend = dividend.to(U64) << 26
    quotient = dividend // divisor.to(U64)
    inexact = (quotient * divisor.to(U64)).differs(dividend).to(U32)
    rounded = (quotient.to(U32) | inexact).view(I32).to(F32).view(I32)
    exponent = (rounded >> 23) + above - below - 26
    magnitude = select(exponent < 255, exponent << 23 | rounded & 0x7FFFFF, 255 << 23).view(U32)
    exact = (magnitude | (value.view(U32) ^ scale.view(U32)) & 1 << 31).view(F32)
    return select(_is_ordinary(value) & _is_ordinary(scale) & (exponent > 0), exact, value / scale)


def _divide_by_half(value: Expr, scale: Expr) -> Expr:
    """As `divide`, in less time than a vector division takes, for a scale that was a float16.

    One correction of a product by its remainder is exact for every such divisor. The correction is NaN
    only where the product is an infinity, a zero or a NaN, and right as it is.
    """

    def multiply_add(*terms: Expr) -> Expr:
        return intrinsic(Op.MULTIPLY_ADD, value.type, *(term.spread(value.type.lanes) for term in terms))

    inverse = const(1, F32) / scale
    product = value * inverse
    corrected = multiply_add(multiply_add(product, 0.0 - scale, value), inverse, product)
    return select(corrected.differs(corrected), product, corrected)


def _mantissa_and_exponent(number: Expr) -> tuple[Expr, Expr]:
    """24 bits, of which the first is set even for a subnormal, and an exponent with some bias."""
    bits = number.view(I32)
    exponent = bits >> 23 & 0xFF
    normalised = (bits & 0x7FFFFF | minimum(exponent, 1) << 23).to(F32).view(I32)
    return normalised & 0x7FFFFF | 1 << 23, (normalised >> 23) + maximum(exponent, 1)


def _is_ordinary(number: Expr) -> Expr:
    """Finite, and not 0."""
    return (number.view(U32) & 0x7FFFFFFF) - 1 < (255 << 23) - 1


def _add_wide(quotient: Expr, zero_point: Expr, dtype: DType, *, toward_zero: bool) -> Expr:
    """No wider type holds the sum, so the magnitude is clamped to the room on its side of the zero point."""
    zero_point, magnitudes = zero_point.to(uint(dtype.bits)), DTYPES[f"uint{dtype.bits}"]
    above = minimum(to_integer(quotient, magnitudes, toward_zero=toward_zero), dtype.highest - zero_point)
    below = minimum(
        to_integer(0.0 - quotient, magnitudes, toward_zero=toward_zero), zero_point - dtype.lowest
    )
    return above - below + zero_point
