"""Made-up clocks and results, so that no test depends on a machine's speed."""

import itertools

from restride._runtime.tuned import Result
from restride._runtime.tuning import conversions, search


def later_is_faster(monkeypatch, candidates=2):
    """Candidates are built, run and checked as ever, but each seems to take less time than the one before."""
    order = itertools.count(1)

    def trial(seconds, is_right):
        made_up = 1 / next(order)
        return search.Trial(lambda: seconds() * 0 + made_up, is_right)

    monkeypatch.setattr(conversions, "Trial", trial)
    for more, level in enumerate(("fast", "normal")):
        monkeypatch.setitem(search.EFFORTS, level, search.Effort(candidates + more, 600))


def result(sizes=(100, 100), conversion="BA to AB; move 32 bits", **options):
    return Result("a device", conversion, sizes, "fast", options, 0.001)
