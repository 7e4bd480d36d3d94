"""What conversions should give, in plain NumPy. It shares no code with restride."""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
FNUZ = ["float8_e4m3fnuz", "float8_e5m2fnuz"]
"""AMD's, whose only NaN has the code of -0."""
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = FLOATS + INTEGERS
PACKED = ["int4", "uint4", "int2", "uint2"]
"""The oracle holds these as ml_dtypes does, a byte for each, until `pack_bits`."""

LONG_INTEGERS = {"int64", "uint64"}
WIDE = {"float64", "int32", "uint32", *LONG_INTEGERS}
"""With one of these on either side, arithmetic is in float64."""

EXACT = np.longdouble
"""For tests that make inputs between float64's values. The oracle takes it, but never needs it."""


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def exact(values):
    """As float64, but for the integers that it cannot hold."""
    with np.errstate(invalid="ignore"):
        return values if values.dtype.name in LONG_INTEGERS else values.astype(np.float64)


def rounded(values, name, *, toward_zero=False, saturate=False):
    """Exact values as a dtype, by arithmetic alone."""
    values, to_whole = np.asarray(values), np.trunc if toward_zero else np.rint
    if name in INTEGERS + PACKED:
        return _code(values, name, to_whole)
    info = ml_dtypes.finfo(numpy_dtype(name))
    if values.dtype.kind in "iu":
        values = _each(lambda number: _shortened(number, info.nmant + 1, toward_zero), values).astype(
            np.float64
        )
    with np.errstate(all="ignore"):
        largest = float(info.max)
        quantum = np.ldexp(
            np.ones_like(values), np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
        )
        nearest = to_whole(values / quantum) * quantum
        beyond = np.nan if name in ("float8_e4m3fn", *FNUZ) else np.inf
        overflow = np.where(saturate | (toward_zero & np.isfinite(values)), largest, beyond)
        result = np.where(abs(nearest) > largest, np.copysign(overflow, values), nearest)
        return result.astype(np.float64).astype(numpy_dtype(name))


def _each(function, values):
    """With Python's integers, which have as many bits as they need."""
    return np.array([function(int(value)) for value in np.ravel(values)], object).reshape(np.shape(values))


def _code(values, name, to_whole, zero_point=0):
    """Rounded, moved by the zero point, and clamped. NaN counts as 0."""
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            values = np.clip(to_whole(np.where(np.isnan(values), 0, values)), -(2.0**70), 2.0**70)
    limits = ml_dtypes.iinfo(numpy_dtype(name))
    lowest, highest = int(limits.min), int(limits.max)
    if name in LONG_INTEGERS:
        whole = _each(int, values) + _each(int, zero_point)
        return _each(lambda number: min(max(number, lowest), highest), whole).astype(name)
    clamped = np.asarray(np.clip(values.astype(np.float64) + np.float64(zero_point), lowest, highest))
    return clamped.astype("int8" if name in PACKED else name).astype(numpy_dtype(name))


def _shortened(number, digits, toward_zero):
    """An integer rounded to so many binary digits."""
    quantum = 1 << max(abs(number).bit_length() - digits, 0)
    kept, lost = divmod(abs(number), quantum)
    kept += not toward_zero and 2 * lost + kept % 2 > quantum
    return kept * quantum * (-1 if number < 0 else 1)


def _high_and_low(values):
    """Two float64 arrays whose sum is exact. The second is 0 where float64 holds the value."""
    values = np.asarray(values)
    if values.dtype.name not in LONG_INTEGERS:
        return values.astype(np.float64), 0.0
    low = np.where(abs(values.astype(np.float64)) < 2.0**53, 0, values % 2048).astype(values.dtype)
    return (values - low).astype(np.float64), low.astype(np.float64)


def convert_values(
    values, name, *, mean=None, std=None, rounding="nearest", saturate=False, dequantise=None, quantise=None
):
    """`dequantise` and `quantise` are (scale, zero point). All operands must broadcast against the values."""
    toward_zero = rounding == "toward_zero"
    if all(step is None for step in (mean, std, dequantise, quantise)):
        if values.dtype.name == name and not saturate:
            return values.astype(numpy_dtype(name))
        return rounded(exact(values), name, toward_zero=toward_zero, saturate=saturate)
    real = np.float64 if {values.dtype.name, name} & WIDE else np.float32
    with np.errstate(all="ignore"):
        floats, first = values.astype(np.float64).astype(real), dequantise[1] if dequantise else mean
        if first is not None and values.dtype.name in LONG_INTEGERS:
            (high, low), (first_high, first_low) = _high_and_low(values), _high_and_low(first)
            floats = (high - first_high) + (low - first_low)
        elif first is not None:
            floats = floats - real(first)
        if dequantise:
            floats = floats * real(dequantise[0])
            floats = floats if mean is None else floats - real(mean)
        floats = floats if std is None else floats * (real(1) / real(std))
        numbers = exact(np.asarray(floats / real(quantise[0]) if quantise else floats))
    if quantise and name not in FLOATS + FNUZ:
        return _code(numbers, name, np.trunc if toward_zero else np.rint, quantise[1])
    return rounded(numbers, name, toward_zero=toward_zero, saturate=saturate or bool(quantise))


def per_element(values, block, sizes):
    """An array with one value for each block, as one with a dimension for each axis of `sizes`."""
    if not np.ndim(values):
        return values
    indices = dict(zip(sizes, np.indices(list(sizes.values()), sparse=True), strict=True))
    return values[tuple(indices[axis] // extent for axis, extent in block.items())]


def pack_bits(values, bitorder="little"):
    """4- or 2-bit values as bytes: with the last dimension shrunk, or flat if that ends inside a byte."""
    width = int(values.dtype.name[-1])
    bits = np.unpackbits(values.astype(np.int8).reshape(-1, 1).view(np.uint8), axis=1, bitorder=bitorder)
    packed = np.packbits(bits[:, :width] if bitorder == "little" else bits[:, -width:], bitorder=bitorder)
    is_flat = not values.ndim or values.shape[-1] * width % 8
    return packed if is_flat else packed.reshape(*values.shape[:-1], values.shape[-1] * width // 8)


def assert_same(actual, expected, *, exact_nans=False):
    """The same bits, but for the sign and payload of a NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    raw = np.dtype(f"V{actual.dtype.itemsize}")
    differs = actual.view(raw) != expected.view(raw)
    if not exact_nans and actual.dtype.name in FLOATS:
        differs &= ~(np.isnan(exact(actual)) & np.isnan(exact(expected)))
    wrong = np.argwhere(differs)
    assert not len(wrong), (
        f"{len(wrong)} wrong, first at {wrong[0]}: {actual[*wrong[0]]} for {expected[*wrong[0]]}"
    )


@dataclass
class Layout:
    """Pieces are (axis, size, step), with no size for an axis's outer piece."""

    pieces: list
    pad: dict = field(default_factory=dict)

    @classmethod
    def plain(cls, axes):
        return cls([(axis, None, 1) for axis in axes])

    @property
    def text(self):
        return " ".join(f"{size}{axis.lower()}@{step}" if size else axis for axis, size, step in self.pieces)

    def pack(self, logical, axes, fill):
        """A logical tensor as an array with one dimension for each piece. `fill` broadcasts against that."""
        if np.ndim(fill):
            is_data = self.pack(np.ones(logical.shape, bool), axes, False)
            return np.where(is_data, self.pack(logical, axes, 0), fill.astype(logical.dtype))
        widths, split, order = [], [], []
        for axis, extent in zip(axes, logical.shape, strict=True):
            own = [index for index, piece in enumerate(self.pieces) if piece[0] == axis]
            own.sort(key=lambda index: (self.pieces[index][1] is not None, -self.pieces[index][2]))
            blocks = [self.pieces[index][1] for index in own[1:]]
            before, after = self.pad.get(axis, (0, 0))
            count = -(-(before + extent + after) // math.prod(blocks))
            widths.append((before, count * math.prod(blocks) - before - extent))
            split += [count, *blocks]
            order += own
        padded = np.empty(
            [sum(width) + extent for width, extent in zip(widths, logical.shape, strict=True)], logical.dtype
        )
        padded[...] = fill
        padded[
            tuple(
                slice(width[0], width[0] + extent)
                for width, extent in zip(widths, logical.shape, strict=True)
            )
        ] = logical
        return padded.reshape(split).transpose(np.argsort(order).astype(int)).copy()


def random_values(rng, shape, name):
    """Half arbitrary bits, half numbers of ordinary size."""
    dtype = numpy_dtype(name)
    bits = rng.integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)
    if name in PACKED:
        return bits.view(np.int8).astype(dtype)
    if name not in NUMBERS:
        return bits
    ordinary = rounded(np.round(rng.normal(0, 60, shape) * 4) / 4, name)
    return np.where(rng.random(shape) < 0.5, bits, ordinary)
