"""`Quant(rounding=..., limits=...)`, against ncnn and against NumPy."""

import pickle

import numpy as np
import pytest

import restride as rs
from tests.export.samples import Call, Sample, check_samples
from tests.export.toolchains import TOOLCHAINS
from tests.support import oracle
from tests.support.backends import need
from tests.support.cases import schedules
from tests.support.internals import portable_casts
from tests.support.tensors import counting

NCNN = {"rounding": "half_away", "limits": (-127, 127)}
FACTORS = np.float32([1, 2, 10, 127 / 6, *np.random.default_rng(0).uniform(0.01, 300, 20)])
SCALES = 1 / FACTORS.astype(np.float64)


def near_ties(factors):
    """[C, 2, W]: the five floats around each half step, but for the one that ncnn's own kernels disagree on."""
    ties = ((np.arange(-140, 140) + 0.5) / factors[:, None]).astype(np.float32)
    x = np.hstack([(ties.view(np.int32) + ulps).view(np.float32) for ulps in range(-2, 3)])
    x[abs(x * factors[:, None]) == np.nextafter(np.float32(0.5), np.float32(0))] = 0
    return x.reshape(len(factors), 2, -1)


def by_ncnn(x, factors, folder):
    ncnn = need("ncnn")
    (folder / "net.param").write_text(f"7767517\n2 2\nInput in 0 1 x\nQuantize q 1 1 x y 0={len(factors)}\n")
    factors.tofile(folder / "net.bin")
    with ncnn.Net() as net:
        net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
        assert net.load_param(str(folder / "net.param")) == net.load_model(str(folder / "net.bin")) == 0
        with net.create_extractor() as extractor:
            extractor.input("x", ncnn.Mat(x).clone())
            codes = ncnn.convert_packing(extractor.extract("y", 1)[1], 1)
            return np.array(codes).view(np.int8)


def coded(steps, name, zero_point, limits):
    steps = np.nan_to_num(steps.astype(np.float64)).clip(-1e12, 1e12)
    whole = np.trunc(steps) + np.trunc(2 * (steps - np.trunc(steps)))
    return (whole + zero_point).clip(*limits).astype(name)


@pytest.mark.slow("opencl")
def test_the_codes_are_ncnns(backend, tmp_path):
    x = near_ties(FACTORS)
    expected = by_ncnn(x, FACTORS, tmp_path)
    assert (coded(x / np.float32(SCALES)[:, None, None], "int8", 0, (-127, 127)) != expected).any()
    fmt = rs.Format("HWC", "int8", quant=rs.Quant(SCALES, block={"C": 1}, **NCNN))
    oracle.assert_same(backend.convert(x, "CHW", fmt), expected.transpose(1, 2, 0).copy())
    one = f"CHW; dtype=int8; quant={SCALES[3]} half_away within -127:127"
    oracle.assert_same(backend.convert(x, "CHW", one), by_ncnn(x, FACTORS[3:4], tmp_path))


def test_exported_codes_are_ncnns(tmp_path):
    x, src = near_ties(FACTORS), rs.Format("CHW", "float32")
    samples = [
        Sample(src, rs.Format("CHW", "int8", quant=quant), {}, [Call(x.shape, [x, *arrays], expected)])
        for quant, arrays, expected in [
            (rs.Quant(SCALES, block={"C": 1}, **NCNN), [SCALES], by_ncnn(x, FACTORS, tmp_path)),
            (rs.Quant(SCALES[3], **NCNN), [], by_ncnn(x, FACTORS[3:4], tmp_path)),
        ]
    ]
    check_samples(samples, TOOLCHAINS["plain"], tmp_path)
    header = " ".join((tmp_path / "f0.h").read_text().replace("\n *", "").split())
    assert "ties away from zero" in header
    assert "half_away within -127:127" in header


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.slow("opencl")
def test_scales_on_a_device_give_the_same_codes(gpu, dtype):
    scales = SCALES.astype(dtype)
    x = near_ties(factors := 1 / scales.astype(np.float32))
    fmt = rs.Format("CHW", "int8", quant=rs.Quant(gpu.put(scales), block={"C": 1}, **NCNN))
    with portable_casts():
        codes = gpu.convert(x, "CHW", fmt)
    oracle.assert_same(codes, coded(x * factors[:, None, None], "int8", 0, (-127, 127)))


CODES = [
    ("int8", 3, (-7, 100)),
    ("uint8", 128, (1, 254)),
    ("int16", -5, (-90, 32767)),
    ("int32", 9, (-99, 50)),
]


@pytest.mark.parametrize(("name", "zero_point", "limits"), CODES)
@pytest.mark.parametrize("given", ["float32", "float64"])
@pytest.mark.slow("opencl")
def test_any_integer_type(backend, given, name, zero_point, limits):
    below_half = np.nextafter(np.dtype(given).type(0.5), 0, dtype=given)
    edges = [below_half, -below_half, np.nan, np.inf, -np.inf, 2**23 + 1, -3e9, -0.0]
    steps = np.concatenate([np.arange(-600, 600) / 4, edges]).astype(given).reshape(8, -1)
    whole_range = np.iinfo(name).min, np.iinfo(name).max

    def convert(**coding):
        fmt = rs.Format("CR", name, quant=rs.Quant(0.5, zero_point, **coding))
        return backend.convert(steps / 2, "RC", fmt).T

    with schedules("small tiles"):
        oracle.assert_same(convert(rounding="half_away"), coded(steps, name, zero_point, whole_range))
        oracle.assert_same(convert(limits=limits), coded(np.rint(steps), name, zero_point, limits))


def test_packed_codes():
    fmt = rs.Format("C", "int4", quant=rs.Quant(1, rounding="half_away", limits=(-7, 7)))
    assert rs.convert(np.float32([-9, 2.5, -0.5, 9]), "C", fmt).tolist() == [0x39, 0x7F]


@pytest.mark.slow("opencl")
def test_float8_codes_take_limits(backend):
    x = np.float32([1e9, -470, 3, np.nan])
    codes = backend.convert(x, "C", "C; dtype=float8_e4m3fnuz; quant=2 within -224:224")
    np.testing.assert_array_equal(codes.astype(np.float32), [224, -224, 1.5, np.nan])


def test_a_frame_is_quantised_alike():
    pixels = counting(6, 8, 3, dtype="uint8")
    codes = rs.from_frame(rs.Frame(pixels, "rgb24"), "HWC; dtype=int8; quant=2:-100 half_away within -90:127")
    oracle.assert_same(codes, coded(pixels / 2, "int8", -100, (-90, 127)))


def test_new_limits_are_applied_to_old_codes_and_equal_ones_move_bits():
    codes, plain = np.int8([-128, 5]), rs.Format("C", "int8", quant=rs.Quant(0.1))
    narrow = rs.Format(plain, quant=rs.Quant(0.1, **NCNN))
    assert rs.convert(codes, plain, narrow).tolist() == [-127, 5]
    assert (
        rs.convert(codes, narrow, narrow).tolist() == rs.convert(codes, narrow, plain).tolist() == [-128, 5]
    )


def test_calls_that_differ_only_in_their_rounding_are_told_apart():
    x, scales = np.float32([0.5, -300]), np.ones(2)
    for coding, expected in [({}, [0, -128]), (NCNN, [1, -127]), ({"limits": (-9, 9)}, [0, -9])]:
        for quant in (rs.Quant(1, **coding), rs.Quant(scales, block={"C": 1}, **coding)):
            assert rs.convert(x, "C", rs.Format("C", "int8", quant=quant)).tolist() == expected


def test_text_pickles_and_presets_keep_both():
    fmt = rs.Format("mnn.conv_int4", quant=rs.Quant(0.25, rounding="half_away", limits=(1, 15)))
    assert (
        rs.Format(str(fmt)) == pickle.loads(pickle.dumps(fmt)) == fmt != rs.Format(fmt, quant=rs.Quant(0.25))
    )
    assert (fmt.quant.zero_point, fmt.quant.rounding, fmt.quant.limits) == (8, "half_away", (1, 15))


REFUSED = {
    'choose "nearest" or "half_away"': ("int8", 1, {"rounding": "up"}),
    "must be a pair": ("int8", 1, {"limits": 127}),
    "whole number": ("int8", 1, {"limits": (0, 1.5)}),
    "lowest code must come first": ("int8", 1, {"limits": (127, -127)}),
    "uint8 holds only 0 to 255": ("uint8", 1, NCNN),
    "holds only -240 to 240": ("float8_e4m3fnuz", 1, {"limits": (-448, 448)}),
    "limit 127 is no value": ("float8_e4m3fn", 1, {"limits": (0, 127)}),
    "is for integer codes": ("float8_e4m3fn", 1, {"rounding": "half_away"}),
    "scale is 0, but": ("int8", 0, NCNN),
    "so must its inverse": ("int8", 1e-40, NCNN),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    dtype, scale, coding = REFUSED[message]
    with pytest.raises(rs.Error, match=message):
        rs.convert(counting(4), "C", rs.Format("C", quant=rs.Quant(scale, **coding)), dtype=dtype)


def test_two_roundings_are_refused():
    with pytest.raises(rs.ArgumentError, match="give only one"):
        rs.convert(counting(4), "C", "C; dtype=int8; quant=1 half_away", rounding="toward_zero")
