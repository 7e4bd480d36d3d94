"""Schemes whose codes are small floats: FP8, MX and NVFP4.

The rules follow each library step by step, since its bytes show where it rounds.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from restride._base.dtypes import DTYPES, E2M1, E4M3, E8M0, FLOAT16, FLOAT32, UINT8, DType
from restride._codegen.ir import F32, I32, Expr, const, maximum, minimum, select
from restride._codegen.lower.records import EXPERT, GROUP, Fields, Fitted, Group, Maths, Rounding, Terms
from restride._weights.schemes.declaration import FLOAT, UINT4, WHOLE, Scheme, hold_scale, plain

E2M1_VALUES = tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
COMPRESSED = "compressed-tensors"
POWERS_OF_TWO = "its scales are powers of two"
NVFP4_SCALES = "its scales are float8_e4m3fn, whose powers of two span only 17 exponents"
_NVFP4_STEPS = 6.0 * 448
"""The largest code times the largest scale of a group."""


def or_epsilon(scale: Expr, maths: Maths) -> Expr:
    """compressed-tensors lets no scale be 0."""
    return select(scale.equals(0.0), 2.0**-maths.dtype.mantissa_bits, scale)


def _fit_fp8(g: Group) -> Fitted:
    scale = or_epsilon(g.maths.rounded(g.maths.divide(g.peak, 448)), g.maths)
    return Fitted({"scale": scale}, g.maths.model_divisor(scale))


def _fp8_code(maths: Maths, w: Expr, *divisor: Expr) -> Expr:
    # Adding 0 takes the sign from a zero.
    return maths.float_code(maths.quotient(w, *divisor) + 0.0, E4M3)


def _fit_deepseek(g: Group) -> Fitted:
    factor = g.maths.divide(1, g.peak) * 448.0
    factor = select(g.maths.is_finite(factor), factor, 1.0)
    return Fitted({"scale": g.maths.divide(1, factor)}, [factor])


def multiplied(dtype: DType, maths: Maths, w: Expr, factor: Expr) -> Expr:
    return maths.float_code(w * factor, dtype)


def fit_mx(top_exponent: int, g: Group, least: int = 1) -> Fitted:
    """The rule of the OCP. torchao divides by no power below the `least` that is normal."""
    exponent = maximum(g.maths.exponent(g.peak) - top_exponent, 0)
    inverse = g.maths.power_of_two(254 - maximum(exponent, least))
    return Fitted({"scale": g.maths.power_of_two(exponent)}, [inverse])


def _fit_mxfp4_ct(g: Group) -> Fitted:
    """A significand of 1.75 or more rounds up. float16 has no scale for a block of subnormals, which gets 1."""
    exponent = maximum((g.peak.view(I32) + (1 << 21) >> 23) - 2, 0)
    if g.maths.dtype == FLOAT16:
        exponent = select(g.peak < 0.75 * 2.0**-14, 127, maximum(exponent, 127 - 16))
    return Fitted({"scale": g.maths.power_of_two(exponent)}, [g.maths.power_of_two(254 - exponent)])


def _mxfp4_ct_code(maths: Maths, w: Expr, factor: Expr) -> Expr:
    # Rounding to float16 matters only where it leaves a zero, which then loses its sign.
    product = maths.rounded(w * factor) if maths.dtype == FLOAT16 else w * factor
    return maths.float_code(product + 0.0, E2M1)


def _fit_modelopt(g: Group) -> Fitted:
    overall = g.maths.divide(g.overall, _NVFP4_STEPS)
    scale = g.maths.divide(g.peak, overall * 6.0)
    scale = g.maths.rounded(select(scale > 0.0, minimum(maximum(scale, 2.0**-9), 448), 1.0), E4M3)
    step = scale * overall
    return Fitted({"scale": scale, "overall": overall}, g.maths.divisor(select(step > 0.0, step, 1.0)))


def _fit_nvfp4_ct(g: Group) -> Fitted:
    maths, smallest_normal = g.maths, 2.0 ** (1 - g.maths.dtype.exponent_bias)
    inverse = maths.rounded(
        maths.rounded(maths.divide(1, maximum(g.overall, smallest_normal))) * _NVFP4_STEPS
    )
    inverse = select(maths.is_finite(inverse), inverse, 1.0)
    scale = maths.rounded(inverse * maths.rounded(maths.divide(g.peak, 6)), E4M3)
    scale = select(scale.equals(0.0), 0.125, scale)
    return Fitted({"scale": scale, "inverse": inverse}, maths.divisor(maths.divide(scale, inverse)))


def _nvfp4_code(maths: Maths, w: Expr, *divisor: Expr) -> Expr:
    return maths.float_code(maths.steps(w, *divisor) + 0.0, E2M1)


def nvfp4_factors(terms: Terms, f: Fields) -> tuple[Expr, Expr]:
    """A scale that has no two factors yet is split so that the tensor's largest becomes 256."""
    if terms.factors:
        return terms.factors
    overall = select(f.largest > 0.0, maximum(f.largest * 2.0**-8, 2.0**-149), 1.0)
    return f.maths.divide(terms.scale, overall), overall


def _hold_modelopt(terms: Terms, f: Fields) -> Mapping[str, Expr]:
    return dict(zip(("scale", "overall"), nvfp4_factors(terms, f), strict=True))


def _hold_nvfp4_ct(terms: Terms, f: Fields) -> Mapping[str, Expr]:
    scale, overall = nvfp4_factors(terms, f)
    # A tensor of zeros has a factor of 0, and any inverse will do for it.
    return {"scale": scale, "inverse": f.maths.divide(1, select(overall.equals(0.0), 1.0, overall))}


def _nvfp4_ct_terms(f: Fields) -> Terms:
    return Terms(
        f.maths.divide(f.scale, f.inverse), factors=(f.scale, f.maths.divide(const(1, F32), f.inverse))
    )


def _ct_floats(format_: str, num_bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    settings = {"format": format_, "type": "float", "num_bits": num_bits, "strategy": strategy, **more}
    return {"method": COMPRESSED, "settings": settings}


_FP8_CODES, _CT_FP4_CODES = plain("weight", "q", E4M3), plain("weight_packed", "q", UINT4, container=UINT8)
_FP8_SCALES = plain("weight_scale", "scale", FLOAT, GROUP)
_MX_SCALES = plain("weight_scale", "scale", E8M0, GROUP, container=UINT8)
_NVFP4_SCALES = plain("weight_scale", "scale", E4M3, GROUP)
_CT_FP8: dict[str, Any] = {"rounding": Rounding(_fit_fp8, _fp8_code), "hold": hold_scale}
_MX: dict[str, Any] = {"hold": hold_scale, "keeps": POWERS_OF_TWO}
_NVFP4: dict[str, Any] = {"table": E2M1_VALUES, "groups": (16,), "keeps": NVFP4_SCALES}

SCHEMES = (
    Scheme(
        "fp8_tensor", [_FP8_CODES, _FP8_SCALES._replace(shape=lambda layer: (1,))], groups=(WHOLE,), block_rows=WHOLE,
        **_CT_FP8, **_ct_floats("float-quantized", 8, "tensor"),
    ),
    Scheme(
        "fp8_channel", [_FP8_CODES, _FP8_SCALES], groups=(WHOLE,),
        **_CT_FP8, **_ct_floats("float-quantized", 8, "channel"),
    ),
    Scheme(
        "fp8_block", [_FP8_CODES, _FP8_SCALES._replace(key="weight_scale_inv")], groups=(128,), block_rows=128,
        rounding=Rounding(_fit_deepseek, partial(multiplied, E4M3)), scale_dtype=FLOAT32, hold=hold_scale,
        method="fp8",
    ),
    Scheme(
        "fp8_block_ct", [_FP8_CODES, _FP8_SCALES], groups=(128,), block_rows=128,
        **_CT_FP8, **_ct_floats("float-quantized", 8, "block", block_structure=[128, 128]),
    ),
    Scheme(
        "mxfp4",
        [
            plain("blocks", "q", UINT4, container=UINT8, shape=lambda layer: (layer.n, layer.groups, 16)),
            _MX_SCALES._replace(key="scales"),
        ],
        table=E2M1_VALUES, rounding=Rounding(partial(fit_mx, 2), partial(multiplied, E2M1)), method="mxfp4", **_MX,
    ),
    Scheme(
        "mxfp4_ct", [_CT_FP4_CODES, _MX_SCALES], table=E2M1_VALUES, rounding=Rounding(_fit_mxfp4_ct, _mxfp4_ct_code),
        **_MX, **_ct_floats("mxfp4-pack-quantized", 4, "group", scale_dtype="torch.uint8"),
    ),
    Scheme(
        "mxfp4_mlx", [plain("weight", "q", UINT4, container=DTYPES["uint32"]), _MX_SCALES._replace(key="scales")],
        table=E2M1_VALUES, method="mlx", settings={"mode": "mxfp4", "bits": 4}, **_MX,
    ),
    Scheme(
        "mxfp8", [_FP8_CODES, _MX_SCALES], rounding=Rounding(partial(fit_mx, 8), partial(multiplied, E4M3)),
        **_MX, **_ct_floats("mxfp8-quantized", 8, "group", scale_dtype="torch.uint8"),
    ),
    Scheme(
        "nvfp4_modelopt",
        [
            _CT_FP4_CODES._replace(key="weight"),
            _NVFP4_SCALES,
            plain("weight_scale_2", "overall", FLOAT32, EXPERT, shape=lambda layer: ()),
        ],
        terms=lambda f: Terms(f.scale * f.overall, factors=(f.scale, f.overall)),
        rounding=Rounding(_fit_modelopt, _nvfp4_code), hold=_hold_modelopt, method="modelopt", **_NVFP4,
    ),
    Scheme(
        "nvfp4_ct",
        [
            _CT_FP4_CODES,
            _NVFP4_SCALES,
            plain("weight_global_scale", "inverse", FLOAT32, EXPERT, shape=lambda layer: (1,)),
        ],
        terms=_nvfp4_ct_terms, rounding=Rounding(_fit_nvfp4_ct, _nvfp4_code, global_steps=_NVFP4_STEPS),
        hold=_hold_nvfp4_ct, **_NVFP4,
        **_ct_floats("nvfp4-pack-quantized", 4, "tensor_group", scale_dtype="torch.float8_e4m3fn"),
    ),
)  # fmt: skip
