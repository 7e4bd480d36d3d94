"""Runs that lie side by side in both arrays, and outs that have none, between pages that fault."""

import contextlib
import random

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import Placed
from tests.support.internals import older_x86
from tests.support.seeds import for_seeds
from tests.support.tensors import counting, poisoned

CASTS = [("uint8", "uint8"), ("float32", "float32"), ("uint8", "float32"), ("float64", "float16")]


def check_run(cpu, x, out, expected, lead=0, **options):
    """Returns the plan's own words."""
    source, target = Placed(cpu, x, at_end=lead % 2), Placed(cpu, out, lead=lead, at_end=not lead)
    axes = "NCW"[-x.ndim :]
    plan = rs.plan(source.array, axes, axes, out=target.array, **options)
    plan(source.array, out=target.array)
    oracle.assert_same(target.read(), expected)
    assert " runs of " in plan.explain()
    return plan.explain()


@pytest.mark.parametrize("processor", ["host", pytest.param("baseline", marks=pytest.mark.slow)])
def test_crops_and_broadcasts_of_any_length_and_alignment(cpu, processor):
    ways = set()

    def check(seed):
        draw = random.Random(seed)
        (src, dst), width = draw.choice(CASTS), draw.choice([65, 127, 129, 1031, 70_001])
        shape = (draw.randint(1, 3), draw.randint(16, 40) if width < 2000 else 2, width)
        whole = oracle.random_values(np.random.default_rng(seed), (*shape[:2], width + 8), src)
        x = whole[:: draw.choice([1, -1]), :, 3:-5]
        x = np.broadcast_to(x[..., :1], shape) if draw.random() < 0.25 else x
        out = poisoned(shape[0], shape[1] + 1, width + 2, dtype=dst)[:, 1:, 1:-1]
        expected = oracle.convert_values(x, dst)
        ways.add("memmove" in check_run(cpu, x, out, expected, draw.choice([0, draw.randrange(64)])))

    with contextlib.nullcontext() if processor == "host" else older_x86(processor):
        for_seeds(60, "runs", check)
    assert ways == {False, True}


def test_each_run_takes_its_own_mean(cpu):
    x, mean = counting(2, 3, 40_001, dtype="uint8"), np.float32([1, 20, 100])
    expected = (x - mean[:, None]) / 2
    check_run(cpu, x, poisoned(*x.shape), expected, lead=20, mean=mean, std=2)


@pytest.mark.parametrize(("src", "dst"), [(">f4", "<f4"), ("<f4", ">f4"), (">f4", ">f4")])
def test_long_runs_change_their_byte_order(src, dst):
    x, out = counting(5000).astype(src), np.zeros(5000, dst)
    plan = rs.plan(x, "W", "W", out=out)
    np.testing.assert_array_equal(plan(x, out=out), x)
    assert ("memmove" in plan.explain()) == (src == dst)


def test_outs_whose_elements_all_lie_apart(cpu):
    def check(seed):
        draw = random.Random(seed)
        (src, dst), order = draw.choice(CASTS), draw.sample(range(3), 3)
        shape = draw.sample([draw.randint(2, 9), draw.randint(30, 70), draw.randint(300, 400)], 3)
        stored = oracle.random_values(np.random.default_rng(seed), [shape[axis] for axis in order], src)
        x, step = stored.transpose(np.argsort(order)), draw.choice([2, 3, -2])
        source = Placed(cpu, x, at_end=seed % 2)
        out = Placed(cpu, poisoned(*shape[:2], shape[2] * abs(step), dtype=dst)[..., ::step], at_end=seed % 2)
        plan = rs.plan(source.array, "NCW", "NCW", out=out.array)
        plan(source.array, out=out.array)
        oracle.assert_same(out.read(), oracle.convert_values(x, dst))
        assert "in registers" in plan.explain()

    for_seeds(12, "apart", check)
