"""Ways to read a dump's elements, and how far those may lie from the reference's values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.dtypes import DTYPES, E2M1, E8M0, DType
from restride._base.lazy import lazy
from restride._format.formats import Format, storage_of
from restride._format.quant import Quant
from restride._format.storage import Sizes

_CHUNK, _SAMPLE = 1 << 20, 1 << 16

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Reference:
    """The values to look for, with one dimension for each entry of `sizes`."""

    values: NDArray[Any]
    dtype: DType
    sizes: Sizes

    @lazy
    def sample(self) -> Floats:
        return sample_of(self.values)

    @lazy
    def nonzero(self) -> Floats:
        first = next(chunk for chunk in chunks(self.values) if chunk.any())
        return np.extract(first != 0, first)[:_SAMPLE]

    @lazy
    def finite(self) -> Floats:
        """A sample, with at least one value."""
        finite = self.sample[np.isfinite(self.sample)]
        return finite if finite.size else np.zeros(1)

    @lazy
    def root_mean_square(self) -> float:
        with np.errstate(over="ignore"):
            squares = sum(float(np.square(chunk[np.isfinite(chunk)]).sum()) for chunk in chunks(self.values))
        return math.sqrt(squares / self.values.size) if math.isfinite(squares) else 0.0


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

    def read(self, dump: NDArray[np.uint8], offsets: NDArray[np.int64], headers: Any = 0) -> Floats:
        """The elements at these offsets after a header of so many bytes. Beyond the dump they are NaN."""
        bits, lowest, size = self.dtype.bits, self.dtype.lowest, self.dtype.size
        byte, shift = np.divmod(offsets * bits, 8)
        at_every_byte = np.ndarray((dump.size - size + 1,), f"u{size}", dump, strides=(1,))
        is_beyond = (byte := byte + headers) >= at_every_byte.size
        codes = at_every_byte[np.where(is_beyond, 0, byte)]
        if bits >= 8:
            codes = codes.view(self.dtype.to_numpy())
        else:
            fields = codes >> (shift if self.bitorder == "little" else 8 - bits - shift)
            codes = (fields - lowest) % (1 << bits) + lowest
        with np.errstate(invalid="ignore"):
            return np.where(is_beyond, np.nan, as_float64(codes) - self.zero_point)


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
    slack: Any = 0.0
    """Beyond one step of rounding."""
    relative: float = 0.0
    """More slack, as a share of each value."""

    def allows(self, found: Floats, expected: Floats) -> NDArray[np.bool_]:
        lowest, highest = _finite_range(self.stored)
        with np.errstate(invalid="ignore", over="ignore"):
            wanted = np.clip(expected, lowest, highest)
            step = step_of(self.stored, wanted)
            if not self.reference.is_integer:
                step = np.maximum(step, step_of(self.reference, wanted))
            is_near = abs(np.clip(found, lowest, highest) - wanted) < step + self.slack + self.relative * abs(
                wanted
            )
        # An integer has no NaN, and a float without infinities overflows to NaN.
        is_excused = np.isnan(expected) if self.stored.is_integer else np.isnan(found) & (wanted != expected)
        return np.asarray(is_near | is_excused)

    @property
    def is_strict(self) -> bool:
        """Whether a value hardly ever passes by chance."""
        return not (self.stored.is_integer or self.stored.bits < 16 or self.slack or self.relative)

    def erases(self, values: Floats) -> bool:
        """Whether most of these may be stored as 0, which they would be in any layout."""
        return 2 * int(self.allows(np.zeros_like(values), values).sum()) > values.size


def _finite_range(dtype: DType) -> tuple[float, float]:
    if dtype.is_integer:
        return float(dtype.lowest), float(dtype.highest)
    return -dtype.largest_float, dtype.largest_float


def step_of(dtype: DType, values: Floats) -> Floats:
    """The distance between the values of a dtype, near each of these."""
    if dtype.is_integer:
        return np.ones_like(values)
    magnitudes = np.maximum(abs(values), math.ldexp(1, 1 - dtype.exponent_bias))
    return np.asarray(np.ldexp(1.0, np.frexp(magnitudes)[1] - 1 - dtype.mantissa_bits))


def as_float64(values: NDArray[Any]) -> Floats:
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def chunks(values: NDArray[Any]) -> Iterator[Floats]:
    flat = values.reshape(-1)
    return (as_float64(flat[start : start + _CHUNK]) for start in range(0, flat.size, _CHUNK))


def sample_of(values: NDArray[Any]) -> Floats:
    """In a random order, and from the same places in all arrays of one size."""
    places = np.random.default_rng(0).choice(values.size, min(values.size, _SAMPLE), replace=False)
    return as_float64(values.reshape(-1)[places])
