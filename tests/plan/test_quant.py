"""`Quant`: its arithmetic, and when its arrays are read."""

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.internals import portable_casts
from tests.support.tensors import counting, poisoned

pytestmark = pytest.mark.usefixtures("_affordable_kernels")


def quantised(layout, dtype, *quant):
    return rs.Format(layout, dtype, quant=rs.Quant(*quant))


def near_ties(scales, steps):
    """For each scale, a row of the five float32 values around each half step."""
    ties = (scales[:, None].astype(np.float64) * (np.asarray(steps) + 0.5)).astype(np.float32)
    return np.concatenate([(ties.view(np.int32) + ulps).view(np.float32) for ulps in range(-2, 3)], axis=1)


def test_codes_follow_a_true_division_near_ties(backend):
    scales = np.random.default_rng(0).uniform(0.01, 9, 200).astype(np.float32)
    x = near_ties(scales, range(-130, 130))
    expected = oracle.convert_values(x, "int8", quantise=(scales[:, None], 3))
    assert (np.clip(np.rint(x * (1 / scales[:, None])) + 3, -128, 127) != expected).any()
    oracle.assert_same(backend.convert(x, "RC", quantised("RC", "int8", scales, 3, {"R": 1})), expected)


@pytest.mark.parametrize("wanted", ["int8", "int32"])
def test_every_float16_scale_divides_exactly(backend, wanted):
    """A CPU multiplies by their inverses. Quotients of 2**23 and more show each of their bits in an int32."""
    scales = np.arange(1, 0x7C00, dtype=np.uint16).view(np.float16)
    scales[::3] *= -1
    large = np.random.default_rng(0).uniform(2**23, 2**30, (len(scales), 16)) * scales[:, None]
    special = np.tile([0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-45, 1e-38], (len(scales), 1))
    x = np.hstack([near_ties(scales, [-128, -7, -1, 0, 2, 11, 62, 122]), large, special]).astype(np.float32)
    expected = oracle.convert_values(x, wanted, quantise=(scales[:, None].astype(np.float32), 3))
    oracle.assert_same(backend.convert(x, "RC", quantised("RC", wanted, scales, 3, {"R": 1})), expected)


@pytest.mark.parametrize("wanted", ["int32", "float8_e5m2"])
def test_the_portable_division_equals_the_native_one(backend, wanted):
    """Quotients of 2**23 and more are whole, so an int32 shows each of their bits."""
    rng = np.random.default_rng(0)
    scales = rng.integers(1, 0x7F800000, 50_000, np.uint32).view(np.float32) * rng.choice(
        np.float32([-1, 1]), 50_000
    )
    with np.errstate(over="ignore"):
        x = (scales * 2 ** rng.uniform(*((22, 31) if wanted == "int32" else (-18, 17)), len(scales))).astype(
            "f4"
        )
    x[:5000] = oracle.random_values(rng, [5000], "float32")
    x[:4] = 0, -0.0, np.inf, np.nan
    fmt, expected = (
        quantised("C", wanted, scales, 0, {"C": 1}),
        oracle.convert_values(x, wanted, quantise=(scales, 0)),
    )
    oracle.assert_same(backend.convert(x, "C", fmt), expected)
    with portable_casts():
        oracle.assert_same(backend.convert(x, "C", fmt), expected)


def test_nan_gives_the_zero_point_and_infinities_the_limits(backend):
    x = np.float32([np.nan, np.inf, -np.inf, 0.25, 0.75])
    assert backend.convert(x, "C", quantised("C", "uint8", 0.5, 9)).tolist() == [9, 255, 0, 9, 11]


def test_float8_codes_saturate(backend):
    result = backend.convert(np.float32([1e9, -np.inf, 3]), "C", quantised("C", "float8_e4m3fn", 2))
    assert result.astype(np.float32).tolist() == [448, -448, 1.5]


def test_scales_follow_the_order_of_the_block_and_last_blocks_may_be_short(backend):
    codes, scales = counting(5, 7, dtype="int8"), counting(3, 3)
    result = backend.convert(codes, quantised("RC", "int8", scales, 1, {"C": 3, "R": 2}), "RC")
    oracle.assert_same(result, (codes - 1) * scales.T.repeat(2, 0).repeat(3, 1)[:5, :7])


def test_equal_quants_move_bits_untouched(backend):
    """Arithmetic would lose the low bits of a long code."""
    codes, scales = oracle.random_values(np.random.default_rng(0), [6, 5], "int32"), counting(6)
    src, dst = (quantised(layout, "int32", scales.copy(), 7, {"R": 1}) for layout in ("RC", "CR"))
    oracle.assert_same(backend.convert(codes, src, dst), codes.T.copy())


def test_different_quants_requantise():
    result = rs.convert(np.int8([10, -20, 127]), quantised("C", "int8", 0.5), quantised("C", "uint4", 2, 8))
    assert result.tolist() == [0x3A, 0x0F]


@pytest.mark.parametrize("shape", [(), (3,), (40,)])
def test_new_scales_and_zero_points_need_no_new_kernel(backend, shape):
    x, rng = backend.put(counting(*shape or [9], 8)), np.random.default_rng(0)
    values = [(np.ones(shape), np.zeros(shape, "u1"))]
    values += [(rng.uniform(1, 9, shape), rng.integers(1, 16, shape, "u1")) for _ in range(2)]
    formats = [quantised("RC", "uint4", *each, {"R": 1} if shape else None) for each in values]
    assert len({rs.plan(x, "RC", fmt).source for fmt in formats}) == 1


def test_host_scales_are_copied_when_planning_and_read_anew_by_convert(backend):
    x, scales = backend.put(np.ones(8, np.int8)), counting(8)
    fmt = quantised("C", "int8", scales, 0, {"C": 1})
    plan = rs.plan(x, fmt, "C")
    rs.convert(x, fmt, "C")
    scales *= 2
    oracle.assert_same(backend.get(plan(x)), counting(8))
    oracle.assert_same(backend.get(rs.convert(x, fmt, "C")), 2 * counting(8))


def test_device_scales_are_read_at_each_call(gpu):
    x, scales = gpu.put(np.ones(8, np.int8)), gpu.put(counting(8))
    plan = rs.plan(x, quantised("C", "int8", scales, 0, {"C": 1}), "C")
    oracle.assert_same(gpu.get(plan(x)), counting(8))
    rs.convert(2 * counting(8), "C", "C", out=scales)
    oracle.assert_same(gpu.get(plan(x)), 2 * counting(8))


def test_dequantising_takes_a_scale_of_0_and_any_zero_point():
    fmt = quantised("C", "uint4", np.float32([0, 2]), 16, {"C": 1})
    assert rs.convert(np.uint8([0x31]), fmt, "C", sizes={"C": 2}).tolist() == [0, -26]


def test_a_formats_text_holds_one_scale_but_no_array():
    fmt = rs.Format("RC", "uint4", bitorder="big", quant=rs.Quant(0.25, 8))
    assert rs.Format(str(fmt)) == fmt
    with pytest.raises(rs.FormatError, match="arrays of scales"):
        rs.Format(str(quantised("RC", "uint4", np.ones(2), 8, {"R": 1})))


REFUSED = {
    r"scale of dst has shape \(3,\).* need \(4,\)": lambda: quantised("RC", "int8", np.ones(3), 0, {"R": 1}),
    r"zero_point of dst has shape \(4, 2\)": lambda: quantised(
        "RC", "int8", 1, np.ones((4, 2), int), {"R": 1}
    ),
    "has no block": lambda: quantised("RC", "int8", np.ones(4)),
    r"scale is 0\.0": lambda: quantised("RC", "int8", 0),
    r"scale is 0\.0, but must be finite and not 0 as a float32": lambda: quantised("RC", "int8", 1e-60),
    r"scale\[2\] is nan": lambda: quantised("RC", "int8", np.float16([1, -1, np.nan, 1]), 0, {"R": 1}),
    "scale is inf": lambda: quantised("RC", "int8", np.inf),
    "zero_point is 16, but must be from 0 to 15 for uint4": lambda: quantised("RC", "uint4", 1, 16),
    "whole number": lambda: quantised("RC", "int8", 1, 0.5),
    "has no zero point": lambda: quantised("RC", "float8_e5m2", 1, 1),
    "integer or float8 dtype": lambda: quantised("RC", "float16", 1),
    "names axis 'K'": lambda: quantised("RC", "int8", np.ones(4), 0, {"K": 1}),
    "at least 1": lambda: quantised("RC", "int8", np.ones(4), 0, {"R": 0}),
    "real number or an array": lambda: quantised("RC", "int8", "1"),
    "must be a Quant": lambda: rs.Format("RC", "int8", quant=0.5),
    "bitorder": lambda: rs.Format("RC", "uint4", bitorder="middle"),
    "fill 16": lambda: rs.Format("RC", "uint4", fill=16),
    "too short": lambda: rs.Format("RC64c", "uint4"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_leave_out_untouched(message):
    out = poisoned(32, dtype="uint8")
    with pytest.raises(rs.Error, match=message):
        rs.convert(counting(4, 8), "RC", REFUSED[message](), out=out)
    oracle.assert_same(out, poisoned(32, dtype="uint8"))


@pytest.mark.parametrize("preset", ["mnn.conv_int8", "mnn.conv1x1_int4_image"])
def test_a_preset_of_codes_refuses_floats_without_a_quant(preset):
    with pytest.raises(rs.ArgumentTypeError, match="needs quant"):
        rs.convert(counting(8, 8, 1, 1), "OIHW", preset)


def test_device_scales_are_refused_for_a_conversion_on_the_host(gpu):
    with pytest.raises(rs.DeviceError, match="pass it from the host"):
        rs.convert(counting(8), "C", quantised("C", "int8", gpu.put(counting(8)), 0, {"C": 1}))
