"""Bad input to `restride.weights`: each error names the tensor."""

import numpy as np
import pytest

import restride as rs
from tests.weights.reference import GGUF, GROUPED, Quantised, weight

pytestmark = pytest.mark.usefixtures("_affordable_kernels")

quantize, dequantize, repack = rs.weights.quantize, rs.weights.dequantize, rs.weights.repack


def packed(scheme, layer=None, **changes):
    tensors = (layer or Quantised.random()).packed(scheme) | changes
    return {key: values for key, values in tensors.items() if values is not None}


def with_zero_point(value, others=(1, 15)):
    layer = Quantised.random(zero_points=others)
    layer.zero_points[5, 2] = value
    return layer


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("scheme", "symmetric"), [("q4_0", True), ("q8_0", True), ("awq", True), ("awq", False)]
)
def test_weights_that_are_not_finite(backend, scheme, symmetric, value):
    w = weight()
    w[11, 70] = value
    with pytest.raises(rs.ArgumentError, match=r"^w has a NaN.* group 2 of output 11"):
        quantize(backend.put(w), scheme, group=32, symmetric=symmetric)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_nan_of_any_dtype_in_a_short_last_group(dtype):
    w = weight(k=37, dtype=dtype)
    w[15, 36] = np.nan
    with pytest.raises(rs.ArgumentError, match=r"^w has a NaN.* group 1 of output 15"):
        quantize(w, "matmulnbits")


@pytest.mark.parametrize("scheme", ["awq", *GGUF])
def test_a_scale_that_overflows(backend, scheme):
    w = weight()
    w[9, 255] = 1e7
    with pytest.raises(rs.ArgumentError, match=r"^w is too large.* group 7 of output 9 overflows float16"):
        quantize(backend.put(w), scheme, group=32)


@pytest.mark.parametrize(
    ("w", "scheme", "options", "message"),
    [
        (weight(), "q7_k", {}, "unknown scheme 'q7_k'; choose from gptq, "),
        (weight()[0], "awq", {}, r"w has shape \(256,\)"),
        (weight()[:0], "awq", {}, r"w has shape \(0, 256\)"),
        (weight(dtype="int8"), "awq", {}, "w has dtype int8"),
        ([[1.0]], "awq", {}, "w cannot be read"),
        (weight(k=96), "gptq", {}, "w has K = 96, which gptq cannot divide into groups of 128"),
        (weight(k=96), "awq", {"group": 64}, "w has K = 96"),
        (weight(k=48), "q4_0", {}, "w has K = 48"),
        (weight(k=36), "gptq", {"group": 12}, "w has K = 36, but gptq needs a multiple of 8"),
        (weight(n=12), "awq", {}, "w has N = 12"),
        (weight(), "q8_0", {"group": 64}, "w cannot have groups of 64 in q8_0"),
        (weight(), "matmulnbits", {"group": 48}, "power of two"),
        (weight(), "matmulnbits", {"group": 8}, "from 16 up"),
        (weight(), "awq", {"group": 0}, "group is 0"),
        (weight(), "awq", {"group": 32.0}, "group must be a whole number"),
        (weight(), "q4_0", {"symmetric": False}, "always symmetric"),
        (abs(weight()), "gptq", {"symmetric": False}, "w has a zero point of 0.*use gptq_v2"),
    ],
)
def test_what_cannot_be_quantised(w, scheme, options, message):
    with pytest.raises(rs.Error, match=message):
        quantize(w, scheme, **options)


@pytest.mark.parametrize("scheme", GROUPED)
@pytest.mark.parametrize("key", ["qweight", "scales"])
def test_a_missing_tensor(scheme, key):
    with pytest.raises(rs.ArgumentError, match=f"^{key} is missing"):
        dequantize(packed(scheme, **{key: None}), scheme, k=96)


def zeros(*shape, dtype="int32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("scheme", "changes", "options", "message"),
    [
        ("awq", {"qzeros": None}, {}, "^qzeros is missing"),
        ("q4_0", {"blocks": None}, {}, "^blocks is missing"),
        ("gptq", {"scales": zeros(16, 3, dtype="f2")}, {}, r"^scales has shape \(16, 3\)"),
        ("gptq", {"scales": zeros(48, dtype="f2")}, {}, r"^scales has shape \(48,\)"),
        ("gptq", {"scales": zeros(2, 16, dtype="f2")}, {}, r"^qzeros .* scales of shape \(2, 16\)"),
        ("gptq", {"scales": zeros(3, 16)}, {}, "^scales has dtype int32"),
        ("awq", {"scales": zeros(5, 16, dtype="f2"), "qzeros": zeros(5, 2)}, {}, "^scales has 5 groups"),
        ("awq", {"qweight": zeros(12, 16)}, {}, r"^scales .* qweight of shape \(12, 16\)"),
        ("awq", {"qweight": zeros(96, 2, dtype="f4")}, {}, "^qweight has dtype float32"),
        ("awq", {"qweight": zeros(192)}, {}, r"^qweight has shape \(192,\)"),
        ("awq", {"qweight": "text"}, {}, "^qweight cannot be read"),
        ("awq", {"qweight": zeros(96, 4), "qzeros": zeros(3, 4)}, {}, "^scales .* a 4-bit awq qweight"),
        ("gptq", {"qweight": zeros(18, 16), "qzeros": zeros(3, 3)}, {}, r"^qzeros has shape \(3, 3\)"),
        ("gptq", {"g_idx": zeros(95)}, {}, r"^g_idx has shape \(95,\)"),
        ("gptq", {"g_idx": zeros(96) + 3}, {}, "^g_idx runs from 3 to 3"),
        ("gptq", {"g_idx": zeros(96) - 1}, {}, "^g_idx runs from -1"),
        ("gptq", {"g_idx": zeros(96, dtype="f4")}, {}, "^g_idx has dtype float32"),
        ("gptq", {"qzeros": zeros(3, 2) - 1}, {}, "^qzeros stores 15 .* stored_15"),
        ("gptq", {}, {"stored_15": 15}, "^stored_15 is 15"),
        ("gptq", {}, {"k": 90}, "^qweight holds K = 96, but k is 90"),
        ("matmulnbits", {}, {}, "^qweight .* give k; it is from 65 to 96"),
        ("matmulnbits", {}, {"k": 64}, "^qweight .* not 64"),
        (
            "matmulnbits",
            {"qweight": zeros(16, 3, 32, dtype="u1")},
            {"k": 96},
            "^qweight .* another bit width",
        ),
        ("matmulnbits", {"scales": zeros(3, 16, dtype="f2")}, {"k": 96}, r"^scales .* needs \(16, 3\)"),
        ("matmulnbits", {"qzeros": zeros(16, 3, dtype="u1")}, {"k": 96}, r"^qzeros .* needs \(16, 2\)"),
        ("matmulnbits", {"qzeros": zeros(16, 2, dtype="i4")}, {"k": 96}, "^qzeros has dtype int32"),
        ("q4_0", {"blocks": zeros(16, 34, dtype="u1")}, {}, "^blocks has rows of 34 bytes"),
    ],
)
def test_tensors_that_do_not_fit_together(scheme, changes, options, message):
    with pytest.raises(rs.Error, match=message):
        dequantize(packed(scheme, **changes), scheme, **options)
    with pytest.raises(rs.Error, match=message):
        repack(packed(scheme, **changes), scheme, scheme, **options)


def test_dequantize_needs_a_mapping_and_a_float_type():
    with pytest.raises(rs.ArgumentTypeError, match="tensors must map"):
        dequantize(zeros(16, 18, dtype="u1"), "q4_0")
    with pytest.raises(rs.ArgumentTypeError, match="dtype is int8"):
        dequantize(packed("awq"), "awq", dtype="int8")


SYMMETRIC = {"zero_points": (8, 8)}
SHUFFLED = np.arange(96, dtype=np.int32) % 3


@pytest.mark.parametrize(
    ("src", "dst", "layer", "changes", "message"),
    [
        (
            "awq",
            "gptq",
            with_zero_point(0),
            {},
            "^qzeros has a zero point of 0 for group 2 of output 5.*gptq_v2",
        ),
        ("gptq_v2", "gptq", with_zero_point(0), {}, "^qzeros .*use gptq_v2"),
        ("gptq", "awq", with_zero_point(16), {}, "^qzeros has a zero point of 16"),
        ("awq", "q4_0", with_zero_point(7, (8, 8)), {}, "^qzeros has a zero point of 7.* always 8"),
        ("gptq", "awq", None, {"g_idx": SHUFFLED}, "^g_idx has an activation order"),
        ("matmulnbits", "awq", None, {"g_idx": SHUFFLED}, "^g_idx has an activation order"),
        (
            "gptq",
            "q4_0",
            Quantised.random(group=48, **SYMMETRIC),
            {},
            "^scales .* 1 x 48 weights, but q4_0 has one for each 1 x 32",
        ),
        ("awq", "matmulnbits", Quantised.random(group=24), {}, "^scales .* 1 x 24 weights, .* 1 x 16"),
        ("gptq", "awq", Quantised.random(group=64), {}, "^qweight has K = 96, which awq cannot divide"),
        ("matmulnbits", "gptq", Quantised.random(n=5), {}, "^qweight has N = 5"),
        (
            "awq",
            "q4_0",
            Quantised.random(dtype="float32", **SYMMETRIC),
            {},
            "^scales gives values .* float16",
        ),
        ("q4_0", "q8_0", None, {}, "^blocks has 4-bit codes"),
        ("q4_0", "awq", None, {"scales": zeros(1)}, "^scales is no tensor of q4_0"),
    ],
)
def test_what_the_target_cannot_hold(src, dst, layer, changes, message):
    with pytest.raises(rs.ArgumentError, match=message):
        repack(packed(src, layer, **changes), src, dst, k=96, stored_15=16)


def test_8_bit_codes_are_never_requantised():
    with pytest.raises(rs.ArgumentError, match=r"^blocks has 8-bit codes.*dequantize and then quantize"):
        repack(quantize(weight(), "q8_0"), "q8_0", "q4_0")


@pytest.mark.parametrize(("k", "fitting"), [(576, 64), (200, -1)])
def test_a_group_that_does_not_divide_k_names_one_that_does(k, fitting):
    w = np.ones((8, k), np.float32)
    with pytest.raises(rs.ArgumentError, match=f"give group={fitting},"):
        rs.weights.quantize(w, "awq", group=128)
    np.testing.assert_allclose(dequantize(quantize(w, "awq", group=fitting), "awq"), w, atol=0.07)


def test_nvfp4_ct_refuses_float16_weights_whose_global_scale_overflows(backend):
    def layer(steps):
        w = np.random.default_rng(0).uniform(-1, 1, (16, 64))
        return (w / abs(w).max() * steps * 2.0**-15).astype("float16")

    for steps in (1344, 10):
        with pytest.raises(rs.ArgumentError, match=r"^w is too small for nvfp4_ct.* cast it to float32"):
            rs.weights.quantize(backend.put(layer(steps)), "nvfp4_ct")
    for w in (layer(1345), layer(0), layer(10).astype("float32")):
        restored = backend.get(
            rs.weights.dequantize(rs.weights.quantize(backend.put(w), "nvfp4_ct"), "nvfp4_ct")
        )
        assert np.linalg.norm(restored - w) <= 0.12 * np.linalg.norm(w.astype("float32"))
