"""The frames of one call, and the engine's run over them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any

from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._base.lazy import lazy
from restride._frames.frame import Frame, forms_and_views, library_of_frame, maps_file
from restride._frames.overlaps import first_overlap, overwrites, place_of, placed_planes
from restride._frames.tasks import FramesTask, room_for
from restride._plan import Footprint, choose_devices
from restride._runtime.arrays import Device, View


class Frames:
    def __init__(self, given: Any, stream: object, *, are_written: bool) -> None:
        self.frames = list(given) if isinstance(given, (list, tuple)) else [given]
        for frame in self.frames:
            if not isinstance(frame, Frame):
                raise ArgumentTypeError(
                    f"expected a Frame, not {type(frame).__name__}; wrap a buffer in Frame(data, ...), "
                    "or a PyAV frame in Frame.from_av"
                )
        if not self.frames:
            raise ArgumentError("the list of frames is empty")
        self._forms, self._views = forms_and_views(self.frames, stream, are_written=are_written)
        self._are_written = are_written
        self._place_of = place_of if maps_file(self.frames) else _place_in_memory
        self.series = [(form, len(list(alike))) for form, alike in itertools.groupby(self._forms)]
        """Each form with the number of frames that have it."""
        if are_written and len(self.frames) > 1 and self._may_overlap():
            self._check_frames_apart()
        if len(self.series) == 1:
            form, count = self.series[0]
            self.series = [(form, room_for(count))]
        self.library = library_of_frame(self.frames[0])
        self.first = self._views[0]._replace(signature=((), (), self._forms[0].home))

    def devices(self, out: View | None, device: object, stream: object) -> tuple[Device, Device]:
        """That of the frames, and that which `out` or `device` asks for."""
        own, other = choose_devices(self.first, out, device, stream)
        is_one_home = len(self.series) == len(self._forms[0].spans) == 1
        for view in () if is_one_home else self._views:
            if (found := view.library.device(view, own)) != own:
                raise DeviceError(
                    f"the frames' planes are on {own or 'cpu'} and on {found or 'cpu'}; keep them together"
                )
        return own, other

    def have_aligned_rows(self) -> bool:
        starts = [view.library.misalignment(view) for view in self._views]
        steps = (
            step for form, _ in self.series for plane in form.planes for step in (plane.offset, plane.stride)
        )
        return None not in starts and math.gcd(*filter(None, starts), *steps) % 8 == 0

    def named(self, task: FramesTask) -> Mapping[str, View]:
        """Room to spare is filled with the last frame."""
        last = self._views[-len(self._forms[-1].spans) :]
        return dict(zip(task.frame_arrays, itertools.chain(self._views, itertools.cycle(last)), strict=False))

    def check_apart_from(self, tensor: View, footprint: Footprint) -> None:
        memory, address = self._place_of(tensor)
        low, high = address + footprint.start, address + footprint.stop
        if not any(start < high and low < stop and each == memory for each, start, stop in self._extents):
            return
        own, planes = (tensor, footprint), (each.region for each in placed_planes(self._forms, self._views))
        if any(overwrites(plane, own) if self._are_written else overwrites(own, plane) for plane in planes):
            raise ArgumentError(
                "the tensor overlaps a frame, and a conversion cannot work in place; pass separate memory"
            )

    def _check_frames_apart(self) -> None:
        if pair := first_overlap(list(placed_planes(self._forms, self._views))):
            numbers = [number for number, form in enumerate(self._forms) for _ in form.planes]
            raise ArgumentError(
                f"frames {numbers[pair[0]]} and {numbers[pair[1]]} of the list overlap, so one would overwrite the "
                "other; give each its own memory, or write them in separate calls"
            )

    @lazy
    def _extents(self) -> list[tuple[Hashable, int, int]]:
        """The memory of each array's planes, with their lowest address and that past their highest."""
        places = map(self._place_of, self._views)
        spans = [span for form in self._forms for span in form.spans]
        return [
            (memory, at + start, at + stop) for (memory, at), (start, stop) in zip(places, spans, strict=True)
        ]

    def _may_overlap(self) -> bool:
        """Planes of one frame may well interleave, as Android's do."""
        numbers = (number for number, form in enumerate(self._forms) for _ in form.spans)
        ordered = sorted(
            (hash(memory), start, stop, number)
            for (memory, start, stop), number in zip(self._extents, numbers, strict=True)
        )
        reached: tuple[int, int, int] = (0, 0, -1)
        for memory, start, stop, number in ordered:
            if memory == reached[0] and start < reached[1] and number != reached[2]:
                return True
            reached = max(reached, (memory, stop, number)) if memory == reached[0] else (memory, stop, number)
        return False


def _place_in_memory(view: View) -> tuple[Hashable, int]:
    return view.library.place_in_memory(view)
