"""The law of tracing: wherever a replay's guards pass, it gives what the traced code gives for real numbers."""

import itertools
import operator
import random

import pytest

from restride._base.replay import compile_replay, defer
from restride._base.symbols import Trace, is_known, larger, smaller
from tests.support.seeds import for_seeds

STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    smaller,
    larger,
    lambda a, b: a // (abs(b) + 1),
    lambda a, b: a % (abs(b) + 1),
    lambda a, b: (a * b + 3) // 4,
    lambda a, b: a if a < b else b * 2,
    lambda a, b: a + 1 if a == b else a,
    lambda a, b: a // 2 if a % 2 == 0 else b,
    lambda a, b: abs(a).bit_length() + b,
]


def replay_of(function, *hints):
    trace, names = Trace(), ["h", "w"][: len(hints)]
    return compile_replay(trace, names, [], function(*map(trace.variable, names, hints))).function


def test_a_replay_is_right_wherever_its_guards_pass():
    def check(seed):
        def function(h, w):
            draw, values = random.Random(seed), [h, w, 3, 8]
            for _ in range(6):
                values.append(draw.choice(STEPS)(draw.choice(values), draw.choice(values)))
            return tuple(values)

        hints = seed % 7 + 1, seed % 11 + 1
        replay = replay_of(function, *hints)
        assert replay(*hints) == function(*hints)
        for numbers in itertools.product(range(1, 13), repeat=2):
            assert replay(*numbers) in (None, function(*numbers))

    for_seeds(200, "symbols", check)


def test_arithmetic_leaves_no_guard_and_a_branch_leaves_one():
    replay = replay_of(lambda h, w: (h * w * 3 + 255) // 256 if h < 1000 else 0, 480, 640)
    assert [replay(7, 100_000), replay(999, 1), replay(1000, 1), replay(0, 1)] == [8204, 12, None, None]


def test_a_number_that_must_be_real_is_pinned():
    replay = replay_of(lambda h, w: h * len(range(w)), 4, 5)
    assert [replay(9, 5), replay(4, 6)] == [45, None]


def test_a_stride_cancels_against_its_factors():
    trace = Trace()
    h, w = trace.variable("h", 4), trace.variable("w", 6)
    assert is_known(h * w * 12 // (w * 4), 3 * h)
    assert not is_known(h + 2, w)


@pytest.mark.parametrize("h", [1, 300])
def test_a_deferred_call_gets_each_replays_numbers(h):
    assert replay_of(lambda h: defer(str, h + 1), 5)(h) == str(h + 1)
