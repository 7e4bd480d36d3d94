"""`--size`, `--mean` and `--std` as people type them."""

import random
import shlex

import pytest

import restride as rs
from restride._cli.parsing import read_numbers, read_sizes, with_lists_joined

CHW = rs.Format("CHW")


@pytest.mark.parametrize(
    "typed",
    [
        ["C=3,H=224,W=1000"],
        ["c=3 h=224 w=1_000"],
        ["C = 3, H = 224; W = 1000,"],
        ["C:3", "H:224,W:1000", "C=3"],
        ['{"C": 3, "H": 224, "W": 1000}'],
        ["3x224x1000"],
        ["3 \N{MULTIPLICATION SIGN} 224 \N{MULTIPLICATION SIGN} 1000"],
        ["(3, 224, 1000)"],
        ["[3,224,1000]"],
    ],
)
def test_sizes(typed):
    assert read_sizes(typed, CHW) == {"C": 3, "H": 224, "W": 1000}


@pytest.mark.parametrize(
    ("typed", "layout", "message"),
    [
        ("C=3,C=4", "CHW", "gives C twice"),
        ("C=-3", "CHW", "cannot read"),
        ("C=3.5", "CHW", "cannot read"),
        ("W=1,920", "CHW", "cannot read"),
        ("channels=3", "CHW", "cannot read"),
        ("", "CHW", "cannot read"),
        ("3", "CHW", "which number is which axis"),
        ("1x3x8x8", "CNHW4c", "which number is which axis"),
        ("1920x1080", "HW", "the width or the height first"),
    ],
)
def test_sizes_that_are_not_guessed_at(typed, layout, message):
    with pytest.raises(rs.ArgumentError, match=message):
        read_sizes([typed], rs.Format(layout))


@pytest.mark.parametrize(
    "typed",
    [
        "0.5,-2,100",
        "0.5, -2, 100",
        ".5 -2 1e2",
        "[0.5, -2, 100]",
        "(0.5,-2,100,)",
        "{0.5f, -2.f, 100.0f}",
        "0.5; \N{MINUS SIGN}2; +100",
        "1/2, -1 * 2, 50*4/2",
    ],
)
def test_numbers(typed):
    assert read_numbers("--mean", typed) == (0.5, -2, 100)


def test_whole_numbers_may_include_zero():
    assert read_numbers("--mean", "0,128,128") == (0, 128, 128)


@pytest.mark.parametrize(
    "typed", ["", "a,b", "1/0", "nan", "inf", "1e999", "2**3", "0,485 0,456", "1,5; 2,5", "0,485"]
)
def test_numbers_that_are_not_guessed_at(typed):
    with pytest.raises(rs.ArgumentError, match="--mean"):
        read_numbers("--mean", typed)


@pytest.mark.parametrize(
    ("typed", "joined"),
    [
        ("--mean -1 -2.5 3 -q", ["--mean", "-1 -2.5 3", "-q"]),
        ("--std [1, 2, 3] 1.npy 2.npy", ["--std", "[1, 2, 3]", "1.npy", "2.npy"]),
        ("--size N=1, c=3 NCHW C4c", ["--size", "N=1, c=3", "NCHW", "C4c"]),
        ("--size 1 3 8 8 --rows 4", ["--size", "1 3 8 8", "--rows", "4"]),
    ],
)
def test_lists_need_no_quotes(typed, joined):
    assert with_lists_joined(shlex.split(typed)) == joined


def test_any_text_gives_numbers_or_an_argument_error():
    rng, read = random.Random(0), 0
    for _ in range(5000):
        text = "".join(rng.choices("0123CHWxe=:,. -*/_([²٣", k=rng.randrange(8)))
        for reader in (
            lambda text: read_sizes([text], CHW).values(),
            lambda text: read_numbers("--std", text),
        ):
            try:
                read += all(isinstance(value, int | float) for value in reader(text))
            except rs.ArgumentError:
                continue
    assert read > 100
