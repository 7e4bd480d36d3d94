"""The bytes that MNN, auto-gptq, autoawq and torchao wrote."""

import json

import numpy as np
import pytest

import restride as rs
from tests.format.test_golden import GOLDEN, all_sizes, load
from tests.support import oracle
from tests.support.tensors import raw, sizes_of
from tests.weights.reference import Quantised, assert_tensors, on

pytestmark = pytest.mark.usefixtures("_affordable_kernels")

ALL_CASES = json.loads((GOLDEN / "golden.json").read_text())
each_case = pytest.mark.parametrize(
    "case", [case for case in ALL_CASES if "4" in case["format"]["dtype"]], ids=lambda case: case["name"]
)
WEIGHTS = dict(np.load(GOLDEN / "weights.npz"))
PACKED = {
    scheme: {key: WEIGHTS[f"{scheme}.{key}"] for key in ("qweight", "qzeros", "scales")}
    for scheme in ("gptq", "awq")
}
G_IDX = {"g_idx": np.arange(96, dtype=np.int32) // 32}


def format_of(case):
    return rs.Format(
        case["preset"] or case["layout"], **case["format"], quant=rs.Quant(1, case["zero_point"])
    )


@each_case
def test_packing_gives_mnns_bytes(backend, case):
    logical, wanted, mask = load(case)
    result = rs.convert(backend.put(logical), case["src"], format_of(case))
    if "image" in case:
        is_image = backend.name == "opencl"
        assert [*((result.height, result.width) if is_image else result.shape[:2])] == case["image"]
    np.testing.assert_array_equal(raw(backend.get(result)) & raw(mask), raw(wanted))


@each_case
def test_unpacking_mnns_bytes_gives_the_tensor(backend, case):
    logical, stored, mask = load(case)
    fmt, sizes = format_of(case), all_sizes(case, logical)
    dirty = raw(stored) | ~raw(mask)
    is_image = backend.name == "opencl" and "image" in case
    x = backend.image(dirty.reshape(fmt.shape(sizes))) if is_image else backend.put(dirty)
    result = rs.convert(x, fmt, case["src"], sizes=sizes, dtype=logical.dtype)
    oracle.assert_same(backend.get(result), logical)


@each_case
def test_a_preset_brings_its_own_dtype_bit_order_and_zero_point(case):
    logical, wanted, mask = load(case)
    result = rs.convert(logical, case["src"], case["preset"] or format_of(case))
    np.testing.assert_array_equal(raw(result) & raw(mask), raw(wanted))


@pytest.mark.parametrize(
    "case",
    [case for case in ALL_CASES if "_int" in (case["preset"] or "") and case["name"].endswith("_1")],
    ids=lambda case: case["name"],
)
def test_floats_with_a_scale_for_each_output_give_the_same_bytes(backend, case):
    logical, wanted, mask = load(case)
    scales = np.random.default_rng(0).uniform(0.1, 3, len(logical)).astype(np.float32)
    fmt = rs.Format(case["preset"], quant=rs.Quant(scales, block={"O": 1}))
    result = backend.convert(logical * scales[:, None, None, None], case["src"], fmt)
    np.testing.assert_array_equal(raw(result) & raw(mask), raw(wanted))


@pytest.mark.parametrize("scheme", PACKED)
def test_the_reference_packs_as_the_real_quantisers_do(scheme):
    packed = Quantised(WEIGHTS["codes"], WEIGHTS["scales"], WEIGHTS["zero_points"], 32).packed(scheme)
    assert_tensors(packed, PACKED[scheme] | (G_IDX if scheme == "gptq" else {}))


@pytest.mark.parametrize("scheme", PACKED)
def test_dequantising_gives_the_dense_weight(backend, scheme):
    result = rs.weights.dequantize(on(backend, PACKED[scheme]), scheme)
    oracle.assert_same(backend.get(result), WEIGHTS["dense"])


def test_repacking_gives_the_other_quantisers_tensors(backend):
    assert_tensors(rs.weights.repack(on(backend, PACKED["gptq"]), "gptq", "awq"), PACKED["awq"], backend.get)
    back = rs.weights.repack(on(backend, PACKED["awq"]), "awq", "gptq")
    assert_tensors(back, PACKED["gptq"] | G_IDX, backend.get)


@pytest.mark.parametrize(("scheme", "layout"), [("gptq", "KN8k"), ("awq", "KN 2n@1 4n@2")])
def test_quantising_with_the_given_scales_gives_the_codes(backend, scheme, layout):
    quant = rs.Quant(WEIGHTS["scales"], WEIGHTS["zero_points"], {"N": 1, "K": 32})
    result = backend.convert(WEIGHTS["dense"], "NK", rs.Format(layout, "uint4", quant=quant))
    np.testing.assert_array_equal(raw(result), raw(PACKED[scheme]["qweight"]))


def test_block_scales_are_swizzled_as_torchao_does(backend):
    logical, stored = WEIGHTS["swizzle_logical"], WEIGHTS["swizzle_bytes"]
    np.testing.assert_array_equal(raw(backend.convert(logical, "RC", "cublas.block_scales")), stored)
    oracle.assert_same(
        backend.convert(stored, "cublas.block_scales", "RC", sizes=sizes_of(logical, "RC")), logical
    )
