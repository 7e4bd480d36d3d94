"""Casts against exact arithmetic: every 8- and 16-bit input, and the ties and limits of wider ones."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.support import oracle
from tests.support.internals import older_x86, portable_casts
from tests.support.oracle import EXACT, FLOATS, FNUZ, INTEGERS, NUMBERS

SHORT_FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", *FNUZ]
RULES = [{"rounding": "toward_zero"}, {"saturate": True}, {"rounding": "toward_zero", "saturate": True}]


def every_value(name):
    dtype = oracle.numpy_dtype(name)
    return np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


@functools.cache
@np.errstate(all="ignore")
def edges():
    """Where some cast changes its mind: values of the short floats, ties between them, and all types' limits."""
    points = [EXACT([0, 0.5, 1.5, 2.5, 126.5, 127.5, 128.5, 254.5, 255.5, 32767.5, 32768.5, 65535.5])]
    for name in SHORT_FLOATS:
        values = oracle.exact(every_value(name))
        values = np.unique(values[np.isfinite(values) & (values >= 0)])
        values = np.append(values, 2 * values[-1] - values[-2])
        index = np.arange(len(values) - 1)
        sample = index[(index % 29 == 0) | (index < 300) | (index > len(index) - 300)]
        points += [values[sample], (values[sample] + values[sample + 1]) / 2]
    # Where longdouble is only float64, the ties between float64s collapse, and the last power is infinite.
    powers = np.ldexp(EXACT(1), np.r_[-1075:-1070, -1023:-1020, -152:130, 1022:1025])
    for mantissa_bits in (23, 52):
        ulp = EXACT(2) ** -mantissa_bits
        points += [powers * (1 + ulp * steps) for steps in (-0.5, -0.25, 0, 0.5, 1, 1.5)]
    points = np.concatenate([*points, powers * 1.5])
    return np.concatenate([points, -points, EXACT([np.inf, -np.inf, np.nan])])


@functools.cache
def inputs(name):
    dtype = oracle.numpy_dtype(name)
    if dtype.itemsize <= 2:
        return every_value(name)
    bits = np.unique(oracle.rounded(edges(), name).view(f"u{dtype.itemsize}"))
    random = oracle.random_values(np.random.default_rng(0), [1001], name)
    return np.concatenate([np.concatenate([bits - 1, bits, bits + 1]).view(dtype), random])


def check(backend, given, wanted, **rules):
    x = inputs(given)
    result = backend.convert(x, "C", "C", dtype=wanted, **rules)
    try:
        oracle.assert_same(result, oracle.convert_values(x, wanted, **rules))
    except AssertionError as error:
        error.add_note(f"{given} to {wanted}, {rules}")
        raise


@pytest.mark.parametrize("given", NUMBERS)
@pytest.mark.slow("opencl")
def test_to_nearest(backend, given):
    # A slow compiler gets each dtype once as the source and once as the result.
    sample = NUMBERS[(NUMBERS.index(given) * 5 + 3) % len(NUMBERS)]
    for wanted in [sample] if backend.compiles_slowly else NUMBERS:
        check(backend, given, wanted)


@pytest.mark.parametrize("rules", RULES, ids=lambda rules: " and ".join(rules))
@pytest.mark.slow("opencl")
def test_truncating_and_saturating_to_a_float(backend, rules):
    sources = ["float32"] if len(rules) > 1 else ["float32", "float64", "float16", "int64"]
    pairs = list(itertools.product(sources, FLOATS))
    for given, wanted in pairs[2::17] if backend.compiles_slowly else pairs:
        check(backend, given, wanted, **rules)


@pytest.mark.parametrize("name", FNUZ)
@pytest.mark.slow("opencl")
def test_amds_float8(backend, name):
    others = ["float32", "float16", "float64", "int16", "float8_e4m3fn", *FNUZ]
    for other in others[:1] if backend.compiles_slowly else others:
        check(backend, other, name)
        check(backend, name, other)
    for rules in RULES:
        check(backend, "float32", name, **rules)


def test_truncating_to_an_integer(backend):
    pairs = list(itertools.product(["float32", "float64", "float16", "bfloat16"], INTEGERS))
    for given, wanted in pairs[::15] if backend.compiles_slowly else pairs:
        check(backend, given, wanted, rounding="toward_zero")


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("float32", "float16"), ("float16", "float32"), ("float32", "bfloat16")],
)
@pytest.mark.slow("opencl")
def test_an_instruction_and_the_portable_rule_both_give_the_exact_answer(backend, given, wanted):
    check(backend, given, wanted)
    with portable_casts():
        check(backend, given, wanted)


@pytest.mark.parametrize("name", NUMBERS)
def test_as_built_for_baseline_x86(cpu, name):
    with older_x86("baseline"):
        for other in ("float64", "float16"):
            check(cpu, name, other)
            check(cpu, other, name)


@pytest.mark.parametrize("wanted", SHORT_FLOATS)
def test_the_oracle_rounds_float32_as_ml_dtypes_does(wanted):
    x = inputs("float32")
    with np.errstate(all="ignore"):
        oracle.assert_same(oracle.convert_values(x, wanted), x.astype(oracle.numpy_dtype(wanted)))


def test_float64_is_rounded_once(backend):
    just_over_a_tie = np.float64([1 + 2**-8 + 2**-40])
    assert backend.convert(just_over_a_tie, "C", "C", dtype=ml_dtypes.bfloat16)[0] == 1 + 2**-7


def test_normalising_is_a_subtraction_and_a_multiplication_in_float32(backend):
    x = np.resize(inputs("float32"), (20_000, 3))
    rules = {"mean": [123.675, -1e-39, 0.1], "std": [58.395, 3.0, -1e30]}
    oracle.assert_same(backend.convert(x, "WC", "WC", **rules), oracle.convert_values(x, "float32", **rules))


def test_moving_keeps_the_bits_of_every_nan(backend):
    x = every_value("float16").reshape(256, 256)
    oracle.assert_same(backend.convert(x, "RC", "CR"), x.T.copy(), exact_nans=True)
