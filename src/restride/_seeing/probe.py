"""Spot checks of a guess about a dump. They take microseconds, where compiling a conversion would not."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._dtypes import DType
from restride._formats import Sizes
from restride._seeing.digits import Digits, simplified

_FEW, _MANY = 48, 4096


@dataclass(frozen=True)
class Reference:
    """The values to look for, with one dimension for each entry of `sizes`."""

    values: NDArray[Any]
    dtype: DType
    sizes: Sizes


@dataclass(frozen=True)
class Allowance:
    """How far a stored value may lie from the reference's."""

    stored: DType
    reference: DType
    slack: float
    """Beyond one step of rounding."""

    def allows(self, found: NDArray[np.float64], expected: NDArray[np.float64]) -> NDArray[np.bool_]:
        lowest, highest = _finite_range(self.stored)
        with np.errstate(invalid="ignore", over="ignore"):
            wanted = np.clip(expected, lowest, highest)
            step = _step(self.stored, wanted)
            if not self.reference.is_integer:
                step = np.maximum(step, _step(self.reference, wanted))
            is_near = abs(np.clip(found, lowest, highest) - wanted) < step + self.slack
        # An integer has no NaN, and a float without infinities overflows to NaN.
        is_excused = np.isnan(expected) if self.stored.is_integer else np.isnan(found) & (wanted != expected)
        return np.asarray(is_near | is_excused)

    def erases(self, values: NDArray[np.float64]) -> bool:
        """Whether most of these may be stored as 0, which they would be in any layout."""
        return 2 * int(self.allows(np.zeros_like(values), values).sum()) > values.size


def _finite_range(dtype: DType) -> tuple[float, float]:
    if dtype.is_integer:
        return float(dtype.lowest), float(dtype.highest)
    spare_codes, exponent = (1, dtype.exponent_bias) if dtype.has_infinity else (2, dtype.exponent_bias + 1)
    largest = math.ldexp(2 - spare_codes / (1 << dtype.mantissa_bits), exponent)
    return -largest, largest


def _step(dtype: DType, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The distance between the values of a dtype, near each of these."""
    if dtype.is_integer:
        return np.ones_like(values)
    magnitudes = np.maximum(abs(values), math.ldexp(1, 1 - dtype.exponent_bias))
    return np.asarray(np.ldexp(1.0, np.frexp(magnitudes)[1] - 1 - dtype.mantissa_bits))


class Probe:
    """A dump read as one dtype, to be compared with the reference at sampled indices."""

    def __init__(
        self, dump: NDArray[np.uint8], reference: Reference, allowance: Allowance, bitorder: str
    ) -> None:
        self.dtype, self.bitorder, self.sizes = allowance.stored, bitorder, reference.sizes
        self.capacity = dump.size * 8 // self.dtype.bits
        """How many elements the dump has room for."""
        self.allowance = allowance
        self._dump, self._reference = dump, reference
        self._fractions = np.random.default_rng(0).random(_MANY)
        self._known: dict[Digits, bool] = {}

    def fits(self, digits: Digits) -> bool:
        """Whether the corner of the tensor that these digits reach seems to lie where they say."""
        digits = simplified(digits, self.sizes)
        if digits not in self._known:
            reach = dict.fromkeys(self.sizes, 1)
            reach |= {axis: min(step * extent, self.sizes[axis]) for axis, step, extent, _ in digits}
            counts = (_FEW, _MANY) if math.prod(reach.values()) > _FEW else (_FEW,)
            self._known[digits] = all(self._fit_at(digits, self._sample(reach, count)) for count in counts)
        return self._known[digits]

    def _sample(self, reach: Sizes, count: int) -> dict[str, NDArray[np.intp]]:
        """Indices within a corner: all of them, or `count` at random."""
        total = math.prod(reach.values())
        positions = np.arange(total) if total <= count else (self._fractions[:count] * total).astype(np.intp)
        return dict(zip(reach, np.unravel_index(positions, tuple(reach.values())), strict=True))

    def _fit_at(self, digits: Digits, indices: dict[str, NDArray[np.intp]]) -> bool:
        expected = self._reference.values[tuple(indices.values())]
        offsets = np.zeros(expected.size, np.int64)
        for axis, step, extent, stride in digits:
            offsets += indices[axis] // step % extent * stride
        if offsets.max() >= self.capacity:
            return False
        return bool(self.allowance.allows(as_float64(self._elements_at(offsets)), as_float64(expected)).all())

    def _elements_at(self, offsets: NDArray[np.int64]) -> NDArray[Any]:
        bits = self.dtype.bits
        if bits >= 8:
            return self._dump[: self.capacity * bits // 8].view(self.dtype.to_numpy())[offsets]
        byte, shift = np.divmod(offsets * bits, 8)
        codes = self._dump[byte] >> (shift if self.bitorder == "little" else 8 - bits - shift)
        lowest = self.dtype.lowest
        return np.asarray((codes - lowest) % (1 << bits) + lowest)


def as_float64(values: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)
