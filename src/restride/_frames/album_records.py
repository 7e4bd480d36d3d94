"""The records of some of an album's pictures. Each starts as a copy of its form's, and then gets its own numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from restride._codegen.ir import Block
from restride._codegen.lower.frames.records import CUT, FIRST, FRAME, PASSES, PLACE, RECORDS, SECOND, WEIGHTS
from restride._codegen.lower.frames.weights import WeightsKernel
from restride._frames.albums import Measures
from restride._frames.form import Form
from restride._frames.geometry import Box, Cut, Size
from restride._frames.records import (
    PASS_FIELDS,
    Tables,
    Weights,
    cut_part,
    frame_part,
    pass_along,
    pass_switches,
)


def _dtype_of(*parts: Block) -> np.dtype[Any]:
    fields = []
    for index, part in enumerate(parts):
        fields += [(name, repr(type_)) for name, type_, *_ in part.fields]
        fields += [(f"padding{index}", f"V{part.layout.size - sum(each.size for each in part.fields)}")]
    return np.dtype(fields)


_CUT_RECORD, _RESIZE_RECORD = _dtype_of(FRAME, PLACE, CUT), _dtype_of(FRAME, PASSES)


def album_cuts(form: Form, measures: Measures, places: Sequence[Box], channels: str) -> Tables:
    frame, whole = frame_part(form, channels), Box(0, 0, *form.size)
    packed = {place: frame + cut_part(Cut(whole, place)) for place in set(places)}
    table = _table(map(packed.__getitem__, places), _CUT_RECORD, form, measures)
    for side, pixels in zip(("width", "height"), measures.size, strict=True):
        table[f"crop_{side}"], table[f"last_{side}"] = pixels, pixels - 1
    return {RECORDS: table.tobytes()}


def album_resizes(
    form: Form, measures: Measures, places: Sequence[Box], channels: str, size: Size, kernel: WeightsKernel
) -> Tables:
    blank = frame_part(form, channels) + bytes(PASSES.layout.size)
    table, weights = _table([blank] * len(places), _RESIZE_RECORD, form, measures), Weights(kernel)
    boxes = np.array(places).T

    def passes(axis: int) -> Any:
        """A row for each field. A pass depends on one axis alone, so many pictures share it."""
        alongs = list(zip(measures.size[axis].tolist(), *boxes[axis::2].tolist(), strict=True))
        found = {}
        for side, start, length in set(alongs):
            cut = Cut(Box(0, 0, side, side), Box(start, start, length, length))
            found[side, start, length] = pass_along(axis, side, form.orientation, cut, size, weights)
        return np.array([found[each] for each in alongs]).T

    numbers = pass_switches(measures.size, boxes[2:], False, form.orientation, kernel)
    across, down = passes(0), passes(1)
    for name, pair in ((FIRST, (down, across)), (SECOND, (across, down))):
        numbers |= zip(PASS_FIELDS[name], np.where(numbers["is_vertical_first"], *pair), strict=True)
    for name, values in numbers.items():
        table[name] = values
    return {RECORDS: table.tobytes(), WEIGHTS: weights.computed()}


def _table(records: Iterable[bytes], dtype: np.dtype[Any], form: Form, measures: Measures) -> Any:
    table = np.frombuffer(bytearray().join(records), dtype)
    table["frame_width"], table["frame_height"] = measures.size
    for plane in range(len(form.planes)):
        table[f"offset{plane}"], table[f"stride{plane}"] = plane * measures.plane_stride, measures.stride
        table[f"row_bytes{plane}"] = measures.row_bytes
    return table
