"""Whether planes share bytes. Their spans may interleave without that, as a mosaic's tiles and Android's chroma do."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.errors import ArgumentError
from restride._frames.form import Form, Plane
from restride._plan import Footprint, check_apart, mapped_file
from restride._runtime.arrays import View

Region = tuple[View, Footprint]


class PlacedPlane(NamedTuple):
    view: View
    """From its first sample."""
    plane: Plane
    step: int
    """From one of a row's own bytes to the next."""

    @property
    def region(self) -> Region:
        _, _, stride, rows, row_bytes = self.plane
        dimensions = (ceil_div(row_bytes, self.step), self.step), (rows, stride)
        return self.view, Footprint(*self.plane.span, dimensions)


def overwrites(written: Region, other: Region) -> bool:
    try:
        check_apart(*other, *written)
    except ArgumentError:
        return True
    return False


def _addresses_of(view: View) -> Iterator[tuple[Hashable, int]]:
    """A memory and its address there. An array that shows a file is in that too, as other mappings may be."""
    yield view.library.place_in_memory(view)
    if file := mapped_file(view.array):
        yield file.identity, view.address + file.shift


def placed_planes(forms: Iterable[Form], views: Iterable[View]) -> Iterator[PlacedPlane]:
    """The views are of each array of each frame in turn, from the first plane in it."""
    remaining = iter(views)
    for form in forms:
        arrays = [next(remaining) for _ in form.spans]
        for index, plane in enumerate(form.planes):
            view, step = arrays[plane.array], 1 if form.has_no_gaps else form.pixels.in_plane(index)[0].step
            yield PlacedPlane(
                view._replace(address=view.address + plane.offset), plane._replace(offset=0), step
            )


def first_overlap(planes: Sequence[PlacedPlane]) -> tuple[int, int] | None:
    """The indices of two planes that share a byte."""
    spans = []
    for index, (view, plane, _) in enumerate(planes):
        span = plane.span
        spans += [
            (hash(memory), at + span.start, at + span.stop, index) for memory, at in _addresses_of(view)
        ]
    reaching: list[tuple[int, int, int, int]] = []
    for memory, start, stop, index in sorted(spans):
        reaching, later = [each for each in reaching if each[0] == memory and each[2] > start], planes[index]
        for _, earlier_start, _, other in reaching:
            is_beside = _is_beside(planes[other].plane, later.plane, start - earlier_start)
            if not is_beside and overwrites(later.region, planes[other].region):
                return min(index, other), max(index, other)
        reaching.append((memory, start, stop, index))
    return None


def _is_beside(first: Plane, second: Plane, distance: int) -> bool:
    """Whether the second lies in the gaps between the first's rows. This is far quicker than NumPy's solver."""
    stride = abs(first.stride)
    return stride == abs(second.stride) and first.row_bytes <= distance % stride <= stride - second.row_bytes
