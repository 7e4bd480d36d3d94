"""Means, stds and scales: the precision that they are applied in, and the values that are refused."""

import pickle

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.tensors import counting

NANOSECONDS = 1_700_000_000_000_000_000


def coded(dtype, *quant, **block):
    return rs.Format("C", dtype, quant=rs.Quant(*quant, block=block))


@pytest.mark.parametrize(
    ("x", "src", "dst", "options", "expected"),
    [
        (np.float64([1.7e9 + 1]), "C", "C", {"mean": 1.7e9, "dtype": "float64"}, [1]),
        (np.float64([1.7e9 + 1]), "C", "C", {"mean": 1.7e9 - 1}, [2]),
        (np.float64([2.0**-300]), "C", "C", {"std": 2.0**-301}, [2]),
        (np.int32([2**30 + 1] * 6), "C", "C", {"mean": 2**30 - np.arange(6)}, [1, 2, 3, 4, 5, 6]),
        (np.int64([NANOSECONDS + 1, NANOSECONDS - 3]), "C", "C", {"mean": NANOSECONDS}, [1, -3]),
        (np.uint64([2**64 - 1]), coded("uint64", 1, np.uint64(2**64 - 4)), "C", {}, [3]),
        (np.uint8([1]), "C", "C", {"mean": -(2**30), "dtype": "int32"}, [2**30 + 1]),
        (np.int8([3]), coded("int8", 0.1), "C", {"dtype": "float64"}, [3 * 0.1]),
        (np.int32([2**30 + 1]), coded("int32", 1, 1), coded("int32", 1, 3), {}, [2**30 + 3]),
        (np.float64([0.5 + 1e-12, -1e300, np.nan]), "C", coded("int8", 1, 2), {}, [3, -128, 2]),
    ],
)
def test_wide_types_keep_their_digits(backend, x, src, dst, options, expected):
    assert backend.convert(x, src, dst, **options).tolist() == expected


def test_a_mean_and_a_std_on_the_device_keep_their_digits(backend):
    mean, std = backend.put(np.float64([1.7e9 + 1, 0])), backend.put(np.float64([0.5, 2.0**-200]))
    assert backend.convert(np.float64([1.7e9 + 2, 2.0**-199]), "C", "C", mean=mean, std=std).tolist() == [
        2,
        2,
    ]


def test_one_mean_serves_both_precisions_in_calls_of_any_shape():
    mean = 1000 + np.arange(6) / 3
    for rows in (2, 2, 2, 2, 5, 9):
        for dtype in ("float32", "float64"):
            x = counting(rows, 6, dtype=dtype)
            oracle.assert_same(rs.convert(x, "WC", "CW", mean=mean, dtype=dtype), (x - mean.astype(dtype)).T)


def test_a_long_integer_that_float64_would_round_is_no_mean():
    x = np.int64([NANOSECONDS + 5])
    for _ in range(4):
        assert rs.convert(x, "C", "C", mean=NANOSECONDS).tolist() == [5]
    with pytest.raises(rs.ArgumentError, match=r"Quant\(1, mean\)"):
        rs.convert(x, "C", "C", mean=NANOSECONDS + 1)
    assert rs.convert(x, coded(None, 1, NANOSECONDS + 1), "C").tolist() == [4]


@pytest.mark.parametrize("name", ["mean", "std"])
@pytest.mark.parametrize("value", [np.nan, np.inf, [1, -np.inf, 1], 1e39])
def test_a_mean_or_std_that_is_not_finite_is_refused(name, value):
    out, frame = np.zeros(3, np.float32), rs.Frame(np.zeros((2, 2, 3), np.uint8), "rgb24", 2, 2)
    for call in (
        lambda **given: rs.convert(counting(3), "C", "C", out=out, **given),
        lambda **given: rs.from_frame(frame, "CHW", **given),
        lambda **given: rs.to_frame(counting(3, 2, 2), "CHW", frame, **given),
    ):
        with pytest.raises(rs.ArgumentError, match=f"{name}.*finite"):
            call(**{name: value})
    assert not out.any()
    assert not frame.data.any()


def test_a_std_whose_inverse_overflows_is_refused():
    with pytest.raises(rs.ArgumentError, match="inverse"):
        rs.convert(counting(3), "C", "C", std=1e-40)


def test_bytes_refuse_a_mean_and_std_that_are_meant_for_0_to_1():
    photo, given = np.full((2, 2, 3), 255, np.uint8), {"mean": [0.485, 0.456, 0.406], "std": 0.229}
    with pytest.raises(rs.ArgumentError, match=r"0\.485\*255 and 0\.229\*255.*quant=1"):
        rs.convert(photo, "HWC", "CHW", **given)
    with pytest.raises(rs.ArgumentError, match=r"0\.485\*255"):
        rs.from_frame(rs.Frame(photo, "rgb24", 2, 2), "CHW", **given)
    assert (rs.convert(photo // 255, "HWC; quant=1", "CHW", mean=0.5, std=0.5) == 1).all()
    assert (rs.convert(photo / 255, "HWC", "CHW", mean=0.5, std=0.5) == 1).all()
    assert (rs.convert(photo, "HWC", "CHW", mean=0.5) == 254.5).all()


def per_channel(layout, zero_points, **options):
    return rs.Format(layout, "uint8", quant=rs.Quant(1, zero_points, {"C": 1}), **options)


def test_padding_holds_the_zero_point_of_its_channel(backend):
    x = np.float32([[1, 2], [3, 4]])
    for zero_points in ([100, 30], backend.put(np.uint8([100, 30]))):
        result = backend.convert(x, "CW", per_channel("CW", zero_points, pad={"W": (1, 1), "C": (1, 0)}))
        assert result.tolist() == [[0] * 4, [100, 101, 102, 100], [30, 33, 34, 30]]


def test_codes_that_only_move_are_padded_with_their_zero_points(backend):
    src, dst = per_channel("CW", [100, 30]), per_channel("WC2w", [100, 30])
    assert backend.convert(np.uint8([[1], [2]]), src, dst).tolist() == [[[1, 100], [2, 30]]]
    assert backend.convert(np.uint8([[1], [2]]), src, rs.Format(dst, fill=7)).tolist() == [[[1, 7], [2, 7]]]


def test_zero_points_pad_a_tensor_that_crosses_in_chunks(gpu):
    x, zero_points = counting(6, 700, 500, dtype="uint8"), np.arange(6, dtype=np.uint8) * 20
    dst = per_channel("HWC", gpu.put(zero_points), pad={"H": (1, 2)})
    expected = np.pad(x, [(0, 0), (1, 2), (0, 0)]).transpose(1, 2, 0) + zero_points
    oracle.assert_same(gpu.get(rs.convert(x, "CHW", dst, device=gpu.device)), expected)


def test_zero_points_pad_frames_and_new_shapes():
    dst = per_channel("CHW", [100, 30, 5], pad={"W": (0, 1)})
    for width in (2, 4, 6):
        photo, expected = np.ones((2, width, 3), np.uint8), [[z + 1] * width + [z] for z in (100, 30, 5)]
        assert rs.convert(photo, "HWC", dst)[:, 1].tolist() == expected
        assert rs.from_frame(rs.Frame(photo, "rgb24", width, 2), dst)[:, 1].tolist() == expected


class Extent:
    """Like a tensor of one element: hashed by its identity, and changed in place."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


def test_arguments_that_changed_in_place_are_read_again():
    x, extent, mean, scales = np.float32([[10, 20, 30, 40]]), Extent(3), np.float32([1]), [1.0]
    src = rs.Format("C4c", "int8", quant=rs.Quant(scales))
    plan = rs.plan(x, "C4c", "C", sizes={"C": extent})
    for size, number, expected in [(3, 1, [9, 19, 29])] * 4 + [(2, 2, [8, 18])]:
        extent.value, mean[0], scales[0] = size, number, number
        for given in (mean, scales):
            assert rs.convert(x, "C4c", "C", sizes={"C": extent}, mean=given).tolist() == expected
        assert rs.convert(x.astype("int8"), src, "C", sizes={"C": extent})[0] == 10 * number
    assert pickle.loads(pickle.dumps(plan))(x).tolist() == [10, 20, 30]
    with pytest.raises(rs.ArgumentTypeError, match="True or False"):
        rs.convert(x, "HW", "WH", saturate=extent)
