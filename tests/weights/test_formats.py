"""Each format against the bytes and the values of its own library, alone and in stacks of experts."""

import math

import ml_dtypes
import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import Placed
from tests.support.internals import launches, older_x86
from tests.weights.formats import CASES, WRITTEN, input_of, options_of, scheme_of, tensors_of, values_of
from tests.weights.reference import GROUPED, Quantised, assert_tensors, gptq_words, on, weight

pytestmark = pytest.mark.usefixtures("_affordable_kernels")

quantize, dequantize = rs.weights.quantize, rs.weights.dequantize
SAMPLE = ("nvfp4_ct", "q5_0", "q4_k", "nf4_double")


@pytest.fixture
def device(backend, case, request):
    if backend.compiles_slowly and case not in SAMPLE and not request.config.getoption("--slow"):
        pytest.skip("this device compiles slowly, so it takes all formats only with --slow")
    return backend


def guarded(backend, tensors):
    return {key: Placed(backend, values).array if values.ndim else values for key, values in tensors.items()}


def check_reads(backend, case):
    result = dequantize(guarded(backend, tensors_of(case)), scheme_of(case))
    np.testing.assert_array_equal(backend.get(result), values_of(case), strict=True)


def check_rounds_once(cpu, case, dtype):
    """A CPU looks these up in a table of each group's values."""
    result = dequantize(guarded(cpu, tensors_of(case)), scheme_of(case), dtype=dtype)
    np.testing.assert_array_equal(result, values_of(case).astype(result.dtype))


def check_writes(backend, case):
    result = quantize(Placed(backend, input_of(case)).array, scheme_of(case), **options_of(case))
    assert_tensors(result, tensors_of(case), backend.get)


@pytest.mark.sanitizer
@pytest.mark.parametrize("case", CASES)
def test_values_are_the_librarys(device, case):
    check_reads(device, case)


@pytest.mark.parametrize("case", CASES)
def test_narrow_values_are_the_librarys_rounded_once(cpu, case):
    check_rounds_once(cpu, case, "bfloat16")


@pytest.mark.sanitizer
@pytest.mark.parametrize("case", WRITTEN)
def test_bytes_are_the_librarys(device, case):
    check_writes(device, case)


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["baseline", "avx2"])
def test_as_built_for_older_x86(cpu, processor):
    with older_x86(processor):
        for case in CASES:
            check_reads(cpu, case)
            check_rounds_once(cpu, case, "float16")
        for case in WRITTEN:
            check_writes(cpu, case)


@pytest.mark.slow
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", WRITTEN)
def test_a_gpu_gives_the_cpus_bits_for_a_large_stack(gpu, case, dtype):
    if gpu.compiles_slowly and (case not in (*SAMPLE, "fp8_block_ct", "ct_int4_asym") or dtype == "float16"):
        pytest.skip("this device compiles slowly, so it takes a sample of the formats")
    w, scheme = np.stack([weight(136, 1280, dtype, seed) for seed in range(2)]), scheme_of(case)
    expected = quantize(w, scheme, **options_of(case))
    tensors = quantize(gpu.put(w), scheme, **options_of(case))
    assert_tensors(tensors, expected, gpu.get)
    oracle.assert_same(
        gpu.get(dequantize(tensors, scheme, dtype=dtype)), dequantize(expected, scheme, dtype=dtype)
    )


@pytest.mark.parametrize(
    "case",
    [
        case if case in SAMPLE else pytest.param(case, marks=pytest.mark.slow)
        for case in WRITTEN
        if "block" not in case
    ],
)
def test_long_rows_give_what_their_pieces_do(case):
    """A CPU has another kernel for rows that are whole vectors of groups, and cuts those that are very long."""
    w, scheme = np.tile(input_of(case), 80), scheme_of(case)
    values = dequantize(quantize(w, scheme, **options_of(case)), scheme)
    np.testing.assert_array_equal(values, np.tile(values_of(case), 80))


def stacked(layers):
    return {key: np.stack([layer[key] for layer in layers]) for key in layers[0]}


def check_stack(backend, w, scheme, **options):
    with launches() as alone:
        layers = [quantize(expert, scheme, **options) for expert in w]
    with launches() as together:
        tensors = quantize(backend.put(w), scheme, **options)
    assert_tensors(tensors, stacked(layers), backend.get)
    # Scales that are transposed take one more.
    assert len(together) <= len(alone) // len(w) + (scheme in GROUPED[:3])
    k = w.shape[-1]
    expected = np.stack([dequantize(layer, scheme, k=k) for layer in layers])
    oracle.assert_same(backend.get(dequantize(tensors, scheme, k=k)), expected)


@pytest.mark.parametrize("case", WRITTEN)
def test_a_stack_of_experts_is_each_expert_on_its_own(cpu, case):
    w = input_of(case)
    check_stack(cpu, np.stack([w, w[::-1] * 3, w / 5]), scheme_of(case), **options_of(case))


@pytest.mark.parametrize(
    ("scheme", "group"), [("gptq", 32), ("awq", 32), ("gptq_v2", 48), ("matmulnbits", 64), ("q8_0", 32)]
)
def test_stacks_that_are_quantised_in_tiles(backend, scheme, group):
    if backend.compiles_slowly and scheme != "gptq":
        pytest.skip("this device compiles slowly, so it takes a sample of the formats")
    w = np.stack([weight(16, 96, seed=seed) for seed in range(3)])
    check_stack(backend, w, scheme, group=group, symmetric=scheme in ("gptq", "q8_0"))


@pytest.mark.parametrize("case", ["q3_k", "q6_k", "iq4_xs", "nvfp4_gguf"])
def test_stacks_that_are_only_read(case):
    blocks = tensors_of(case)["blocks"]
    result = dequantize({"blocks": np.stack([blocks, blocks[::-1]])}, case)
    np.testing.assert_array_equal(result, np.stack([values_of(case), values_of(case)[::-1]]))


def test_each_expert_may_have_an_activation_order_of_its_own():
    layers = [Quantised.random(seed=seed) for seed in range(2)]
    orders = [np.random.default_rng(seed).permutation(layers[0].g_idx) for seed in range(2)]
    tensors = stacked(
        [layer.packed("gptq") | {"g_idx": order} for layer, order in zip(layers, orders, strict=True)]
    )
    oracle.assert_same(dequantize(tensors, "gptq"), np.stack([*map(Quantised.dense, layers, orders)]))


@pytest.mark.parametrize("case", ["fp8_block", "mlx4"])
def test_any_strides_and_float_types(case):
    w, scheme = input_of(case), scheme_of(case)
    for given in (np.asfortranarray(w), w.astype(">f4"), w.astype(np.float64)):
        assert_tensors(quantize(given, scheme, **options_of(case)), tensors_of(case))
    tensors = {key: np.asfortranarray(values) for key, values in tensors_of(case).items()}
    oracle.assert_same(dequantize(tensors, scheme, dtype="float64"), values_of(case).astype(np.float64))


@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_block"])
def test_a_weight_large_enough_for_all_threads_and_for_streaming_stores(backend, scheme):
    if backend.compiles_slowly:
        pytest.skip("this device compiles slowly, and stacks test its large blocks")
    w = np.random.default_rng(0).standard_normal((130, 8192 + 144), np.float32)
    tensors = quantize(backend.put(w), scheme)
    codes, scales = (backend.get(each).astype(np.float32) for each in tensors.values())
    if scheme == "fp8_block":
        scales = scales.repeat(128, 0).repeat(128, 1)[:130, : w.shape[1]]
    assert abs(codes).max() == 448
    np.testing.assert_allclose(codes * scales, w, rtol=1 / 16, atol=scales.max() / 1000)
    oracle.assert_same(backend.get(dequantize(tensors, scheme)), codes * scales)


def random_bits(shape, dtype):
    """Finite. Each row has magnitudes up to its own limit, from the subnormals on, and some that are far below it."""
    rng, kind = np.random.default_rng(0), oracle.numpy_dtype(dtype)
    largest = int(np.array(ml_dtypes.finfo(kind).max).view(f"u{kind.itemsize}"))
    limits = np.linspace(8, largest, math.prod(shape[:-1])).astype(int).reshape(*shape[:-1], 1)
    bits = limits - rng.integers(0, np.minimum(limits, largest // 50), shape)
    bits = np.where(rng.random(shape) < 0.1, rng.integers(0, 8, shape), bits)
    return (bits | rng.integers(0, 2, shape) << 8 * kind.itemsize - 1).astype(f"u{kind.itemsize}").view(kind)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("scheme", ["nvfp4_ct", "nvfp4_modelopt", "mlx8", "fp8_tensor"])
def test_a_gpu_that_multiplies_gives_the_bits_of_a_cpu_that_divides(gpu, scheme, dtype):
    """Each expert has a global scale of its own. MLX cannot take the largest, nor nvfp4_ct the smallest."""
    w = random_bits((2048, 1, 512), dtype)[: -32 if scheme == "mlx8" else None]
    if scheme == "nvfp4_ct":
        w = w[abs(w.astype("f8")).max((1, 2)) > 2700 / float(ml_dtypes.finfo(w.dtype).max)]
    expected = quantize(w, scheme)
    assert_tensors(quantize(gpu.put(w), scheme), expected, gpu.get)
    assert all(np.isfinite(each.astype("f4")).all() for each in expected.values())


@pytest.mark.sanitizer
@pytest.mark.parametrize("shape", [(9, 37), (3, 11008), pytest.param((2, 40000), marks=pytest.mark.slow)])
def test_fp8_of_any_size(backend, shape):
    w = np.resize(weight(9, shape[1]), shape)
    tensors = {key: backend.get(each) for key, each in quantize(backend.put(w), "fp8_channel").items()}
    scales = np.where(w.any(1), abs(w).max(1) / 448, np.finfo("f4").eps)[:, None]
    assert_tensors(
        tensors, {"weight": (w / scales + 0).astype(tensors["weight"].dtype), "weight_scale": scales}
    )
    oracle.assert_same(dequantize(tensors, "fp8_channel"), tensors["weight"].astype("f4") * scales)


@pytest.mark.parametrize("bits", [2, 3, 8])
@pytest.mark.parametrize("scheme", ["gptq", "gptq_v2"])
def test_gptq_of_other_bit_widths(backend, scheme, bits):
    if backend.compiles_slowly and (scheme, bits) != ("gptq", 3):
        pytest.skip("this device compiles slowly, so it takes a sample of the formats")
    rng, layer = np.random.default_rng(0), Quantised.random(n=32)
    layer = layer._replace(
        codes=rng.integers(0, 1 << bits, layer.codes.shape),
        zero_points=rng.integers(1, 1 << bits, layer.scales.shape),
    )
    tensors = {
        "qweight": gptq_words(layer.codes, bits).T.copy(),
        "qzeros": gptq_words(layer.zero_points.T - (scheme == "gptq"), bits),
        "scales": layer.scales.T.copy(),
    }
    for order in (layer.g_idx, rng.permutation(layer.g_idx)):
        result = dequantize(on(backend, tensors | {"g_idx": order}), scheme)
        oracle.assert_same(backend.get(result), layer.dense(order).astype("f4"))
    oracle.assert_same(dequantize(tensors, scheme, dtype="float16"), layer.dense(layer.g_idx).astype("f2"))


@pytest.mark.parametrize(
    ("bits", "n", "k", "group"),
    [
        (3, 96, 96, 12),
        (3, 32, 384, 128),
        (2, 48, 96, 8),
        (4, 24, 96, 32),
        (4, 8, 160, 64),
        (8, 40, 96, 24),
        (8, 12, 64, 32),
    ],
)
@pytest.mark.parametrize("scheme", ["gptq", "gptq_v2"])
def test_a_stack_of_gptq_layers(backend, scheme, bits, n, k, group):
    rng, g_idx = np.random.default_rng(0), np.tile(np.arange(k) // group, (3, 1))
    codes, zeros = rng.integers(0, 1 << bits, (3, n, k)), rng.integers(1, 1 << bits, (3, n, g_idx.max() + 1))
    scales = rng.uniform(1, 2, zeros.shape).astype(np.float16)

    def read(g_idx):
        tensors = {
            "qweight": np.stack([gptq_words(each, bits).T for each in codes]),
            "qzeros": np.stack([gptq_words(each.T - (scheme == "gptq"), bits) for each in zeros]),
            "scales": scales.swapaxes(1, 2).copy(),
            "g_idx": g_idx,
        }
        own_zeros, own_scales = (np.take_along_axis(each, g_idx[:, None], 2) for each in (zeros, scales))
        result = dequantize(on(backend, tensors), scheme, dtype="float16")
        oracle.assert_same(backend.get(result), np.float16(np.float32(codes - own_zeros) * own_scales))

    read(np.int32(g_idx))
    g_idx[-1, -1] = 0
    read(g_idx)
    if scheme == "gptq":
        zeros[-1, -1, -1] = 1 << bits
        with pytest.raises(rs.ArgumentError, match=f"of output {n - 1} of expert 2"):
            read(np.tile(np.arange(k, dtype=np.int32) // group, (3, 1)))


def test_3_bit_zero_points_in_a_stack_and_in_doubt(backend):
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(0, 8, (2, 32, 64)), rng.integers(1, 8, (2, 32, 8))
    zeros[1, 21, 3] = 8
    tensors = {
        "qweight": np.stack([gptq_words(each, 3).T for each in codes]),
        "qzeros": np.stack([gptq_words(each.T - 1, 3) for each in zeros]),
        "scales": np.ones((2, 8, 32), np.float16),
    }
    tensors = on(backend, tensors)
    with pytest.raises(rs.ArgumentError, match="stores 7 for group 3 of output 21 of expert 1"):
        dequantize(tensors, "gptq")
    for stored_15, meant in ((16, zeros), (0, zeros % 8)):
        result = backend.get(dequantize(tensors, "gptq", stored_15=stored_15))
        np.testing.assert_array_equal(result, codes - meant.repeat(8, 2))


def test_a_zero_point_of_0_that_borrowed_from_its_neighbour(backend):
    layer = Quantised.random()
    layer.zero_points[:12, 0] = 9, 6, 0, 9, 0, 1, 0, 0, 0, 1, 1, 15
    tensors = layer.packed("gptq_v2")
    borrowed = on(backend, tensors | {"qzeros": (tensors["qzeros"].view("u4") - 0x11111111).view("i4")})
    oracle.assert_same(backend.get(dequantize(borrowed, "gptq", stored_15="borrow")), layer.dense())
    assert_tensors(rs.weights.repack(borrowed, "gptq", "gptq_v2", stored_15="borrow"), tensors, backend.get)


@pytest.mark.parametrize("shape", [(16, 3), (48,)])
def test_matmulnbits_with_float_zero_points(shape):
    layer = Quantised.random(k=75)
    zero_points = np.random.default_rng(0).uniform(0, 15, (16, 3)).astype(np.float16)
    result = dequantize(
        layer.packed("matmulnbits") | {"qzeros": zero_points.reshape(shape)}, "matmulnbits", k=75
    )
    oracle.assert_same(result, layer._replace(zero_points=zero_points).dense())


@pytest.mark.parametrize("scheme", ["gptq", "awq"])
def test_symmetric_scales_are_never_negative(scheme):
    w = weight()
    expected = abs(w).reshape(16, 2, 128).max(-1) * 2 / 15
    oracle.assert_same(quantize(w, scheme)["scales"], expected.T.astype(np.float16))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("case", WRITTEN)
def test_weights_that_are_not_finite(case, value):
    w = input_of(case).copy()
    w[7, 5] = value
    with pytest.raises(rs.ArgumentError, match=r"^w has a NaN.* group 0 of output 7"):
        quantize(w, scheme_of(case), **options_of(case))


@pytest.mark.parametrize(
    ("w", "scheme", "options", "message"),
    [
        (weight() * 1e7, "q5_1", {}, "w is too large for q5_1.* overflows float16"),
        (weight(), "q4_k", {}, "reads q4_k, but does not quantise to it"),
        (weight(), "mlx4", {"group": 16}, "group size is 32 or 64 or 128"),
        (weight(k=96), "mlx4", {}, "give group=32"),
        (weight(k=40), "nvfp4_ct", {}, "cannot divide into groups of 16"),
        (weight(), "fp8_channel", {"group": 64}, "group size is a whole row"),
        (weight(), "mxfp4", {"symmetric": False}, "always symmetric"),
        (weight()[None, None], "mxfp4", {}, "E experts"),
    ],
)
def test_what_cannot_be_quantised(w, scheme, options, message):
    with pytest.raises(rs.ArgumentError, match=message):
        quantize(w, scheme, **options)


@pytest.mark.parametrize("case", CASES)
def test_a_missing_or_misshapen_tensor_is_named(case):
    tensors, scheme = tensors_of(case), scheme_of(case)
    for key, values in tensors.items():
        if key != "weight_zero_point":
            with pytest.raises(rs.ArgumentError, match=f"^{key} is missing"):
                dequantize(tensors | {key: None}, scheme)
        longer = np.concatenate([np.atleast_1d(values), np.atleast_1d(values)[..., :1]], -1)
        # FP8's codes may have any K.
        for wrong in (
            values[0] if case.startswith("fp8") and key == "weight" else longer,
            values.astype(np.complex64),
        ):
            with pytest.raises(rs.Error, match=key):
                dequantize(tensors | {key: wrong}, scheme)


def test_edge_blocks_are_short_whatever_the_shapes_suggest():
    tensors = {
        "weight": np.ones((192, 128), oracle.numpy_dtype("float8_e4m3fn")),
        "weight_scale_inv": np.float32([[1], [2]]),
    }
    assert dequantize(tensors, "fp8_block")[:, 0].tolist() == [1] * 128 + [2] * 64
