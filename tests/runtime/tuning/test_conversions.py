"""`tune=`, and later calls that use what it found."""

import dataclasses

import numpy as np
import pytest

import restride as rs
from restride._runtime import tuned
from restride._runtime.cpu import device as cpu
from restride._runtime.tuning.search import reporting
from tests.cli.samples import assert_equal, counting
from tests.runtime.tuning.rigging import later_is_faster, result
from tests.support.internals import lowering_with


def searches(x, level):
    with reporting(lambda done, total: None) as winners:
        rs.plan(x, "RC", "CR", tune=level)
    return len(winners)


def is_tuned(x, src="RC", dst="CR", **options):
    return "; tuned" in rs.plan(x, src, dst, **options).explain()


def test_a_winner_gives_the_same_bytes_and_serves_later_calls(backend, monkeypatch):
    later_is_faster(monkeypatch)
    x = counting(96, 200)
    placed = backend.put(x)
    assert_equal(backend.get(rs.convert(placed, "RC", "CR", tune="fast")), x.T.copy())
    [found] = tuned.stored()
    assert found.options
    assert is_tuned(placed)
    assert searches(placed, "fast") == 0
    assert_equal(backend.get(rs.convert(placed, "RC", "CR")), x.T.copy())


def test_tunes_a_texture_with_operands_from_a_reversed_source(backend, monkeypatch):
    later_is_faster(monkeypatch, candidates=1)
    x, options = counting(1, 3, 8, 20)[:, :, ::-1], {"mean": [1, 2, 3], "dtype": "float16"}
    expected = rs.convert(x, "NCHW", "NH|CW4c", **options)
    assert backend.convert(x, "NCHW", "NH|CW4c", tune="fast", **options).tobytes() == expected.tobytes()
    assert len(tuned.stored()) == 1


def test_planning_with_the_tuner_leaves_out_alone(monkeypatch):
    later_is_faster(monkeypatch)
    out = np.zeros((200, 96), np.float32)
    rs.plan(counting(96, 200), "RC", "CR", out=out, tune="fast")
    assert tuned.stored()
    assert not out.any()


def test_only_a_higher_level_searches_again(monkeypatch):
    later_is_faster(monkeypatch)
    levels = ["none", "fast", "fast", "normal", "fast"]
    assert [searches(counting(96, 200), level) for level in levels] == [0, 1, 0, 1, 0]


def test_a_kernel_that_writes_wrong_bytes_cannot_win(monkeypatch):
    later_is_faster(monkeypatch)

    def leaving_work_out(real, work, target, surfaces, knobs):
        schedule = real(work, target, surfaces, knobs)
        return dataclasses.replace(schedule, units=schedule.units - 1) if knobs else schedule

    with lowering_with(leaving_work_out):
        assert searches(counting(300, 400), "fast") == 1
    assert [each.options for each in tuned.stored()] == [{}]


def test_a_result_serves_near_sizes_of_its_own_conversion_only(monkeypatch):
    later_is_faster(monkeypatch)
    searches(counting(96, 200), "fast")
    near = counting(48, 400)
    assert is_tuned(near)
    assert is_tuned(near, "HW", "WH")
    assert_equal(rs.convert(near, "RC", "CR"), near.T.copy())
    assert not is_tuned(counting(47, 200))
    assert not is_tuned(counting(96, 401))
    assert not is_tuned(near, dtype="float16")
    assert searches(near, "fast") == 1
    monkeypatch.setattr(cpu, "identity", lambda: "another processor")
    assert not is_tuned(near)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((100, 100), (100, 100)),
        ((130, 100), (150, 100)),
        ((50, 200), (100, 100)),
        ((49, 100), None),
        ((100,), None),
    ],
)
def test_the_nearest_result_is_taken(sizes, expected):
    for each in ((100, 100), (150, 100)):
        tuned.keep(result(each))
    assert tuned.nearest(*result(sizes).key) == (expected and result(expected))


def test_stored_options_beyond_all_limits_do_no_harm(backend, monkeypatch):
    later_is_faster(monkeypatch, candidates=0)
    x = counting(96, 200)
    searches(backend.put(x), "fast")
    [found] = tuned.stored()
    options = {"threads": 4096, "tile_bytes": 1, "choice": 99, "src_run": 1 << 62, "dst_run": 0, "unknown": 1}
    tuned.keep(found._replace(options=options))
    assert_equal(backend.convert(x, "RC", "CR"), x.T.copy())


def test_a_result_that_cannot_be_stored_still_serves_this_process(unwritable_cache, monkeypatch):
    later_is_faster(monkeypatch)
    x = counting(96, 200)
    assert [searches(x, "fast"), searches(x, "fast")] == [1, 0]
    assert is_tuned(x)


@pytest.mark.parametrize("level", ["best", True, None, np.arange(2)])
def test_an_unknown_level_is_refused(level):
    with pytest.raises(rs.Error, match="choose from 'none', 'fast'"):
        rs.plan(counting(2, 2), "RC", "CR", tune=level)
