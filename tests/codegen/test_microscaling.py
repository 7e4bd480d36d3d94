"""float4_e2m1fn and float8_e8m0fnu, the codes and the scales of the MX formats."""

import ml_dtypes
import numpy as np
import pytest

import restride as rs
from tests.codegen.test_casts import every_value, inputs
from tests.support import oracle
from tests.support.backends import need

FLOAT4, POWERS = "float4_e2m1fn", "float8_e8m0fnu"
CODES = np.arange(16, dtype=np.uint8)
VALUES = CODES.view(ml_dtypes.float4_e2m1fn)


def packed(values):
    codes = values.view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def floats(given):
    x = inputs(given)
    return x[: len(x) // 2 * 2]


def to_float4(x, **rules):
    """It has no NaN and no infinity."""
    exact = oracle.exact(x)
    return oracle.rounded(np.where(np.isnan(exact), 0, exact), FLOAT4, saturate=True, **rules)


@pytest.mark.parametrize("wanted", ["float32", "bfloat16", "float8_e4m3fn", "int8"])
def test_from_float4(cpu, wanted):
    expected = oracle.rounded(VALUES.astype(np.float64), wanted)
    result = rs.convert(packed(VALUES), rs.Format("C", FLOAT4), "C", dtype=wanted, sizes={"C": 16})
    oracle.assert_same(result, expected)
    oracle.assert_same(rs.convert(VALUES, "C", "C", dtype=wanted), expected)


@pytest.mark.parametrize("rounding", ["nearest", "toward_zero"])
@pytest.mark.parametrize("given", ["float64", "float32", "float16", "int8"])
def test_to_float4(cpu, given, rounding):
    x = floats(given)
    expected = to_float4(x, toward_zero=rounding == "toward_zero")
    oracle.assert_same(rs.convert(x, "C", "C", dtype=FLOAT4, rounding=rounding), packed(expected))


def test_the_oracle_rounds_to_float4_as_ml_dtypes_does():
    x = floats("float32")
    x = x[~np.isnan(x)]
    oracle.assert_same(to_float4(x), x.astype(ml_dtypes.float4_e2m1fn))


@pytest.mark.usefixtures("_affordable_kernels")
def test_float4_with_scales_in_another_layout(backend):
    x = np.random.default_rng(0).normal(0, 3, (6, 64)).astype(np.float32)
    scales = np.float32([0.5, 1, 2, 0.3, 7, 1])
    fmt = rs.Format("KN", FLOAT4, quant=rs.Quant(scales, block={"N": 1}))
    codes = to_float4(x.T.copy() / scales)
    oracle.assert_same(backend.convert(x, "NK", fmt), packed(codes))
    back = backend.convert(packed(codes), fmt, "NK")
    oracle.assert_same(back, (codes.astype(np.float32) * scales).T)


def test_padding_of_float4_holds_a_value_of_it():
    assert rs.convert(np.ones(1), "C", rs.Format("C2c", FLOAT4, fill=-1.5)).item() == 0xB2
    with pytest.raises(rs.FormatError, match="fill 7 is beyond the range"):
        rs.convert(np.ones(1), "C", rs.Format("C2c", FLOAT4, fill=7))


def test_permute_leaves_a_byte_for_each_float4():
    x = VALUES.reshape(2, 8)
    oracle.assert_same(rs.permute(x, (1, 0)), x.T)
    on_jax = need("jax").device_put(x, need("jax").devices("cpu")[0])
    oracle.assert_same(np.asarray(rs.permute(on_jax, (1, 0))), x.T)
    oracle.assert_same(np.asarray(rs.convert(on_jax, "RC", "RC")), packed(x))


def test_from_powers_of_two(backend):
    x = every_value(POWERS)
    oracle.assert_same(backend.convert(x, "C", "C", dtype="float32"), x.astype(np.float32))


def nearest_powers(x, *, toward_zero=False, saturate=False):
    """Ties go up. Its NaN also stands for 0, for what is negative and for what is too large."""
    x = oracle.exact(x)
    fraction, exponent = np.frexp(x)
    codes = np.maximum(exponent + 126 + ((fraction >= 0.75) & (not toward_zero)), 0)
    codes = np.where(x == np.inf, 255, np.minimum(codes, 254 if toward_zero else 255))
    codes = np.where(x > 0, np.minimum(codes, 255 - saturate), 0 if saturate else 255)
    return np.where(np.isnan(x), 255, codes).astype(np.uint8)


@pytest.mark.parametrize("given", ["float64", "float32", "float16"])
@pytest.mark.parametrize("rules", [{}, {"saturate": True}, {"rounding": "toward_zero"}], ids=str)
def test_to_powers_of_two(backend, given, rules):
    if backend.compiles_slowly and (rules or given != "float32"):
        pytest.skip("this device compiles slowly, so it takes one cast")
    x = inputs(given)
    expected = nearest_powers(x, toward_zero="rounding" in rules, saturate="saturate" in rules)
    oracle.assert_same(backend.convert(x, "C", "C", dtype=POWERS, **rules).view(np.uint8), expected)


def test_the_oracle_rounds_normal_floats_to_powers_as_ml_dtypes_does():
    x = inputs("float32")
    x = x[~((x > 0) & (x < 2.0**-126))]
    with np.errstate(all="ignore"):
        oracle.assert_same(nearest_powers(x), x.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8))


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        ([1, np.nan], FLOAT4, "it holds NaN"),
        ([1, 9.0], FLOAT4, "holds at most 6"),
        ([0.1, 0.2], FLOAT4, "would leave little"),
        ([1, 0], POWERS, "0 or a negative value"),
        ([1, -2.0], POWERS, "0 or a negative value"),
    ],
)
def test_the_command_refuses_what_they_cannot_hold(restride, values, dtype, message):
    np.save("x.npy", values)
    assert message in restride.refuses(f"convert x.npy y.safetensors --from C --to C --dtype {dtype}")


def test_the_command_writes_float4_and_reads_it_back(restride):
    np.save("x.npy", x := VALUES.astype(np.float32).reshape(2, 8))
    restride(f"convert x.npy y.safetensors --from RC --to CR --dtype {FLOAT4}")
    restride("convert y.safetensors z.npy --to RC --dtype float32")
    oracle.assert_same(np.load("z.npy"), x)
