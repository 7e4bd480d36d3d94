"""Values of scales, zero points, means and stds that could only give a wrong result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from restride._base.dtypes import DType, as_dtype
from restride._base.errors import ArgumentError


def check_mean(given: Any, used: Any) -> None:
    refuse_any("mean", given, ~np.isfinite(used), f"finite as a {used.dtype}")
    if used.dtype == np.float64 and given.dtype.kind in "iu":
        is_rounded = used.astype(object) != given.astype(object)
        refuse_any("mean", given, is_rounded, "exact as a float64; give it to src as quant=Quant(1, mean)")


def check_std(given: Any, used: Any) -> None:
    """`used` may be the inverse."""
    if not (np.isfinite(used).all() and used.all()):
        raise ArgumentError(
            f"std must not be 0, NaN or infinite as a {used.dtype}, nor may its inverse, but it is {given}"
        )


def check_units(mean: Any, std: Any, *, is_tensor: bool) -> None:
    """For bytes. Models publish their mean and std for values from 0 to 1, and are silently ruined by 0 to 255."""
    if mean.size and std.size and all(((each > 0) & (each < 1)).all() for each in (mean, std)):
        raise ArgumentError(
            "mean and std are in the source's units, here 0 to 255; you may have meant "
            f"{float(mean.flat[0]):g}*255 and {float(std.flat[0]):g}*255"
            + '. To use them as they are, say what a byte stands for, as in src="HWC; quant=1"'
            * is_tensor
        )


def check_scales(scales: Any) -> None:
    """By their bits, since NumPy is slow with narrow floats."""
    dtype = as_dtype(scales.dtype)
    codes = scales.view(f"u{dtype.size}")
    if codes.size and (codes.min() == 0 or codes.max() > dtype.largest_code):
        magnitudes = codes & (1 << dtype.bits - 1) - 1
        is_wrong = (magnitudes == 0) | (magnitudes > dtype.largest_code)
        refuse_any("scale", scales, is_wrong, f"finite and not 0 as a float{max(dtype.bits, 32)}")


def check_inverse_scales(given: Any, inverses: Any) -> None:
    is_wrong = ~np.isfinite(inverses) | (inverses == 0)
    refuse_any("scale", given, is_wrong, "finite and not 0 as a float32, and so must its inverse")


def check_zero_points(zero_points: Any, dtype: DType) -> None:
    if zero_points.size == 1 and dtype.lowest <= zero_points.item() <= dtype.highest:
        return
    # Limits beyond the array's own dtype cannot be compared with it, and need not be.
    own = as_dtype(zero_points.dtype)
    is_outside = (zero_points < max(dtype.lowest, own.lowest)) | (
        zero_points > min(dtype.highest, own.highest)
    )
    refuse_any("zero_point", zero_points, is_outside, f"from {dtype.lowest} to {dtype.highest} for {dtype}")


def check_picked(
    check: Callable[[Any], None], values: Any, block: Sequence[tuple[str, int]], slots: Mapping[str, Any]
) -> None:
    """Only the values of the blocks that hold some slots. Those of a cache's unused slots may be anything."""
    if values.ndim != len(block):
        check(values)
        return
    picked = np.ix_(
        *(
            slots[axis][slots[axis] >= 0] // extent if axis in slots else range(count)
            for (axis, extent), count in zip(block, values.shape, strict=True)
        )
    )
    with contextlib.suppress(ArgumentError):
        check(values[picked])
        return
    # Again among harmless values, so that the message says where the bad one lies in the whole array.
    whole = np.ones_like(values)
    whole[picked] = values[picked]
    check(whole)


def refuse_any(name: str, values: Any, is_wrong: Any, expected: str) -> None:
    if np.any(is_wrong):
        index = tuple(map(int, np.unravel_index(np.argmax(is_wrong), values.shape)))
        raise ArgumentError(f"{name}{list(index) or ''} is {values[index]}, but must be {expected}")
