"""Finding the fastest of some candidates within a budget, without being fooled by noise."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from restride._base.errors import DeviceError
from restride._runtime.tuned import LEVELS

_Choice = TypeVar("_Choice")


class Effort(NamedTuple):
    candidates: int
    seconds: float
    """No candidate is started after this long."""


EFFORTS = dict(
    zip(LEVELS, (Effort(0, 0), Effort(6, 2), Effort(18, 6), Effort(54, 20), Effort(216, 90)), strict=True)
)
_ROUNDS, _DECIDING_ROUNDS = 3, 9
_LEAST_GAIN = 0.02

Progress = Callable[[int, int], object]
"""Told how many candidates have been tried, and how many at most will be."""
_listener: contextvars.ContextVar[tuple[Progress, list[Winner[Any]]] | None] = contextvars.ContextVar(
    "listener", default=None
)


@contextlib.contextmanager
def reporting(progress: Progress) -> Iterator[list[Winner[Any]]]:
    """Yields a list that gains the winner of each search in the block."""
    winners: list[Winner[Any]] = []
    token = _listener.set((progress, winners))
    try:
        yield winners
    finally:
        _listener.reset(token)


class Trial(NamedTuple):
    """A candidate that is ready to run."""

    seconds: Callable[[], float]
    is_right: Callable[[], bool] = lambda: True


class Winner(NamedTuple, Generic[_Choice]):
    choice: _Choice
    seconds: float
    default_seconds: float


def search(
    default: _Choice, others: Iterable[_Choice], prepare: Callable[[_Choice], Trial | None], effort: Effort
) -> Winner[_Choice]:
    """`prepare` gives None for a candidate that is the same as an earlier one, and may raise `DeviceError`."""
    progress, winners = _listener.get() or (lambda done, total: None, [])
    deadline = time.monotonic() + effort.seconds
    progress(0, effort.candidates)
    standard = prepare(default)
    assert standard
    usual = _typical(standard)
    winner = Winner(default, usual, usual)

    best, least = None, usual
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, others)
    trials = itertools.islice(_prepared(in_time, prepare), effort.candidates)
    for done, (choice, trial) in enumerate(trials, 1):
        with contextlib.suppress(DeviceError):
            if trial and (seconds := _typical(trial)) < least and trial.is_right():
                best, least = (choice, trial), seconds
        progress(done, effort.candidates)
    if best:
        with contextlib.suppress(DeviceError):
            winner = _rematch(default, standard, *best)
    winners.append(winner)
    return winner


def _rematch(default: _Choice, standard: Trial, rival: _Choice, trial: Trial) -> Winner[_Choice]:
    """The fastest of many was also the luckiest, so it meets the default again, turn about."""
    old, new = zip(*((standard.seconds(), trial.seconds()) for _ in range(_DECIDING_ROUNDS)), strict=True)
    noise = max(upper - lower for lower, _, upper in map(statistics.quantiles, (old, new)))
    before, after = statistics.median(old), statistics.median(new)
    if before - after > max(noise, _LEAST_GAIN * before):
        return Winner(rival, after, before)
    return Winner(default, before, before)


def _prepared(
    choices: Iterable[_Choice], prepare: Callable[[_Choice], Trial | None]
) -> Iterator[tuple[_Choice, Trial | None]]:
    """A candidate that fails counts as tried, and has no trial."""
    for choice in choices:
        try:
            if trial := prepare(choice):
                yield choice, trial
        except DeviceError:
            yield choice, None


def _typical(trial: Trial) -> float:
    """After one run to warm up."""
    trial.seconds()
    return statistics.median(trial.seconds() for _ in range(_ROUNDS))
