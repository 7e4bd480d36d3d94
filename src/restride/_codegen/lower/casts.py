"""Casts between element types, each written once for every device and vector width.

`decode` turns stored bits into a number that the IR can compute with: float32, float64 or an integer.
`encode` turns any such number into stored bits, rounding exactly once.

Rounding once is the hard part for float64 or a long integer into a 16- or 8-bit float, since all of those
are encoded from float32. The first step therefore rounds *to odd*: it truncates, and sets the last bit if
anything was lost. That bit keeps a near tie from turning into a tie, so the second step rounds as if it
saw the original.
"""

from __future__ import annotations

from enum import Enum, auto

from restride._base.dtypes import BFLOAT16, FLOAT16, DType
from restride._codegen.ir import (
    F32,
    F64,
    I32,
    U16,
    U32,
    Expr,
    Op,
    Type,
    intrinsic,
    maximum,
    minimum,
    select,
    uint,
)
from restride._codegen.target import Native

_MANTISSA = {32: 23, 64: 52}
ROUNDS_TO_WHOLE = {bits: 1.5 * 2.0**mantissa for bits, mantissa in _MANTISSA.items()}
"""Next to these, floats are one apart: adding one rounds a small number, and leaves it in the low bits."""
_F32_BIAS = 127
_F32_INFINITY, _F32_NAN = 0x7F800000, 0x7FC00000
_SMALLEST_POWER = 1 << 22
"""The bits of 2**-127, where float8_e8m0fnu starts."""


class RoundingMode(Enum):
    NEAREST = auto()
    TOWARD_ZERO = auto()
    TO_ODD = auto()


def decode(stored: Expr, dtype: DType, native: Native) -> Expr:
    if dtype.kind == "int" and dtype.bits < 8:
        return ((stored ^ -dtype.lowest) + dtype.lowest).view(_number_type(dtype))
    if dtype.is_integer or dtype.bits >= 32:
        return stored.view(_number_type(dtype))
    if not dtype.has_sign:
        bits = stored.to(U32) << 23
        return select(bits.equals(_F32_INFINITY), _F32_NAN, maximum(bits, _SMALLEST_POWER)).view(F32)
    if dtype == BFLOAT16:
        return (stored.to(U32) << 16).view(F32)
    if dtype.exponent_bias == FLOAT16.exponent_bias and Op.HALF_TO_FLOAT in native:
        # float8_e5m2 is the upper byte of a float16.
        return intrinsic(Op.HALF_TO_FLOAT, F32.times(stored.type.lanes), stored.to(U16) << 16 - dtype.bits)
    return _decode_small_float(stored.to(U32), dtype)


def encode(number: Expr, dtype: DType, native: Native, *, toward_zero: bool, saturate: bool) -> Expr:
    if dtype.is_integer:
        return stored_bits(to_integer(number, dtype, native, toward_zero=toward_zero), dtype)
    if dtype.bits >= 32:
        number = to_float(
            number, _number_type(dtype), RoundingMode.TOWARD_ZERO if toward_zero else RoundingMode.NEAREST
        )
    else:
        number = to_float(number, F32, RoundingMode.TO_ODD)
    if not dtype.has_sign:
        return _encode_power_of_two(number, toward_zero=toward_zero, saturate=saturate).to(uint(8))
    instruction = {FLOAT16: Op.FLOAT_TO_HALF, BFLOAT16: Op.FLOAT_TO_BFLOAT}.get(dtype)
    has_instruction = instruction in native and not toward_zero
    if dtype.bits < 32 and dtype != BFLOAT16 and not has_instruction:
        return _encode_small_float(number, dtype, toward_zero=toward_zero, saturate=saturate).to(
            uint(8 * dtype.size)
        )
    if saturate:
        number = clamped(number, -dtype.largest_float, dtype.largest_float)
    if dtype.bits >= 32:
        return number.view(uint(dtype.bits))
    if instruction and has_instruction:
        return intrinsic(instruction, U16.times(number.type.lanes), number)
    return _encode_bfloat16(number, toward_zero=toward_zero).to(U16)


def clamped(number: Expr, lowest: float, highest: float) -> Expr:
    """A NaN stays one."""
    return select(number > highest, highest, select(number < lowest, lowest, number))


def stored_bits(integer: Expr, dtype: DType) -> Expr:
    """The low bits that a dtype keeps of an integer."""
    stored = integer.to(uint(8 * dtype.size))
    return stored & (1 << dtype.bits) - 1 if dtype.bits < 8 else stored


def to_float(number: Expr, wanted: Type, rounding: RoundingMode = RoundingMode.NEAREST) -> Expr:
    given = number.type
    if given.kind != "float" and given.bits < 32:
        return number.to(I32).to(wanted)
    is_exact = given.bits <= (wanted.bits if given.kind == "float" else _MANTISSA[wanted.bits])
    if is_exact or rounding is RoundingMode.NEAREST:
        return number.to(wanted)

    # Round the magnitude to nearest, then step back by one code where that went up.
    magnitude, is_negative = _magnitude_and_sign(number)
    nearest = magnitude.to(wanted)
    if given.kind == "float":
        went_up, went_down = nearest.to(F64) > magnitude, nearest.to(F64) < magnitude
    else:
        overflows = nearest >= 2.0**given.bits
        back = select(overflows, 0.0, nearest).to(magnitude.type)
        went_up, went_down = overflows | (back > magnitude), back < magnitude
    code = nearest.view(uint(wanted.bits))
    code = select(went_up, code - 1, code)
    if rounding is RoundingMode.TO_ODD:
        code = select(went_up | went_down, code | 1, code)
    return select(is_negative, code | 1 << wanted.bits - 1, code).view(wanted)


def to_integer(number: Expr, dtype: DType, native: Native = frozenset(), *, toward_zero: bool) -> Expr:
    """Rounded and clamped to the type's range; NaN gives 0."""
    wanted = _number_type(dtype)
    if number.type.kind != "float":
        return _clamp_integer(number, dtype).to(wanted)
    to_byte = Op.ROUND_TO_INT8 if dtype.lowest else Op.ROUND_TO_UINT8
    if dtype.bits == 8 and number.type == F32 and to_byte in native and not toward_zero:
        return intrinsic(to_byte, Type("int", 16), number).to(wanted)
    # On a GPU, whose numbers are scalars, the addition below is quicker than this instruction and a clamp.
    is_vector = number.type.lanes > 1 and number.type.bits == 32
    if is_vector and Op.ROUND_TO_SHORT in native and dtype.highest < 1 << 15 and not toward_zero:
        return _clamp_integer(round_to_short(number), dtype).to(wanted)
    if dtype.kind == "int":
        number = select(number.differs(number), 0.0, number)
    number = maximum(number, dtype.lowest)

    mantissa = _MANTISSA[number.type.bits]
    if dtype.bits < mantissa:
        number = minimum(number, dtype.highest)
        if toward_zero:
            return number.to(Type("int", number.type.bits)).to(wanted)
        return (number + ROUNDS_TO_WHOLE[number.type.bits]).view(uint(number.type.bits)).to(wanted)
    if not toward_zero:
        number = round_to_even(number)
    overflows = number >= dtype.highest + 1
    return select(overflows, dtype.highest, select(overflows, 0.0, number).to(wanted))


def round_to_short(number: Expr) -> Expr:
    return intrinsic(Op.ROUND_TO_SHORT, Type("int", 16, number.type.lanes), number)


def round_to_even(number: Expr) -> Expr:
    """The nearest whole float, without the library call that `rint` is on some CPUs."""
    magnitude, is_negative = _magnitude_and_sign(number)
    all_whole = 2.0 ** _MANTISSA[number.type.bits]
    rounded = magnitude + all_whole - all_whole
    return select(magnitude < all_whole, select(is_negative, 0.0 - rounded, rounded), number)


def swap_bytes(stored: Expr) -> Expr:
    width = stored.type.bits
    for half in (8, 16, 32)[: width.bit_length() - 4]:
        low_halves = (1 << width) // ((1 << half) + 1)
        stored = (stored & low_halves) << half | (stored >> half) & low_halves
    return stored


def _number_type(dtype: DType) -> Type:
    assert dtype.kind != "opaque"
    return Type(dtype.kind, 8 * dtype.size)


def _magnitude_and_sign(number: Expr) -> tuple[Expr, Expr]:
    width = number.type.bits
    bits = number.view(uint(width))
    if number.type.kind == "uint":
        return number, number < 0
    is_negative = number.view(Type("int", width)) < 0
    if number.type.kind == "int":
        return select(is_negative, 0 - bits, bits), is_negative
    return (bits & (1 << width - 1) - 1).view(number.type), is_negative


def _clamp_integer(number: Expr, dtype: DType) -> Expr:
    signed = number.type.kind == "int"
    if number.type == Type("int", 8) and dtype.bits < 8:
        # Mesa 22's compiler crashes on signed minima of bytes. With its sign flipped, a byte keeps its order unsigned.
        flipped = number.view(uint(8)) ^ 128
        return (minimum(maximum(flipped, dtype.lowest + 128), dtype.highest + 128) ^ 128).view(number.type)
    lowest = -(1 << number.type.bits - 1) if signed else 0
    if lowest < dtype.lowest:
        number = maximum(number, dtype.lowest)
    if lowest + (1 << number.type.bits) - 1 > dtype.highest:
        number = minimum(number, dtype.highest)
    return number


def _smallest_subnormal(dtype: DType) -> float:
    return 2.0 ** (1 - dtype.exponent_bias - dtype.mantissa_bits)


def _decode_small_float(code: Expr, dtype: DType) -> Expr:
    sign_bit = 1 << dtype.bits - 1
    magnitude = (code & sign_bit - 1).view(I32)
    widened = magnitude << 23 - dtype.mantissa_bits
    normal = widened + (_F32_BIAS - dtype.exponent_bias << 23)
    subnormal = (magnitude.to(F32) * _smallest_subnormal(dtype)).view(I32)
    finite = select(magnitude < 1 << dtype.mantissa_bits, subnormal, normal)
    if dtype.has_negative_zero:
        bits = select(magnitude > dtype.largest_code, widened | _F32_INFINITY, finite)
    else:
        bits = select(code.equals(sign_bit), _F32_NAN, finite)
    return (bits.view(U32) | (code & sign_bit) << 32 - dtype.bits).view(F32)


def _drop_bits(bits: Expr, count: int, *, toward_zero: bool) -> Expr:
    """A carry out of the mantissa raises the exponent, which is the right result."""
    if toward_zero:
        return bits >> count
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count


def _encode_bfloat16(number: Expr, *, toward_zero: bool) -> Expr:
    return select(number.differs(number), 0x7FC0, _drop_bits(number.view(U32), 16, toward_zero=toward_zero))


def _encode_power_of_two(number: Expr, *, toward_zero: bool, saturate: bool) -> Expr:
    """Ties go up. Its NaN also stands for 0 and for what is negative, unless those saturate."""
    bits, nan = number.view(I32), 0xFF
    code = bits >> 23
    if not toward_zero:
        code = select(bits < 3 * _SMALLEST_POWER // 2, 0, bits + _SMALLEST_POWER >> 23)
    if saturate:
        return select(number.differs(number), nan, minimum(maximum(code, 0), nan - 1))
    return select((bits > 0) & (bits < _F32_INFINITY), code, nan)


def _encode_small_float(number: Expr, dtype: DType, *, toward_zero: bool, saturate: bool) -> Expr:
    bits = number.view(U32)
    magnitude = bits & 0x7FFFFFFF
    rebiased = magnitude - (_F32_BIAS - dtype.exponent_bias << 23)
    normal = _drop_bits(rebiased, 23 - dtype.mantissa_bits, toward_zero=toward_zero).view(I32)

    quantum, smallest_normal = _smallest_subnormal(dtype), 2.0 ** (1 - dtype.exponent_bias)
    if toward_zero:
        subnormal = (minimum(magnitude.view(F32), smallest_normal) * (1 / quantum)).to(I32)
    else:
        subnormal = (magnitude.view(F32) + quantum * 2.0**23).view(I32) & 0x7FFFFF
    code = select(magnitude.view(F32) < smallest_normal, subnormal, normal)

    largest, sign_bit = dtype.largest_code, 1 << dtype.bits - 1
    if not dtype.has_nan:
        signed = minimum(code, largest).view(U32) | bits >> 32 - dtype.bits & sign_bit
        return select(number.differs(number), 0, signed)
    # Saturating the code and not the float also avoids a clamp, after which NVIDIA mangles the neighbours of NaNs.
    code = minimum(code, largest if toward_zero or saturate else largest + 1)
    if toward_zero and not saturate:
        code = select(magnitude.equals(_F32_INFINITY), largest + 1, code)
    sign = bits >> 32 - dtype.bits & sign_bit
    if not dtype.has_negative_zero:
        # The code after the largest is the sign bit alone, which is the NaN.
        return select(number.differs(number), sign_bit, select(code.equals(0), 0, code.view(U32) | sign))
    return select(number.differs(number), sign_bit - 1, code).view(U32) | sign
