"""`repack` between families of schemes: the same values, or a refusal that says what would be lost."""

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.weights.formats import scheme_of, tensors_of
from tests.weights.reference import Quantised, assert_tensors, on, weight

pytestmark = pytest.mark.usefixtures("_affordable_kernels")

quantize, dequantize, repack = rs.weights.quantize, rs.weights.dequantize, rs.weights.repack


def layer_in(scheme, dtype="float16", **options):
    if scheme in ("q4_k", "iq4_nl", "nvfp4_gguf", "nf4", "q6_k"):
        return tensors_of(scheme)
    # Without the tiny rows, whose exponents lie far from the others'.
    return quantize(np.delete(weight(18, 256, dtype), [6, 7], 0), scheme, **options)


ASYMMETRIC = {"symmetric": False}
LOSSLESS = [
    ("ct_int4", ASYMMETRIC, ["gptq_v2", "awq", "matmulnbits", "mlx4"]),
    ("ct_int4", {"dtype": "bfloat16"}, ["gptq", "q4_0", "mlx4"]),
    ("gptq", {}, ["ct_int4", "q4_0", "mlx4"]),
    ("awq", ASYMMETRIC, ["ct_int4"]),
    ("q4_0", {}, ["mlx4", "ct_int4", "q4_1"]),
    ("mlx4", {}, ["q4_1"]),
    ("q4_1", {}, ["mlx4"]),
    (
        "mxfp4",
        {},
        ["mxfp4_ct", "mxfp4_mlx", "mxfp4_gguf", "mxfp8", "nvfp4_modelopt", "nvfp4_ct", "nvfp4_gguf"],
    ),
    ("mxfp4_gguf", {}, ["mxfp4"]),
    ("nvfp4_modelopt", {}, ["nvfp4_gguf"]),
    ("nvfp4_gguf", {}, ["nvfp4_modelopt"]),
    ("fp8_block", {}, ["fp8_block_ct"]),
    ("fp8_block_ct", {}, ["fp8_block"]),
    ("fp8_tensor", {}, ["fp8_channel", "fp8_block"]),
    ("q4_k", {}, ["mlx4"]),
    ("iq4_nl", {}, ["q8_0"]),
    ("q6_k", {}, ["q6_k"]),
    ("nf4", {}, ["nf4"]),
]


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("src", "options", "dst"), [(src, options, dst) for src, options, targets in LOSSLESS for dst in targets]
)
def test_no_value_changes(backend, src, options, dst):
    if backend.compiles_slowly and (src, dst) not in [("mxfp4", "nvfp4_gguf"), ("q4_k", "mlx4")]:
        pytest.skip("this device compiles slowly, so it takes a sample of the pairs")
    tensors = layer_in(src, **options)
    result = {key: backend.get(each) for key, each in repack(on(backend, tensors), src, dst).items()}
    np.testing.assert_array_equal(dequantize(result, dst, k=256), dequantize(tensors, src))
    assert_tensors(result, repack(tensors, src, dst))


@pytest.mark.parametrize(
    ("case", "through"),
    [
        ("ct_int4_sym", "matmulnbits"),
        ("ct_int4_asym", "matmulnbits"),
        ("mxfp4", "mxfp4_gguf"),
        ("mxfp4_gguf", "mxfp4_mlx"),
        ("nvfp4_modelopt", "nvfp4_gguf"),
        ("fp8_block_ct", "fp8_block"),
    ],
)
def test_the_way_back_gives_the_librarys_bytes(case, through):
    tensors, scheme = tensors_of(case), scheme_of(case)
    k = dequantize(tensors, scheme).shape[1]
    assert_tensors(repack(repack(tensors, scheme, through), through, scheme, k=k), tensors)


@pytest.mark.parametrize(("src", "dst"), [("ct_int4", "gptq"), ("q4_0", "awq"), ("mxfp4", "nvfp4_ct")])
def test_a_stack_of_experts(src, dst):
    w = np.stack([weight(seed=seed)[8:] * 4.0**seed for seed in range(3)]).astype(np.float16)
    tensors = quantize(w, src)
    np.testing.assert_array_equal(dequantize(repack(tensors, src, dst), dst), dequantize(tensors, src))


def test_biases_are_as_narrow_as_they_can_be():
    assert repack(layer_in("ct_int4"), "ct_int4", "mlx4")["biases"].dtype == np.float16
    assert repack(layer_in("gptq"), "gptq", "mlx4")["biases"].dtype == np.float16
    assert repack(layer_in("ct_int4", **ASYMMETRIC), "ct_int4", "mlx4")["biases"].dtype == np.float32


@pytest.mark.parametrize(("src", "dst"), [("nvfp4_modelopt", "nvfp4_ct"), ("nvfp4_ct", "nvfp4_modelopt")])
def test_nvfp4s_global_scale_is_inverted_and_nothing_else_changes(src, dst):
    codes, scales, overall = layer_in(src).values()
    result = list(repack(layer_in(src), src, dst).values())
    oracle.assert_same(result[0], codes)
    oracle.assert_same(result[1], scales)
    assert result[2].item() == (np.float32(1) / overall).item()


def test_the_exponents_of_mxfp4_may_span_17_apart_from_blocks_of_zeros():
    blocks = np.full((1, 4, 16), 0x21, np.uint8)
    blocks[0, 2:] = 0x80
    tensors = {"blocks": blocks, "scales": np.uint8([[100, 117, 0, 200]])}
    result = repack(tensors, "mxfp4", "nvfp4_modelopt")
    np.testing.assert_array_equal(dequantize(result, "nvfp4_modelopt"), dequantize(tensors, "mxfp4"))
    tensors["scales"][0, 0] = 99
    with pytest.raises(rs.ArgumentError, match=r"^scales gives values in group 0 of output 0.* 17 exponents"):
        repack(tensors, "mxfp4", "nvfp4_modelopt")


@pytest.mark.parametrize(
    ("src", "options", "dst", "message"),
    [
        ("mlx4", {}, "gptq", "^biases would be lost in gptq"),
        ("mlx4", {"dtype": "float32"}, "q4_1", "^scales gives values in group .* float16"),
        ("ct_int4", ASYMMETRIC, "q4_0", "^weight_zero_point has a zero point of .* always 8"),
        ("ct_int4", {"group": 16}, "q4_0", "^weight_scale has a scale for each 1 x 16 weights"),
        ("ct_int4", {"dtype": "float32"}, "mlx4", "^weight_scale gives values .* would round"),
        ("nf4", {}, "ct_int4", "^weight has codes that stand for other values"),
        ("mxfp4", {}, "q4_0", "^blocks has codes that stand for other values"),
        ("mxfp4", {}, "q8_0", "^blocks has 4-bit codes"),
        ("mxfp8", {}, "mxfp4", "^weight has 8-bit codes"),
        ("nvfp4_ct", {}, "mxfp4", "^weight_scale has a scale for each 1 x 16 weights"),
        ("fp8_block", {}, "mxfp8", "^weight_scale_inv gives values .* powers of two"),
        ("fp8_channel", {}, "fp8_block", "^weight_scale has a scale for each 1 x 256 weights"),
        ("q4_0", {}, "q4_k", "^blocks cannot be repacked to q4_k"),
    ],
)
def test_what_would_be_lost(src, options, dst, message):
    with pytest.raises(rs.ArgumentError, match=message):
        repack(layer_in(src, **options), src, dst)


def test_only_the_codes_that_occur_must_keep_their_values(backend):
    """The bias, -8 x scale, is exact, and so is its sum with code 8 x scale. That with code 9 x scale is rounded."""
    tensors = {
        "weight_packed": np.full((1, 4), 0x88888888, np.uint32).view(np.int32),
        "weight_scale": np.float32([[1 + 2**-23]]),
        "weight_shape": np.int64([1, 32]),
    }
    result = repack(on(backend, tensors), "ct_int4", "mlx4")
    assert not backend.get(dequantize(result, "mlx4")).any()
    tensors["weight_packed"][0, 3] |= 1
    with pytest.raises(rs.ArgumentError, match="would round"):
        repack(on(backend, tensors), "ct_int4", "mlx4")


def test_nvfp4_goes_to_gguf_only_in_whole_records():
    with pytest.raises(rs.ArgumentError, match="K = 48, but nvfp4_gguf needs a multiple of 64"):
        repack(quantize(weight(k=48), "nvfp4_modelopt"), "nvfp4_modelopt", "nvfp4_gguf")


def test_float_zero_points_move_only_if_they_are_whole():
    layer = Quantised.random()
    tensors = layer.packed("matmulnbits") | {"qzeros": layer.zero_points.astype(np.float16)}
    assert_tensors(repack(tensors, "matmulnbits", "awq", k=96), layer.packed("awq"))
    tensors["qzeros"][3, 1] = 2.5
    with pytest.raises(rs.ArgumentError, match=r"group 1 of output 3 .* whole numbers"):
        repack(tensors, "matmulnbits", "awq", k=96)


@pytest.mark.parametrize("group", [96, -1])
def test_matmulnbits_divides_a_group_that_is_no_power_of_two(group):
    tensors = rs.weights.quantize(weight(16, 384, "float16"), "awq", group=group)
    values = rs.weights.dequantize(rs.weights.repack(tensors, "awq", "matmulnbits"), "matmulnbits", k=384)
    oracle.assert_same(values, rs.weights.dequantize(tensors, "awq"))
