"""What may be amiss with a dump that no format explains as it is: its values, a header, or reversed axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import ceil_div, round_up
from restride._format.storage import Sizes
from restride._inspect.comparing import narrowest_float
from restride._inspect.elements import Allowance, Elements, Reference, as_float64, every_reading, sample_of
from restride._inspect.probe import Interpretation

_MOST_REVERSED = 3
_USUAL_HEADERS = (*range(0, 65, 4), 80, 96, *(1 << power for power in range(7, 13)))
_LONGEST_HEADER = 1 << 16
_MOST_HEADERS = 48
"""Of each kind: those that the dump's length suggests, and those that its values do."""
_PADDINGS = (4, 8, 16, 32, 2, 64, 128, 256)
_NOISE = 2.0**-5
"""Four steps of bfloat16."""
_OUTLYING = 4


def plain_readings(reference: Reference, slack: float) -> Iterator[Interpretation]:
    readings = (
        Interpretation(each, Allowance(each.values, reference.dtype, slack)) for each in every_reading()
    )
    return (each for each in readings if not each.allowance.erases(reference.nonzero))


def lenient_readings(dump: NDArray[np.uint8], reference: Reference, slack: float) -> Iterator[Interpretation]:
    """For each dtype the strictest first, so that each finding is made before a looser reading could hide it."""
    # Values that have been through int8 are off by up to a 254th of the largest.
    noisy = slack + abs(reference.finite).max() / 200
    for each in (each._replace(forgives=True) for each in plain_readings(reference, 0)):
        yield each
        dtype = each.elements.dtype
        if slack and not dtype.is_integer and dtype.bits >= 16:
            relative = max(_NOISE, _error_of_float8(dump, each.elements))
            loose = replace(each.allowance, slack=noisy, relative=relative)
            # A few huge values, as a language model's activations have, make a slack that hides the usual ones.
            if (usual := float(np.median(abs(reference.nonzero)))) < _OUTLYING * noisy:
                yield each._replace(allowance=replace(loose, slack=_NOISE * usual))
            yield each._replace(allowance=loose)
    for elements in every_reading():
        if elements.dtype.is_integer and 4 <= elements.dtype.bits <= 32 and not elements.zero_point:
            yield Interpretation(
                elements, Allowance(elements.dtype, reference.dtype, slack), is_scaled=True, forgives=True
            )
    for each in plain_readings(reference, slack) if slack else ():
        if each.elements.dtype.is_integer:
            yield each._replace(forgives=True)


def _error_of_float8(dump: NDArray[np.uint8], elements: Elements) -> float:
    """As a share of a value, if the dump's floats seem to have been through float8."""
    whole = dump[dump.size % elements.dtype.size :].view(elements.dtype.to_numpy())
    values = sample_of(whole)
    held = narrowest_float(values[values != 0], 0.5)
    return 2.0**-held.mantissa_bits if held and held.bits == 8 else 0.0


def reversals(sizes: Sizes) -> list[tuple[str, ...]]:
    axes = [axis for axis, extent in sizes.items() if extent > 1]
    return [each for count in range(_MOST_REVERSED + 1) for each in itertools.combinations(axes, count)]


def headers(dump: NDArray[np.uint8], reading: Interpretation, reference: Reference) -> list[int]:
    """The lengths to try, the shortest first. There are none if the dump has no room for the tensor."""
    bits = reading.elements.dtype.bits
    room = dump.size - ceil_div(reference.values.size * bits, 8)
    if room <= 0:
        return [0] * (room == 0)
    by_length = (dump.size - nbytes for nbytes in _usual_lengths(list(reference.sizes.values()), bits))
    fitting = dict.fromkeys(each for each in by_length if 0 < each <= _LONGEST_HEADER)
    by_values = (
        [] if reading.is_scaled else _first_values(dump, reading, reference, min(room, _LONGEST_HEADER))
    )
    found = {room, *_USUAL_HEADERS, *list(fitting)[:_MOST_HEADERS], *by_values[:_MOST_HEADERS]}
    return sorted(each for each in found if each <= room)


def _usual_lengths(extents: list[int], bits: int) -> Iterator[int]:
    """In bytes: with one axis padded, with two, or with aligned rows or planes."""
    total = math.prod(extents)
    for padding in _PADDINGS:
        for count in (1, 2):
            for chosen in itertools.combinations(extents, count):
                others = total // math.prod(chosen)
                yield ceil_div(others * math.prod(round_up(each, padding) for each in chosen) * bits, 8)
                yield others * round_up(ceil_div(math.prod(chosen) * bits, 8), padding)


def _first_values(
    dump: NDArray[np.uint8], reading: Interpretation, reference: Reference, room: int
) -> list[int]:
    """The first bytes at which the dump has a value from a corner of the reference."""
    found = reading.elements.read(dump, np.zeros(1, np.int64), np.arange(room + 1))
    corners = (tuple(-(axis in each) for axis in reference.sizes) for each in reversals(reference.sizes))
    values = np.unique(as_float64(np.array([reference.values[corner] for corner in corners])))
    places = [
        np.flatnonzero(reading.allowance.allows(found, value))[:8].tolist() for value in values[:, None]
    ]
    return [each for rank in itertools.zip_longest(*places) for each in rank if each is not None]
