"""Schemes with a tensor of integer codes beside tensors of scales: GPTQ and its kin, MLX, and NF4's table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import DTYPES, FLOAT16, FLOAT32, UINT8, DType
from restride._codegen.ir import F32, I32, Expr, const, maximum, minimum, select
from restride._codegen.lower.records import (
    EXPERT,
    GROUP,
    TABLE,
    Fields,
    Fitted,
    Group,
    Maths,
    Rounding,
    Statistic,
    Terms,
)  # fmt: skip
from restride._weights.schemes.declaration import (
    FLOAT,
    INT32,
    MIDDLE_CODE,
    UINT4,
    Field,
    Scheme,
    Tensor,
    affine,
    bits,
    plain,
)
from restride._weights.schemes.floats import COMPRESSED, or_epsilon

G_IDX, SHAPE = "g_idx", "weight_shape"
NF4_STATE, NF4_OFFSET = "weight.quant_state.bitsandbytes__nf4", "nested_offset"
_WHOLE_ZEROS = "its zero points are whole numbers from {} to {}"


def biased(f: Fields) -> Terms:
    return Terms(f.scale, bias=f.bias)


def _zero_of(terms: Terms) -> Expr:
    return terms.zero.to(F32) if isinstance(terms.zero, Expr) else const(terms.zero, F32)


def hold_bias(terms: Terms, f: Fields) -> Mapping[str, Expr]:
    return {
        "scale": terms.scale,
        "bias": _zero_of(terms) * terms.scale * -1.0 if terms.bias is None else terms.bias,
    }


def _with_zero_points(lowest: int = 0) -> dict[str, Any]:
    def hold(terms: Terms, f: Fields) -> Mapping[str, Expr]:
        return {"scale": terms.scale, "zero": minimum(maximum(_zero_of(terms), lowest), lowest + 15)}

    keeps = _WHOLE_ZEROS.format(lowest, lowest + 15)
    return {"terms": affine, "any_group": True, "zero_offset": lowest, "hold": hold, "keeps": keeps}


def _to_nearest(statistic: Statistic, dtype: DType | None = None) -> Rounding:
    """4-bit codes under a scale that is rounded to its dtype first, by default the model's.

    A peak is 7.5 steps, or with its sign -8. A range, which takes in 0, is 15 steps and has a zero point of its own.
    """
    is_symmetric, middle = statistic is not Statistic.RANGE, const(MIDDLE_CODE, F32)

    def fit(g: Group) -> Fitted:
        maths, below = g.maths, 0.0 - minimum(g.low, 0.0)
        if statistic is Statistic.FIRST_PEAK:
            scale = g.peak * (-1 / 8)
        else:
            scale = (
                maths.divide(g.peak, 7.5) if is_symmetric else maths.divide(maximum(g.high, 0.0) + below, 15)
            )
        scale = maths.rounded(scale, dtype)
        divisor = maths.divisor(scale, dtype or maths.dtype)
        if is_symmetric:
            return Fitted({"scale": scale, "zero": middle}, divisor)
        zero = select(scale.equals(0.0), middle, maths.nearest(maths.steps(below, *divisor), 0, 15).to(F32))
        return Fitted({"scale": scale, "zero": zero}, [zero, *divisor])

    def code(maths: Maths, w: Expr, *terms: Expr) -> Expr:
        zero, *divisor = (middle, *terms) if is_symmetric else terms
        return maths.nearest(maths.steps(w, *divisor), 0.0 - zero, 15.0 - zero) + zero.to(I32)

    return Rounding(fit, code, statistic)


_GPTQS_RULES: dict[str, Any] = {
    "rounding": _to_nearest(Statistic.PEAK, FLOAT16),
    "asymmetric": _to_nearest(Statistic.RANGE, FLOAT16),
    "scale_dtype": FLOAT16,
}


@cache
def gptq(name: str, width: int = 4) -> Scheme:
    """3-bit codes run on from one int32 into the next, so no layout says where they are."""
    count = 32 // width
    tensors = [
        plain("qweight", "q", bits(width), container=INT32, layout=f"KN{count}k"),
        plain("qzeros", "zero", bits(width), GROUP, container=INT32, layout=f"KN{count}n"),
        plain("scales", "scale", FLOAT, GROUP, layout="KN"),
        Tensor(G_IDX, container=INT32, shape=lambda layer: (layer.k,), default=0),
    ]
    return Scheme(
        name, tensors, groups=(128,), method="gptq", **_GPTQS_RULES, **_with_zero_points(1 if name == "gptq" else 0),
    )  # fmt: skip


def _fit_ct(g: Group, *, is_symmetric: bool) -> Fitted:
    """compressed-tensors counts its codes from -8, and rounds every step to the model's type."""
    maths, zero = g.maths, const(0, F32)
    if is_symmetric:
        scale = maths.rounded(maths.divide(g.peak, 7.5))
    else:
        low = minimum(g.low, 0.0)
        scale = maths.rounded(maths.divide(maths.rounded(maximum(g.high, 0.0) - low), 15))
        steps = maths.rounded(maths.divide(low, scale))
        zero = maths.nearest(maths.rounded(-8.0 - steps), -8, 7).to(F32)
        zero = select(low.equals(0.0) & scale.equals(0.0), 0.0, zero)
    scale = or_epsilon(scale, maths)
    divisor = maths.model_divisor(scale)
    return Fitted({"scale": scale, "zero": zero + 8.0}, divisor if is_symmetric else [zero, *divisor])


def _ct_code(maths: Maths, w: Expr, *divisor: Expr) -> Expr:
    return maths.nearest(maths.quotient(w, *divisor), -8, 7) + 8


def _ct_shifted_code(maths: Maths, w: Expr, zero: Expr, *divisor: Expr) -> Expr:
    return maths.nearest(maths.rounded(maths.quotient(w, *divisor) + zero), -8, 7) + 8


def _mlx(width: int) -> Scheme:
    highest = (1 << width) - 1

    def fit(g: Group) -> Fitted:
        """The scale is adjusted so that 0 and the extreme farther from it both have codes."""
        maths = g.maths
        starts_low = maths.magnitude(g.low) > maths.magnitude(g.high)
        edge, step = select(starts_low, g.low, g.high), maximum(maths.divide(g.high - g.low, highest), 1e-7)
        step = select(starts_low, step, step * -1.0)
        steps = maths.whole(maths.divide(edge, step))
        scale, bias = (
            select(steps.equals(0.0), step, maths.divide(edge, steps)),
            select(steps.equals(0.0), 0.0, edge),
        )
        return Fitted({"scale": scale, "bias": bias}, [bias, *maths.divisor(scale)])

    def code(maths: Maths, w: Expr, bias: Expr, *divisor: Expr) -> Expr:
        return maths.nearest(maths.steps(w - bias, *divisor), 0, highest)

    tensors = [
        plain("weight", "q", bits(width), container=DTYPES["uint32"]),
        plain("scales", "scale", FLOAT, GROUP),
        plain("biases", "bias", FLOAT, GROUP),
    ]
    return Scheme(
        f"mlx{width}", tensors, biased, groups=(64, 32, 128), rounding=Rounding(fit, code, Statistic.RANGE),
        hold=hold_bias, keeps="it has a bias for a zero point, and adding that would round", rounds_products=True,
        method="mlx", settings={"mode": "affine", "bits": width},
    )  # fmt: skip


@cache
def nf4(group: int = 64, nested_group: int = 0) -> Scheme:
    """Its groups cross rows, so the engine sees one long row. With a nested group, the scales are quantised too."""

    def flat(per: int) -> Callable[..., tuple[int]]:
        return lambda layer: (ceil_div(layer.k, per),)

    tensors = [
        Tensor("weight", [Field("q", UINT4, is_big=True)], UINT8, shape=lambda layer: (*flat(2)(layer), 1)),
        plain("weight.absmax", "scale", UINT8 if nested_group else FLOAT32, GROUP, shape=flat(group)),
        plain("weight.quant_map", "levels", FLOAT32, TABLE, shape=lambda layer: (16,)),
        Tensor(NF4_STATE, container=UINT8),
    ]
    scheme = Scheme("nf4", tensors, table=(), groups=(group,), method="bitsandbytes")
    if not nested_group:
        return scheme
    per = group * nested_group
    nested = [
        plain("weight.nested_absmax", "outer", FLOAT32, per, shape=flat(per)),
        plain("weight.nested_quant_map", "inner", FLOAT32, TABLE, shape=lambda layer: (256,)),
        plain(NF4_OFFSET, "offset", FLOAT32, EXPERT, shape=lambda layer: ()),
    ]
    return replace(
        scheme, tensors=tensors + nested, terms=lambda f: Terms(f.inner(f.scale) * f.outer + f.offset)
    )


_AWQ = Scheme(
    "awq",
    [
        plain("qweight", "q", UINT4, container=INT32, layout="KN 2n@1 4n@2"),
        plain("qzeros", "zero", UINT4, GROUP, container=INT32, layout="KN 2n@1 4n@2"),
        plain("scales", "scale", FLOAT, GROUP, layout="KN"),
    ],
    groups=(128,), method="awq", **_GPTQS_RULES, **_with_zero_points(),
)  # fmt: skip
_MATMULNBITS = Scheme(
    "matmulnbits",
    [
        plain(
            "qweight", "q", UINT4, container=UINT8, layout="NK{group}k",
            shape=lambda layer: (layer.n, layer.groups, layer.group // 2),
        ),
        plain("qzeros", "zero", UINT4, GROUP, container=UINT8, layout="NK2k", default=MIDDLE_CODE),
        plain("scales", "scale", FLOAT, GROUP),
        Tensor(G_IDX, container=INT32, shape=lambda layer: (layer.k,), default=0),
    ],
    rounding=_to_nearest(Statistic.FIRST_PEAK), asymmetric=_to_nearest(Statistic.RANGE), **_with_zero_points(),
)  # fmt: skip
_CT_INT4 = Scheme(
    "ct_int4",
    [
        plain("weight_packed", "q", UINT4, container=INT32, layout="NK8k"),
        plain("weight_scale", "scale", FLOAT, GROUP),
        plain("weight_zero_point", "zero", UINT4, GROUP, container=INT32, layout="NK8n", default=MIDDLE_CODE),
        Tensor(SHAPE, container=DTYPES["int64"], shape=lambda layer: (2,)),
    ],
    groups=(128,), rounding=Rounding(partial(_fit_ct, is_symmetric=True), _ct_code),
    asymmetric=Rounding(partial(_fit_ct, is_symmetric=False), _ct_shifted_code, Statistic.RANGE),
    method=COMPRESSED, settings={"format": "pack-quantized", "type": "int", "num_bits": 4, "strategy": "group"},
    **_with_zero_points(),
)  # fmt: skip

SCHEMES = (gptq("gptq", 4), gptq("gptq_v2", 4), _AWQ, _MATMULNBITS, _CT_INT4, _mlx(4), _mlx(8), nf4(64, 0))
