"""Rounding whole numbers. Only operators are used, so arrays and torch.compile's symbolic sizes work too."""

from __future__ import annotations

from typing import Any, TypeVar

_Whole = TypeVar("_Whole", bound=Any)


def ceil_div(count: _Whole, divisor: int) -> _Whole:
    quotient: _Whole = (count + (divisor - 1)) // divisor
    return quotient


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def round_down(count: int, multiple: int) -> int:
    return count // multiple * multiple


def power_of_two_from(count: int) -> int:
    """The smallest that is not below `count`."""
    return 1 << (count - 1).bit_length()
