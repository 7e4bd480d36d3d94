"""The frames of one call: their forms, their memory and their device."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._base.lazy import lazy
from restride._frames.arrays import Stack, as_array, view_pictures
from restride._frames.form import Form
from restride._frames.frame import Frame, add_views, first_array, maps_file, with_copies
from restride._frames.overlaps import PlacedPlane, first_overlap, overwrites, placed_planes
from restride._plan import Footprint, choose_devices, mapped_file
from restride._runtime.arrays import Device, View, library_of
from restride._runtime.arrays.tracking import is_tracked

_IN_PLACE = "the tensor overlaps a frame, and a conversion cannot work in place; pass separate memory"


class Frames:
    """Each source is a `Frame`, an array or a Pillow image. An array that is given alone may be a stack of pictures."""

    def __init__(
        self,
        given: Any,
        stream: object,
        *,
        are_written: bool = False,
        wants_alpha: bool | None = False,
        seen_as: Callable[[Form], Form] | None = None,
    ) -> None:
        is_list = isinstance(given, (list, tuple))
        if is_list and not given:
            raise ArgumentError("the list of frames is empty")
        self._are_written, self._seen_as = are_written, seen_as
        self.sources: list[Any] = []
        self._forms: list[Form] = []
        self._views: list[View] = []
        self.stack: Stack | None = None
        first = given[0] if is_list else given
        is_traced = isinstance(first, Frame) and is_tracked(first_array(first))
        for kind, group in itertools.groupby(given if is_list else [given], type):
            if issubclass(kind, Frame):
                sources = list(group)
                self._forms += add_views(
                    sources, self._views, stream, is_written=are_written, is_traced=is_traced
                )
            else:
                sources = [self._add_array(each, stream, wants_alpha=wants_alpha) for each in group]
            self.sources += sources
        if self.stack and is_list:
            raise ArgumentError(
                "an array in a list must be one picture, (H, W) or (H, W, C); pass a stack alone"
            )
        if seen_as:
            self._forms = list(map(seen_as, self._forms))
        self.series: list[tuple[Form, int]] = []
        """Each form with the number of sources that have it."""
        self.run_to_255 = True
        for form, alike in itertools.groupby(self._forms):
            self.series.append((form, len(list(alike))))
            self.run_to_255 &= not form.pixels.is_data
        if are_written and len(self.sources) > 1 and self._may_overlap():
            self._check_frames_apart()
        self.library = library_of(first_array(first) if isinstance(first, Frame) else self.sources[0])
        array, library, _, address, memory = self._views[0]
        self.first = View(array, library, ((), (), self._forms[0].home), address, memory)

    def _add_array(self, source: Any, stream: object, *, wants_alpha: bool | None) -> Any:
        if self._are_written or type(source).__name__ == "VideoFrame":
            raise ArgumentTypeError(
                f"expected a Frame, not {type(source).__name__}; wrap a buffer in Frame(data, ...), "
                "or a PyAV frame in Frame.from_av"
            )
        array = as_array(source, wants_alpha=wants_alpha)
        stack, view = view_pictures(array, stream)
        self._forms.append(stack.form)
        self._views.append(view)
        self.stack = self.stack if stack.length is None else stack
        return array

    @property
    def forms(self) -> list[Form]:
        """Of each picture."""
        return self._forms * (self.stack.length or 0) if self.stack else self._forms

    def copied(self, copy_of: Callable[[Any], Any], stream: object) -> Frames:
        """In copies of all of its sources."""
        copies = self._copies(copy_of)
        return Frames(copies[0] if self.stack else copies, stream, seen_as=self._seen_as)

    def _copies(self, copy_of: Callable[[Any], Any]) -> list[Any]:
        return [
            with_copies(each, copy_of) if isinstance(each, Frame) else copy_of(each) for each in self.sources
        ]

    def part(self, first: int, length: int, stream: object) -> Frames:
        """Some neighbouring pictures."""
        if not self.stack:
            sources = self.sources[first : first + length]
            return Frames(sources, stream, are_written=self._are_written, seen_as=self._seen_as)
        part, (view,) = copy.copy(self), self._views
        part.stack = self.stack._replace(length=length)
        part._views = [view._replace(address=view.address + first * self.stack.stride)]
        return part

    def devices(self, out: View | None, device: object, stream: object) -> tuple[Device, Device]:
        """That of the frames, and that which `out` or `device` asks for."""
        own, other = choose_devices(self.first, out, device, stream)
        is_one_home = (
            len(self._views) == 1 or len({home for form, _ in self.series for home in form.home}) == 1
        )
        for view in () if is_one_home else self._views:
            if (found := view.library.device(view, own)) != own:
                raise DeviceError(
                    f"the pictures or their planes are on {own or 'cpu'} and on {found or 'cpu'}; keep them together"
                )
        return own, other

    def have_aligned_rows(self) -> bool:
        starts = [view.library.misalignment(view) for view in self._views]
        steps = (
            step for form, _ in self.series for plane in form.planes for step in (plane.offset, plane.stride)
        )
        return None not in starts and math.gcd(*filter(None, starts), *steps) % 8 == 0

    def named(self, names: Sequence[str]) -> Mapping[str, View]:
        """Room to spare is filled with the last frame."""
        last = self._views[-len(self._forms[-1].spans) :]
        return dict(zip(names, itertools.chain(self._views, itertools.cycle(last)), strict=False))

    def check_apart_from(self, tensor: View, footprint: Footprint) -> None:
        if self.stack:
            self._check_stack_apart_from(self.stack, tensor, footprint)
            return
        # Two mappings of one file are the same memory at other addresses.
        shares_file = mapped_file(tensor.array) and any(mapped_file(view.array) for view in self._views)
        if not (shares_file or self._may_reach(tensor, footprint)):
            return
        own, planes = (tensor, footprint), (each.region for each in self._planes())
        if any(overwrites(plane, own) if self._are_written else overwrites(own, plane) for plane in planes):
            raise ArgumentError(_IN_PLACE)

    def _planes(self) -> Iterator[PlacedPlane]:
        return placed_planes(self._forms, self._views)

    def _may_reach(self, tensor: View, footprint: Footprint) -> bool:
        """By addresses alone."""
        memory, address = tensor.library.place_in_memory(tensor)
        low, high = address + footprint.start, address + footprint.stop
        if starts := self._starts:
            before = bisect.bisect_left(starts, high)
            return before > 0 and low < starts[before - 1] + self._forms[0].spans[0].length
        return any(start < high and low < stop and each == memory for each, start, stop in self._extents)

    def _check_stack_apart_from(self, stack: Stack, tensor: View, footprint: Footprint) -> None:
        length, stride = stack.length or 0, stack.stride
        for view, (start, stop, dimensions, *_) in (each.region for each in self._planes()):
            reach = (length - 1) * stride
            whole = Footprint(start + min(reach, 0), stop + max(reach, 0), (*dimensions, (length, stride)))
            if length and overwrites((tensor, footprint), (view, whole)):
                raise ArgumentError(_IN_PLACE)

    def _check_frames_apart(self) -> None:
        if pair := first_overlap(list(self._planes())):
            numbers = [number for number, form in enumerate(self._forms) for _ in form.planes]
            raise ArgumentError(
                f"frames {numbers[pair[0]]} and {numbers[pair[1]]} of the list overlap, so one would overwrite the "
                "other; give each its own memory, or write them in separate calls"
            )

    @lazy
    def _starts(self) -> list[int] | None:
        """In order, for the usual list: alike frames of one array each, whose addresses tell all."""
        (form, _), *others = self.series
        if others or len(form.spans) > 1 or self._views[0].memory is not None:
            return None
        start = form.spans[0].start
        return sorted([view.address + start for view in self._views])

    @lazy
    def _extents(self) -> list[tuple[Hashable, int, int]]:
        """The memory of each array's planes, with their lowest address and that past their highest."""
        places = [view.library.place_in_memory(view) for view in self._views]
        spans = [span for form in self._forms for span in form.spans]
        return [
            (memory, at + start, at + stop) for (memory, at), (start, stop) in zip(places, spans, strict=True)
        ]

    def _may_overlap(self) -> bool:
        """Planes of one frame may well interleave, as Android's do."""
        if any(map(maps_file, self.sources)):
            return True
        if starts := self._starts:
            return bool(min(map(operator.sub, starts[1:], starts)) < self._forms[0].spans[0].length)
        numbers = [number for number, form in enumerate(self._forms) for _ in form.spans]
        ordered = [
            (hash(memory), start, stop, number)
            for (memory, start, stop), number in zip(self._extents, numbers, strict=True)
        ]
        last_memory, reach, owner = 0, 0, -1
        for memory, start, stop, number in sorted(ordered):
            if memory == last_memory and start < reach and number != owner:
                return True
            if memory != last_memory or stop > reach:
                last_memory, reach, owner = memory, stop, number
        return False
