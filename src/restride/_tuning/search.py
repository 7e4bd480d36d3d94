"""Finding the fastest of some candidates within a budget, without being fooled by noise."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from restride._errors import ArgumentError, DeviceError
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
_progress: contextvars.ContextVar[Progress] = contextvars.ContextVar(
    "progress", default=lambda done, total: None
)


@contextlib.contextmanager
def reporting(progress: Progress) -> Iterator[None]:
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def read_level(name: str, given: object) -> str:
    if given not in LEVELS:
        raise ArgumentError(f"{name} is {given!r}; choose from {', '.join(map(repr, LEVELS))}")
    return str(given)


class Trial(NamedTuple):
    """A candidate that is ready to run."""

    seconds: Callable[[], float]
    is_right: Callable[[], bool] = lambda: True


class Winner(NamedTuple, Generic[_Choice]):
    choice: _Choice
    seconds: float


def search(
    default: _Choice, others: Iterable[_Choice], prepare: Callable[[_Choice], Trial | None], effort: Effort
) -> Winner[_Choice]:
    """`prepare` gives None for a candidate that is the same as an earlier one, and may raise `DeviceError`."""
    deadline = time.monotonic() + effort.seconds
    standard = prepare(default)
    assert standard
    best, best_trial = Winner(default, _typical(standard)), standard
    choices = itertools.takewhile(lambda _: time.monotonic() < deadline, others)
    for done, (choice, trial) in enumerate(
        itertools.islice(_prepared(choices, prepare), effort.candidates), 1
    ):
        with contextlib.suppress(DeviceError):
            if trial and (seconds := _typical(trial)) < best.seconds and trial.is_right():
                best, best_trial = Winner(choice, seconds), trial
        _progress.get()(done, effort.candidates)
    if best_trial is standard:
        return best

    # The fastest of many was also the luckiest, so it meets the default again, turn about.
    old, new = zip(
        *((standard.seconds(), best_trial.seconds()) for _ in range(_DECIDING_ROUNDS)), strict=True
    )
    noise = max(upper - lower for lower, _, upper in (statistics.quantiles(times) for times in (old, new)))
    before, after = statistics.median(old), statistics.median(new)
    return (
        Winner(best.choice, after)
        if before - after > max(noise, _LEAST_GAIN * before)
        else Winner(default, before)
    )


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
    trial.seconds()
    return statistics.median(trial.seconds() for _ in range(_ROUNDS))
