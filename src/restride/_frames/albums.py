"""Long lists of pictures of many sizes, such as a data set's pictures.

Making the form, the cut and the record for a new size takes longer than resizing a small picture. An *album* has one
form, that of one of its pictures. The numbers that differ are in NumPy's arrays, and go into all records at once.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._frames.arrays import as_array, view_pictures
from restride._frames.form import MAX_SIDE, Form
from restride._frames.frame import Frame, add_views, first_array, form_of
from restride._frames.lists import Frames
from restride._frames.overlaps import PlacedPlane
from restride._plan import Footprint
from restride._runtime.arrays import View, library_of
from restride._runtime.arrays.tracking import is_tracked

_LEAST_SIZES = 8
"""With fewer, NumPy's calls take longer than the forms."""
_KIND = operator.attrgetter("pixel_format", "matrix", "range", "home", "orientation", "is_interlaced")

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
        sources: Sequence[Any],
        sample: int,
        views: list[View],
        stored: Measures,
        stream: object,
        seen_as: SeenAs,
    ) -> None:
        """`sample` is the source that gives the form. `stored` has the sizes before any turn."""
        super().__init__(sources[sample], stream, seen_as=seen_as)
        (form,), self.sources, self._views, self._stream = self._forms, list(sources), views, stream
        self.series = [(form, len(views))]
        turned = stored._replace(width=stored.height, height=stored.width)
        self.measures = turned if form.orientation.transposes else stored

    def copied(self, copy_of: Callable[[Any], Any], stream: object) -> Frames:
        album = _album_of(self._copies(copy_of), stream, self._seen_as)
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
    if isinstance(given, (list, tuple)) and len(given) >= _LEAST_SIZES:
        if not (isinstance(given[0], Frame) or hasattr(given[0], "shape")):
            given = [as_array(each, wants_alpha=wants_alpha) for each in given]
        if _has_many_sizes(given) and (album := _album_of(given, stream, seen_as)):
            return album
    return Frames(given, stream, wants_alpha=wants_alpha, seen_as=seen_as)


def _has_many_sizes(sources: Sequence[Any]) -> bool:
    """Going by the first few, if all are of one type."""
    if len({*map(type, sources)}) > 1:
        return False
    first = sources[: 4 * _LEAST_SIZES]
    if isinstance(first[0], Frame):
        return len({*map(form_of, first)}) >= _LEAST_SIZES
    shapes = {tuple(getattr(each, "shape", ())) for each in first}
    return len(shapes) >= _LEAST_SIZES and {*map(len, shapes)} <= {2, 3}


def _album_of(sources: Sequence[Any], stream: object, seen_as: SeenAs) -> Album | None:
    return (_of_frames if isinstance(sources[0], Frame) else _of_arrays)(sources, stream, seen_as)


def _of_frames(frames: Sequence[Frame], stream: object, seen_as: SeenAs) -> Album | None:
    """None unless they have one plane, and differ only in how large that is."""
    if form_of(frames[0]).planes[1:]:
        return None
    views: list[View] = []
    forms = add_views(frames, views, stream, is_written=False, is_traced=is_tracked(first_array(frames[0])))
    if len({*map(_KIND, forms)}) > 1:
        return None
    numbers = itertools.chain.from_iterable([(form.width, *form.planes[0]) for form in forms])
    width, _, _, stride, rows, row_bytes = np.fromiter(numbers, np.int64).reshape(len(forms), -1).T
    return Album(
        frames, 0, views, Measures(width, rows, rows, row_bytes, stride, 0 * stride), stream, seen_as
    )


def _of_arrays(arrays: Sequence[Any], stream: object, seen_as: SeenAs) -> Album | None:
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
    widest = int(shapes[1].argmax())
    stack, view = view_pictures(arrays[widest], stream)
    within_rows = slice(1, 2 if stack.form.planes[1:] else 3)
    lie_otherwise = ((strides != strides[:, [widest]]) & (shapes > 1))[within_rows].any()
    was_copied = view.signature != views[widest].signature
    if was_copied or lie_otherwise or (shapes[2:] != shapes[2:, :1]).any():
        return None
    if stack.start:
        views = [view._replace(address=view.address + stack.start) for view in views]
    (rows, width, *_), strides, form = shapes, strides * library.stride_unit(view), stack.form
    row_bytes = form.planes[0].row_bytes - (form.width - width) * form.pixels.components[0].step
    stored = Measures(width, rows, rows, row_bytes, strides[0], strides[-1])
    return Album(arrays, widest, views, stored, stream, seen_as)
