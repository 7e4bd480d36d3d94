"""The largest of many values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from restride._codegen.ir import Expr, maximum, shuffle


def reduce_in_pairs(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return (
        combine(reduce_in_pairs(combine, values[:half]), reduce_in_pairs(combine, values[half:]))
        if half
        else values[0]
    )


def largest_of_each(vectors: Sequence[Expr]) -> Expr:
    """A vector with the largest lane of each. Each round halves the lanes that each has, and joins pairs of them."""
    width = vectors[0].type.lanes
    while width > 1:
        pairs = list(zip(vectors[::2], vectors[1::2] or vectors, strict=True))
        lanes, width = range(vectors[0].type.lanes * min(len(vectors), 2)), width // 2
        halves = [[lane for lane in lanes if lane // width % 2 == half] for half in (0, 1)]
        vectors = [maximum(shuffle(*pair, halves[0]), shuffle(*pair, halves[1])) for pair in pairs]
    return vectors[0]
