"""From a block's elements to its scale, and with that to their codes.

Floats are compared by their bits, with the sign set for the side of 0 that is being measured. Nothing need be
decoded for that, and neither an infinity nor a NaN can be missed, since they have the largest bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from restride._base.dtypes import BFLOAT16, DTYPES, E4M3, FLOAT16, FLOAT32
from restride._codegen.ir import (
    F32,
    I32,
    U8,
    U16,
    U32,
    Builder,
    Expr,
    Op,
    const,
    intrinsic,
    maximum,
    select,
    uint,
)
from restride._codegen.lower.casts import decode, encode, stored_bits, swap_bytes, to_float, to_integer
from restride._codegen.lower.quantise import divide, rounded, saturated
from restride._codegen.lower.records import Maths
from restride._codegen.lower.reductions import reduce_in_pairs
from restride._codegen.target import Native
from restride._describe.rule import Rule
from restride._describe.scaling import largest_level, middle_code

_SMALLEST_SCALE = 2.0**-126
"""Some devices do not divide exactly into subnormals, and a scale must not round to 0."""
_ORDINARY = 2.0**-60, 2.0**60
"""With a scale between these, the quick quotient neither overflows nor loses bits that a code could show."""
_NAN = const(0x7FC00000, U32).view(F32)


class BlockScale(NamedTuple):
    scale: Expr
    zero_point: Expr
    """As a number of the codes' type."""


class Scaler:
    def __init__(
        self, code: Builder, rule: Rule, native: Native, vector_bytes: int, *, is_symmetric: bool
    ) -> None:
        self._code, self._rule, self._native, self._vector_bytes = code, rule, native, vector_bytes
        self.is_symmetric = is_symmetric
        # A vector holds twice as many halves as floats. A GPU's registers do not.
        keeps_halves = vector_bytes and rule.src in (FLOAT16, BFLOAT16) and not rule.swap_src
        self._compared = rule.src if keeps_halves else FLOAT32
        self._sign = 1 << self._compared.bits - 1

    def _value(self, stored: Expr) -> Expr:
        stored = swap_bytes(stored) if self._rule.swap_src else stored
        return to_float(decode(stored, self._rule.src, self._native), F32)

    @property
    def floors(self) -> list[Expr]:
        """The keys of 0."""
        return [const(self._sign, uint(self._compared.bits))] * (1 if self.is_symmetric else 2)

    def keys(self, stored: Expr) -> list[Expr]:
        """Integers that grow with the magnitude; or with how far it lies above 0, and below."""
        bits = self._value(stored).view(U32) if self._compared == FLOAT32 else stored
        return [bits | self._sign] if self.is_symmetric else [bits ^ self._sign, bits]

    def extremes(self, keys: Sequence[Expr]) -> list[Expr]:
        """As floats that would have the same keys."""
        return [
            decode(key ^ flip, self._compared, self._native)
            for key, flip in zip(keys, (self._sign, 0), strict=False)
        ]

    def fit(self, keys: Sequence[Expr]) -> BlockScale:
        dtype, native, let = self._rule.dst, self._native, self._code.let
        reaches = [decode(key & self._sign - 1, self._compared, native) for key in keys]
        peak = decode(reduce_in_pairs(maximum, keys) & self._sign - 1, self._compared, native)
        if self.is_symmetric:
            length, levels = peak, largest_level(dtype)
        else:
            # In halves, since the sum may overflow.
            length, levels = reaches[0] * 0.5 + reaches[1] * 0.5, (dtype.highest - dtype.lowest) / 2
        scale = maximum(divide(length, const(levels, length.type), native), _SMALLEST_SCALE)
        scale = let(select(Maths.is_finite(peak), select(peak.equals(0.0), 1.0, scale), _NAN))
        if self.is_symmetric:
            return BlockScale(scale, const(middle_code(dtype), I32))
        steps = to_integer(divide(reaches[1], scale, native), DTYPES[f"uint{dtype.bits}"], toward_zero=False)
        return BlockScale(scale, let(decode(stored_bits(steps ^ -dtype.lowest, dtype), dtype, native)))

    @property
    def has_quick_codes(self) -> bool:
        return (
            {Op.MULTIPLY_ADD, Op.DIVIDE} <= self._native
            and not self._rule.is_wide
            and self._rule.dst.bits <= 8
        )

    @staticmethod
    def is_ordinary(scale: Expr) -> Expr:
        return (scale >= _ORDINARY[0]) & (scale <= _ORDINARY[1])

    def quick_codes(self, elements: Sequence[Expr], found: BlockScale, inverse: Expr) -> list[Expr]:
        """The same as the rule gives, for an ordinary scale. All values are then finite, and in range.

        Two codes may come as one piece.
        """
        dtype = self._rule.dst
        is_float8 = dtype.bits == 8 and dtype.kind == "float" and dtype.has_negative_zero
        if is_float8 and self._vector_bytes and self._compared == self._rule.src and not self._rule.swap_src:
            return [self._float8_by_magnitude(stored, found.scale, inverse) for stored in elements]
        quotients = [_quotient(self._value(stored), found.scale, inverse) for stored in elements]
        if dtype.is_integer:
            wholes = (rounded(each, found.zero_point.to(I32)) for each in quotients)
            # Only a rounded zero point can push a code out of range, but a CPU clamps for free as it narrows.
            if self._vector_bytes or not self.is_symmetric:
                wholes = (saturated(each, dtype, self._vector_bytes) for each in wholes)
            return [stored_bits(each, dtype) for each in wholes]
        if dtype == E4M3 and Op.FLOATS_TO_E4M3 in self._native and len(quotients) > 1:
            pairs = zip(quotients[::2], quotients[1::2], strict=True)
            return [intrinsic(Op.FLOATS_TO_E4M3, U16, *pair) for pair in pairs]
        if dtype.has_negative_zero:
            return [stored_bits(Maths(self._native).float_code(each, dtype), dtype) for each in quotients]
        return [encode(each, dtype, self._native, toward_zero=False, saturate=True) for each in quotients]

    def _float8_by_magnitude(self, stored: Expr, scale: Expr, inverse: Expr) -> Expr:
        """As `Maths.float_code`, with a quarter fewer instructions: the sign and the bias wait for narrow lanes."""
        dtype = self._rule.dst
        dropped, smallest_normal = 23 - dtype.mantissa_bits, 128 - dtype.exponent_bias
        steps = _quotient(self._value(stored & self._sign - 1), scale, inverse)
        binade = maximum(steps.view(I32) & 0xFF << 23, smallest_normal << 23)
        # Next to this multiple of the binade, floats are as far apart as its codes.
        total = intrinsic(
            Op.MULTIPLY_ADD, steps.type, binade.view(F32), const(1 << dropped, steps.type), steps
        )
        code = (total.view(I32) + (binade >> dropped)).to(U8) - (smallest_normal << dtype.mantissa_bits)
        return code | (stored >> self._compared.bits - 8).to(U8) & 0x80


def _quotient(value: Expr, scale: Expr, inverse: Expr) -> Expr:
    """A product with the rounded inverse, corrected once by its remainder, is the rounded quotient.

    The remainder is taken with its sign reversed, so that -0 stays -0.
    """
    scale, inverse = (each.spread(value.type.lanes) for each in (scale, inverse))
    product = value * inverse
    excess = intrinsic(Op.MULTIPLY_ADD, value.type, product, scale, value * -1.0)
    return intrinsic(Op.MULTIPLY_ADD, value.type, excess, inverse * -1.0, product)
