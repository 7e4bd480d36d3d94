"""Layout strings."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride as rs
from tests.support.cases import random_layout
from tests.support.tensors import counting


def stored_order(layout, extent):
    """The indices of a layout's one axis, as they lie in memory."""
    fmt = rs.Format(layout)
    (axis,) = fmt.axes
    return sorted(range(extent), key=lambda index: fmt.offset({axis: index}, {axis: extent}))


@pytest.mark.parametrize(
    ("spelling", "canonical"),
    [
        ("nChw16c", "NCHW16c"),
        ("NCHW16C", "NCHW16c"),
        ("nhwc", "NHWC"),
        ("gOIhw8i8o", "GOIHW8i8o"),
        (" N C H W 4 c ", "NCHW4c"),
        ("OIHW 4i@4 16o@1 4i@1", "OIHW4i16o4i"),
        ("nh | cw4c", "NH|CW4c"),
        ("KN 2n@1 4n@2", "KN 2n@1 4n@2"),
    ],
)
def test_spellings_of_one_layout(spelling, canonical):
    assert rs.Format(spelling).layout == canonical
    assert rs.Format(spelling) == rs.Format(canonical)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("NHWC", (2, 3, 7, 5)),
        ("NCHW4c", (2, 2, 3, 7, 4)),
        ("NHWC8c", (2, 3, 7, 1, 8)),
        ("NCHW2c3n2c", (1, 2, 3, 7, 2, 3, 2)),
        ("NH|CW4c", (6, 14, 4)),
        ("|NCHW4c", (1, 84, 4)),
    ],
)
def test_a_result_has_one_dimension_for_each_piece(layout, shape):
    assert rs.Format(layout).shape({"N": 2, "C": 5, "H": 3, "W": 7}) == shape
    assert rs.convert(counting(2, 5, 3, 7), "NCHW", layout).shape == shape


def test_steps_interleave_blocks():
    assert stored_order("N 2n@1 4n@2", 8) == [0, 2, 4, 6, 1, 3, 5, 7]
    assert rs.convert(np.arange(8), "N", "N 2n@1 4n@2").ravel().tolist() == [0, 2, 4, 6, 1, 3, 5, 7]


def test_the_later_block_moves_faster():
    fmt, sizes = rs.Format("OI2i3o2i"), {"O": 3, "I": 4}
    assert [fmt.offset({"O": 0, "I": index}, sizes) for index in range(4)] == [0, 1, 6, 7]


@pytest.mark.parametrize(
    ("layout", "character", "problem"),
    [
        ("NCHW4", 5, "needs an axis letter"),
        ("NC-HW", 3, "expected an axis letter"),
        ("NCHWc", 5, "appears twice"),
        ("NHW4c", 4, "no axis C"),
        ("NCHW0c", 5, "start at 1"),
        ("NC@2", 2, "only a block takes a step"),
        ("N|C|W", 4, "only one bar"),
        ("NC|", 3, "columns after"),
        ("KN 2n@1 4n@3", 9, "do not tile"),
        ("KN 2n@1 4n@1", 9, "do not tile"),
        ("NÇHW", 2, "expected an axis letter"),
        ("C" + "1c" * 64, 128, "at most 64 pieces"),
    ],
)
def test_an_error_points_at_the_character(layout, character, problem):
    with pytest.raises(rs.FormatError, match=problem) as refused:
        rs.Format(layout)
    *_, shown, caret = str(refused.value).splitlines()
    assert caret.index("^") == shown.index(layout) + character - 1


@pytest.mark.parametrize(
    ("name", "candidates"),
    [
        ("NC4HW4", ["mnn.NC4HW4", "NCHW4c"]),
        ("nhwc8", ["mnn.NHWC8", "NCHW8c"]),
        ("NC1HWC0", ["ascend.NC1HWC0", "NCHW32c"]),
    ],
)
def test_a_name_that_engines_disagree_on_is_refused_with_the_candidates(name, candidates):
    with pytest.raises(rs.FormatError) as refused:
        rs.Format(name)
    assert all(candidate in str(refused.value) for candidate in candidates)


def test_a_misspelt_preset_gets_a_suggestion():
    with pytest.raises(rs.FormatError, match=r"did you mean mnn\.image"):
        rs.Format("mnn.imgae")


@given(st.integers(0, 2**32))
def test_offsets_are_where_the_oracle_puts_each_element(seed):
    draw = random.Random(seed)
    sizes = {axis: draw.randint(1, 6) for axis in "ABC"[: draw.randint(1, 2)]}
    layout = random_layout(draw, list(sizes))
    fmt, logical = rs.Format(layout.text, "int32", pad=layout.pad), counting(*sizes.values(), dtype="int32")
    stored = layout.pack(logical, list(sizes), 0)
    assert (fmt.shape(sizes), fmt.nbytes(sizes)) == (stored.shape, stored.nbytes)
    for index in itertools.product(*map(range, sizes.values())):
        assert stored.flat[fmt.offset(dict(zip(sizes, index, strict=True)), sizes)] == logical[index]


WORDS = [
    *"NCHWnchw|@ ;=:,.-012348",
    "4c",
    "2n@1",
    "4n@2",
    "16",
    "9" * 30,
    "mnn.",
    "image",
    "NC4HW4",
    "²",
    "\0",
]
WORDS += [
    "; dtype=",
    "int8",
    "float16",
    "; fill=",
    "nan",
    "1e999",
    "1j",
    "; pad=",
    "W:1:2",
    "; align=",
    "C:16",
]
WORDS += ["; strides=", "; texel="]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(WORDS), max_size=9).map("".join) | st.text(max_size=12))
def test_any_text_is_refused_or_reads_back_as_itself(text):
    with contextlib.suppress(rs.Error):
        fmt = rs.Format(text)
        try:
            again = rs.Format(str(fmt))
        except rs.Error as error:
            pytest.fail(f"the canonical text {str(fmt)!r} is refused: {error}")
        assert (again, again.layout) == (fmt, fmt.layout)
        assert min(fmt.shape(dict.fromkeys(fmt.axes, 1)), default=1) >= 1


@pytest.mark.parametrize(
    "text",
    [
        "N" * 10**6,
        "C" + "9" * 10**5 + "c",
        "C; pad=C:1:" + "9" * 10**5,
        "a." * 10**5,
        "C; fill=" + "9" * 10**5,
    ],
    ids=["axes", "block", "pad", "preset", "fill"],
)
def test_absurdly_long_text_gets_a_short_refusal(text):
    with pytest.raises(rs.Error) as refused:
        rs.Format(text, "int8")
    assert len(str(refused.value)) < 500
