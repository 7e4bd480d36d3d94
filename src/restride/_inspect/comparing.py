"""The last word on a guess: every value of the dump against the reference's, and whether chance could do as well."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._api import Rounding, convert
from restride._base.arithmetic import ceil_div
from restride._base.dtypes import BFLOAT16, DTYPES, FLOAT16, DType
from restride._format.formats import Format
from restride._format.quant import Quant
from restride._format.storage import Sizes
from restride._inspect.elements import Allowance, Floats, Reference, as_float64, chunks, sample_of
from restride._inspect.match import Match, Values
from restride._inspect.probe import A_FEW, Interpretation, Origin
from restride._inspect.scales import Line, fit_line, simplest_scaling

_ROUNDINGS: tuple[Rounding, ...] = ("nearest", "toward_zero")
_NARROW_FLOATS = [DTYPES[name] for name in ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32")]
_MOST_DIFFERING, _MOST_GAIN = 1 / 20, 0.95
_PLAIN_EVIDENCE, _ALMOST_EVIDENCE = 30, 44
"""In bits, and well above the logarithm of the number of guesses that each kind of search can make."""
_PAIRS, _FEWEST_IN_ORDER = 512, 128
_SHORT_AXIS = 8
"""Such an axis is so many times shorter than all others together."""
_CROWD, _MOST_IN_CROWDS, _LEAST_IN_ORDER = 1 / 16, 0.75, 0.6
"""Unrelated values put half of their pairs in order, and noise as large as the allowance leaves 0.7 so."""


def compare(
    dump: NDArray[np.uint8], fmt: Format, reading: Interpretation, origin: Origin, reference: Reference
) -> Match | None:
    """The dump is without its header. The result has no presets."""
    axes, sizes, stored = "".join(reference.sizes), sizes_for(fmt, reference.sizes), reading.allowance.stored
    found = convert(dump, fmt, axes, sizes=sizes, dtype=unpacked(stored))
    found = np.ascontiguousarray(np.flip(found, tuple(map(axes.index, origin.reversed_axes))))
    # Values that all saturate do so in any layout.
    if is_constant(found):
        return None
    line, allowance, sample = Line(1.0, 0.0), reading.allowance, sample_of(found)
    if reading.is_scaled:
        line = fit_line(sample, reference.sample, stored, reference, refits=3)
        allowance = line.allowance(allowance)
    pairs = zip(chunks(found), chunks(reference.values), strict=True)
    is_right = np.concatenate([allowance.allows(ours, line.codes(theirs)) for ours, theirs in pairs])
    differing = int(found.size - np.count_nonzero(is_right))
    if differing > max(A_FEW, _MOST_DIFFERING * found.size) * reading.forgives:
        return None

    match = Match(fmt, (), "close", 0.0, dump.size - fmt.nbytes(sizes), *origin, differing=differing)
    ours, theirs = found.reshape(-1), reference.values.reshape(-1)
    if differing:
        index = np.unravel_index(np.argmin(is_right), found.shape)
        first = {axis: int(each) for axis, each in zip(axes, index, strict=True)}
        match = replace(match, first_differing=first, nans=int(np.isnan(as_float64(ours[~is_right])).sum()))
        ours, theirs = ours[is_right], theirs[is_right]
    match = (
        _with_scale(match, ours, theirs, line, stored)
        if reading.is_scaled
        else _with_rounding(match, ours, theirs, stored)
    )
    match = replace(match, values="close") if differing else match

    is_plain = not (differing or reading.is_scaled or any(origin))
    # However few the values, a dump that is nothing but them is a match.
    is_all = match.values == "equal" and dump.size == ceil_div(found.size * stored.bits, 8)
    if is_plain and (is_all or (allowance.is_strict and not match.spare_bytes)):
        return match
    expected = line.codes(reference.sample)
    if match.values == "close" and (
        _shares_only_levels(sample, expected, allowance)
        or _shares_only_a_bias(found, reference, line, allowance)
    ):
        return None
    evidence = _evidence(sample, expected, allowance, found.size - 2 * reading.is_scaled, differing)
    return match if evidence >= (_PLAIN_EVIDENCE if is_plain else _ALMOST_EVIDENCE) else None


def _evidence(found: Floats, expected: Floats, allowance: Allowance, count: int, differing: int) -> float:
    """How unlikely it is, in bits, that the dump's values would fit as well in a random order: Chernoff's bound."""
    found, expected = found[:_PAIRS], expected[:_PAIRS]
    is_allowed = allowance.allows(found[:, None], expected)
    chance = (is_allowed.sum() - is_allowed.trace()) / (found.size * (found.size - 1))
    chance = max(chance, 2.0**-16 if allowance.is_strict else 1 / found.size)
    wrong = differing / max(count, 1)
    # Values that are alike agree by chance, so what counts as a few is relative to the others.
    if chance == 1 or wrong > (1 - chance) / 6:
        return 0
    shares = (1 - wrong, chance), (wrong, 1 - chance)
    return count * sum(seen * math.log2(seen / usual) for seen, usual in shares if seen)


def _shares_only_levels(found: Floats, expected: Floats, allowance: Allowance) -> bool:
    """Whether the values crowd at a few levels, and are unrelated within each.

    Attention scores with a mask of -10,000 have a tolerance of 70, so any other scores under that mask would pass.
    """
    firsts = np.sort(np.unique(expected, return_index=True)[1])[:_PAIRS]
    found, expected = found[firsts], expected[firsts]
    is_confused = allowance.allows(found[:, None], expected) & ~np.eye(firsts.size, dtype=bool)
    if (is_confused.sum(1) > max(_CROWD * firsts.size, A_FEW)).mean() <= _MOST_IN_CROWDS:
        return False
    with np.errstate(invalid="ignore"):
        order = (np.sign(found[:, None] - found) * np.sign(expected[:, None] - expected))[is_confused]
    return bool((order > 0).sum() < _LEAST_IN_ORDER * (abs(order) > 0).sum())


def _shares_only_a_bias(found: NDArray[Any], reference: Reference, line: Line, allowance: Allowance) -> bool:
    """With a large bias for each channel, the bias alone would pass, in any order of H and W.

    One short axis may well say nothing, as the colours of a grey picture do. The others then tell where it lies.
    """
    blind = [
        extent
        for axis, extent in enumerate(found.shape)
        if _is_blind_along(axis, found, reference, line, allowance)
    ]
    return len(blind) > 1 or any(_SHORT_AXIS * extent > found.size // extent for extent in blind)


def _is_blind_along(
    axis: int, found: NDArray[Any], reference: Reference, line: Line, allowance: Allowance
) -> bool:
    """Whether the tolerance hides how values change along an axis, and the dump's changes there are unrelated."""
    rng, extent = np.random.default_rng(0), found.shape[axis]
    first = np.unravel_index(rng.integers(found.size, size=min(found.size // 2, _PAIRS)), found.shape)
    other = (first[axis] + rng.integers(1, max(extent, 2), first[axis].size)) % extent
    places = first, (*first[:axis], other, *first[axis + 1 :])
    ours = [as_float64(found[place]) for place in places]
    theirs = [line.codes(as_float64(reference.values[place])) for place in places]
    with np.errstate(invalid="ignore"):
        change = np.sign(theirs[0] - theirs[1])
        is_confused = allowance.allows(ours[0], theirs[1]) & (abs(change) > 0)
        order = (np.sign(ours[0] - ours[1]) * change)[is_confused]
    if order.size < max(_FEWEST_IN_ORDER, _MOST_IN_CROWDS * (abs(change) > 0).sum()):
        return False
    return bool((order > 0).mean() + (order == 0).mean() / 2 < _LEAST_IN_ORDER)


def _with_scale(match: Match, codes: NDArray[Any], values: NDArray[Any], line: Line, dtype: DType) -> Match:
    scale, zero_point, rounding = simplest_scaling(as_float64(codes), as_float64(values), line, dtype)
    pairs = zip(chunks(codes), chunks(values), strict=True)
    error = max(_largest_difference((ours - zero_point) * scale, theirs) for ours, theirs in pairs)
    # -127 is often the lowest code, so a step beyond the range is no clamping.
    low, high = ((end - zero_point) * scale for end in (dtype.lowest - 1, dtype.highest + 1))
    return replace(
        match,
        format=Format(match.format, quant=Quant(scale, zero_point or None)),
        clamped=sum(int(((each < low) | (each > high)).sum()) for each in chunks(values)),
        values=rounding,
        error=error,
    )


def _with_rounding(match: Match, found: NDArray[Any], expected: NDArray[Any], stored: DType) -> Match:
    error = max(_largest_difference(*pair) for pair in zip(chunks(found), chunks(expected), strict=True))
    values = _rounding(found, expected, stored)
    noise = _noise(sample_of(found), sample_of(expected), stored) if values == "close" else None
    return replace(match, values=values, error=error, noise=noise.name if noise else None)


def _largest_difference(found: Floats, expected: Floats) -> float:
    both = np.isfinite(found) & np.isfinite(expected)
    return float(abs(found[both] - expected[both]).max(initial=0))


def _rounding(found: NDArray[Any], expected: NDArray[Any], stored: DType) -> Values:
    if _are_equal(found, expected):
        return "equal"
    for rounding in _ROUNDINGS:
        rounded = convert(expected, "N", "N", dtype=unpacked(stored), rounding=rounding)
        if _are_equal(found, rounded.clip(stored.lowest, stored.highest) if stored.bits < 8 else rounded):
            return rounding
    return "close"


def _noise(found: Floats, expected: Floats, stored: DType) -> DType | None:
    """The dtype that the values have passed through, or else one whose arithmetic errs by about as much."""
    both = np.isfinite(found) & np.isfinite(expected)
    found, expected = found[both], expected[both]
    if stored.is_integer or not expected.any():
        return None
    held = narrowest_float(found)
    if held and held.bits < stored.bits and held != narrowest_float(expected):
        return held
    levels = np.unique(found)
    if 2 < levels.size <= min(256, np.unique(expected).size // 2):
        steps = np.diff(levels) / np.diff(levels).min()
        if np.allclose(steps, np.rint(steps), rtol=0.01):
            return DTYPES["int8"]
    errors = found - expected
    share = math.sqrt(np.square(errors).sum() / np.square(expected).sum())
    # An offset or a wrong factor is no noise.
    gain = errors @ expected / (expected @ expected)
    if abs(errors.mean()) > errors.std() or abs(gain) > _MOST_GAIN * share:
        return None
    fitting = (each for each in (FLOAT16, BFLOAT16) if 1 / 8 < share * 2**each.mantissa_bits < 1.5)
    return next(fitting, None)


def narrowest_float(values: Floats, share: float = 1.0) -> DType | None:
    """The first that holds this share of the values exactly."""
    with np.errstate(all="ignore"):
        holding = (
            each
            for each in _NARROW_FLOATS
            if (as_float64(values.astype(each.to_numpy())) == values).sum() >= share * values.size
        )
        return next(holding, None)


def sizes_for(fmt: Format, sizes: Sizes) -> dict[str, int]:
    return dict.fromkeys(fmt.axes, 1) | dict(sizes)


def unpacked(dtype: DType) -> DType:
    return dtype if dtype.bits >= 8 else DTYPES["int8" if dtype.is_integer else "float16"]


def is_constant(values: NDArray[Any]) -> bool:
    first = as_float64(values.reshape(-1)[:1])
    return all(((chunk == first) | np.isnan(chunk) & np.isnan(first)).all() for chunk in chunks(values))


def _are_equal(left: NDArray[Any], right: NDArray[Any]) -> bool:
    pairs = zip(chunks(left), chunks(right), strict=True)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)
