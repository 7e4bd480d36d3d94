"""`quantize`, `dequantize` and `repack` against the schemes in plain NumPy."""

import itertools
import random

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import Placed
from tests.support.cases import restrided
from tests.support.internals import launches, older_x86
from tests.support.seeds import for_seeds
from tests.weights.reference import GGUF, GROUPED, Quantised, assert_tensors, gguf_blocks, on, weight

pytestmark = pytest.mark.usefixtures("_affordable_kernels")

quantize, dequantize, repack = rs.weights.quantize, rs.weights.dequantize, rs.weights.repack


def check_quantize(backend, w, scheme, group=32, *, symmetric=True, lead=0):
    tensors = quantize(Placed(backend, w, lead=lead).array, scheme, group=group, symmetric=symmetric)
    if scheme in GGUF:
        expected = {"blocks": gguf_blocks(w, scheme)}
    else:
        own = w.dtype.name if w.dtype.itemsize == 2 else "float32"
        scale_dtype = oracle.numpy_dtype(own if scheme == "matmulnbits" else "float16")
        expected = Quantised.nearest(
            w, group, scale_dtype, symmetric=symmetric, is_positive=scheme != "matmulnbits"
        ).packed(scheme)
    assert_tensors(tensors, expected, backend.get)
    return tensors


def check_random_weight(backend, seed):
    draw = random.Random(seed)
    scheme = draw.choice([*GROUPED[1:], *GGUF, "matmulnbits"])
    group = 32 if scheme in GGUF else draw.choice([16, 64] if scheme == "matmulnbits" else [8, 24, 40, 128])
    k = group * draw.randint(1, 5) - draw.randrange(group) * (scheme == "matmulnbits")
    n = draw.choice([8, 24, 40] if scheme in GROUPED[:3] else [8, 9, 35])
    w = weight(n, k, draw.choice(oracle.FLOATS), seed)
    if w.dtype.isbuiltin == 1 and draw.random() < 0.15:
        w = w.astype(w.dtype.newbyteorder())
    symmetric, lead = scheme in GGUF or draw.random() < 0.5, draw.choice([0, 0, 0, 1, w.itemsize])
    check_quantize(backend, restrided(draw, w), scheme, group, symmetric=symmetric, lead=lead)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("scheme", GROUPED)
def test_quantize_rounds_to_nearest_with_the_scales_as_stored(backend, scheme, symmetric):
    check_quantize(backend, weight(), scheme, symmetric=symmetric)


@pytest.mark.parametrize("scheme", GGUF)
def test_gguf_records(backend, scheme):
    tensors = check_quantize(backend, weight(), scheme)
    records = backend.get(tensors["blocks"]).reshape(16, 8, -1)
    scales, codes = records[..., :2].view(np.float16).astype(np.float32), records[..., 2:].view(np.int8)
    codes = np.concatenate([codes & 15, codes >> 4 & 15], -1) - 8 if scheme == "q4_0" else codes
    oracle.assert_same(backend.get(dequantize(tensors, scheme)), (scales * codes).reshape(16, -1))


def test_random_dtypes_sizes_and_strides(backend):
    for_seeds(
        2 if backend.compiles_slowly else 20, "weights", lambda seed: check_random_weight(backend, seed)
    )


def check_one_pass(backend, seed):
    draw = random.Random(seed)
    scheme = draw.choice([*GROUPED[1:], *GGUF])
    group = 32 if scheme in GGUF else draw.choice([32, 64, 128])
    n = draw.choice([8, 40, 136] if scheme in GROUPED[:3] else [8, 9, 131])
    w = weight(n, group * draw.choice([1, 3, 8, 11]), draw.choice(["float16", "bfloat16", "float32"]), seed)
    with launches() as launched:
        check_quantize(backend, w, scheme, group, symmetric=scheme in GGUF or draw.random() < 0.5)
    # One reads the weights. Others lay out the scales, the zero points, g_idx, and on a GPU the codes.
    transposes = scheme in GROUPED[:3] and backend.name != "cpu"
    assert len(launched) <= {"gptq_v2": 4, "awq": 3, "matmulnbits": 2}.get(scheme, 1) + transposes


def test_scales_are_found_in_the_pass_that_quantises(backend):
    for_seeds(1 if backend.compiles_slowly else 30, "one pass", lambda seed: check_one_pass(backend, seed))


def test_as_built_for_baseline_x86(cpu):
    with older_x86("baseline"):
        check_quantize(cpu, weight(dtype="float16"), "matmulnbits", symmetric=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", "CF")
def test_of_two_peaks_the_first_gives_the_sign_wherever_they_lie(cpu, dtype, order):
    w = np.zeros((40 * 39, 40), oracle.numpy_dtype(dtype), order)
    for row, places in zip(w, itertools.permutations(range(40), 2), strict=True):
        row[list(places)] = 4, -4
    check_quantize(cpu, w, "matmulnbits", group=64)


def test_a_weight_large_enough_for_all_threads(backend):
    check_quantize(backend, weight(200, 4096), "q4_0")


def test_a_group_of_zeros_comes_back_as_zeros():
    for scheme, symmetric in [*itertools.product(GROUPED, [True, False]), ("q4_0", True), ("q8_0", True)]:
        tensors = quantize(np.zeros((8, 128), np.float32), scheme, symmetric=symmetric)
        assert not dequantize(tensors, scheme, k=128).any()


@pytest.mark.parametrize(
    ("scheme", "group", "shape"),
    [("gptq", None, (2, 16)), ("awq", None, (2, 16)), ("matmulnbits", None, (16, 8)), ("GPTQ", -1, (1, 16))],
)
def test_default_groups_and_whole_rows(scheme, group, shape):
    assert quantize(weight(), scheme, group=group)["scales"].shape == shape


@pytest.mark.parametrize("scheme", GROUPED)
def test_dequantize(backend, scheme):
    layer = Quantised.random()
    oracle.assert_same(
        backend.get(dequantize(on(backend, layer.packed(scheme)), scheme, k=96)), layer.dense()
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dequantize_to_another_float(dtype):
    layer = Quantised.random()
    result = dequantize(layer.packed("awq"), "awq", dtype=dtype)
    oracle.assert_same(result, layer.dense().astype(oracle.numpy_dtype(dtype)))


@pytest.mark.parametrize("dst", [*GROUPED, "q4_0"])
@pytest.mark.parametrize("src", [*GROUPED, "q4_0"])
def test_repack_moves_everything_without_loss(backend, src, dst):
    if backend.compiles_slowly and (src, dst) not in [("q4_0", "matmulnbits"), ("gptq_v2", "q4_0")]:
        pytest.skip("this device compiles slowly, so it takes a sample of the pairs")
    layer = Quantised.random(zero_points=(8, 8) if "q4_0" in (src, dst) else (1, 15))
    assert_tensors(repack(on(backend, layer.packed(src)), src, dst, k=96), layer.packed(dst), backend.get)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_repack_keeps_the_scales_dtype_and_other_keys(dtype):
    layer, bias = Quantised.random(dtype=dtype), np.ones(16)
    result = repack(layer.packed("gptq") | {"bias": bias}, "gptq", "matmulnbits")
    assert result.pop("bias") is bias
    assert_tensors(result, layer.packed("matmulnbits"))


def test_wider_scales_go_to_gguf_if_float16_holds_them():
    layer = Quantised.random(zero_points=(8, 8))
    wide = layer._replace(scales=layer.scales.astype(np.float32))
    assert_tensors(repack(wide.packed("awq"), "awq", "q4_0"), layer.packed("q4_0"))


def test_results_are_new_memory():
    for scheme, tensors in [
        ("gptq", Quantised.random().packed("gptq")),
        ("q8_0", quantize(weight(), "q8_0")),
    ]:
        result = repack(tensors, scheme, scheme)
        assert_tensors(result, tensors)
        assert not any(np.shares_memory(result[key], tensors[key]) for key in tensors)


@pytest.mark.parametrize("scheme", ["gptq", "matmulnbits", "q4_0"])
def test_tensors_may_be_strided_or_misaligned(backend, scheme):
    layer = Quantised.random(zero_points=(8, 8))
    tensors = {
        key: Placed(backend, values, lead=1)
        if key == "blocks"
        else Placed(backend, np.asfortranarray(values))
        for key, values in layer.packed(scheme).items()
    }
    result = dequantize({key: placed.array for key, placed in tensors.items()}, scheme, k=96)
    oracle.assert_same(backend.get(result), layer.dense())


def test_matmulnbits_may_be_flat_and_lack_zero_points():
    layer = Quantised.random(n=5, k=75, zero_points=(8, 8))
    tensors = layer.packed("matmulnbits")
    flat = tensors | {key: tensors[key].reshape(-1) for key in ("scales", "qzeros")}
    for given in (flat, {key: flat[key] for key in ("qweight", "scales")}):
        oracle.assert_same(dequantize(given, "matmulnbits", k=75), layer.dense())
        assert_tensors(repack(given, "matmulnbits", "matmulnbits", k=75), tensors)


@pytest.mark.parametrize("k", [96, 104, 40])
def test_g_idx_tells_where_a_short_last_group_starts(k):
    layer = Quantised.random(k=k, group=64)
    oracle.assert_same(dequantize(layer.packed("gptq"), "gptq"), layer.dense())
    assert_tensors(repack(layer.packed("gptq"), "gptq", "gptq_v2"), layer.packed("gptq_v2"))


def test_activation_order_is_followed_and_kept(backend):
    layer = Quantised.random()
    order = {"g_idx": np.random.default_rng(0).permutation(layer.g_idx)}
    tensors = on(backend, layer.packed("gptq") | order)
    oracle.assert_same(backend.get(dequantize(tensors, "gptq")), layer.dense(order["g_idx"]))
    assert_tensors(repack(tensors, "gptq", "gptq_v2"), layer.packed("gptq_v2") | order, backend.get)


def test_a_stored_15_is_what_the_caller_chooses(backend):
    for meaning, other in [(0, "awq"), (16, "gptq")]:
        layer = Quantised.random()
        layer.zero_points[3, 1] = meaning
        tensors = on(backend, layer.packed("gptq"))
        oracle.assert_same(backend.get(dequantize(tensors, "gptq", stored_15=meaning)), layer.dense())
        assert_tensors(repack(tensors, "gptq", other, stored_15=meaning), layer.packed(other), backend.get)
