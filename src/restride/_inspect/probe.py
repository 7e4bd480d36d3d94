"""Spot checks of a guess about a dump. They take microseconds, where compiling a conversion would not."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.dtypes import DTYPES, E2M1, E8M0, DType
from restride._format.drawing.digits import Digits, simplified
from restride._format.formats import Format, storage_of
from restride._format.quant import Quant
from restride._format.storage import Sizes

_FEW, _MANY = 48, 4096


@dataclass(frozen=True)
class Reference:
    """The values to look for, with one dimension for each entry of `sizes`."""

    values: NDArray[Any]
    dtype: DType
    sizes: Sizes


@dataclass(frozen=True)
class Elements:
    """One way to read a dump's elements."""

    dtype: DType
    bitorder: str = "little"
    zero_point: int = 0
    """Engines store narrow signed integers as unsigned ones with half the range added."""

    @classmethod
    def of(cls, fmt: Format) -> Elements:
        return cls(storage_of(fmt).element, fmt.bitorder, (fmt.quant and fmt.quant.zero_point) or 0)

    @property
    def values(self) -> DType:
        """The dtype that has the values that these stand for."""
        return DTYPES[f"int{self.dtype.bits}"] if self.zero_point else self.dtype

    def format(self, layout: str, **options: Any) -> Format:
        quant = Quant(1, self.zero_point) if self.zero_point else None
        return Format(layout, self.dtype, bitorder=self.bitorder, quant=quant, **options)

    def read(self, dump: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.float64]:
        bits, lowest = self.dtype.bits, self.dtype.lowest
        if bits >= 8:
            codes = dump[: dump.size - dump.size % self.dtype.size].view(self.dtype.to_numpy())[offsets]
        else:
            byte, shift = np.divmod(offsets * bits, 8)
            fields = dump[byte] >> (shift if self.bitorder == "little" else 8 - bits - shift)
            codes = (fields - lowest) % (1 << bits) + lowest
        with np.errstate(invalid="ignore"):
            return as_float64(codes) - self.zero_point


def every_reading() -> Iterator[Elements]:
    """The widest first: they leave the least to guess. MX's two types tell nothing without each other."""
    for dtype in sorted(DTYPES.values(), key=lambda dtype: -dtype.bits):
        bitorders = ("little", "big") if dtype.bits < 8 else ("little",)
        zero_points = (0, 1 << dtype.bits - 1) if dtype.kind == "uint" and dtype.bits <= 8 else (0,)
        if dtype.kind != "opaque" and dtype not in (E2M1, E8M0):
            yield from (Elements(dtype, *choice) for choice in itertools.product(bitorders, zero_points))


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
    return -dtype.largest_float, dtype.largest_float


def _step(dtype: DType, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The distance between the values of a dtype, near each of these."""
    if dtype.is_integer:
        return np.ones_like(values)
    magnitudes = np.maximum(abs(values), math.ldexp(1, 1 - dtype.exponent_bias))
    return np.asarray(np.ldexp(1.0, np.frexp(magnitudes)[1] - 1 - dtype.mantissa_bits))


class Probe:
    """A dump read as one dtype, to be compared with the reference at sampled indices."""

    def __init__(
        self, dump: NDArray[np.uint8], elements: Elements, reference: Reference, slack: float
    ) -> None:
        self.elements, self.sizes = elements, reference.sizes
        self.allowance = Allowance(elements.values, reference.dtype, slack)
        self.capacity = dump.size * 8 // elements.dtype.bits
        """How many elements the dump has room for."""
        self._dump, self._reference = dump, reference
        self._fractions = np.random.default_rng(0).random(_MANY)
        self._known: dict[Digits, bool] = {}

    def spare_bytes(self, span: int) -> int:
        """What is left of the dump after this many elements."""
        return (self._dump.size * 8 - span * self.elements.dtype.bits) // 8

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
        return bool(
            self.allowance.allows(self.elements.read(self._dump, offsets), as_float64(expected)).all()
        )


def as_float64(values: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)
