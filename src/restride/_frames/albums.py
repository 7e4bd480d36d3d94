"""Long lists of arrays of many sizes, such as a data set's pictures.

Making the form, the cut and the record for a new size takes longer than resizing a small picture. An *album* has one
form, that of its widest picture. The numbers that differ are in NumPy's arrays, and go into all records at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._frames.arrays import as_array, view_pictures
from restride._frames.form import MAX_SIDE, Form
from restride._frames.frame import Frame
from restride._frames.lists import Frames
from restride._frames.overlaps import PlacedPlane
from restride._plan import Footprint
from restride._runtime.arrays import View, library_of

_LEAST_SIZES = 8
"""With fewer, NumPy's calls take longer than the forms."""

Integers = NDArray[np.int64]
SeenAs = Callable[[Form], Form] | None


class Measures(NamedTuple):
    """Of each picture."""

    width: Integers
    height: Integers
    """Upright. The others are of how it is stored."""
    rows: Integers
    row_bytes: Integers
    stride: Integers
    plane_stride: Integers

    @property
    def size(self) -> tuple[Integers, Integers]:
        return self.width, self.height

    def part(self, pictures: slice) -> Measures:
        return Measures._make(column[pictures] for column in self)


class Album(Frames):
    """Its one series has the form that stands for all."""

    def __init__(
        self,
        arrays: Sequence[Any],
        views: list[View],
        shapes: Integers,
        strides: Integers,
        stream: object,
        seen_as: SeenAs,
    ) -> None:
        """The shapes, and the strides in bytes, have a row for each axis."""
        rows, columns, *_ = shapes
        super().__init__(arrays[int(columns.argmax())], stream, seen_as=seen_as)
        (form,), self.sources, self._views, self._stream = self._forms, list(arrays), views, stream
        self.series = [(form, len(views))]
        row_bytes = form.planes[0].row_bytes - (form.width - columns) * form.pixels.components[0].step
        width, height = (rows, columns) if form.orientation.transposes else (columns, rows)
        self.measures = Measures(width, height, rows, row_bytes, strides[0], strides[-1])

    def copied(self, copy_of: Callable[[Any], Any], stream: object) -> Frames:
        album = _album_of(list(map(copy_of, self.sources)), stream, self._seen_as)
        assert album, "new arrays all lie alike"
        return album

    def _planes(self) -> Iterator[PlacedPlane]:
        """These need each picture's own form."""
        return Frames(self.sources, self._stream)._planes()

    def _may_reach(self, tensor: View, footprint: Footprint) -> bool:
        if tensor.memory is not None or self._views[0].memory is not None:
            # OpenCL's addresses are offsets into buffers.
            return True
        _, _, rows, row_bytes, stride, plane_stride = self.measures
        reaches = np.stack([(rows - 1) * stride, (len(self._forms[0].planes) - 1) * plane_stride])
        starts = np.array([view.address for view in self._views]) - tensor.address
        low, high = starts + reaches.clip(None, 0).sum(0), starts + reaches.clip(0).sum(0) + row_bytes
        return bool(((low < footprint.stop) & (high > footprint.start)).any())


def whole_pictures(given: Any, stream: object, *, wants_alpha: bool, seen_as: SeenAs) -> Frames:
    """An album where that pays."""
    if isinstance(given, (list, tuple)) and len(given) >= _LEAST_SIZES and not isinstance(given[0], Frame):
        if not hasattr(given[0], "shape"):
            given = [as_array(each, wants_alpha=wants_alpha) for each in given]
        shapes = {tuple(getattr(each, "shape", ())) for each in given[: 4 * _LEAST_SIZES]}
        are_pictures = {*map(len, shapes)} <= {2, 3} and len({*map(type, given)}) == 1
        if are_pictures and len(shapes) >= _LEAST_SIZES and (album := _album_of(given, stream, seen_as)):
            return album
    return Frames(given, stream, wants_alpha=wants_alpha, seen_as=seen_as)


def _album_of(arrays: Sequence[Any], stream: object, seen_as: SeenAs) -> Album | None:
    """None unless their pixels all lie alike, and kernels can read them as they are."""
    views = [library_of(array).view(array, stream) for array in arrays]
    if len({(library, len(signature[0]), signature[2:]) for _, library, signature, _, _ in views}) > 1:
        return None
    library = views[0].library
    for view in views:
        library.check_readable(view.array)
    numbers = itertools.chain.from_iterable([view.signature[0] + view.signature[1] for view in views])
    shapes, strides = np.split(np.fromiter(numbers, np.int64).reshape(len(views), -1).T, 2)
    if shapes[:2].min() < 1 or shapes[:2].max() > MAX_SIDE:
        return None
    widest = shapes[1].argmax()
    stack, view = view_pictures(arrays[widest], stream)
    within_rows = slice(1, 2 if stack.form.planes[1:] else 3)
    lie_otherwise = ((strides != strides[:, [widest]]) & (shapes > 1))[within_rows].any()
    was_copied = view.signature != views[widest].signature
    if was_copied or lie_otherwise or (shapes[2:] != shapes[2:, :1]).any():
        return None
    if stack.start:
        views = [view._replace(address=view.address + stack.start) for view in views]
    return Album(arrays, views, shapes, strides * library.stride_unit(view), stream, seen_as)
