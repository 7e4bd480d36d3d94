"""`identify`: which layout and dtype turn a reference tensor into these bytes?

It first takes the dump as it is. If no format fits, it scouts: one search for each way of reading the elements,
in which every guess is tried from many origins at once. The few origins from which a whole layout fits then get the
usual search.
"""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._api import convert, permute
from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.placement import ArraySpec, shown_extents
from restride._format.drawing.digits import Digits, digits_of, simplified
from restride._format.formats import Format, as_format, read_sizes, storage_of
from restride._format.presets import PRESETS
from restride._inspect import suspects
from restride._inspect.comparing import compare, is_constant, sizes_for, unpacked
from restride._inspect.elements import Elements, Reference
from restride._inspect.match import Match
from restride._inspect.probe import Interpretation, Origin, Probe
from restride._inspect.search import (
    QUICK,
    THOROUGH,
    Breadth,
    Guess,
    LayoutSearch,
    TooManyFitsError,
    spellings,
)
from restride._interop.graph_breaks import ends_graph
from restride._plan import host_array
from restride._runtime.arrays import library_of

_MAX_ARRANGEMENTS = 24
_MAX_UNDECIDED = 2
"""Each search that gives up has taken seconds, and the next dtype would fare no better."""
_MAX_SHARE_OF_ONE_VALUE = 0.98
_TOO_ALIKE = (
    "too many layouts may fit, because the reference's values are too much alike; "
    "run the engine on random values and compare that dump"
)
_MAX_SCOUTING_STEPS, _MAX_ORIGINS = 3000, 8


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
    planes. Padding may hold anything, and values may have been rounded. If nothing fits, it looks for
    reversed axes, a header, scaled integers, noise and a few wrong values, and a match's `notes` name them.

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
    slack = tolerance * reference.root_mean_square
    matches, gave_up = _plain_matches(data, reference, 0)
    if not matches and not gave_up and slack:
        matches, gave_up = _plain_matches(data, reference, slack)
        matches = _displaced_matches(data, matches, reference) or matches
    matches = matches or _near_matches(data, reference, slack)
    if gave_up and not matches:
        raise ArgumentError(_TOO_ALIKE)

    def faults(match: Match) -> tuple[int, ...]:
        return match.differing, match.spare_bytes > 0, len(match.reversed_axes)

    def unlikeliness(match: Match) -> tuple[object, ...]:
        dtype = as_dtype(match.format.dtype)
        return match.error, match.spare_bytes, match.header_bytes, dtype != reference.dtype, -dtype.bits

    fewest = min(map(faults, matches), default=None)
    return sorted((match for match in matches if faults(match) == fewest), key=unlikeliness)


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
        values = convert(values, src, axes, sizes=sizes, dtype=None if src.quant else unpacked(dtype))
    if is_constant(values):
        raise ArgumentError(
            "the reference has no two different values, so every layout would fit; use random values"
        )
    reference = Reference(values, as_dtype(values.dtype), dict(zip(axes, values.shape, strict=True)))
    if (
        np.unique(reference.sample, return_counts=True)[1].max()
        > _MAX_SHARE_OF_ONE_VALUE * reference.sample.size
    ):
        raise ArgumentError(_TOO_ALIKE)
    return reference


def _plain_matches(dump: NDArray[np.uint8], reference: Reference, slack: float) -> tuple[list[Match], bool]:
    """With whether any search gave up."""
    matches: list[Match] = []
    undecided = 0
    for reading in suspects.plain_readings(reference, slack):
        try:
            matches += _matches(
                dump, reading, Origin(), reference, QUICK if _fill_dump(matches) else THOROUGH
            )
        except TooManyFitsError:
            undecided += 1
            if undecided == _MAX_UNDECIDED:
                break
    return matches, undecided > 0


def _displaced_matches(dump: NDArray[np.uint8], close: list[Match], reference: Reference) -> list[Match]:
    """Where the reference is smooth, values that are right but displaced look like noise."""
    dtypes = {as_dtype(match.format.dtype) for match in close}
    matches: list[Match] = []
    for reading in suspects.plain_readings(reference, 0):
        if reading.elements.dtype in dtypes:
            with contextlib.suppress(TooManyFitsError):
                matches += _scouted_matches(dump, reading, reference)
    return matches


def _near_matches(dump: NDArray[np.uint8], reference: Reference, slack: float) -> list[Match]:
    matches: list[Match] = []
    if is_constant(dump):
        return []
    for reading in suspects.lenient_readings(dump, reference, slack):
        # Values that seem wrong as int8 may be right as uint8.
        if matches and not (min(each.differing for each in matches) and _is_twin(reading, matches[0])):
            break
        with contextlib.suppress(TooManyFitsError):
            matches += _scouted_matches(dump, reading, reference)
    return matches


def _scouted_matches(
    dump: NDArray[np.uint8], reading: Interpretation, reference: Reference
) -> Iterator[Match]:
    if not (headers := suspects.headers(dump, reading, reference)):
        return
    probe = Probe(dump, reading, reference, headers, suspects.reversals(reference.sizes))
    # With many origins, each further block lets many more guesses pass. A reading that is mostly padding gets fewer.
    effort = Breadth(2 if probe.capacity < 3 * reference.values.size else 1, steps=_MAX_SCOUTING_STEPS)
    tried: set[Origin] = set()
    for guess in LayoutSearch(probe, effort).guesses():
        origins = sorted(set(probe.origins(guess.digits)) - tried)
        tried.update(origins)
        if len(tried) > _MAX_ORIGINS:
            raise TooManyFitsError
        found = [each for origin in origins for each in _matches(dump, reading, origin, reference, effort)]
        yield from found
        if _fill_dump(found):
            return


def _is_twin(reading: Interpretation, match: Match) -> bool:
    return (
        reading.elements.dtype.is_integer and reading.elements.dtype.bits == as_dtype(match.format.dtype).bits
    )


def _fill_dump(matches: list[Match]) -> bool:
    return any(match.spare_bytes == 0 for match in matches)


def _matches(
    dump: NDArray[np.uint8], reading: Interpretation, origin: Origin, reference: Reference, effort: Breadth
) -> Iterator[Match]:
    data = dump[origin.header :]
    probe = Probe(data, reading, reference, reversals=[origin.reversed_axes])
    for formats in _arrangements(probe, effort):
        if match := compare(data, next(iter(formats)), reading, origin, reference):
            for fmt, presets in formats.items():
                spare_bytes = data.size - fmt.nbytes(sizes_for(fmt, reference.sizes))
                scaled = Format(fmt, quant=match.format.quant)
                yield replace(match, format=scaled, presets=presets, spare_bytes=spare_bytes)


def _arrangements(probe: Probe, effort: Breadth) -> list[dict[Format, tuple[str, ...]]]:
    """For each way of placing the elements that passes the probe, its formats and their presets."""
    alike: dict[Digits, list[Guess]] = {}
    for guess in LayoutSearch(probe, effort).guesses():
        alike.setdefault(simplified(guess.digits, probe.sizes), []).append(guess)
    if len(alike) > _MAX_ARRANGEMENTS:
        raise TooManyFitsError

    found: dict[Digits, dict[Format, tuple[str, ...]]] = {}
    for digits, guesses in alike.items():
        best = min(guesses, key=lambda guess: (probe.spare_bytes(guess.span), guess.oddness))
        found[digits] = dict.fromkeys(spellings(best, tuple(probe.sizes), probe.elements), ())
    for name, fmt in _presets_for(probe):
        sizes = sizes_for(fmt, probe.sizes)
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
        named = Format(preset.name, dtype if preset.dtypes or preset.other_layouts else None)
        if (named.dtype and Elements.of(named) != probe.elements) or not long_axes <= set(named.axes):
            continue
        sizes = sizes_for(named, probe.sizes)
        if any(sizes[axis] > 1 for axis in preset.unit_axes):
            continue
        fmt = probe.elements.format(named.layout, align=preset.align, texel=preset.texel)
        if fmt.nbytes(sizes) * 8 // dtype.bits <= probe.capacity:
            yield preset.name, fmt
