"""Scales from the data."""

from unittest import mock

import numpy as np
import pytest

import restride as rs
from tests.serving.cases import scales_of
from tests.serving.test_ids import SLOTS, TOKENS, random, with_tokens
from tests.support import oracle
from tests.support.internals import launches, lowerings, no_programs

PER_HEAD, FP8 = {"T": 1, "H": 1}, "float8_e4m3fn"


def check_against_convert(backend, x, src, dst, dtype, block, symmetric=True):
    """Returns the summaries of the kernels that ran."""
    placed = backend.put(x)
    with no_programs(), launches() as launched:
        codes, quant = rs.quantize(placed, src, dst, dtype=dtype, block=block, symmetric=symmetric)
    scales, zero_points = scales_of(x, list(src), block, dtype, symmetric)
    oracle.assert_same(np.atleast_1d(backend.get(quant.scale)), np.atleast_1d(scales))
    if not symmetric:
        oracle.assert_same(np.atleast_1d(backend.get(quant.zero_point)), np.atleast_1d(zero_points))
    expected = rs.convert(x, src, rs.Format(dst, dtype, quant=rs.Quant(scales, zero_points, block)))
    oracle.assert_same(backend.get(codes), expected)
    return launched


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("shape", "src", "dst", "dtype", "block", "symmetric"),
    [
        ((19, 4, 128), "THD", "TH16tD", FP8, PER_HEAD, True),
        pytest.param((5, 4096), "TK", "TK", "int8", {"T": 1}, False, marks=pytest.mark.slow("opencl")),
        pytest.param(
            (10, 6, 3, 3), "OIHW", "OIHW4i4o", "int8", {"O": 1}, True, marks=pytest.mark.slow("opencl")
        ),
        pytest.param((100, 96), "KN", "KN", "float8_e5m2", {"N": 1}, True, marks=pytest.mark.slow("opencl")),
    ],
)
def test_usual_cases_take_one_kernel(backend, shape, src, dst, dtype, block, symmetric):
    assert len(check_against_convert(backend, random(*shape), src, dst, dtype, block, symmetric)) == 1


@pytest.mark.parametrize(
    ("preset", "dtype"),
    [
        ("mnn.conv_int8", "int8"),
        ("mnn.conv_int4", "uint4"),
        ("OIHW", "float4_e2m1fn"),
        ("OIHW", "float8_e4m3fnuz"),
    ],
)
def test_presets_and_rare_dtypes_get_the_codes_that_convert_gives(cpu, preset, dtype):
    filters = random(6, 8, 2, 2, dtype="float32")
    filters[0, 0] = -0.0
    check_against_convert(cpu, filters, "OIHW", preset, dtype, {"O": 1})


@pytest.mark.slow("opencl")
@pytest.mark.parametrize(("block", "symmetric"), [({}, True), ({"B": 1}, False), ({"T": 640}, True)])
def test_a_few_huge_blocks_are_measured_in_parts(backend, block, symmetric):
    x = np.resize(random(100_003), (2, 1100, 1000))
    x[1, -1, -1], x[0, 639, 5], x[1, 640, 0] = 40, -30, -50
    assert len(check_against_convert(backend, x, "BTK", "BTK", "int8", block, symmetric)) == 3


def test_a_large_transpose_goes_through_tiles(cpu):
    _, codes = check_against_convert(
        cpu, np.resize(random(100_003), (1100, 1001)), "NK", "KN", "int8", {"N": 1}
    )
    assert "tiles" in codes


@pytest.mark.slow("opencl")
@pytest.mark.parametrize("dtype", [FP8, "int8"])
def test_values_next_to_ties_round_as_a_division_would(backend, dtype):
    rng, largest = np.random.default_rng(0), 448 if dtype == FP8 else 127
    codes = np.arange(127, dtype=np.uint8).view(oracle.numpy_dtype(dtype)).astype(np.float64)
    peaks = np.float32(np.exp2(rng.uniform(-100, 100, (2000, 1))))
    x = np.float32(rng.choice((codes[1:] + codes[:-1]) / 2, (2000, 128)) * (peaks / np.float32(largest)))
    x = (x.view(np.int32) + rng.integers(-1, 2, x.shape, np.int32)).view(np.float32) * rng.choice(
        np.float32([-1, 1]), x.shape
    )
    x[:, :1] = peaks
    result, quant = rs.quantize(backend.put(x), "TD", "TD", dtype=dtype, block={"T": 1})
    oracle.assert_same(backend.get(quant.scale), peaks[:, 0] / np.float32(largest))
    oracle.assert_same(
        backend.get(result), oracle.convert_values(x, dtype, quantise=(peaks / np.float32(largest), 0))
    )


@pytest.mark.slow("opencl")
@pytest.mark.parametrize("symmetric", [True, False])
def test_blocks_of_zeros_of_extremes_and_of_values_that_are_not_finite(backend, symmetric):
    x = np.zeros((6, 8), np.float32)
    x[1:, 0], x[1:, 1] = [1e-44, 3e38, np.inf, np.nan, -np.nan], [0, -3e38, 1, 1, 1]
    codes, quant = rs.quantize(backend.put(x), "TD", "TD", dtype="int8", block={"T": 1}, symmetric=symmetric)
    scales = np.float32(
        [1, 2.0**-126, np.float32(3e38) / np.float32(127 if symmetric else 127.5), *[np.nan] * 3]
    )
    oracle.assert_same(backend.get(quant.scale), scales, exact_nans=True)
    zero_points = np.zeros(6, np.int8) if symmetric else backend.get(quant.zero_point)
    oracle.assert_same(
        backend.get(codes), oracle.convert_values(x, "int8", quantise=(scales[:, None], zero_points[:, None]))
    )


def test_a_step_writes_codes_and_scales_to_its_slots_and_reads_them_back(backend):
    cache, scales = np.zeros((3, 2, 16, 32), oracle.numpy_dtype(FP8)), np.zeros((48, 2), np.float32)
    out, found = backend.put(cache), backend.put(scales)
    with no_programs(), launches() as launched:
        codes, quant = rs.quantize(
            backend.put(TOKENS),
            "THD",
            "TH16tD",
            block=PER_HEAD,
            out=out,
            scales=found,
            out_index={"T": backend.put(SLOTS)},
        )
    assert (codes is out, quant.scale is found, len(launched)) == (True, True, 1)
    own, _ = scales_of(TOKENS, list("THD"), PER_HEAD, FP8, True)
    expected = oracle.convert_values(TOKENS, FP8, quantise=(own[..., None], 0))
    scales[[35, 2]] = own[[0, 2]]
    oracle.assert_same(backend.get(found), scales)
    oracle.assert_same(backend.get(out), with_tokens(cache, expected, SLOTS))
    back = rs.convert(out, rs.Format("TH16tD", quant=quant), "THD", index={"T": [2, 35]})
    oracle.assert_same(backend.get(back), (expected.astype("float32") * own[..., None])[[2, 0]])


def test_new_numbers_of_tokens_need_no_lowering(cpu):
    def check(count):
        x = random(count, 4, 64)
        codes, quant = rs.quantize(x, "THD", "THD", dtype="int8", block=PER_HEAD)
        scales, _ = scales_of(x, list("THD"), PER_HEAD, "int8", True)
        oracle.assert_same(quant.scale, scales)
        oracle.assert_same(codes, oracle.convert_values(x, "int8", quantise=(scales[..., None], 0)))

    with no_programs():
        check(5), check(6)
        with lowerings() as made:
            for count in (1, 2, 33, 700):
                check(count)
    assert not made
    check(0)


CACHE, SCALES = np.zeros((3, 2, 16, 32), np.int8), np.zeros((48, 2), np.float32)
STEP = {"out": CACHE, "scales": SCALES, "out_index": {"T": SLOTS}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": None}, "needs the dtype"),
        ({"dtype": "float16"}, "not float16"),
        ({"dtype": "float8_e8m0fnu"}, "not float8_e8m0fnu"),
        ({"dtype": FP8, "symmetric": False}, "no zero point"),
        ({"symmetric": "no"}, "True or False"),
        ({"block": {"X": 1}}, "names axis 'X'"),
        ({"block": {"T": 0}}, "at least 1"),
        ({"block": [1]}, "must map axis letters"),
        ({"dst": "THD; quant=2"}, "finds the quant itself"),
        ({"x": TOKENS[..., :0]}, "no scale"),
        ({"zero_points": np.zeros((3, 2), "int8")}, "symmetric codes have none"),
        ({"scales": np.zeros((3, 2))}, "array of float32"),
        ({"scales": SCALES}, r"must have \(3, 2\)"),
        ({"scales": np.lib.stride_tricks.as_strided(SCALES, (3, 2), (4, 0))}, "scales overlaps itself"),
        ({**STEP, "scales": None}, "give scales"),
        ({**STEP, "symmetric": False}, "give zero_points"),
        ({**STEP, "block": {"H": 1}}, "a scale of its own"),
        ({**STEP, "scales": CACHE.view("float32").reshape(-1, 2)[:48]}, "scales overlaps out"),
        ({**STEP, "out_index": {"T": [0, 1, 48]}}, "is 48"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(rs.Error, match=message):
        rs.quantize(
            **{"x": TOKENS, "src": "THD", "dst": "TH16tD", "dtype": "int8", "block": PER_HEAD, **arguments}
        )
    assert not CACHE.any()
    assert not SCALES.any()


def test_all_arrays_must_be_on_one_device(gpu):
    with pytest.raises(rs.DeviceError, match="and scales on cpu"):
        rs.quantize(gpu.put(TOKENS), "THD", "THD", dtype="int8", scales=np.zeros((), "float32"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_slots_beyond_four_gigabytes(backend):
    pages, slots = 4_300_000, {"T": backend.put(np.int32([16 * 4_300_000 - 1, 2**26 + 5, 0]))}
    cache, scales = backend.untouched(pages * 1024), backend.put(np.ones(16 * pages, np.float32))
    options = {"sizes": {"T": 16 * pages, "H": 2, "D": 32}}
    _, quant = rs.quantize(
        backend.put(TOKENS),
        "THD",
        "TH16tD",
        dtype="int8",
        block={"T": 1},
        out=cache,
        scales=scales,
        out_index=slots,
        **options,
    )
    back = rs.convert(cache, rs.Format("TH16tD", "int8", quant=quant), "THD", index=slots, **options)
    own = scales_of(TOKENS, list("THD"), {"T": 1}, "int8", True)[0][:, None, None]
    oracle.assert_same(backend.get(back), oracle.convert_values(TOKENS, "int8", quantise=(own, 0)) * own)
    pages_back = rs.convert(
        cache, "BK; dtype=int8", "BK", index={"B": [pages - 1]}, sizes={"B": pages, "K": 1024}
    )
    assert backend.get(pages_back)[0, -32:].tolist() == np.rint(TOKENS[0, 1] / own[0, 0]).tolist()


@pytest.mark.parametrize("options", [{"block": {}}, {"sizes": {}}])
def test_a_repeated_call_with_an_empty_mapping_needs_no_lowering(cpu, options):
    x = random(4, 8)
    rs.quantize(x, "TD", "TD", dtype="int8", **options)
    with mock.patch("restride._runtime.loading.lower") as lower:
        rs.quantize(x, "TD", "TD", dtype="int8", **options)
    lower.assert_not_called()


def test_scales_that_cannot_be_written_are_named():
    x, scales = np.ones((2, 8), "float32"), np.broadcast_to(np.float32(0), 2)
    with pytest.raises(rs.ArgumentError, match=r"^scales .* read-only"):
        rs.quantize(x, "TK", "TK", dtype="int8", block={"T": 1}, scales=scales)
