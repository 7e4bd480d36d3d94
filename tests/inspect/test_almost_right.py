"""`rs.identify` on dumps with something amiss, and on data that has nothing to do with the reference."""

import io
import random

import numpy as np
import pytest
from PIL import Image

import restride as rs
from tests.inspect.test_identify import packed, reference
from tests.support import oracle
from tests.support.seeds import for_seeds

X = reference(2, 6, 5, 7)


def nhwc(x):
    return x.transpose(0, 2, 3, 1).copy()


def best(dump, like=X, axes="NCHW", **options):
    return rs.identify(dump, like, axes, **options)[0]


def codes(x, dtype, scale, zero_point=0, to_whole=np.rint):
    limits = np.iinfo(dtype)
    return (to_whole(x / np.float32(scale)) + zero_point).clip(limits.min, limits.max).astype(dtype)


@pytest.mark.parametrize("axes", ["C", "H", "HW", "NCW"])
def test_reversed_axes(axes):
    flipped = np.flip(X, ["NCHW".index(axis) for axis in axes])
    [match] = rs.identify(packed(flipped.astype("float16"), "NCHW", "CNHW", ("C", 4, 1)), X, "NCHW")
    assert (match.presets[0], match.values, match.reversed_axes) == ("mnn.NC4HW4", "nearest", tuple(axes))
    assert match.notes == tuple(f"{axis} is reversed" for axis in axes)


@pytest.mark.parametrize(("header", "trailer"), [(128, 0), (7, 0), (1234, 10), (20_000, 0)])
def test_a_header(header, trailer):
    junk = np.random.default_rng(0).bytes
    match = best(junk(header) + nhwc(X).tobytes() + junk(trailer))
    assert (str(match.format), match.values) == ("NHWC; dtype=float32", "equal")
    assert (match.header_bytes, match.spare_bytes) == (header, trailer)
    assert match.notes == (f"after a header of {header:,} bytes",)


def test_a_counting_reference_hides_no_fault_within_the_tolerance():
    x = np.arange(4 * 64 * 8 * 8, dtype="float32").reshape(4, 64, 8, 8)
    for dump, note in (
        (x[..., ::-1].tobytes(), "W is reversed"),
        (x[:, :, ::-1].tobytes(), "H is reversed"),
        (bytes(128) + x.tobytes(), "after a header of 128 bytes"),
    ):
        match = best(dump, x)
        assert (match.format.layout, match.values, match.notes) == ("NCHW", "equal", (note,))


@pytest.mark.parametrize("channels", [16, 200])
def test_a_large_bias_in_common_proves_nothing_but_hides_no_match(channels):
    rng = np.random.default_rng(0)
    bias = rng.normal(0, 500, (1, channels, 1, 1))
    x, other = (bias + rng.normal(size=(2, 1, channels, 9, 14))).astype("float32")
    assert not rs.identify(other, x, "NCHW")
    assert {match.format.layout[-2:] for match in rs.identify(x + (other - x) / 10, x, "NCHW")} >= {"HW"}


def test_one_axis_may_say_nothing():
    x = reference(2, 8, 16, 16)
    x[1] = x[0] * np.float32(1.000001)
    assert best(x.astype("float16").astype("float32"), x).notes == ("noise as from float16",)


def test_a_wrong_factor_is_not_taken_for_noise():
    match = best(X * np.float32(1.002))
    assert (match.values, match.noise) == ("close", None)


def test_clamped_values_are_counted():
    count = int(((X < -1.29) | (X > 1.28)).sum())
    assert best(codes(X, "int8", 0.01)).notes == ("int8 with scale 0.01", f"{count} values are clamped")


def test_a_real_bitmap():
    """It has a header, is BGR and upside down, and aligns its rows."""
    rows, columns = np.indices((21, 33))
    noise = np.random.default_rng(0).integers(0, 9, (21, 33, 3))
    photo = (np.dstack([rows * 9, columns * 7, 200 - rows * 4]) + noise).astype("uint8")
    Image.fromarray(photo).save(file := io.BytesIO(), "BMP")
    match = best(file.getvalue(), photo, "HWC")
    assert str(match.format) == "HWC; dtype=uint8; align=H:4"
    assert match.notes == ("H is reversed", "C is reversed", "after a header of 54 bytes")


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "note"),
    [
        ("int8", 0.04, 0, "int8 with scale 0.04"),
        ("int8", 0.01, -20, "int8 with scale 0.01 and zero point -20"),
        ("uint8", 0.025, 131, "uint8 with scale 0.025 and zero point 131"),
        ("int16", 0.0002, 0, "int16 with scale 0.0002"),
    ],
)
def test_scaled_integers(dtype, scale, zero_point, note):
    dump = nhwc(codes(X, dtype, scale, zero_point))
    match = best(dump)
    assert (match.format.layout, match.values, match.notes[0]) == ("NHWC", "nearest", note)
    oracle.assert_same(rs.convert(X, "NCHW", match.format), dump)


def test_a_scale_of_many_digits_truncation_and_nibbles():
    scale = abs(X).max() / 127
    assert best(nhwc(codes(X, "int8", scale))).format.quant.scale == pytest.approx(scale, 1e-3)
    match = best(nhwc(codes(X, "int8", 0.04, to_whole=np.trunc)))
    assert (match.values, match.format.quant.scale) == ("toward_zero", 0.04)
    nibbles = oracle.pack_bits(nhwc(codes(X, "int8", 0.4).clip(-8, 7)).astype(oracle.numpy_dtype("int4")))
    assert str(best(nibbles).format) == "NHWC; dtype=int4; quant=0.4"


def test_wrong_values_are_counted_and_the_first_is_named():
    x = reference(300, 400)
    dump = x.T.copy()
    dump[123, 234] += 1
    [match] = rs.identify(dump, x, "AB")
    assert (match.format.layout, match.values, match.error) == ("BA", "close", 0)
    assert match.notes == ("1 value differs, at A=234, B=123",)
    dump[0, :2] = np.nan
    assert best(dump, x, "AB").notes == ("3 values differ, the first at A=0, B=0 (2 of them NaN)",)
    dump[:, ::10] = np.nan
    assert rs.identify(dump, x, "AB") == []


@pytest.mark.parametrize("through", ["float16", "bfloat16", "float8_e4m3fn", "int8"])
def test_values_that_have_been_through_a_lower_precision(through):
    x = X**3
    scale = abs(x).max() / 127
    noisy = codes(x, "int8", scale) * scale if through == "int8" else x.astype(oracle.numpy_dtype(through))
    match = best(nhwc(noisy.astype("float32")), x)
    assert (str(match.format), match.values) == ("NHWC; dtype=float32", "close")
    assert match.notes == (f"noise as from {through}",)


def test_outliers_do_not_hide_noise():
    x = X.copy()
    x[..., 5] += 2000
    match = best(nhwc(x.astype(oracle.numpy_dtype("bfloat16")).astype("float32")), x)
    assert (str(match.format), match.notes) == ("NHWC; dtype=float32", ("noise as from bfloat16",))


def test_a_product_of_factors_in_a_lower_precision():
    left, right = reference(40, 64), reference(30, 64)[::-1].T ** 2
    rounded = (each.astype(oracle.numpy_dtype("bfloat16")).astype("float32") for each in (left, right))
    match = best(np.matmul(*rounded).T, left @ right, "MN")
    assert (match.format.layout, match.noise, match.differing) == ("NM", "bfloat16", 0)


def test_everything_at_once():
    stored = codes(X[:, ::-1], "uint8", 0.03, 100)
    stored[1, 2, 3, 4] ^= 64
    match = best(bytes(16) + packed(stored, "NCHW", "NCHW", ("C", 4, 1), junk=100).tobytes())
    assert match.format.layout == "NCHW4c"
    assert match.notes == (
        "C is reversed",
        "after a header of 16 bytes",
        "uint8 with scale 0.03 and zero point 100",
        "1 value differs, at N=1, C=3, H=3, W=4",
    )


KINDS = {
    "normal": lambda rng, count: rng.normal(size=count),
    "sparse": lambda rng, count: np.maximum(rng.normal(size=count) - 1, 0),
    "pixels": lambda rng, count: rng.integers(0, 256, count),
    "few levels": lambda rng, count: rng.integers(0, 3, count),
    "within a step": lambda rng, count: rng.uniform(1, 2, count),
    "far from 0": lambda rng, count: rng.normal(100, 0.4, count),
    "smooth": lambda rng, count: rng.normal(size=count).cumsum(),
    "one outlier": lambda rng, count: rng.normal(size=count) + 1e4 * (np.arange(count) == 1),
}


def check_unrelated(seed):
    """Most dumps have the reference's own distribution, since those are the hardest to tell from it."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    shape, kind = draw.choice([(3, 4), (4, 9), (3, 5, 7), (2, 3, 4, 5), (40, 50)]), draw.choice(list(KINDS))
    x = KINDS[kind](rng, np.prod(shape)).astype("float32").reshape(shape)
    other = KINDS[draw.choice([kind, kind, *draw.sample(list(KINDS), 1)])](
        rng, x.size + draw.choice([0, 0, 32, x.size])
    )
    dump = oracle.rounded(other.astype("float64"), draw.choice(["float32", "float16", "int8", "uint8"]))
    try:
        matches = rs.identify(dump, x, "NCHW"[-len(shape) :])
    except rs.ArgumentError as error:
        matches = [] if "alike" in str(error) or "no two different" in str(error) else [error]
    assert matches == [], (kind, shape, dump.dtype)


def test_unrelated_data_matches_nothing():
    for_seeds(2, "unrelated", check_unrelated)


@pytest.mark.slow
def test_more_unrelated_data_matches_nothing():
    for_seeds(12, "more unrelated", check_unrelated)


@pytest.mark.parametrize("kind", ["within a step", "far from 0"])
def test_values_within_the_tolerance_of_one_another_prove_nothing(kind):
    rng = np.random.default_rng(0)
    x, other = (KINDS[kind](rng, 24) for _ in range(2))
    dump = np.rint(other).astype("int8") if kind == "within a step" else 100 + (other - 100) / 9
    assert rs.identify(dump, x if kind == "within a step" else 100 + (x - 100) / 9, "N") == []


LEVELS = {
    "a mask": lambda scores: np.where(np.tri(12, 10, dtype=bool), scores, -1e4),
    "a mean for each channel": lambda values: values + np.reshape([100, 500, 900], (3, 1, 1)),
}


@pytest.mark.parametrize("kind", LEVELS)
def test_levels_in_common_prove_nothing_but_hide_no_match(kind):
    values, others = np.random.default_rng(0).normal(size=(2, 3, 12, 10))
    x, unrelated, noisy = (
        LEVELS[kind](each).astype("float32") for each in (values, others, values + others / 50)
    )
    assert rs.identify(unrelated, x, "CHW") == []
    assert best(noisy.transpose(1, 2, 0), x, "CHW").format.layout == "HWC"


def test_a_few_plain_values_are_not_picked_out_of_padding():
    x, dump = np.int16([[0, 0, 0], [0, 1, 0]]), np.zeros(38, "uint8")
    dump[[2, 3, 27]] = 1, 2, 1
    assert rs.identify(dump, x, "AB") == []
    assert best(x.T.copy(), x, "AB").format.layout == "BA"


def test_the_same_values_in_a_random_order_match_nothing():
    x = reference(4, 9)
    assert rs.identify(np.random.default_rng(0).permutation(x.ravel()), x, "AB") == []
