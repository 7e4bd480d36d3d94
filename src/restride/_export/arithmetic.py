"""What a trace has recorded, as C: the step *bind*."""

from __future__ import annotations

import functools

from restride._base.replay import ArithmeticWriter
from restride._base.symbols import Atom, Terms, Trace

_SPELLINGS = {
    "{} // {}": "floor_div({}, {})",
    "{} % {}": "floor_mod({}, {})",
    "{} << {}": "(int64_t){} << {}",
    "({}).bit_length()": "bit_length({})",
    "{0} if {0} < {1} else {1}": "smaller({}, {})",
    "{0} if {0} > {1} else {1}": "larger({}, {})",
}
_IF_NOT_NEGATIVE = {"{} // {}": "{} / {}", "{} % {}": "{} % {}"}


class CArithmetic(ArithmeticWriter):
    definition = "  const int64_t {} = {};"

    def __init__(self, trace: Trace, refusal: str) -> None:
        """`refusal` is what the function returns if a guard fails."""
        super().__init__(trace, [])
        self.refusal = f"  if ({{}}) return {refusal};"

    def _spelling(self, atom: Atom) -> str:
        if atom.spelling in _IF_NOT_NEGATIVE and self._trace.proves(atom.arguments[0]):
            return _IF_NOT_NEGATIVE[atom.spelling]
        return _SPELLINGS.get(atom.spelling, atom.spelling)


class CappedArithmetic(CArithmetic):
    """For sizes, whose terms are never negative, and whose extents nobody has checked yet."""

    def _sum(self, terms: Terms) -> str:
        products = [
            self._times(
                *[str(factor)] * (factor != 1 or not monomial), *[self._product(monomial)] if monomial else []
            )
            for monomial, factor in terms
        ]
        return functools.reduce("capped_sum({}, {})".format, products or ["0"])

    def _times(self, *factors: str) -> str:
        return functools.reduce("capped_product({}, {})".format, factors)
