"""Whole numbers that stand for extents which are not known yet.

Describing and lowering are ordinary code on integers. Given symbols in their place, the same code leaves a record
of what it computed, and of what it took for granted:

    trace = Trace()
    h, w = trace.variable("h", 480), trace.variable("w", 640)
    size = h * w * 3        # the symbol 3*h*w, whose hint is 921600
    if size < 2**31: ...    # true of the hint, so the trace gains the guard 3*h*w < 2**31
    range(w)                # needs a real number, so the guard is w == 640

A result therefore holds for all values that pass the guards, and code that knows nothing of symbols stays right:
at worst its guards are narrow. To keep them wide, code asks `is_known` before an optional shortcut, and takes
`hint` for a choice that affects only speed.

A symbol is a polynomial, so that a stride and the product that it should equal cancel. What is no polynomial,
such as a quotient, becomes a further unknown, an *atom*.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

Monomial = tuple[int, ...]
"""The numbers of the atoms in a product, sorted."""
Terms = tuple[tuple[Monomial, int], ...]
"""Each with its coefficient."""


class Atom(NamedTuple):
    spelling: str
    """In Python, with {} for each argument."""
    arguments: tuple[Terms, ...]
    hint: int
    lowest: int | None


class Guard(NamedTuple):
    terms: Terms
    relation: str
    """To 0: ">=", "==" or "!="."""


class Trace:
    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: dict[Guard, None] = {}
        self.solved: dict[int, Terms] = {}
        """The atoms that a guard has made equal to something else."""

    def variable(self, name: str, hint: int) -> int:
        """An input, which is at least 1. It passes for an int, since the code that gets it cannot tell."""
        self.guards[Guard((((), -1), ((len(self.atoms),), 1)), ">=")] = None
        return self.apply(name, (), hint, lowest=1)

    def require(self, zero: int) -> None:
        """A guard that a symbol is 0, from which nothing is concluded."""
        self.guards[Guard(terms_of(zero), "==")] = None

    def require_at_least(self, number: int, least: int) -> None:
        """Likewise, whether or not it holds for the hints."""
        if not self.proves(terms := terms_of(number - least)):
            self.guards[Guard(terms, ">=")] = None

    def apply(self, spelling: str, arguments: Iterable[int], hint: int, lowest: int | None = None) -> int:
        atom = Atom(spelling, tuple(map(terms_of, arguments)), hint, lowest)
        if atom not in self.atoms:
            self.atoms.append(atom)
        return self.number([((self.atoms.index(atom),), 1)])

    def number(self, terms: Iterable[tuple[Monomial, int]]) -> int:
        summed = _summed(terms)
        if not summed or not summed[-1][0]:
            return summed[0][1] if summed else 0
        return cast("int", Symbol(self, summed))

    def lowest(self, terms: Terms) -> int | None:
        """A lower bound, if the polynomial never falls as its atoms rise from their own."""
        risen: list[tuple[Monomial, int]] = []
        for monomial, coefficient in terms:
            product: Terms = (((), coefficient),)
            for atom in monomial:
                if (start := self.atoms[atom].lowest) is None:
                    return None
                product = _product(product, (((), start), ((atom,), 1)))
            risen += product
        summed = dict(_summed(risen))
        bound = summed.pop((), 0)
        return bound if all(coefficient > 0 for coefficient in summed.values()) else None

    def proves(self, terms: Terms, least: int = 0) -> bool:
        bound = self.lowest(terms)
        return bound is not None and bound >= least

    def solve(self, terms: Terms) -> None:
        """Given that these are 0, replace their latest atom from now on, if it stands alone."""
        latest = max(max(monomial, default=-1) for monomial, _ in terms)
        (monomial, factor), *others = (term for term in terms if latest in term[0])
        if monomial == (latest,) and not others and all(each % factor == 0 for _, each in terms):
            self.solved[latest] = tuple((rest, -each // factor) for rest, each in terms if rest != monomial)

    def substituted(self, terms: Terms) -> Terms:
        while any(atom in self.solved for monomial, _ in terms for atom in monomial):
            expanded: list[tuple[Monomial, int]] = []
            for monomial, coefficient in terms:
                product: Terms = (((), coefficient),)
                for atom in monomial:
                    product = _product(product, self.solved.get(atom, (((atom,), 1),)))
                expanded += product
            terms = _summed(expanded)
        return terms


class Symbol:
    def __init__(self, trace: Trace, terms: Terms) -> None:
        self.trace, self._terms = trace, terms
        self.hint = sum(
            coefficient * math.prod(trace.atoms[atom].hint for atom in monomial)
            for monomial, coefficient in terms
        )

    @property
    def terms(self) -> Terms:
        if self.trace.solved:
            self._terms = self.trace.substituted(self._terms)
        return self._terms

    def __add__(self, other: int) -> int:
        return self.trace.number([*self.terms, *terms_of(other)])

    def __mul__(self, other: int) -> int:
        if not isinstance(other, (int, Symbol)):
            return NotImplemented
        return self.trace.number(_product(self.terms, terms_of(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __abs__(self) -> int:
        return self * (1 if self >= 0 else -1)

    def __floordiv__(self, divisor: int) -> int:
        return _divided(self.trace, self + 0, divisor + 0)[0]

    def __rfloordiv__(self, dividend: int) -> int:
        return _divided(self.trace, dividend, self + 0)[0]

    def __mod__(self, divisor: int) -> int:
        return _divided(self.trace, self + 0, divisor + 0)[1]

    def __rmod__(self, dividend: int) -> int:
        return _divided(self.trace, dividend, self + 0)[1]

    def __divmod__(self, divisor: int) -> tuple[int, int]:
        return _divided(self.trace, self + 0, divisor + 0)

    def __and__(self, mask: int) -> int:
        return self.trace.apply("{} & {}", (self + 0, mask), self.hint & mask)

    def __rlshift__(self, number: int) -> int:
        lowest = number if number >= 0 else None
        return self.trace.apply("{} << {}", (number, self + 0), number << self.hint, lowest)

    def bit_length(self) -> int:
        return self.trace.apply("({}).bit_length()", (self + 0,), self.hint.bit_length(), 0)

    def __ge__(self, other: int) -> bool:
        holds = self.hint >= hint(other)
        terms = terms_of(self - other if holds else other - 1 - (self + 0))
        if not self.trace.proves(terms):
            self.trace.guards[Guard(terms, ">=")] = None
        return holds

    def __lt__(self, other: int) -> bool:
        return not self >= other

    def __gt__(self, other: int) -> bool:
        return self >= other + 1

    def __le__(self, other: int) -> bool:
        return not self > other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (int, Symbol)):
            return NotImplemented
        difference = self - cast("int", other)
        terms, holds = terms_of(difference), hint(difference) == 0
        if is_open(difference) and not any(
            self.trace.proves(terms_of(difference * sign), 1) for sign in (1, -1)
        ):
            self.trace.guards[Guard(terms, "==" if holds else "!=")] = None
            if holds:
                self.trace.solve(terms)
        return holds

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.__eq__(self.hint)
        return self.hint

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __format__(self, spec: str) -> str:
        return "+" * (spec == "+") + (f"({self!r})" if len(self.terms) > 1 else str(self))

    def __repr__(self) -> str:
        return spell(self.trace, self.terms)


def hint(number: int) -> int:
    """The value in the call that is being traced. No guard is left, so it may decide only what affects speed."""
    return number.hint if isinstance(number, Symbol) else number


def unround(number: int) -> int:
    """A value near the hint, with all atoms odd. A search on such values relies on no lucky alignment."""
    if not isinstance(number, Symbol):
        return number
    atoms = number.trace.atoms
    return sum(each * math.prod(atoms[atom].hint | 1 for atom in monomial) for monomial, each in number.terms)


def magnitude(number: int) -> tuple[int, int]:
    """A key to sort strides by, with no guard. Of equal ones, that with more factors is the larger in other calls."""
    return abs(hint(number)), max((len(monomial) for monomial, _ in terms_of(number)), default=0)


def is_open(number: int) -> bool:
    return isinstance(number, Symbol) and any(monomial for monomial, _ in number.terms)


def is_known(first: int, second: int) -> bool:
    """Whether the two are equal in every call."""
    difference = first - second
    return isinstance(difference, int) and difference == 0


def is_known_below(first: int, second: int) -> bool:
    difference: Any = second - first
    return difference.trace.proves(difference.terms, 1) if isinstance(difference, Symbol) else difference > 0


def known_divisor(*numbers: int) -> int:
    """The greatest number that divides all of these in every call."""
    return math.gcd(*(coefficient for number in numbers for _, coefficient in terms_of(number)))


def smaller(first: int, second: int) -> int:
    """`min` with no guard."""
    return _extreme(min, "<", first, second)


def larger(first: int, second: int) -> int:
    return _extreme(max, ">", first, second)


def positive(number: int) -> int:
    """One that the caller knows to be at least 1, as a single atom, so that products of sums are not multiplied out."""
    return (
        number.trace.apply("{}", (number + 0,), number.hint, lowest=1)
        if isinstance(number, Symbol)
        else number
    )


def terms_of(number: int) -> Terms:
    return number.terms if isinstance(number, Symbol) else (((), operator.index(number)),) if number else ()


def spell(trace: Trace, terms: Terms) -> str:
    def atom(number: int) -> str:
        spelling, arguments, *_ = trace.atoms[number]
        parts = (f"({spell(trace, each)})" if len(each) > 1 else spell(trace, each) for each in arguments)
        return f"({spelling.format(*parts)})" if arguments else spelling

    return sum_text([(list(map(atom, monomial)), coefficient) for monomial, coefficient in terms])


def sum_text(terms: list[tuple[list[str], int]]) -> str:
    products = (
        "*".join([str(coefficient)] * (coefficient != 1 or not factors) + factors)
        for factors, coefficient in reversed(terms)
    )
    return " + ".join(products).replace("+ -1*", "- ").replace("+ -", "- ") or "0"


def _extreme(pick: Any, relation: str, first: int, second: int) -> int:
    value: int = pick(hint(first), hint(second))
    if is_known_below(first, second + 1) or is_known_below(second, first + 1):
        return (first, second)[is_known_below(first, second + 1) != (pick is min)]
    trace = next(each.trace for each in (first, second) if isinstance(each, Symbol))
    bounds = [bound for each in (first, second) if (bound := trace.lowest(terms_of(each))) is not None]
    lowest = pick(bounds) if len(bounds) > (pick is min) else None
    return trace.apply(f"{{0}} if {{0}} {relation} {{1}} else {{1}}", (first, second), value, lowest)


def _divided(trace: Trace, dividend: int, divisor: int) -> tuple[int, int]:
    """The terms that the divisor goes into are divided now, and the rest at each call."""
    if not (is_open(dividend) or is_open(divisor)):
        return divmod(dividend, divisor)
    if divisor <= 0:
        quotient, remainder = divmod(int(dividend), int(divisor))
        return quotient, remainder
    (factors, factor), *others = terms_of(divisor)
    whole: list[tuple[Monomial, int]] = []
    for monomial, coefficient in () if others else terms_of(dividend):
        if Counter(factors) <= Counter(monomial) and (coefficient % factor == 0 or not monomial):
            whole.append((tuple((Counter(monomial) - Counter(factors)).elements()), coefficient // factor))
    quotient = 1 if is_known(dividend, divisor) else trace.number(whole)
    rest = dividend - quotient * divisor
    if isinstance(rest, int) and (rest == 0 or isinstance(divisor, int)):
        return quotient, rest
    common, bound = known_divisor(rest, divisor), trace.lowest(terms_of(rest))
    rest, divisor = (
        trace.number((key, each // common) for key, each in terms_of(n)) for n in (rest, divisor)
    )
    lowest = None if bound is None or bound < 0 else 0 if is_open(divisor) else bound // common // divisor
    return (
        quotient + trace.apply("{} // {}", (rest, divisor), hint(rest) // hint(divisor), lowest),
        common * trace.apply("{} % {}", (rest, divisor), hint(rest) % hint(divisor), 0),
    )


def _product(first: Terms, second: Terms) -> Terms:
    return _summed((tuple(sorted(a + b)), m * n) for a, m in first for b, n in second)


def _summed(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    """Sorted, so the constant comes first."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted(term for term in sums.items() if term[1]))
