"""The search, on made-up clocks."""

import itertools
from types import SimpleNamespace

import pytest

import restride as rs
from restride._codegen.lower.cpu.schedule import CpuKnobs
from restride._codegen.lower.gpu.schedule import GpuKnobs
from restride._runtime.tuning import search as searching
from restride._runtime.tuning.search import EFFORTS, Effort, Trial, reporting, search

AMPLE = Effort(100, 600)


def clock(*times, then):
    """Gives `times`, and then goes round `then`. None is a failure."""
    readings = itertools.chain(times, itertools.cycle(then))

    def seconds():
        if (reading := next(readings)) is None:
            raise rs.DeviceError("the launch failed")
        return reading

    return seconds


def winner_of(**trials):
    return search("default", trials, {"default": Trial(lambda: 1), **trials}.get, AMPLE)


def test_the_fastest_wins_and_its_first_run_does_not_count():
    assert winner_of(a=Trial(lambda: 0.8), b=Trial(clock(50, 50, then=[0.5])), c=Trial(lambda: 0.6)) == (
        "b",
        0.5,
        1,
    )


@pytest.mark.parametrize(
    "times",
    [[0.99], [0.5, 0.9, 0.9, 1.4], [2]],
    ids=["by too little", "within the noise", "only by luck"],
)
def test_the_default_wins_unless_it_is_clearly_beaten(times):
    assert winner_of(rival=Trial(clock(*[0.1] * 4, then=times))) == ("default", 1, 1)


def test_wrong_and_failing_candidates_are_skipped():
    trials = {
        "default": Trial(lambda: 1),
        "wrong": Trial(lambda: 0.1, lambda: False),
        "cannot run": Trial(clock(then=[None])),
        "cannot be checked": Trial(lambda: 0.1, clock(then=[None])),
        "sound": Trial(lambda: 0.5),
    }

    def prepare(name):
        if name not in trials:
            raise rs.DeviceError("it does not compile")
        return trials[name]

    assert search("default", ["cannot be built", *list(trials)[1:]], prepare, AMPLE).choice == "sound"


def test_a_candidate_that_fails_late_leaves_the_default():
    assert winner_of(rival=Trial(clock(*[0.1] * 6, then=[None]))).choice == "default"


@pytest.mark.parametrize("options", [CpuKnobs, GpuKnobs])
def test_each_level_searches_strictly_more(options):
    def tried(effort):
        seen, every = [], options.all()
        search(
            next(every),
            every,
            lambda each: seen.append(each) or Trial(lambda: 1),
            effort._replace(seconds=600),
        )
        return set(seen)

    assert list(EFFORTS) == ["none", "fast", "normal", "wide", "heavy"]
    assert tried(EFFORTS["none"]) == {options()}
    for less, more in itertools.pairwise(EFFORTS.values()):
        assert tried(less) < tried(more)
        assert less.seconds < more.seconds


def test_no_candidate_starts_after_the_budget(monkeypatch):
    started = []
    monkeypatch.setattr(searching, "time", SimpleNamespace(monotonic=lambda: len(started)))
    search(0, range(1, 50), lambda each: started.append(each) or Trial(lambda: 1), Effort(50, 4))
    assert started == [0, 1, 2, 3]


def test_reports_progress_and_does_not_count_repeats():
    told = []
    with reporting(lambda *step: told.append(step)) as winners:
        search(0, range(1, 50), lambda each: None if each % 2 else Trial(lambda: 10 - each), Effort(2, 600))
    assert told == [(0, 2), (1, 2), (2, 2)]
    assert winners == [(4, 6, 10)]
