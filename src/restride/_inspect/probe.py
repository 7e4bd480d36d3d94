"""Spot checks of a guess about a dump. They take microseconds, where compiling a conversion would not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._format.drawing.digits import Digits, simplified
from restride._format.storage import Sizes
from restride._inspect.elements import Allowance, Elements, Floats, Reference, as_float64
from restride._inspect.scales import fit_line, may_be_codes

_FEW, _MANY = 48, 4096
_FRACTIONS = np.random.default_rng(0).random(_MANY)
_MOST_PAIRS = 64
"""So many origins get a closer look. If more pass the first, the corner is too plain to tell them apart."""
A_FEW = 3


class Interpretation(NamedTuple):
    """What a dump's elements are taken to be."""

    elements: Elements
    allowance: Allowance
    is_scaled: bool = False
    """Codes of an unknown scale and zero point."""
    forgives: bool = False
    """A few values may be wrong."""


class Origin(NamedTuple):
    """Which value comes first, and where."""

    header: int = 0
    reversed_axes: tuple[str, ...] = ()


class Probe:
    """Compares a dump with the reference at sampled indices, for each of some headers with each of some reversals."""

    def __init__(
        self,
        dump: NDArray[np.uint8],
        reading: Interpretation,
        reference: Reference,
        headers: Sequence[int] = (0,),
        reversals: Sequence[tuple[str, ...]] = ((),),
    ) -> None:
        self.reading, self.elements, self.sizes = reading, reading.elements, reference.sizes
        self.capacity = dump.size * 8 // self.elements.dtype.bits
        """How many elements the dump has room for."""
        self._dump, self._reference, self._reversals = dump, reference, reversals
        self._headers = np.array(headers)[:, None]
        # A reversal walks the flat reference from another corner, with some strides negated.
        extents = np.array(list(self.sizes.values()))
        strides = np.cumprod([1, *extents[:0:-1]])[::-1]
        is_reversed = np.array([[axis in each for axis in self.sizes] for each in reversals])
        self._corners = (is_reversed @ ((extents - 1) * strides))[:, None]
        self._strides = np.where(is_reversed, -strides, strides)
        self._known: dict[Digits, NDArray[np.intp]] = {}

    def spare_bytes(self, span: int) -> int:
        """What is left of the dump after this many elements."""
        return (self._dump.size * 8 - span * self.elements.dtype.bits) // 8

    def fits(self, digits: Digits) -> bool:
        """Whether the corner of the tensor that these digits reach seems to lie where they say."""
        return bool(self._pairs(digits).size)

    def origins(self, digits: Digits) -> list[Origin]:
        """Those from which it does."""
        return [Origin(self._headers[row].item(), self._reversals[each]) for row, each in self._pairs(digits)]

    def _pairs(self, digits: Digits) -> NDArray[np.intp]:
        digits = simplified(digits, self.sizes)
        if digits not in self._known:
            reach = dict.fromkeys(self.sizes, 1)
            reach |= {axis: min(step * extent, self.sizes[axis]) for axis, step, extent, _ in digits}
            self._known[digits] = self._try(digits, reach)
        return self._known[digits]

    def _try(self, digits: Digits, reach: Sizes) -> NDArray[np.intp]:
        total = math.prod(reach.values())
        # NaNs often come by the row.
        excuses_nans = self.reading.forgives and 4 * total <= self._reference.values.size
        pairs = None
        for count in (_FEW, _MANY)[: 1 + (total > _FEW)]:
            positions = np.arange(total) if total <= count else (_FRACTIONS[:count] * total).astype(np.intp)
            indices = dict(zip(reach, np.unravel_index(positions, tuple(reach.values())), strict=True))
            offsets = np.zeros(positions.size, np.int64)
            for axis, step, extent, stride in digits:
                offsets += indices[axis] // step % extent * stride
            if offsets.max() >= self.capacity:
                return np.empty((0, 2), np.intp)
            rows, reversals = (slice(None), slice(None)) if pairs is None else pairs.T
            found = self.elements.read(self._dump, offsets, self._headers[rows])
            places = self._corners[reversals] + self._strides[reversals] @ np.array(list(indices.values()))
            expected = as_float64(self._reference.values.reshape(-1)[places])
            if pairs is None:
                pairs = self._first_look(found, expected, excuses_nans)
            else:
                pairs = pairs[self._agree(found, expected, excuses_nans)]
            if not 0 < len(pairs) <= _MOST_PAIRS:
                break
        assert pairs is not None
        return pairs

    def _first_look(self, found: Floats, expected: Floats, excuses_nans: bool) -> NDArray[np.intp]:
        if not self.reading.is_scaled:
            return np.argwhere(self._agree(found[:, None], expected, excuses_nans))
        if found.shape[-1] <= A_FEW:
            return np.argwhere(np.ones((len(found), len(expected))))
        pairs = np.argwhere(may_be_codes(found, expected))
        return np.asarray(pairs[self._agree(found[pairs[:, 0]], expected[pairs[:, 1]], excuses_nans)])

    def _agree(self, found: Floats, expected: Floats, excuses_nans: bool) -> Any:
        (elements, allowance, is_scaled, _), forgiven = self.reading, self._forgiven(found.shape[-1])
        if is_scaled:
            line = fit_line(found, expected, elements.dtype, self._reference, refits=min(forgiven, 2))
            expected, allowance = line.codes(expected), line.allowance(allowance)
        is_right = allowance.allows(found, expected)
        if excuses_nans and not elements.dtype.is_integer:
            is_right |= np.isnan(found)
        return is_right.sum(-1) >= found.shape[-1] - forgiven

    def _forgiven(self, count: int) -> int:
        """The coarser the elements, the more must agree before one may not, or every small corner would fit."""
        if not self.reading.forgives:
            return 0
        bits = self.elements.dtype.bits
        needed = 16 if bits < 8 else 10 if self.reading.is_scaled else 4 if bits == 8 else 0
        return min(max(count - needed, 0), A_FEW) + count // 16
