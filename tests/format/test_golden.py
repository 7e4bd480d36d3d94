"""The bytes that MNN's and Paddle-Lite's own code wrote."""

import json
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.tensors import raw, sizes_of

GOLDEN = Path(__file__).parents[1] / "data" / "golden"
CASES = [
    case for case in json.loads((GOLDEN / "golden.json").read_text()) if "4" not in case["format"]["dtype"]
]

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def load(case):
    with np.load(GOLDEN / "golden.npz") as arrays:
        return [arrays[f"{case['name']}.{part}"] for part in ("logical", "bytes", "mask")]


def format_of(case):
    return rs.Format(case["preset"] or case["layout"], **case["format"])


def all_sizes(case, logical):
    return dict.fromkeys(format_of(case).axes, 1) | sizes_of(logical, case["src"])


@each_case
def test_packing_gives_the_engines_bytes(backend, case):
    logical, wanted, mask = load(case)
    fmt = format_of(case)
    result = rs.convert(backend.put(logical), case["src"], fmt, rounding=case.get("rounding", "nearest"))
    if "image" in case:
        is_image = backend.name == "opencl"
        assert [*((result.height, result.width) if is_image else result.shape[:2])] == case["image"]
    np.testing.assert_array_equal(raw(backend.get(result)) & raw(mask), raw(wanted))


@each_case
def test_unpacking_the_engines_bytes_gives_the_tensor(backend, case):
    logical, stored, mask = load(case)
    fmt, sizes = format_of(case), all_sizes(case, logical)
    dirty = raw(stored) | ~raw(mask)
    if backend.name == "opencl" and "image" in case:
        x = backend.image(dirty.view(fmt.dtype).reshape(fmt.shape(sizes)))
    else:
        x = backend.put(dirty)
    result = rs.convert(x, fmt, case["src"], sizes=sizes)
    expected = oracle.convert_values(logical, fmt.dtype, rounding=case.get("rounding", "nearest"))
    oracle.assert_same(backend.get(result), expected)


@pytest.mark.parametrize("case", [case for case in CASES if case["preset"]], ids=lambda case: case["name"])
def test_a_preset_is_the_layout_that_the_engine_uses(case):
    assert rs.Format(case["preset"]).layout == rs.Format(case["layout"]).layout
