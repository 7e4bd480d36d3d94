"""`split` and `concat`. A shard must hold its slice of the values that the format's own library gives."""

import json

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import Placed, need
from tests.weights import oracles
from tests.weights.formats import CASES, scheme_of, tensors_of, values_of
from tests.weights.reference import GROUPED, Quantised, assert_tensors, gptq_words, on, weight

pytestmark = pytest.mark.usefixtures("_affordable_kernels")

split, concat, quantize, dequantize = (
    rs.weights.split,
    rs.weights.concat,
    rs.weights.quantize,
    rs.weights.dequantize,
)
each_axis = pytest.mark.parametrize("axis", ["N", "K"])
STATE = "weight.quant_state.bitsandbytes__nf4"


def sliced(values, sizes, axis):
    return np.split(values, np.cumsum(sizes)[:-1], "NK".index(axis) - 2)


def check_shards(tensors, scheme, values, sizes, axis, **options):
    shards = split(tensors, scheme, sizes, axis, **options)
    for shard, expected in zip(shards, sliced(values, sizes, axis), strict=True):
        np.testing.assert_array_equal(dequantize(shard, scheme, k=expected.shape[-1]), expected, strict=True)
    return shards


def check_round_trip(tensors, scheme, values, sizes, axis, **options):
    shards = check_shards(tensors, scheme, values, sizes, axis, **options)
    ks = {"k": sizes if axis == "K" else options["k"]} if options else {}
    assert_tensors(concat(shards, scheme, axis, **ks), tensors)
    return shards


def reshaped_nf4(case, *shape):
    """Its groups cross rows, so any shape of that size will do."""
    tensors = tensors_of(case)
    state = json.loads(tensors[STATE].tobytes()) | {"shape": shape}
    return tensors | {STATE: np.frombuffer(json.dumps(state).encode(), np.uint8)}


def golden(case, axis):
    """Its tensors and values, and two unequal sizes to cut it into."""
    tensors, values, first = tensors_of(case), values_of(case), 128
    if list(tensors) == ["blocks"]:
        tensors = {"blocks": np.hstack([np.roll(tensors["blocks"], each, 0) for each in range(5)])}
        values, first = np.hstack([np.roll(values, each, 0) for each in range(5)]), 256
    if case == "nf4_double" and axis == "K":
        values = values.reshape(1, -1)
        tensors = reshaped_nf4(case, *values.shape)
    first = 3 if axis == "N" and "block" not in case and case != "nf4_double" else first
    return tensors, values, [first, values.shape["NK".index(axis)] - first]


@each_axis
@pytest.mark.parametrize("case", CASES)
def test_every_format(case, axis):
    tensors, values, sizes = golden(case, axis)
    scheme = scheme_of(case)
    shards = check_shards(tensors, scheme, values, sizes, axis)
    joined = concat(shards, scheme, axis)
    np.testing.assert_array_equal(dequantize(joined, scheme), values)
    if case != "nf4_double":
        assert_tensors(joined, tensors)


@each_axis
@pytest.mark.parametrize("scheme", GROUPED)
def test_shards_are_the_packed_slices(scheme, axis):
    """Three groups end within a byte of matmulnbits' zero points."""
    layer, sizes = Quantised.random(48, 192), [24, 8, 16] if axis == "N" else [96, 64, 32]
    per_group = sizes if axis == "N" else [size // 32 for size in sizes]
    parts = zip(
        sliced(layer.codes, sizes, axis), *(sliced(each, per_group, axis) for each in layer[1:3]), strict=True
    )
    expected = [Quantised(*part, 32).packed(scheme) for part in parts]
    for shard, wanted in zip(split(layer.packed(scheme), scheme, sizes, axis), expected, strict=True):
        assert_tensors(shard, wanted)
    assert_tensors(concat(expected, scheme, axis), layer.packed(scheme))


@each_axis
@pytest.mark.parametrize(
    "scheme", ["gptq_v2", "matmulnbits", "ct_int4", "nvfp4_ct", "mxfp4", "fp8_tensor", "q5_1"]
)
def test_stacks_of_experts(scheme, axis):
    options = {"group": 32, "symmetric": False} if scheme in ("gptq_v2", "matmulnbits", "ct_int4") else {}
    tensors = quantize(
        np.stack([weight(24, 96, seed=seed) * (1 + seed) for seed in range(3)]), scheme, **options
    )
    sizes = [32, 64] if axis == "K" else [16, 8] if scheme == "gptq_v2" else [5, 19]
    check_round_trip(tensors, scheme, dequantize(tensors, scheme, k=96), sizes, axis)


@pytest.mark.sanitizer
@pytest.mark.slow("opencl")
@each_axis
@pytest.mark.parametrize("case", ["ct_int4_asym", "q5_0", "nf4_double", "nvfp4_modelopt"])
def test_a_device_gives_the_cpus_bytes(backend, case, axis):
    (tensors, _, sizes), scheme = golden(case, axis), scheme_of(case)
    there = {key: Placed(backend, each).array if each.ndim else each for key, each in tensors.items()}
    shards, expected = split(there, scheme, sizes, axis), split(tensors, scheme, sizes, axis)
    for shard, wanted in zip(shards, expected, strict=True):
        assert_tensors(shard, wanted, backend.get)
    assert_tensors(concat(shards, scheme, axis), concat(expected, scheme, axis), backend.get)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pytorch(device, request):
    torch = request.getfixturevalue("cuda_torch") if device == "cuda" else need("torch")
    w = torch.from_numpy(weight(256, 256)).to(device, torch.bfloat16)
    for scheme in ("fp8_block", "gptq", "ct_int4"):
        whole = quantize(w, scheme)
        # The other half of a tensor is a view with gaps.
        strided = {key: torch.stack([each, each], -1)[..., 0] for key, each in whole.items()}
        for shard, half in zip(split(strided, scheme, 2, "K"), w.chunk(2, 1), strict=True):
            assert all(each.device.type == device and each.is_contiguous() for each in shard.values())
            assert_tensors(
                shard,
                {key: oracles.as_numpy(each) for key, each in quantize(half, scheme).items()},
                oracles.as_numpy,
            )


def test_a_fused_qkv_is_the_quantised_whole():
    w = weight(64, 256)
    layers = [quantize(part, "awq", symmetric=False) | {"bias": part[:, 0]} for part in np.split(w, [32, 48])]
    assert_tensors(concat(layers, "awq"), quantize(w, "awq", symmetric=False) | {"bias": w[:, 0]})


def test_a_bias_is_added_once_and_other_keys_go_everywhere():
    bias, scale = np.arange(16, dtype=np.float32), np.float32([0.5])
    tensors = quantize(weight(), "fp8_channel") | {"bias": bias, "input_scale": scale}
    values = dequantize(tensors, "fp8_channel")
    assert (
        check_round_trip(tensors, "fp8_channel", values, [1, 15], "N")[1]["bias"].tolist()
        == bias[1:].tolist()
    )
    shards = check_round_trip(tensors, "fp8_channel", values, [7, 249], "K")
    assert [("bias" in each, each["input_scale"] is scale) for each in shards] == [
        (True, True),
        (False, True),
    ]


def scattered(seed, scheme="gptq"):
    layer = Quantised.random(16, 128, seed=seed)
    order = np.random.default_rng(seed).permutation(layer.g_idx)
    return layer.packed(scheme) | {"g_idx": order}, layer.dense(order)


def test_activation_order():
    (tensors, values), (other, other_values) = scattered(0), scattered(1)
    check_round_trip(tensors, "gptq", values, [8, 8], "N")
    shards = check_round_trip(tensors, "gptq", values, [40, 88], "K")
    oracle.assert_same(shards[1]["scales"], tensors["scales"])
    usual = Quantised.random(16, 64)
    joined = concat([shards[0], usual.packed("gptq"), other], "gptq", "K")
    np.testing.assert_array_equal(
        dequantize(joined, "gptq"), np.hstack([values[:, :40], usual.dense(), other_values])
    )


@pytest.mark.parametrize("scheme", ["gptq", "awq"])
def test_one_group_for_a_row(scheme):
    layer = Quantised.random(16, 96, 96)
    check_round_trip(layer.packed(scheme), scheme, layer.dense(), [24, 72], "K")


@pytest.mark.parametrize("scheme", ["gptq", "matmulnbits"])
def test_a_short_last_group(scheme):
    layer = Quantised.random(16, 104)
    for sizes, axis in [([96, 8], "K"), ([32, 72], "K"), ([8, 8], "N")]:
        check_round_trip(layer.packed(scheme), scheme, layer.dense(), sizes, axis, k=104)


@each_axis
@pytest.mark.parametrize("bits", [2, 3, 8])
def test_gptq_of_other_widths(bits, axis):
    rng = np.random.default_rng(bits)
    codes, zeros = (rng.integers(0, 1 << bits, shape, np.uint8) for shape in [(96, 96), (96, 3)])
    layer = Quantised(codes, rng.uniform(1, 2, (96, 3)).astype("f2"), zeros, 32)
    tensors = {
        "qweight": gptq_words(codes, bits).T,
        "qzeros": gptq_words(zeros.T, bits),
        "scales": layer.scales.T,
    }
    check_round_trip(tensors, "gptq_v2", layer.dense(), [64, 32], axis)


def test_a_stored_15_only_moves():
    tensors = Quantised.random(zero_points=(0, 1)).packed("gptq")
    assert_tensors(concat(split(tensors, "gptq", 2), "gptq"), tensors)


def test_tensors_that_some_layers_leave_out():
    layers = [quantize(weight(9 + 3 * each, seed=each), "ct_int4", symmetric=not each) for each in range(2)]
    expected = np.vstack([dequantize(each, "ct_int4") for each in layers])
    np.testing.assert_array_equal(dequantize(concat(layers, "ct_int4"), "ct_int4"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_double", [False, True])
def test_bitsandbytes_reads_the_shards(is_double):
    def theirs(tensors):
        return oracles.as_numpy(oracles.bitsandbytes_reader(tensors, "cpu")())

    def made(*shape):
        tensors, _ = oracles.bitsandbytes(
            oracles.as_torch(weight(*shape, seed=shape[0])), is_double=is_double
        )
        return {key: oracles.as_numpy(each) for key, each in tensors.items()}

    # Rows of 96 end within a group, and 512 of them end a block of quantised scales.
    for shape, sizes, axis, stays_double in [
        ((600, 96), [512, 88], "N", True),
        ((601, 96), [2, 599], "N", False),
        ((16, 256), [64, 192], "K", False),
    ]:
        tensors = made(*shape)
        shards = split(tensors, "nf4", sizes, axis)
        for shard, expected in zip(shards, sliced(theirs(tensors), sizes, axis), strict=True):
            assert ("weight.nested_absmax" in shard) == (is_double and stays_double)
            np.testing.assert_array_equal(theirs(shard), expected)
        if stays_double or not is_double:
            assert_tensors(concat(shards, "nf4", axis), tensors)
    layers = [made(64, 256), made(9, 256)]
    np.testing.assert_array_equal(theirs(concat(layers, "nf4")), np.vstack([theirs(each) for each in layers]))


@each_axis
def test_a_stack_in_nf4(axis):
    values = values_of("nf4").reshape(2, -1, 128)
    sizes = [64, 64] if axis == "K" else [1, values.shape[1] - 1]
    check_round_trip(reshaped_nf4("nf4", *values.shape), "nf4", values, sizes, axis)


def made(scheme, n=16, k=256, *, factor=1, **options):
    return quantize(weight(n, k) * factor, scheme, **options)


def refusal_to_join(scheme, axis, first, second):
    return lambda: concat([made(scheme, **first), made(scheme, **second)], scheme, axis)


REFUSED = {
    r"at 100, inside a group of 128; the nearest cut that works is 128; give parts=\[128, 128\]": lambda: (
        split(made("awq"), "awq", [100, 156], "K")
    ),
    "K = 256 has at most 2 parts": lambda: split(made("awq"), "awq", 4, "K"),
    "at 4, inside 8 outputs that are packed together in qzeros": lambda: split(made("gptq"), "gptq", 4),
    "inside a block of 128 rows; no cut of N = 16 works": lambda: split(made("fp8_block"), "fp8_block", 2),
    "inside a record of 256 weights": lambda: split(tensors_of("q4_k"), "q4_k", 8, "K"),
    r"no 3 equal parts; give parts=\[5, 5, 6\]": lambda: split(made("q8_0"), "q8_0", 3),
    "adds up to 15, but N is 16": lambda: split(made("q8_0"), "q8_0", [8, 7]),
    r"parts\[0\] is 0": lambda: split(made("q8_0"), "q8_0", [0, 16]),
    "N is only 16": lambda: split(made("q8_0"), "q8_0", 10**12),
    "whole number": lambda: split(made("q8_0"), "q8_0", 2.0),
    'choose "N"': lambda: split(made("q8_0"), "q8_0", 2, 0),
    "run on into the next row": lambda: split(
        reshaped_nf4("nf4", values_of("nf4").size // 32, 32), "nf4", 2, "K"
    ),
    "repack it to gptq_v2": lambda: split(scattered(0, "matmulnbits")[0], "matmulnbits", 2, "K"),
    "seems to run along K": lambda: split(made("q8_0") | {"smooth": np.ones(256)}, "q8_0", 2, "K"),
    r"bias has shape \(3,\)": lambda: split(made("q8_0") | {"bias": np.ones(3)}, "q8_0", 2),
    "must be a list": lambda: concat(made("q8_0"), "q8_0"),
    r"in layers\[1\], blocks is missing": lambda: concat([made("q8_0"), made("awq")], "q8_0"),
    r"weight_global_scale of layers\[1\] differs": refusal_to_join("nvfp4_ct", "N", {}, {"factor": 2}),
    "weight_scale of .* one for all of N": refusal_to_join("fp8_tensor", "N", {}, {"factor": 2}),
    "weight_scale of .* one for all of K": refusal_to_join("fp8_channel", "K", {}, {"factor": 2}),
    r"K is 128 in layers\[1\], but 256": refusal_to_join("awq", "N", {}, {"k": 128}),
    "has groups of 64, but": refusal_to_join("awq", "K", {}, {"group": 64}),
    "ends at N = 16, inside a block of 128 rows": refusal_to_join("fp8_block", "N", {}, {}),
    "seems to end in padding": refusal_to_join("matmulnbits", "K", {"k": 40}, {}),
    "one activation order": lambda: concat([scattered(0)[0], scattered(1)[0]], "gptq"),
    "dtype of scales is bfloat16": lambda: concat(
        [Quantised.random(dtype=each).packed("awq") for each in ("float16", "bfloat16")], "awq"
    ),
    "the bias is missing": lambda: concat([made("q8_0") | {"bias": np.ones(16)}, made("q8_0")], "q8_0"),
    "only the first layer may": lambda: concat([made("q8_0") | {"bias": np.ones(16)}] * 2, "q8_0", "K"),
    "input_scale of .* differs": lambda: concat(
        [made("q8_0") | {"input_scale": np.full(1, each)} for each in (1, 2)], "q8_0"
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(rs.Error, match=message):
        REFUSED[message]()


def test_layers_on_the_host_and_on_a_device_are_not_mixed_up(gpu):
    with pytest.raises(rs.DeviceError, match=r"blocks of layers\[1\] is on"):
        concat([made("q8_0"), on(gpu, made("q8_0"))], "q8_0")
