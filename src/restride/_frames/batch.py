"""Frames as planning sees them: one float32 NCHW array, in a library of its own."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError, DeviceError
from restride._describe.placement import ArraySpec, AxisPlacement, Digit, Placement
from restride._format.formats import Format
from restride._format.pixels import Pixels
from restride._frames.frame import Frame, Plane
from restride._plan.overlap import check_apart
from restride._plan.plan import view_of_out
from restride._runtime.arrays import Device, Library, View, library_of
from restride._runtime.gpu import Gpu, Location, Queue

PICTURES = Format("NCHW", FLOAT32)


@dataclass(frozen=True, eq=False)
class Reading:
    """All that frames must share to go through one launch. Alike frames get the same object from a cache."""

    pixels: Pixels
    filter: str
    numbers: Mapping[str, float]


class Member(NamedTuple):
    frame: Frame
    views: Sequence[View]
    reading: Reading

    @classmethod
    def of(cls, frame: Frame, reading: Reading, stream: object, *, is_written: bool) -> Member:
        views = [
            view_of_out(each, stream) if is_written else library_of(each).view(each, stream)
            for each in frame._arrays
        ]
        for view, spec, signature in zip(views, frame._specs, frame._signatures, strict=True):
            if view.signature != signature and view.library.spec(view) != spec:
                raise ArgumentError(
                    "an array has changed its shape since its Frame was made; make the Frame anew"
                )
            if not is_written:
                view.library.check_readable(view.array)
        return cls(frame, views, reading)

    def plane(self, index: int) -> View:
        """From its first byte."""
        plane = self.frame._planes[index]
        view = self.views[plane.array]
        return View(view.array, view.library, None, view.address + plane.offset, view.memory)

    def location(self, index: int) -> Location:
        plane = self.frame._planes[index]
        view = self.views[plane.array]
        return Location(view.address + plane.offset, view.memory)

    def check_apart_from(self, tensor: View, placement: Placement) -> None:
        for index, plane in enumerate(self.frame._planes):
            check_apart(self.plane(index), _placement_of(plane), tensor, placement)


@lru_cache(maxsize=64)
def _placement_of(plane: Plane) -> Placement:
    digits = {"x": Digit(1, plane.row_bytes, 1), "y": Digit(1, plane.rows, plane.stride)}
    return Placement({axis: AxisPlacement((digit,)) for axis, digit in digits.items()}, 1)


class Batch(NamedTuple):
    members: Sequence[Member]
    channels: str
    size: tuple[int, int]

    @property
    def views(self) -> list[View]:
        return [view for member in self.members for view in member.views]

    def view(self, near: Device) -> View:
        first, *others = dict.fromkeys(view.library.device(view, near) for view in self.views)
        if others:
            raise DeviceError(
                f"the frames' planes are on {first or 'cpu'} and on {others[0] or 'cpu'}; keep them together"
            )
        return View(self, LIBRARY, (len(self.members), self.channels, self.size, first), 0)


class _Batches(Library):
    def spec(self, view: View) -> ArraySpec:
        members, channels, (width, height) = view.array
        return ArraySpec.dense((len(members), len(channels), height, width), FLOAT32)

    def device(self, view: View, near: Device) -> Device:
        assert isinstance(view.signature, tuple)
        device: Device = view.signature[-1]
        return device

    def place_in_memory(self, view: View) -> tuple[Hashable, int]:
        """The routes check each plane."""
        return self, 0

    def stream(self, view: View | None, device: Gpu) -> object:
        first = view and view.array.members[0].views[0]
        return first and first.library.stream(first, device)

    def join(self, view: View, queue: Queue, *, is_callers_stream: bool, is_written: bool) -> None:
        for each in view.array.views:
            each.library.join(each, queue, is_callers_stream=is_callers_stream, is_written=is_written)

    def written(self, array: Batch) -> None:
        for view in array.views:
            view.library.written(view.array)


LIBRARY = _Batches()
