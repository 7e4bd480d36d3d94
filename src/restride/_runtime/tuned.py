"""What the tuner has found, as records that any later call can look up."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from restride._base.errors import ArgumentError
from restride._base.recent import Recent
from restride._base.symbols import hint
from restride._describe.placement import Placement
from restride._describe.work import Work
from restride._runtime import disk

LEVELS = ("none", "fast", "normal", "wide", "heavy")
NEAR = 2
"""A result serves other sizes of its conversion if no extent differs by more than this factor."""
_MAX_TEXT, _MAX_NUMBERS = 4096, 256


def read_level(name: str, given: object) -> str:
    if not isinstance(given, str) or given not in LEVELS:
        raise ArgumentError(f"{name} is {given!r}; choose from {', '.join(map(repr, LEVELS))}")
    return given


class Result(NamedTuple):
    device: str
    """With its driver."""
    conversion: str
    sizes: tuple[int, ...]
    level: str
    options: Mapping[str, float]
    """How the winner differs from the default."""
    seconds: float

    @classmethod
    def from_record(cls, record: Any) -> Result | None:
        """None unless it is well formed."""
        if not isinstance(record, dict) or not record.keys() >= set(cls._fields):
            return None
        device, conversion, sizes, level, options, seconds = (record[field] for field in cls._fields)
        if not (
            isinstance(sizes, list)
            and isinstance(options, dict)
            and len(sizes) + len(options) <= _MAX_NUMBERS
        ):
            return None
        is_sound = (
            all(isinstance(text, str) and len(text) <= _MAX_TEXT for text in (device, conversion, *options))
            and all(type(size) is int and 0 < size < 1 << 63 for size in sizes)
            and level in LEVELS
            and all(
                type(number) in (int, float) and 0 <= number < 1 << 63
                for number in (seconds, *options.values())
            )
        )
        return cls(device, conversion, tuple(sizes), level, options, seconds) if is_sound else None

    @property
    def key(self) -> tuple[str, str, tuple[int, ...]]:
        """A new result takes the place of one with the same key."""
        return self.device, self.conversion, self.sizes

    def is_as_thorough_as(self, level: str) -> bool:
        return LEVELS.index(self.level) >= LEVELS.index(level)


_unsaved: Recent[str, Result] = Recent()
generation = 0
"""Grows with each new result, after which plans that were made earlier may not be the best."""


def keep(result: Result) -> bool:
    """Whether it reached the disk. If not, it still serves this process."""
    global generation
    generation += 1
    name = _name(result)
    if disk.write(disk.TUNING, name, json.dumps(result._asdict()).encode()):
        _unsaved.pop(name, None)
        return True
    _unsaved.keep(name, result)
    return False


def is_on_disk(result: Result) -> bool:
    return _parsed(disk.read(disk.TUNING, _name(result)) or b"") == result


def stored(prefix: str = "") -> list[Result]:
    saved = filter(None, map(_parsed, disk.read_all(disk.TUNING, prefix)))
    unsaved = (result for name, result in list(_unsaved.items()) if name.startswith(prefix))
    return list({result.key: result for result in (*saved, *unsaved)}.values())


def _name(result: Result) -> str:
    """All sizes of one conversion start alike, so that a search for a near one reads few files."""
    return disk.digest(result.device, result.conversion) + disk.digest(repr(result.sizes))


def _parsed(contents: bytes) -> Result | None:
    try:
        return Result.from_record(json.loads(contents))
    except (ValueError, RecursionError):
        return None


def has_any(device: str, conversion: str) -> bool:
    """Whether something beat the default at some sizes."""
    return any(result.options for result in stored(disk.digest(device, conversion)))


def nearest(device: str, conversion: str, sizes: tuple[int, ...]) -> Result | None:
    def distance(result: Result) -> float:
        if len(result.sizes) != len(sizes):
            return math.inf
        return max((max(pair) / min(pair) for pair in zip(result.sizes, sizes, strict=True)), default=1)

    near = (result for result in stored(disk.digest(device, conversion)) if distance(result) <= NEAR)
    # Of two that are equally near, every process must take the same.
    return min(near, key=lambda result: (distance(result), result.sizes), default=None)


def identity(work: Work, images: Iterable[object] = ()) -> tuple[str, tuple[int, ...]]:
    """A conversion apart from its sizes, and those. Axes are lettered in the destination's order."""
    order = dict.fromkeys(name for name, _ in _pieces(work.target))
    letters = {name: chr(ord("A") + index) if index < 26 else f"Z{index}" for index, name in enumerate(order)}

    def spelled(placement: Placement, image: object) -> str:
        pieces = (
            f"{block}{letters[name].lower()}" if block else letters[name]
            for name, block in _pieces(placement)
            if name in letters
        )
        return "".join(pieces) + " image" * bool(image)

    src, dst = map(spelled, (work.source, work.target), [*images, None, None])
    return f"{src} to {dst}; {work.rule}", tuple(max(hint(work.sizes[name]), 1) for name in order)


def _pieces(placement: Placement) -> list[tuple[str, int]]:
    """Each digit's axis, and its extent if it is a block, slowest first."""
    digits = [
        (abs(hint(digit.stride)), name, 0 if digit is axis.digits[-1] else hint(digit.extent))
        for name, axis in placement.axes.items()
        for digit in axis.digits
    ]
    return [piece[1:] for piece in sorted(digits, key=lambda digit: -digit[0])]
