"""A format at given sizes as plain arithmetic: the offset of an element is a sum over its digits."""

from __future__ import annotations

from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._format.storage import Sizes, Storage


class AxisDigit(NamedTuple):
    """Index i along the axis adds i // step % extent * stride elements to the offset."""

    axis: str
    step: int
    extent: int
    stride: int


Digits = tuple[AxisDigit, ...]


def digits_of(storage: Storage, sizes: Sizes) -> Digits:
    """The digits that take more than one value, slowest first. They count from the start of `pad`."""
    digits = (
        AxisDigit(piece.axis, piece.step, extent, stride // storage.element.size)
        for piece, extent, stride in storage.dimensions(sizes)
        if extent != 1
    )
    return tuple(sorted(digits, key=lambda digit: digit.stride, reverse=True))


def simplified(digits: Digits, sizes: Sizes) -> Digits:
    """One spelling for all digits that send each element to the same offset, whatever padding they have."""
    merged: list[AxisDigit] = []
    for axis, step, stored, stride in sorted(digits):
        extent = min(stored, ceil_div(sizes[axis], step))
        if extent <= 1:
            continue
        if merged and merged[-1].axis == axis and merged[-1].extent * merged[-1].stride == stride:
            axis, step, faster, stride = merged.pop()
            extent = min(extent * faster, ceil_div(sizes[axis], step))
        merged.append(AxisDigit(axis, step, extent, stride))
    return tuple(merged)
