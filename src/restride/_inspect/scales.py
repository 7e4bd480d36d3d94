"""The scale and zero point of integer codes, from pairs of a code and the value that it stands for."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from restride._base.dtypes import DType
from restride._inspect.elements import Allowance, Floats, Reference

_FEWEST_CODES = 6
"""The reference must span so many, or any constant would pass for its codes."""
_CLAMPED_WEIGHT = 1e-6
_FLOAT32_ERROR = 2.0**-22


class Line(NamedTuple):
    """A value's code is about `value * slope + offset`. Each may be an array, for many lines at once."""

    slope: Any
    offset: Any

    def codes(self, values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(values * self.slope + self.offset)

    def allowance(self, in_values: Allowance) -> Allowance:
        """For the codes. It is a little over one step, as -127 is often the lowest."""
        return Allowance(in_values.stored, in_values.reference, in_values.slack * self.slope + 0.1)


def fit_line(codes: Floats, values: Floats, dtype: DType, reference: Reference, *, refits: int) -> Line:
    """By least squares along the last dimension. Each refit leaves out the pairs that were far off."""
    is_known = np.isfinite(values) & np.isfinite(codes)
    codes, values = np.where(is_known, codes, 0), np.where(is_known, values, 0)
    weights = all_weights = is_known * np.where(_may_be_clamped(codes, dtype), _CLAMPED_WEIGHT, 1.0)

    def mean(terms: Floats) -> Any:
        return (terms * weights).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + 1e-30)

    with np.errstate(all="ignore"):
        least_slope = _FEWEST_CODES / np.ptp(reference.finite)
        for _ in range(1 + refits):
            centred = values - (middle := mean(values))
            slope = np.fmax(mean(centred * codes) / mean(centred**2), least_slope)
            line = Line(slope, mean(codes) - slope * middle)
            errors = abs(line.codes(values) - codes)
            weights = all_weights * (errors <= 2 * mean(errors) + 0.5)
    return line


def may_be_codes(codes: Floats, values: Floats) -> Any:
    """A quick first look at each row of the one with each row of the other: do they rise together?"""
    with np.errstate(all="ignore"):
        codes, values = (np.nan_to_num(each, posinf=0, neginf=0) for each in (codes, values))
        codes, values = (each - each.mean(-1, keepdims=True) for each in (codes, values))
        spread, other = (np.sqrt(np.square(each).sum(-1)) for each in (codes, values))
        is_flat = spread**2 < 2 * codes.shape[-1]
        return (codes @ values.T > 0.4 * np.outer(spread, other)) | is_flat[:, None]


class FittedScale(NamedTuple):
    scale: float
    zero_point: int
    rounding: Literal["nearest", "toward_zero", "close"]


def simplest_scaling(codes: Floats, values: Floats, line: Line, dtype: DType) -> FittedScale:
    """The scale with the fewest digits that gives just these codes by a rounding, or else the one that fits best.

    Each code bounds the slope from both sides. A code of 3 for 0.13 says that it is between 2.5 and 3.5 over 0.13.
    """
    zero_point = round(float(np.clip(line.offset.item(), -(2.0**62), 2.0**62)))
    is_used = np.isfinite(values) & (values != 0) & ~_may_be_clamped(codes, dtype)
    steps, sizes = (codes[is_used] - zero_point) * np.sign(values[is_used]), abs(values[is_used])
    with np.errstate(all="ignore"):
        best = np.square(sizes).sum() / (steps * sizes).sum()
        best = float(best if 0 < best < np.inf else 1 / line.slope.item())
        roundings: dict[Any, float] = {"nearest": 0.5, "toward_zero": 0.0}
        for rounding, below in roundings.items():
            least = ((steps - below) / sizes).max(initial=0) * (1 - _FLOAT32_ERROR)
            most = ((steps + 1 - below) / sizes).min(initial=np.inf) * (1 + _FLOAT32_ERROR)
            if 0 < least <= most < np.inf:
                shortened = (float(f"{2 / (least + most):.{digits}g}") for digits in range(1, 18))
                scale = next((each for each in shortened if least <= 1 / each <= most), best)
                return FittedScale(scale, zero_point, rounding)
    return FittedScale(float(f"{best:.{4 if dtype.bits <= 8 else 6}g}"), zero_point, "close")


def _may_be_clamped(codes: Floats, dtype: DType) -> Any:
    return (codes <= dtype.lowest + (dtype.kind == "int")) | (codes >= dtype.highest)
