"""einops' patterns, and the lengths of their axes.

In "b c (h p) (w q) -> b (h w) (p q c)", each side has a *group* of axes for each dimension, slowest first.
The left side's groups split x's dimensions, and the right side's merge the same axes in another order.
`1` and `()` are groups with no axes, and `...` stands for as many axes as x has dimensions to spare.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from restride._base.errors import ArgumentError, FormatError
from restride._format.notation import MAX_PIECES, MAX_TEXT, fault_in

_ELLIPSIS = "..."
_TOKEN = re.compile(r"[\w.…]+|->|\S")

Group = tuple[str, ...]


class Pattern(NamedTuple):
    """For an x of one rank. torch.compile follows its methods, and their numbers may be symbols."""

    text: str
    left: tuple[Group, ...]
    right: tuple[Group, ...]

    @property
    def axes(self) -> list[str]:
        return [axis for group in self.left for axis in group]

    @property
    def order(self) -> list[int]:
        """Where each axis of the right side stands among those of the left."""
        axes = self.axes
        return [axes.index(axis) for group in self.right for axis in group]

    def lengths(self, shape: Sequence[int], given: Mapping[str, int]) -> dict[str, int]:
        """Of all axes, in the left side's order."""
        axes, lengths = self.axes, {}
        for axis in given:
            if axis not in axes:
                raise ArgumentError(f"{self.text!r} has no axis {axis}, but {axis}={given[axis]} was given")
        for dimension, (group, extent) in enumerate(zip(self.left, shape, strict=True)):
            unknown = [axis for axis in group if axis not in given]
            product = math.prod([given[axis] for axis in group if axis in given])
            if len(unknown) > 1 or (
                (product == 0 or extent % product != 0) if unknown else extent != product
            ):
                raise self._misfit(dimension, shape, given)
            for axis in group:
                lengths[axis] = given[axis] if axis in given else extent // product
        return lengths

    def result_shape(self, lengths: Mapping[str, int]) -> list[int]:
        return [math.prod([lengths[axis] for axis in group]) for group in self.right]

    def _misfit(self, dimension: int, shape: Sequence[int], given: Mapping[str, int]) -> ArgumentError:
        group = self.left[dimension]
        unknown = [axis for axis in group if axis not in given]
        known = " * ".join([f"{axis}={given[axis]}" for axis in group if axis in given])
        if len(unknown) > 1:
            problem = f"{' and '.join(unknown)} are unknown; give all of them but one, as in {unknown[-1]}=2"
        elif not unknown:
            problem = f"that is not {known or 1}"
        elif any(given.get(axis) == 0 for axis in group):
            problem = f"with {known} that does not say what {unknown[0]} is; give its length too"
        else:
            problem = f"that is no multiple of {known}, so {unknown[0]} has no whole length"
        spelled = group[0] if len(group) == 1 else f"({' '.join(group)})"
        return ArgumentError(
            f"x of shape {tuple(shape)} does not fit {self.text!r}: "
            f"dimension {dimension}, {spelled}, has length {shape[dimension]}, and {problem}"
        )


@lru_cache(maxsize=1024)
def read_pattern(text: str, rank: int) -> Pattern:
    if len(text) > MAX_TEXT:
        raise FormatError(f"the pattern has {len(text)} characters; the limit is {MAX_TEXT}")
    left, right = _parse(text)
    spare = rank - len(left) + (_ELLIPSIS in left)
    if spare < 0 or (spare and _ELLIPSIS not in left):
        least = "at least " * (_ELLIPSIS in left)
        raise ArgumentError(f"{text!r} is for {least}{rank - spare} dimensions, but x has {rank}")
    unnamed = tuple(f"{_ELLIPSIS}{index}" for index in range(spare))

    def expanded(side: Sequence[Group | str]) -> tuple[Group, ...]:
        groups: list[Group] = []
        for group in side:
            if group == _ELLIPSIS:
                groups += zip(unnamed)
            else:
                groups.append(
                    tuple(each for axis in group for each in (unnamed if axis == _ELLIPSIS else [axis]))
                )
        return tuple(groups)

    pattern = Pattern(text, expanded(left), expanded(right))
    if max(len(pattern.axes), len(pattern.right)) > MAX_PIECES:
        raise FormatError(f"{text!r} has more than {MAX_PIECES} axes, which is the limit")
    return pattern


_fault = partial(fault_in, "pattern")


class _Side:
    """A group for each dimension, or else the ellipsis."""

    def __init__(self) -> None:
        self.groups: list[Group | str] = []
        self.columns: dict[str, int] = {}
        """Where each axis is named."""


def _parse(text: str) -> tuple[list[Group | str], list[Group | str]]:
    sides = [_Side()]
    opened: int | None = None
    for match in _TOKEN.finditer(text):
        token, column, side = match[0].replace("…", _ELLIPSIS), match.start(), sides[-1]
        if problem := _problem_with(token, sides, is_in_group=opened is not None):
            raise _fault(text, column, problem)
        axes = () if token in ("(", ")", "->") or token.isdecimal() else (token,)
        side.columns |= dict.fromkeys(axes, column)
        if token == "->":
            sides.append(_Side())
        elif token == ")":
            opened = None
        elif opened is not None:
            side.groups[-1] = (*side.groups[-1], *axes)
        else:
            side.groups.append(token if token == _ELLIPSIS else axes)
            opened = column if token == "(" else None
    if opened is not None:
        raise _fault(text, opened, "this bracket is never closed")
    if len(sides) == 1:
        raise _fault(text, len(text), "expected -> and the axes of the result")
    left, right = sides
    for side, other, name in ((left, right, "left"), (right, left, "right")):
        for axis in (axis for axis in side.columns if axis not in other.columns):
            problem = f"{axis} is only on the {name}, but rearrange neither drops nor repeats an axis"
            raise _fault(text, side.columns[axis], problem)
    return left.groups, right.groups


def _problem_with(token: str, sides: Sequence[_Side], *, is_in_group: bool) -> str | None:
    if token == "->":
        return "expected )" if is_in_group else "there is a -> already" if len(sides) > 1 else None
    if token == "(":
        return "brackets cannot nest" if is_in_group else None
    if token == ")":
        return None if is_in_group else "this bracket was never opened"
    if token in sides[-1].columns:
        return f"{token} appears twice on this side"
    if token == _ELLIPSIS:
        return "on the left, ... cannot stand in brackets" if is_in_group and len(sides) == 1 else None
    if token.isdecimal():
        return None if token.lstrip("0") == "1" else f"only 1 may go unnamed; name this axis, as in p={token}"
    if not token.isidentifier() or "_" in (token[0], token[-1]):
        return "expected ..., a bracket, or an axis's name, which is like Python's but has no _ at either end"
    return None
