"""Packing the records that tell a kernel how each picture of a launch is made, with the weights that they name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from restride._base.errors import ArgumentError
from restride._codegen.lower.frames import records
from restride._codegen.lower.frames.records import FIRST, RECORDS, SECOND, WEIGHTS
from restride._codegen.lower.frames.weights import AXIS, WeightsKernel, table_bytes
from restride._format.pixels import Orientation
from restride._format.sampling import NEAREST
from restride._frames.form import FORMS_KEPT, Form
from restride._frames.geometry import Box, Cut, Size
from restride._frames.numbers import coding_of, picturing
from restride._runtime.cpu.device import run_units
from restride._runtime.host import address_of, address_of_bytes, aligned_bytes

Tables = dict[str, bytes]

_UNUSED = dict.fromkeys(records.FRAME.offsets, 0)
_FAR = 1 << 20
_MAX_WEIGHT_BYTES = 1 << 30
_BYTES_IN_A_WEIGHTS_TIME = 16
"""Working out a byte of weights takes about as long as copying so many."""


@lru_cache(maxsize=FORMS_KEPT)
def frame_part(form: Form, channels: str) -> bytes:
    return records.FRAME.pack(_UNUSED | coding_of(form, channels, draws=False).numbers)


def warp_records(forms: Sequence[Form], inverses: Any, channels: str) -> Tables:
    rows = np.zeros((len(inverses), records.MATRIX.layout.size // 4), np.float32)
    rows[:, :9] = inverses
    pairs = zip(forms, rows, strict=True)
    return {RECORDS: b"".join([frame_part(form, channels) + row.tobytes() for form, row in pairs])}


def cut_records(pictures: tuple[tuple[Form, Cut], ...], channels: str) -> Tables:
    return {RECORDS: b"".join([frame_part(form, channels) + cut_part(cut) for form, cut in pictures])}


@lru_cache(maxsize=FORMS_KEPT)
def _place_part(picture: Box) -> bytes:
    return records.PLACE.pack(picturing(picture))


def cut_part(cut: Cut) -> bytes:
    """A detector brings hundreds of new ones with each call, so the fields go by their order and not by name."""
    (left, top, columns, rows), picture, fractions, _ = cut
    x, y, width, height = fractions or (0, 0, columns, rows)
    return _place_part(picture) + records.CUT.layout.pack(
        left, int(width), columns - 1, top, int(height), rows - 1,
        width % 1, x * 2 * picture.width, height % 1, y * 2 * picture.height,
    )  # fmt: skip


class _Axis(NamedTuple):
    """Of the upright picture: all that its table of weights depends on. `AXIS` explains these."""

    window: int
    size: int
    first: int
    kept: int
    is_reversed: bool
    skip: int
    begin: float
    end: float


class Weights:
    """The tables of one launch. Axes that are alike share one."""

    def __init__(self, kernel: WeightsKernel) -> None:
        self.kernel, self._length = kernel, 0
        self._found: dict[_Axis, tuple[int, int]] = {}
        self._units: list[bytes] = []

    def table(self, axis: _Axis) -> tuple[int, int]:
        """Its offset, and the taps of each output."""
        if axis not in self._found:
            taps = self.kernel.taps(axis.window, (axis.end - axis.begin) / axis.size)
            self._found[axis] = self._length, taps
            self._units.append(
                AXIS.pack({**axis._asdict(), "count": axis.kept, "taps": taps, "table": self._length})
            )
            self._length += table_bytes(axis.kept, taps)
            if self._length > _MAX_WEIGHT_BYTES:
                raise ArgumentError(
                    "the weights of these resizes would take over 1 GiB; give fewer boxes at a time"
                )
        return self._found[axis]

    def computed(self) -> bytes:
        units, tables = b"".join(self._units), aligned_bytes(self._length)
        traffic = self._length * _BYTES_IN_A_WEIGHTS_TIME
        run_units(self.kernel, len(self._units), address_of_bytes(units), address_of(tables), traffic)
        return tables.tobytes()


def resize_records(
    pictures: tuple[tuple[Form, Cut], ...], channels: str, size: Size, kernel: WeightsKernel
) -> Tables:
    weights = Weights(kernel)
    packed = {
        each: frame_part(each[0], channels) + _passes_part(*each, size, weights)
        for each in dict.fromkeys(pictures)
    }
    return {RECORDS: b"".join(map(packed.__getitem__, pictures)), WEIGHTS: weights.computed()}


def _passes_part(form: Form, cut: Cut, size: Size, weights: Weights) -> bytes:
    numbers = pass_switches(
        cut.crop[2:], cut.picture[2:], cut.fractions is not None, form.orientation, weights.kernel
    )
    for axis, name in enumerate((SECOND, FIRST) if numbers["is_vertical_first"] else (FIRST, SECOND)):
        along = pass_along(axis, form.size[axis], form.orientation, cut, size, weights)
        numbers |= zip(PASS_FIELDS[name], along, strict=True)
    return records.PASSES.pack(numbers)


def pass_switches(
    crop: Any, picture: Any, has_fractions: bool, orientation: Orientation, kernel: WeightsKernel
) -> dict[str, Any]:
    """From two sizes, whose sides are integers or NumPy's arrays of them."""
    shed_across, shed_down = crop[0] - picture[0], crop[1] - picture[1]
    # Pillow starts with the vertical pass where that sheds over twice as many pixels.
    is_vertical_first = (shed_down > 0) & (shed_down > 2 * shed_across)
    is_resized = has_fractions | (shed_across != 0) | (shed_down != 0)
    return {
        "is_vertical_first": is_vertical_first,
        "is_first_along_rows": is_vertical_first == orientation.transposes,
        "premultiplies": is_resized & (kernel.interpolation != NEAREST),
    }


PASS_FIELDS = {
    name: [
        f"{name}_{field}"
        for field in ("table", "taps", "count", "zero", "direction", "origin", "low", "high", "size")
    ]
    for name in (FIRST, SECOND)
}


def pass_along(
    axis: int, side: int, orientation: Orientation, cut: Cut, result: Size, weights: Weights
) -> tuple[int, ...]:
    """Along x (0) or y (1) of the upright frame, which has so long a side."""
    (start, window), (offset, size), extent = cut.crop[axis::2], cut.picture[axis::2], result[axis]
    begin, length = cut.fractions[axis::2] if cut.fractions else (0, window)
    is_reversed = orientation.reverses_y if axis else orientation.reverses_x
    start = side - start - window if is_reversed else start
    corner, room = cut.shown[axis::2] if cut.shown else (0, extent)
    first, stop = max(-offset, corner - offset, 0), min(size, extent - offset, corner + room - offset)
    table = weights.table(
        _Axis(window, size, first, stop - first, is_reversed, start & 1, begin, begin + length)
    )
    places = (offset + stop - 1, -1) if is_reversed else (offset + first, 1)
    # Pillow's weights end at the window, so the pixels past it may be read as they are.
    limits = (-_FAR, _FAR) if weights.kernel.antialias else (start, start + window - 1)
    return *table, stop - first, *places, start & -2, *limits, side
