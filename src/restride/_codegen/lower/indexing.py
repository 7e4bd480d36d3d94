"""Index arithmetic with run-time extents.

Each class here has two halves: one writes the kernel's code, the other gives the arguments that this code
reads. A kernel knows only how many loops there are, and so serves every size.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._codegen.ir import I32, I64, U32, Builder, Expr, Op, Type, all_of, intrinsic, uint
from restride._describe.nest import Bound, Lookup, Loop, Nest, Tracks
from restride._describe.work import Work

Arguments = dict[str, int]
Position = Mapping[str, Expr]
"""The value of each track at one element, or at each lane of a vector of them."""


class Divisor(NamedTuple):
    """Division of a 31-bit number by a multiplication and a shift; of a longer one, by dividing."""

    name: str
    is_small: bool = False
    """The dividend times the divisor is below 2**31, which spares the shift."""
    is_value: bool = False
    """It comes with each call, and not with each shape."""

    def divmod(
        self, code: Builder, dividend: Expr, read: Callable[[str, Type], Expr] | None = None
    ) -> tuple[Expr, Expr]:
        """`read` gives the divisor's numbers, if they are not among the kernel's arguments."""
        read = read or (code.value if self.is_value else code.field)
        divisor = read(self.name, dividend.type.times(1))
        if dividend.type == I64:
            quotient = dividend // divisor
        else:
            reciprocal = read(f"{self.name}_reciprocal", U32)
            quotient = intrinsic(
                Op.MULTIPLY_HIGH, U32.times(dividend.type.lanes), dividend.view(U32) << 1, reciprocal
            )
            if not self.is_small:
                quotient = quotient >> read(f"{self.name}_shift", U32)
            quotient = quotient.view(I32)
        return quotient, dividend - quotient * divisor

    def arguments(self, divisor: int) -> Arguments:
        shift = 0 if self.is_small else (divisor - 1).bit_length()
        reciprocal = ceil_div(1 << 31 + shift, divisor)
        return {self.name: divisor, f"{self.name}_reciprocal": reciprocal, f"{self.name}_shift": shift}


class Unravel(NamedTuple):
    """Turns the number of a step through some loops into a position."""

    name: str
    rank: int
    """At least the number of loops."""
    is_small: bool = False

    def advance(self, code: Builder, start: Position, number: Expr) -> dict[str, Expr]:
        position = dict(start)
        for level in reversed(range(self.rank)):
            coordinate = number
            if level:
                coordinate, number = self._divisor(level).divmod(code, number)
            for track, value in position.items():
                step = code.field(f"{self.name}{level}_{track}", value.type)
                position[track] = value + coordinate.to(value.type) * step
        return position

    def arguments(
        self, loops: Sequence[Loop], tracks: Iterable[str], spacings: Sequence[int] = ()
    ) -> Arguments:
        """`spacings` says how many steps one step of each loop is worth, if not the product of the faster ones."""
        spacings = spacings or list(
            itertools.accumulate((loop.extent for loop in loops), operator.mul, initial=1)
        )
        unused = [(Loop(1, Tracks()), 1)] * (self.rank - len(loops))
        arguments: Arguments = {}
        for level, (loop, spacing) in enumerate([*unused, *zip(loops, spacings, strict=False)]):
            arguments |= self._divisor(level).arguments(spacing)
            arguments |= {f"{self.name}{level}_{track}": loop.steps[track] for track in tracks}
        return arguments

    def _divisor(self, level: int) -> Divisor:
        return Divisor(f"{self.name}{level}_spacing", self.is_small)


class LookupDigits(NamedTuple):
    """A lookup, as the code that evaluates it."""

    array: str
    digits: Unravel

    @classmethod
    def of(cls, lookup: Lookup) -> LookupDigits:
        return cls(lookup.array, Unravel(lookup.counter, len(lookup.digits)))

    def apply(self, code: Builder, position: Position) -> Expr:
        return self.digits.advance(code, {self.array: position[self.array]}, position[self.digits.name])[
            self.array
        ]

    def arguments(self, lookup: Lookup) -> Arguments:
        loops = [Loop(digit.extent, Tracks({self.array: digit.stride})) for digit in lookup.digits]
        return self.digits.arguments(loops, [self.array], [digit.step for digit in lookup.digits])


def rank_class(count: int, least: int) -> int:
    """A few loops to spare let one kernel serve sizes at which loops vanish or merge."""
    return max(least, count + count % 2)


def origin(code: Builder, tracks: Iterable[str], index_type: Type) -> dict[str, Expr]:
    return {track: code.field(f"origin_{track}", index_type) for track in tracks}


def origin_arguments(start: Tracks, tracks: Iterable[str]) -> Arguments:
    return {f"origin_{track}": start[track] for track in tracks}


def limit(code: Builder, track: str, index_type: Type) -> Expr:
    return code.field(f"limit_{track}", index_type)


def limit_arguments(bounds: Iterable[Bound]) -> Arguments:
    return {f"limit_{bound.track}": bound.limit for bound in bounds}


def is_below(value: Expr, stop: Expr) -> Expr:
    """0 <= value < stop, in one comparison."""
    unsigned = uint(value.type.bits)
    return value.view(unsigned) < stop.view(unsigned)


def within_bounds(code: Builder, position: Position, tracks: Iterable[str]) -> Expr:
    return all_of(is_below(position[track], limit(code, track, position[track].type)) for track in tracks)


def index_type(nest: Nest, tracks: Iterable[str], *others: int) -> Type:
    return index_type_up_to(*(end for low, high in map(nest.reach, tracks) for end in (-low, high)), *others)


def ends_of(work: Work) -> list[int]:
    """Bounds on the offsets that lookups and ids can give, which the loops do not show."""
    arrays = [*work.inputs.values(), *[work.target] * bool(work.indexes)]
    return [2 * end for each in arrays for end in (-each.span.start, each.span.stop)]


def index_type_up_to(*extremes: int) -> Type:
    """32 bits where they are enough, as they are faster."""
    return I32 if all(extreme < (1 << 31) - (1 << 20) for extreme in extremes) else I64
