"""Whole numbers and mappings of axes, read from what the caller gave."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from restride._base.errors import ArgumentError, ArgumentTypeError, FormatError

MAX_BYTES = 1 << 62


def read_integer(what: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{what} must be a whole number, not {value!r}") from None
    if abs(number) > MAX_BYTES:
        raise ArgumentError(f"{what} is too large to address; the limit is 2**62")
    return number


def read_positive(what: str, value: object) -> int:
    number = read_integer(what, value)
    if number < 1:
        raise FormatError(f"{what} is {number}, but must be at least 1")
    return number


def by_axis(what: str, given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, (dict, Mapping)) or not all(isinstance(axis, str) for axis in given):
        raise ArgumentTypeError(f"{what} must map axis letters to values, as in {{'C': ...}}, not {given!r}")
    capitalised = {axis.upper(): value for axis, value in given.items()}
    if len(capitalised) < len(given):
        raise ArgumentError(f"{what} names an axis twice (letter case carries no meaning): {dict(given)}")
    return capitalised
