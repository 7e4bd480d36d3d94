"""What conversions should give, in plain NumPy. It shares no code with restride."""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = FLOATS + INTEGERS
PACKED = ["int4", "uint4", "int2", "uint2"]
"""The oracle holds these as ml_dtypes does, a byte for each, until `pack_bits`."""

EXACT = np.longdouble
"""Holds every value of every dtype, where it has a 64-bit mantissa."""


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def exact(values):
    with np.errstate(invalid="ignore"):
        return (values if values.dtype.name in INTEGERS else values.astype(np.float64)).astype(EXACT)


def rounded(values, name, *, toward_zero=False, saturate=False):
    """Exact values as a dtype, by arithmetic alone."""
    to_whole = np.trunc if toward_zero else np.rint
    with np.errstate(all="ignore"):
        if name in INTEGERS + PACKED:
            limits = ml_dtypes.iinfo(numpy_dtype(name))
            whole = np.clip(to_whole(values), EXACT(limits.min), EXACT(limits.max))
            return (
                np.where(np.isnan(values), 0, whole)
                .astype("int8" if name in PACKED else name)
                .astype(numpy_dtype(name))
            )
        info = ml_dtypes.finfo(numpy_dtype(name))
        largest = EXACT(float(info.max))
        quantum = np.ldexp(EXACT(1), np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant)
        nearest = to_whole(values / quantum) * quantum
        beyond = np.nan if name == "float8_e4m3fn" else np.inf
        overflow = np.where(saturate | (toward_zero & np.isfinite(values)), largest, beyond)
        result = np.where(abs(nearest) > largest, np.copysign(overflow, values), nearest)
        return result.astype(np.float64).astype(numpy_dtype(name))


def convert_values(
    values, name, *, mean=None, std=None, rounding="nearest", saturate=False, dequantise=None, quantise=None
):
    """`dequantise` and `quantise` are (scale, zero point). All operands must broadcast against the values."""
    toward_zero = rounding == "toward_zero"
    if all(step is None for step in (mean, std, dequantise, quantise)):
        if values.dtype.name == name and not saturate:
            return values.astype(numpy_dtype(name))
        return rounded(exact(values), name, toward_zero=toward_zero, saturate=saturate)
    with np.errstate(all="ignore"):
        floats = rounded(exact(values), "float32")
        floats = (floats - np.float32(dequantise[1])) * np.float32(dequantise[0]) if dequantise else floats
        floats = floats if mean is None else floats - np.float32(mean)
        floats = floats if std is None else floats * (np.float32(1) / np.float32(std))
        numbers = exact(np.asarray(floats / np.float32(quantise[0]) if quantise else floats))
    if quantise and name not in FLOATS:
        numbers = np.where(np.isnan(numbers), 0, (np.trunc if toward_zero else np.rint)(numbers)) + EXACT(
            quantise[1]
        )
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
        """A logical tensor as an array with one dimension for each piece."""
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
    ordinary = rounded(EXACT(np.round(rng.normal(0, 60, shape) * 4) / 4), name)
    return np.where(rng.random(shape) < 0.5, bits, ordinary)
