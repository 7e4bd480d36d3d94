"""From a trace to a Python function that checks its guards and works out its result for other inputs.

The function is straight-line integer arithmetic:

    def bind(h, w):
        if h < 1: return None
        t0 = h*w
        if 3*t0 > 2147483647: return None
        return new(Launch, (c0, (t0 + 255) // 256, pack(t0, w)))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from restride._base.symbols import Atom, Guard, Symbol, Terms, Trace, hint, is_open, sum_text, terms_of

_Value = TypeVar("_Value")

_LEAST_LIMIT = 1 << 20
_FAILURES = {">=": "<", "==": "!=", "!=": "=="}


@dataclass(frozen=True)
class _Deferred:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def defer(function: Callable[..., _Value], *arguments: Any) -> _Value:
    """The function's result; or if it needs symbols' values, a note to call it at each replay."""
    if any(map(_varies, arguments)):
        return cast("_Value", _Deferred(function, arguments))
    return function(*map(hint, arguments))


class Replay(NamedTuple):
    function: Callable[..., Any]
    """Gives None if a guard fails."""
    source: str


def compile_replay(trace: Trace, parameters: Sequence[str], opening: Sequence[str], result: object) -> Replay:
    """`opening` has the lines that define the trace's variables. The result may nest symbols in tuples."""
    writer = _ReplayWriter(trace, list(opening))
    writer.check(trace.guards)
    writer.lines.append(f"return {writer.value(result)}")
    source = "\n    ".join([f"def bind({', '.join(parameters)}):", *writer.lines])
    # The text holds only numbers and names of our own making.
    exec(source, writer.constants)
    return Replay(writer.constants["bind"], source)


def _follows_from_another(trace: Trace, guard: Guard) -> bool:
    """Of several upper limits, such as those that keep offsets within 32 bits, the tightest is enough."""

    def is_limit(each: Guard) -> bool:
        return each.relation == ">=" and each.terms[0][1] > _LEAST_LIMIT and not each.terms[0][0]

    return is_limit(guard) and any(
        trace.proves((*guard.terms, *((key, -each) for key, each in other.terms)))
        for other in trace.guards
        if other != guard and is_limit(other)
    )


class ArithmeticWriter:
    """Writes what a trace has recorded as lines of Python, or in a subclass, of another language."""

    definition, refusal = "{} = {}", "if {}: return None"

    def __init__(self, trace: Trace, lines: list[str]) -> None:
        self._trace, self.lines = trace, lines
        self._names: dict[str, str] = {}
        self._atoms: dict[int, str] = {}

    def check(self, guards: Iterable[Guard]) -> None:
        for guard in guards:
            if _follows_from_another(self._trace, guard):
                continue
            common = math.gcd(*(each for _, each in guard.terms))
            left, right = (
                self._sum(tuple((key, sign * each // common) for key, each in guard.terms if sign * each > 0))
                for sign in (1, -1)
            )
            self.lines.append(self.refusal.format(f"{left} {_FAILURES[guard.relation]} {right}"))

    def number(self, number: int) -> str:
        return self._named(self._sum(terms_of(number)))

    def _spelling(self, atom: Atom) -> str:
        return atom.spelling

    def _sum(self, terms: Terms) -> str:
        return sum_text([([self._product(monomial)] if monomial else [], each) for monomial, each in terms])

    def _product(self, monomial: tuple[int, ...]) -> str:
        *others, last = monomial
        if last not in self._atoms:
            atom = self._trace.atoms[last]
            arguments = (self._named(self._sum(each)) for each in atom.arguments)
            self._atoms[last] = self._named(self._spelling(atom).format(*arguments))
        name = self._atoms[last]
        return self._named(self._times(self._product(tuple(others)), name)) if others else name

    def _times(self, *factors: str) -> str:
        return "*".join(factors)

    def _named(self, text: str) -> str:
        if text.isidentifier() or text.removeprefix("-").isdecimal():
            return text
        if text not in self._names:
            self._names[text] = f"t{len(self._names)}"
            self.lines.append(self.definition.format(self._names[text], text))
        return self._names[text]


class _ReplayWriter(ArithmeticWriter):
    def __init__(self, trace: Trace, lines: list[str]) -> None:
        super().__init__(trace, lines)
        self.constants: dict[str, Any] = {"new": tuple.__new__}

    def value(self, value: Any) -> str:
        if isinstance(value, (int, Symbol)) and not isinstance(value, bool):
            return self.number(cast("int", value))
        if not _varies(value):
            self.constants[name := f"c{len(self.constants)}"] = _settled(value)
            return name
        if isinstance(value, _Deferred):
            return f"{self.value(value.function)}({', '.join(map(self.value, value.arguments))})"
        items = f"({', '.join(map(self.value, value))},)"
        return items if type(value) is tuple else f"new({self.value(type(value))}, {items})"


def _varies(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_varies, value))
    return isinstance(value, _Deferred) or is_open(value)


def _settled(value: Any) -> Any:
    """With plain numbers for the symbols that guards have pinned."""
    return tuple.__new__(type(value), map(_settled, value)) if isinstance(value, tuple) else hint(value)
