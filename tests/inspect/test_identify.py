"""`rs.identify`, on dumps that restride did not make."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import restride as rs
from tests.support.backends import need
from tests.support.oracle import Layout

GOLDEN = Path(__file__).parents[1] / "data" / "golden"


def reference(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def packed(logical, axes, order, *blocks, junk=np.nan):
    """`blocks` are (axis, size, step), slowest first."""
    return Layout([(axis, None, 1) for axis in order] + list(blocks)).pack(logical, axes, junk)


def texts(matches):
    return [str(match.format) for match in matches]


def test_names_the_layout_the_dtype_and_the_presets_despite_junk_in_the_padding():
    x = reference(2, 6, 5, 7)
    [match] = rs.identify(packed(x.astype("float16"), "NCHW", "CNHW", ("C", 4, 1)).tobytes(), x, "NCHW")
    assert match.format == rs.Format("CNHW4c", "float16")
    assert match.presets == ("mnn.NC4HW4", "mnn.C4NHW4")
    assert (match.values, match.spare_bytes) == ("nearest", 0)
    assert match.error == abs(x.astype("float16") - x).max()


def test_lists_every_layout_that_these_sizes_cannot_tell_apart():
    x = reference(1, 3, 5, 7)
    found = rs.identify(packed(x, "NCHW", "NCHW", ("C", 4, 1)), x, "NCHW")
    assert {match.format.layout for match in found} == {"NCHW4c", "NHWC4c", "CNHW4c", "CHW4c", "NH|CW4c"}
    assert {match.values for match in found} == {"equal"}


@pytest.mark.parametrize(
    ("shape", "axes", "order", "blocks", "layout"),
    [
        ((3, 4, 5, 6), "NCHW", "WNHC", [], "WNHC"),
        ((20, 24, 3, 3), "OIHW", "OIHW", [("I", 4, 4), ("O", 16, 1), ("I", 4, 1)], "OIHW4i16o4i"),
        ((2, 9, 10, 2, 3), "GOIHW", "GOIHW", [("I", 8, 1), ("O", 8, 1)], "GOIHW8i8o"),
        ((30, 17), "MK", "MK", [("M", 12, 1)], "MK12m"),
        ((2, 19, 3, 5), "NCHW", "NHWC", [("C", 8, 1)], "NHWC8c"),
        ((2, 1, 3, 5), "NCHW", "NCHW", [("C", 4, 1)], "NCHW4c"),
    ],
)
def test_finds_layouts_that_are_no_preset(shape, axes, order, blocks, layout):
    x = reference(*shape)
    assert texts(rs.identify(packed(x, axes, order, *blocks), x, axes))[0] == f"{layout}; dtype=float32"


@pytest.mark.parametrize(("pitch", "option"), [(16, "align=H:64"), (21, "strides=H:84")])
def test_finds_the_gap_after_each_row(pitch, option):
    x = reference(3, 5, 7)
    dump = np.full((3, 5, pitch), 9, "float32")
    dump[..., :7] = x
    assert texts(rs.identify(dump, x, "CHW"))[0] == f"CHW; dtype=float32; {option}"


@pytest.mark.parametrize(
    ("added", "first_is_high", "options"),
    [(0, False, "dtype=int4"), (8, True, "dtype=uint4; bitorder=big; quant=1:8")],
)
def test_finds_nibbles_with_their_order_and_zero_point(added, first_is_high, options):
    x = np.random.default_rng(0).integers(-8, 8, (7, 9), "int8")
    codes = np.append(x.T + added & 15, np.uint8(3)).astype("uint8")
    high, low = (codes[::2], codes[1::2]) if first_is_high else (codes[1::2], codes[::2])
    assert texts(rs.identify(high << 4 | low, x, "NK")) == [f"KN; {options}"]


def test_tells_truncation_from_rounding():
    x = reference(4, 9)
    [match] = rs.identify((x.T.copy().view("uint32") >> 16).astype("uint16"), x, "AB")
    assert (str(match.format), match.values) == ("BA; dtype=bfloat16", "toward_zero")


def test_takes_overflow_and_nan_as_rounding():
    x = reference(8, 9) * 300
    x[0, 0] = x[3, 4] = np.nan
    [match] = rs.identify(x.T.astype(ml_dtypes.float8_e4m3fn), x, "AB")
    assert (str(match.format), match.values) == ("BA; dtype=float8_e4m3fn", "nearest")


def test_tolerates_an_engines_arithmetic_unless_told_not_to():
    x = reference(4, 9)
    dump = x.T + np.float32(0.002)
    [match] = rs.identify(dump, x, "AB")
    assert (match.format.layout, match.values, match.error) == ("BA", "close", pytest.approx(0.002, 0.01))
    assert rs.identify(dump, x, "AB", tolerance=0) == []


def test_a_counting_reference_is_not_blurred_by_the_tolerance():
    x = np.arange(300 * 2 * 3, dtype="float32").reshape(300, 2, 3)
    assert texts(rs.identify(x.transpose(0, 2, 1), x, "ABD")) == ["ADB; dtype=float32"]


def test_reports_bytes_after_the_tensor():
    x = reference(4, 9)
    [match] = rs.identify(x.T.tobytes() + b"trailer", x, "AB")
    assert (match.format.layout, match.spare_bytes) == ("BA", 7)


@pytest.mark.parametrize("dump", [b"", b"abc", bytes(4096), reference(2, 36)[1]])
def test_other_bytes_match_nothing(dump):
    assert rs.identify(dump, reference(4, 9) / 10, "AB") == []


def test_a_sparse_reference_is_enough():
    x = np.maximum(reference(2, 10, 6, 7) - 1, 0) * 30
    found = rs.identify(packed(x, "NCHW", "NCHW", ("C", 8, 1), junk=0), x, "NCHW")
    assert texts(found) == ["NCHW8c; dtype=float32"]


def test_says_so_when_the_values_are_too_much_alike_to_decide():
    x = np.zeros((9, 9, 9, 9, 9), "float64")
    x[8, 7, 6, 5, 4] = 1e300
    with pytest.raises(rs.ArgumentError, match="too much alike"):
        rs.identify(x.T, x, "ABDEF")


def test_the_reference_may_be_packed_itself():
    x = reference(2, 6, 5)
    found = rs.identify(x.transpose(2, 0, 1), packed(x, "ACB", "ACB", ("C", 4, 1)), "ACB4c", sizes={"C": 6})
    assert texts(found) == ["BAC; dtype=float32"]


def test_takes_pytorch_tensors():
    x = need("torch").from_numpy(reference(4, 9))
    assert texts(rs.identify(x.T.bfloat16(), x, "AB")) == ["BA; dtype=bfloat16"]


@pytest.mark.parametrize(
    ("like", "options", "message"),
    [
        (np.ones((4, 9), "float32"), {}, "no two different values"),
        (np.ones((0, 9), "float32"), {}, "no two different values"),
        (np.eye(4, dtype=bool), {}, "must hold real numbers"),
        (reference(2, 3, 4), {}, r"the reference has shape \(2, 3, 4\)"),
        (reference(4, 9), {"tolerance": -1}, "tolerance is -1"),
    ],
)
def test_refuses_a_question_without_an_answer(like, options, message):
    with pytest.raises(rs.Error, match=message):
        rs.identify(bytes(144), like, "AB", **options)


def golden_cases():
    """One case of every third preset: each takes a kernel or two."""
    cases = json.loads((GOLDEN / "golden.json").read_text())
    unpadded = [case for case in cases if case["preset"] and "pad" not in case["format"]]
    return dict(sorted({case["preset"]: case for case in unpadded}.items())[::3])


@pytest.mark.parametrize(("preset", "case"), golden_cases().items(), ids=golden_cases())
def test_recognises_what_the_engines_wrote(preset, case):
    with np.load(GOLDEN / "golden.npz") as golden:
        dump, logical = golden[case["name"] + ".bytes"], golden[case["name"] + ".logical"]
    assert any(preset in match.presets for match in rs.identify(dump, logical, case["src"]))
