"""`identify`: which layout and dtype turn a reference tensor into these bytes?"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from restride._api import Rounding, convert, permute
from restride._base.dtypes import DTYPES, DType, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.placement import ArraySpec, shown_extents
from restride._format.drawing.digits import Digits, digits_of, simplified
from restride._format.formats import Format, as_format, read_sizes, storage_of
from restride._format.presets import PRESETS
from restride._inspect.probe import Allowance, Elements, Probe, Reference, as_float64, every_reading
from restride._inspect.search import Guess, LayoutSearch, TooManyFitsError, spellings
from restride._interop.graph_breaks import ends_graph
from restride._plan import host_array
from restride._runtime.arrays import library_of

Values = Literal["equal", "nearest", "toward_zero", "close"]

_ROUNDINGS: tuple[Rounding, ...] = ("nearest", "toward_zero")
_MAX_ARRANGEMENTS = 24
_MAX_UNDECIDED = 2
"""Each search that gives up has taken seconds, and the next dtype would fare no better."""
_MAX_SHARE_OF_ONE_VALUE = 0.98
_TOO_ALIKE = (
    "too many layouts may fit, because the reference's values are too much alike; "
    "run the engine on random values and compare that dump"
)
_CHUNK = 1 << 20
_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Match:
    """A format that explains a dump."""

    format: Format
    presets: tuple[str, ...]
    """The presets with this layout."""
    values: Values
    """Whether the dump's values are the reference's, the reference's after a rounding, or only close."""
    error: float
    """The largest difference between finite values."""
    spare_bytes: int
    """How much longer the dump is than the format."""


@ends_graph
def identify(
    dump: Any,
    like: Any,
    src: str | Format,
    *,
    sizes: Mapping[str, int] | None = None,
    tolerance: float = 0.01,
) -> list[Match]:
    """Find the formats in which a dump holds the values of a reference tensor.

    It tries every dtype with the presets, all orders of the axes, up to three blocks, and aligned rows or
    planes. Padding may hold anything, and values may have been rounded.

    Args:
        dump: The bytes to explain, as `bytes` or as an array of any dtype and shape.
        like: The reference, an array with the values that the dump should hold.
        src: The format of `like`.
        sizes: The logical extents that `like` does not show.
        tolerance: If nothing fits within rounding, how much further a value may be off, as a share of
            the reference's root mean square.

    Returns:
        All that fit, the likeliest first; an empty list if none does.
    """
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < 1:
        raise ArgumentError(f"tolerance is {tolerance!r}; give a number from 0 to below 1, such as 0.01")
    reference = _read_reference(like, as_format(src), read_sizes(sizes))
    data = _on_host(dump).reshape(-1).view(np.uint8)
    matches = _matches(data, reference, slack=0)
    if not matches and tolerance:
        matches = _matches(data, reference, slack=tolerance * _root_mean_square(reference.values))
    if any(match.spare_bytes == 0 for match in matches):
        matches = [match for match in matches if match.spare_bytes == 0]

    def unlikeliness(match: Match) -> tuple[object, ...]:
        dtype = as_dtype(match.format.dtype)
        return match.error, match.spare_bytes, dtype != reference.dtype, -dtype.bits

    return sorted(matches, key=unlikeliness)


def _on_host(array: Any) -> NDArray[Any]:
    """Any library's array as a contiguous NumPy array in the machine's byte order."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype.isnative:
        return array
    view = library_of(array).view(array, None)
    copy = permute(array, range(len(view.library.spec(view).shape)), device="cpu")
    return np.asarray(host_array(library_of(copy).view(copy, None)))


def _read_reference(like: Any, src: Format, sizes: dict[str, int]) -> Reference:
    values = _on_host(like)
    dtype = as_dtype(src.dtype or values.dtype)
    if dtype.kind == "opaque":
        raise ArgumentTypeError(f"the reference has dtype {dtype}, but must hold real numbers")
    spec = ArraySpec.dense(values.shape, as_dtype(values.dtype))
    sizes |= shown_extents("the reference", storage_of(Format(src, dtype)), spec, sizes)
    axes = "".join(src.axes)
    if src != Format(axes) or dtype.bits < 8 or sizes.keys() != set(axes) or values.ndim != len(axes):
        values = convert(values, src, axes, sizes=sizes, dtype=None if src.quant else _unpacked(dtype))
    if _is_constant(values):
        raise ArgumentError(
            "the reference has no two different values, so every layout would fit; use random values"
        )
    sample = as_float64(np.random.default_rng(0).choice(values.reshape(-1), _SAMPLE))
    if np.unique(sample, return_counts=True)[1].max() > _MAX_SHARE_OF_ONE_VALUE * _SAMPLE:
        raise ArgumentError(_TOO_ALIKE)
    return Reference(values, as_dtype(values.dtype), dict(zip(axes, values.shape, strict=True)))


def _matches(dump: NDArray[np.uint8], reference: Reference, slack: float) -> list[Match]:
    matches: list[Match] = []
    undecided = 0
    for probe in _probes(dump, reference, slack):
        is_explained = any(match.spare_bytes == 0 for match in matches)
        try:
            arrangements = _arrangements(probe, is_thorough=not is_explained)
        except TooManyFitsError:
            undecided += 1
            if undecided == _MAX_UNDECIDED:
                break
            continue
        for formats in arrangements:
            if verdict := _compare(dump, next(iter(formats)), reference, probe.allowance):
                for fmt, presets in formats.items():
                    spare_bytes = dump.size - fmt.nbytes(_sizes_for(fmt, reference.sizes))
                    matches.append(Match(fmt, presets, *verdict, spare_bytes))
    if undecided and not matches:
        raise ArgumentError(_TOO_ALIKE)
    return matches


def _probes(dump: NDArray[np.uint8], reference: Reference, slack: float) -> Iterator[Probe]:
    nonzero = next(chunk[chunk != 0] for chunk in _chunks(reference.values) if chunk.any())[:_SAMPLE]
    probes = (Probe(dump, elements, reference, slack) for elements in every_reading())
    return (probe for probe in probes if not probe.allowance.erases(nonzero))


def _arrangements(probe: Probe, *, is_thorough: bool) -> list[dict[Format, tuple[str, ...]]]:
    """For each way of placing the elements that passes the probe, its formats and their presets."""
    alike: dict[Digits, list[Guess]] = {}
    for guess in LayoutSearch(probe, is_thorough=is_thorough).guesses():
        alike.setdefault(simplified(guess.digits, probe.sizes), []).append(guess)
    if len(alike) > _MAX_ARRANGEMENTS:
        raise TooManyFitsError

    found: dict[Digits, dict[Format, tuple[str, ...]]] = {}
    for digits, guesses in alike.items():
        best = min(guesses, key=lambda guess: (probe.spare_bytes(guess.span), guess.oddness))
        found[digits] = dict.fromkeys(spellings(best, tuple(probe.sizes), probe.elements), ())
    for name, fmt in _presets_for(probe):
        sizes = _sizes_for(fmt, probe.sizes)
        digits = simplified(digits_of(storage_of(fmt), sizes), sizes)
        if probe.fits(digits):
            formats = found.setdefault(digits, {})
            formats[fmt] = (*formats.get(fmt, ()), name)
    return list(found.values())


def _presets_for(probe: Probe) -> Iterator[tuple[str, Format]]:
    """The presets that can hold the reference within the dump, each written out as a layout."""
    long_axes = {axis for axis, extent in probe.sizes.items() if extent > 1}
    for preset in PRESETS.values():
        dtype = probe.elements.dtype
        if not preset.holds(dtype):
            continue
        named = Format(preset.name, dtype if preset.dtypes or preset.byte_layout else None)
        if (named.dtype and Elements.of(named) != probe.elements) or not long_axes <= set(named.axes):
            continue
        sizes = _sizes_for(named, probe.sizes)
        if any(sizes[axis] > 1 for axis in preset.unit_axes):
            continue
        fmt = probe.elements.format(named.layout, align=preset.align, texel=preset.texel)
        if fmt.nbytes(sizes) * 8 // dtype.bits <= probe.capacity:
            yield preset.name, fmt


def _sizes_for(fmt: Format, sizes: Mapping[str, int]) -> dict[str, int]:
    return dict.fromkeys(fmt.axes, 1) | dict(sizes)


def _compare(
    dump: NDArray[np.uint8], fmt: Format, reference: Reference, allowance: Allowance
) -> tuple[Values, float] | None:
    """Unpack the whole dump, and say how its values relate to the reference's, if they do."""
    axes, dtype = "".join(reference.sizes), _unpacked(allowance.stored)
    found = convert(dump, fmt, axes, sizes=_sizes_for(fmt, reference.sizes), dtype=dtype)
    # Values that all saturate do so in any layout.
    if _is_constant(found):
        return None
    error = 0.0
    for ours, theirs in zip(_chunks(found), _chunks(reference.values), strict=True):
        if not allowance.allows(ours, theirs).all():
            return None
        both = np.isfinite(ours) & np.isfinite(theirs)
        error = max(error, float(abs(ours[both] - theirs[both]).max(initial=0)))
    if _are_equal(found, reference.values):
        return "equal", error
    for rounding in _ROUNDINGS:
        if _are_equal(found, _rounded(reference, allowance.stored, rounding)):
            return rounding, error
    return "close", error


def _rounded(reference: Reference, dtype: DType, rounding: Rounding) -> NDArray[Any]:
    axes = "".join(reference.sizes)
    values: NDArray[Any] = convert(reference.values, axes, axes, dtype=_unpacked(dtype), rounding=rounding)
    return values.clip(dtype.lowest, dtype.highest) if dtype.bits < 8 else values


def _unpacked(dtype: DType) -> DType:
    return dtype if dtype.bits >= 8 else DTYPES["int8" if dtype.is_integer else "float16"]


def _chunks(values: NDArray[Any]) -> Iterator[NDArray[np.float64]]:
    flat = values.reshape(-1)
    return (as_float64(flat[start : start + _CHUNK]) for start in range(0, flat.size, _CHUNK))


def _are_equal(left: NDArray[Any], right: NDArray[Any]) -> bool:
    pairs = zip(_chunks(left), _chunks(right), strict=True)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _is_constant(values: NDArray[Any]) -> bool:
    first = as_float64(values.reshape(-1)[:1])
    return all(((chunk == first) | np.isnan(chunk) & np.isnan(first)).all() for chunk in _chunks(values))


def _root_mean_square(values: NDArray[Any]) -> float:
    with np.errstate(over="ignore"):
        squares = sum(float(np.square(chunk[np.isfinite(chunk)]).sum()) for chunk in _chunks(values))
    return math.sqrt(squares / values.size) if math.isfinite(squares) else 0.0
