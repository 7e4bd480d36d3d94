"""From real numbers to integer codes."""

from __future__ import annotations

from restride._base.dtypes import DTYPES, DType
from restride._codegen.ir import (
    F32,
    F64,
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
    shuffle,
    uint,
)
from restride._codegen.lower.casts import ROUNDS_TO_WHOLE, round_to_short, to_float, to_integer
from restride._codegen.target import Native
from restride._describe.rule import Rule

BITS_OF_ZERO = 0x4B400000
"""Those of the float that rounds to whole numbers. Adding n to that float adds n to its bits."""
JUST_BELOW_HALF = 0.5 - 2.0**-25
"""Adding a whole half would carry this very number up to 1."""


def scaled(value: Expr, scale: Expr, native: Native, *, is_shared_half: bool = False) -> Expr:
    """A value in steps of its scale.

    For a scale that was a float16, a product with its inverse, corrected once by its remainder, is the exact
    quotient. That is quicker where several values share the inverse. The correction is NaN only where the product
    is an infinity, a zero or a NaN, and right as it is.
    """
    if not (is_shared_half and {Op.MULTIPLY_ADD, Op.DIVIDE} <= native):
        return divide(value, scale, native)
    inverse = const(1, F32) / scale
    corrected = corrected_product(value, inverse, 0.0 - scale)
    return select(corrected.differs(corrected), value * inverse, corrected)


def inverse_of(scale: Expr, native: Native) -> Expr:
    """In float32, and just as the host works it out."""
    if scale.type.bits == 64:
        return (const(1, F64) / to_float(scale, F64)).to(F32)
    return divide(const(1, F32).spread(scale.type.lanes), to_float(scale, F32), native)


def with_half_added(value: Expr) -> Expr:
    """Truncating this sends ties away from zero."""
    half = JUST_BELOW_HALF if value.type.bits == 32 else 0.5 - 2.0**-54
    return value + select(value < 0.0, const(-half, value.type), half)


def corrected_product(value: Expr, inverse: Expr, negated_scale: Expr) -> Expr:
    inverse, negated_scale = (each.spread(value.type.lanes) for each in (inverse, negated_scale))
    product = value * inverse
    remainder = intrinsic(Op.MULTIPLY_ADD, value.type, product, negated_scale, value)
    return intrinsic(Op.MULTIPLY_ADD, value.type, remainder, inverse, product)


def to_code(quotient: Expr, zero_point: Expr, rule: Rule, native: Native, vector_bytes: int = 0) -> Expr:
    """An integer that is within the rule's limits, or else the range of its dtype."""
    dtype, limits, truncates = rule.dst, rule.coding.limits, rule.truncates_codes
    lowest, highest = limits or (dtype.lowest, dtype.highest)
    number = Type("int" if dtype.kind == "int" else "uint", 8 * dtype.size)
    if dtype.bits > 16:
        code = _add_wide(quotient, zero_point, dtype, toward_zero=truncates)
        return maximum(minimum(code.view(number), highest), lowest) if limits else code
    zero_point = zero_point.to(I32)
    if dtype.bits <= 8 and Op.ROUND_TO_SHORT in native and not truncates:
        code = round_to_short(quotient)
        if quotient.type.lanes == 1:
            code = code.to(I32) + zero_point
        else:
            # A vector stays in 16 bits, with room for any zero point of a byte.
            code = maximum(minimum(code, 1 << 14), -1 << 14) + zero_point.to(code.type)
        return maximum(minimum(code, highest), lowest).to(number)
    is_nan = quotient.differs(quotient)
    if dtype.bits <= 8 and quotient.type.lanes > 1 and not (truncates or limits):
        # In this order, AVX-512 takes one instruction for both.
        quotient = select(is_nan, 0.0, maximum(quotient, -(2.0**16)))
        return saturated(rounded(quotient, zero_point), dtype, vector_bytes)
    quotient = maximum(select(is_nan, 0.0, quotient), (lowest - zero_point).to(F32))
    quotient = minimum(quotient, (highest - zero_point).to(F32))
    whole = quotient.to(I32) if truncates else (quotient + ROUNDS_TO_WHOLE[32]).view(I32)
    return (whole + zero_point).to(number)


def rounded(value: Expr, zero_point: Expr) -> Expr:
    """The nearest int32 plus the zero point. Far from 0 only the sign is right, and below -2**23 only at infinity."""
    return (value + ROUNDS_TO_WHOLE[32]).view(I32) - (BITS_OF_ZERO - zero_point)


def saturated(whole: Expr, dtype: DType, vector_bytes: int) -> Expr:
    """A vector of int32 as codes of at most 8 bits. CPUs clamp for free while they narrow to a type's own range."""

    def narrowed(values: Expr, to: DType) -> Expr:
        return minimum(maximum(values, to.lowest), to.highest).to(
            Type("int" if to.lowest else "uint", 8 * to.size)
        )

    def crossed(values: Expr) -> Expr:
        """The middle two of every four runs of four lanes change places."""
        order = (lane ^ 12 * (lane // 4 % 4 in (1, 2)) for lane in range(values.type.lanes))
        return shuffle(values, values, order)

    byte = DTYPES[f"{dtype.kind}8"]
    if vector_bytes == 32 and whole.type.lanes % 32 == 0:
        # AVX2 narrows each half of a register apart. This order lets LLVM mend that once, and not after each step.
        codes = crossed(narrowed(narrowed(crossed(whole), DTYPES["int16"]), byte))
    else:
        codes = narrowed(whole, byte)
    return codes if dtype == byte else narrowed(codes, dtype)


def divide(value: Expr, scale: Expr, native: Native) -> Expr:
    """Rounded correctly, also where a device's division is not, unless it is too small for any code to tell."""
    if Op.DIVIDE in native:
        return value / scale
    (dividend, above), (divisor, below) = _mantissa_and_exponent(value), _mantissa_and_exponent(scale)
    dividend = dividend.to(U64) << 26
    quotient = dividend // divisor.to(U64)
    inexact = (quotient * divisor.to(U64)).differs(dividend).to(U32)
    nearest = (quotient.to(U32) | inexact).view(I32).to(F32).view(I32)
    exponent = (nearest >> 23) + above - below - 26
    magnitude = select(exponent < 255, exponent << 23 | nearest & 0x7FFFFF, 255 << 23).view(U32)
    exact = (magnitude | (value.view(U32) ^ scale.view(U32)) & 1 << 31).view(F32)
    return select(_is_ordinary(value) & _is_ordinary(scale) & (exponent > 0), exact, value / scale)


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
