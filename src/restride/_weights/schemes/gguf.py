"""GGUF's types. Each keeps all the fields of 32 to 256 weights together in a record."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from restride._base.dtypes import DTYPES, E4M3, E8M0, FLOAT16, FLOAT32, UINT8
from restride._codegen.ir import F32, I32, U8, U32, Expr, const, maximum, minimum, select
from restride._codegen.lower.quantise import JUST_BELOW_HALF
from restride._codegen.lower.records import EXPERT, Fields, Fitted, Group, Maths, Rounding, Statistic, Terms
from restride._weights.schemes.declaration import UINT4, Field, Scheme, bits, hold_scale, plain, records
from restride._weights.schemes.floats import (
    E2M1_VALUES,
    NVFP4_SCALES,
    POWERS_OF_TWO,
    fit_mx,
    nvfp4_factors,
)  # fmt: skip
from restride._weights.schemes.integers import biased, hold_bias

_NON_LINEAR = (-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_INT8 = DTYPES["int8"]
_HALVES = "it stores its scales as float16"


def _inverse(scale: Expr, maths: Maths) -> Expr:
    inverse = maths.divide(1, scale)
    return select(maths.is_finite(inverse), inverse, 0.0)


def _from_minimum(highest: int) -> Rounding:
    def fit(g: Group) -> Fitted:
        scale = g.maths.divide(g.high - g.low, highest)
        return Fitted({"scale": scale, "bias": g.low}, [g.low, _inverse(scale, g.maths)])

    def code(maths: Maths, w: Expr, low: Expr, inverse: Expr) -> Expr:
        return minimum((w - low) * inverse + 0.5, highest).to(I32)

    return Rounding(fit, code, Statistic.RANGE)


def _from_peak(highest: int) -> Rounding:
    middle = (highest + 1) // 2

    def fit(g: Group) -> Fitted:
        """Where a scale is so small that its inverse overflows, gguf's codes are 0."""
        scale = g.peak * (-1 / middle)
        inverse = _inverse(scale, g.maths)
        overflows = inverse.equals(0.0) & scale.differs(0.0)
        return Fitted({"scale": scale}, [inverse, select(overflows, 0.0, const(middle + 0.5, F32))])

    def code(maths: Maths, w: Expr, inverse: Expr, addend: Expr) -> Expr:
        return minimum(w * inverse + addend, highest).to(I32)

    return Rounding(fit, code, Statistic.FIRST_PEAK)


def _fit_q8_0(g: Group) -> Fitted:
    scale = g.maths.divide(g.peak, 127)
    return Fitted({"scale": scale}, [_inverse(scale, g.maths)])


def _q8_0_code(maths: Maths, w: Expr, inverse: Expr) -> Expr:
    """Ties go away from zero."""
    half = (w.view(U32) & 1 << 31 | const(JUST_BELOW_HALF, F32).view(U32)).view(F32)
    return (w * inverse + half).to(I32) & 0xFF


def _mxfp4_code(maths: Maths, w: Expr, factor: Expr) -> Expr:
    """Ties go toward zero, and a zero has no sign. A tie's bits are even, so the odd ones below settle it."""
    magnitude = (maximum(maths.magnitude(w * factor).view(I32) - 1, 0) | 1).view(F32)
    code = maths.e2m1_code(magnitude)
    return code | w.view(I32) >> 28 & code + 7 & 8


def _two_level(f: Fields, scale: Expr, minimum_: Expr) -> Terms:
    return Terms(f.scale * scale.to(F32), bias=f.bias * minimum_.to(F32) * -1.0)


def _six_bit_terms(f: Fields) -> Terms:
    """A record's first four parts have the low bits of a and b. The others have c's nibbles below their top bits."""
    is_early = (f.column & 128).equals(0)
    return _two_level(
        f,
        select(is_early, f.a & 63, f.c & 15 | f.a >> 6 << 4),
        select(is_early, f.b & 63, f.c >> 4 | f.b >> 6 << 4),
    )


def _split_scale(f: Fields) -> Expr:
    return f.scale * (f.s + f.t * 16 - 32).to(F32)  # type: ignore[no-any-return]


def _nvfp4_terms(f: Fields) -> Terms:
    """ggml ignores a scale's sign bit, and has no NaN: 0x7F is 0, and 0xFF the step after 448."""
    stored = f.scale & 0x7F
    scale = f.maths.number(stored.to(U8), E4M3)
    scale = select(stored.equals(0x7F), (f.scale >> 7).to(F32) * 480.0, scale)
    return Terms(scale * f.overall, factors=(scale, f.overall))


def _hold_nvfp4(terms: Terms, f: Fields) -> Mapping[str, Expr]:
    scale, overall = nvfp4_factors(terms, f)
    return {"scale": f.maths.stored(scale, E4M3), "overall": overall}


_D, _M = Field("scale", FLOAT16, 32), Field("bias", FLOAT16, 32)
_NIBBLES, _FIFTH_BITS = Field("q", UINT4, run=16), Field("h", bits(1))
_K_D, _K_M = _D._replace(per=256), _M._replace(per=256)
_SIX_BITS = [Field(name, UINT8, 32, distinct=4) for name in "abc"]

SCHEMES = (
    Scheme(
        "q4_0", [records(32, _D, _NIBBLES)], lambda f: Terms(f.scale, 8),
        rounding=_from_peak(15), hold=hold_scale, keeps=f"{_HALVES}, and its zero point is always 8", ggml_type=2,
    ),
    Scheme(
        "q4_1", [records(32, _D, _M, _NIBBLES)], biased,
        rounding=_from_minimum(15), hold=hold_bias, keeps=f"{_HALVES}, and its biases too", ggml_type=3,
    ),
    Scheme(
        "q5_0", [records(32, _D, _FIFTH_BITS, _NIBBLES)], lambda f: Terms(f.scale, 16),
        rounding=_from_peak(31), ggml_type=6,
    ),
    Scheme("q5_1", [records(32, _D, _M, _FIFTH_BITS, _NIBBLES)], biased, rounding=_from_minimum(31), ggml_type=7),
    Scheme(
        "q8_0", [records(32, _D, Field("q", _INT8))],
        rounding=Rounding(_fit_q8_0, _q8_0_code), hold=hold_scale, keeps=_HALVES, ggml_type=8,
    ),
    Scheme(
        "q2_k", [records(256, Field("s", UINT8, 16), Field("q", bits(2), run=32), _K_D, _K_M)],
        lambda f: _two_level(f, f.s & 15, f.s >> 4), groups=(16,), ggml_type=10,
    ),
    Scheme(
        "q3_k",
        [
            records(
                256, Field("h", bits(1), run=32), Field("q", bits(2), run=32),
                Field("s", UINT4, 16, run=8), Field("t", bits(2), 16, run=4), _K_D,
            )
        ],
        lambda f: Terms(_split_scale(f), 4), groups=(16,), ggml_type=11,
    ),
    Scheme("q4_k", [records(256, _K_D, _K_M, *_SIX_BITS, Field("q", UINT4, run=32))], _six_bit_terms, ggml_type=12),
    Scheme(
        "q5_k", [records(256, _K_D, _K_M, *_SIX_BITS, Field("h", bits(1), run=32), Field("q", UINT4, run=32))],
        _six_bit_terms, ggml_type=13,
    ),
    Scheme(
        "q6_k", [records(256, Field("q", UINT4, run=64), Field("h", bits(2), run=32), Field("s", _INT8, 16), _K_D)],
        lambda f: Terms(f.scale * f.s.to(F32), 32), groups=(16,), ggml_type=14,
    ),
    Scheme("iq4_nl", [records(32, _D, _NIBBLES)], table=_NON_LINEAR, ggml_type=20),
    Scheme(
        "iq4_xs", [records(256, _K_D, Field("t", bits(2), 32), Field("s", UINT4, 32), _NIBBLES)],
        lambda f: Terms(_split_scale(f)), table=_NON_LINEAR, ggml_type=23,
    ),
    Scheme(
        "mxfp4_gguf", [records(32, Field("scale", E8M0, 32), _NIBBLES)], table=E2M1_VALUES,
        rounding=Rounding(partial(fit_mx, 2, least=0), _mxfp4_code),
        hold=hold_scale, keeps=POWERS_OF_TWO, ggml_type=39,
    ),
    Scheme(
        "nvfp4_gguf",
        [
            records(64, Field("scale", UINT8, 16), Field("q", UINT4, run=8)),
            plain("scale", "overall", FLOAT32, EXPERT, shape=lambda layer: (1,), default=1.0),
        ],
        _nvfp4_terms, table=E2M1_VALUES, groups=(16,), hold=_hold_nvfp4, keeps=NVFP4_SCALES, ggml_type=40,
    ),
)  # fmt: skip
