"""From a tensor to frames: bringing it to their device and their size, and drawing them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from restride._api import convert
from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, place, shown_extents
from restride._describe.rule import FILL
from restride._format.formats import Format, storage_of
from restride._format.pixels import LUMA, UPRIGHT
from restride._format.storage import Storage
from restride._frames.frame import tag_written
from restride._frames.geometry import Box, Cut, Size, placed
from restride._frames.lists import Frames
from restride._frames.numbers import coding_of, drawing
from restride._frames.reading import read, stream_on
from restride._frames.request import Reading
from restride._frames.tasks import FIRST_FRAME, PICTURES, Series, frames_task, patch_width, room_for
from restride._plan import Options, find_program, read_call, run, view_of_out
from restride._runtime.arrays import Device, View, library_of
from restride._runtime.host import array_at

_OPAQUE = FLOAT32.encode(255)
_AS_THEY_ARE = {1: LUMA, 3: "RGB", 4: "RGBA"}
"""The channels that read an array with so many unchanged."""


class Writing(NamedTuple):
    channels: str
    fit: str
    interpolation: str
    antialias: bool
    mean: Any
    std: Any


def write(
    x: Any, fmt: Format, given: Mapping[str, int], frames: Frames, writing: Writing, stream: Any
) -> None:
    source = library_of(x).view(x, stream)
    sizes = _sizes_of(source, fmt, given, frames, len(writing.channels))
    device, source_device = frames.devices(source, None, stream)
    for form, _ in frames.series:
        coding_of(form, writing.channels, draws=True)
    if bool(source_device) != bool(device):
        fmt = Format(fmt, fmt.dtype or source.library.spec(source).dtype)
        stream = stream_on(device, stream, frames.first) if device else stream
        own_sizes = {axis: sizes[axis] for axis in fmt.axes}
        x = convert(x, fmt, fmt, dtype=fmt.dtype, sizes=own_sizes, device=str(device or "cpu"), stream=stream)
        stream = stream if device else None
    if all(form.size == (sizes["W"], sizes["H"]) for form, _ in frames.series):
        _draw(x, fmt, sizes, frames, writing, device, stream)
    else:
        _resize_and_draw(x, fmt, sizes, frames, writing, device, stream)
    if writing.channels != LUMA:
        tag_written(frames.sources)


def _sizes_of(
    source: View, fmt: Format, given: Mapping[str, int], frames: Frames, channels: int
) -> dict[str, int]:
    """The tensor's. Its height and width are the frame's, unless `sizes` or its shape says otherwise."""
    fixed = {"N": len(frames.sources), "C": channels}
    for axis in fixed.keys() & given.keys():
        if fixed[axis] != given[axis]:
            raise ArgumentError(
                f"sizes says that {axis} is {given[axis]}, but the frame and channels make it {fixed[axis]}"
            )
    known = {**{axis: 1 for axis in fmt.axes if axis not in "HW"}, **given, **fixed}
    sides = frozenset(form.size for form, _ in frames.series)
    return _completed(storage_of(fmt), source.library.spec(source), tuple(known.items()), sides)


@lru_cache(maxsize=64)
def _completed(
    storage: Storage, x: ArraySpec, known: tuple[tuple[str, int], ...], frames: frozenset[Size]
) -> dict[str, int]:
    storage, ((width, height), *others) = storage.with_dtype(storage.dtype or x.dtype), frames
    frames_own = {"H": height, "W": width, **dict(known)}
    # A shape may be rounded up, as that of packed elements is, so the frame's size comes first if it fits.
    if not others:
        with contextlib.suppress(ArgumentError):
            place("x", storage, x, frames_own, is_source=True)
            return frames_own
    sizes = {**shown_extents("x", storage, x, dict(known)), **dict(known)}
    if others and not sizes.keys() >= {"H", "W"}:
        raise ArgumentError("the frames differ in size, and x does not show its own; give H and W in sizes")
    return frames_own | sizes


def _resize_and_draw(
    x: Any,
    fmt: Format,
    sizes: Mapping[str, int],
    frames: Frames,
    writing: Writing,
    device: Device,
    stream: Any,
) -> None:
    """Through float32 arrays: one of the tensor's size, and one for each run of frames that have the same."""
    size, first = (sizes["W"], sizes["H"]), 0
    pictures = Frames(convert(x, fmt, "NHWC", dtype=FLOAT32, sizes=sizes, stream=stream), stream)
    for frame_size, alike in itertools.groupby(form.size for form in frames.forms):
        count, cut = len(list(alike)), Cut(placed(frame_size, size, writing.fit), Box(0, 0, *frame_size))
        channels, borders = _AS_THEY_ARE[sizes["C"]], [0] * sizes["C"]
        reading = Reading(
            channels, frame_size, [cut] * count, writing.interpolation, writing.antialias, borders
        )
        resized = read(pictures.part(first, count, stream), reading, PICTURES, Options(), None, None, stream)
        own_sizes = {"N": count, "C": sizes["C"], "H": frame_size[1], "W": frame_size[0]}
        _draw(resized, PICTURES, own_sizes, frames.part(first, count, stream), writing, device, stream)
        first += count


def _as_array(frames: Frames, channels: str) -> Any:
    """In NHWC, if there is one frame on the host, and its bytes are three channels in either order. Else None."""
    (form, count), *others = frames.series
    pixels = form.pixels
    if others or count > 1 or form.orientation != UPRIGHT or len(form.planes) > 1:
        return None
    if pixels.bits != 8 or pixels.is_yuv or len(pixels.components) != 3:
        return None
    offsets = [each.offset for name in channels for each in pixels.components if each.name == name]
    if offsets not in ([0, 1, 2], [2, 1, 0]):
        return None
    strides = 0, form.planes[0].stride, pixels.components[0].step, offsets[1] - offsets[0]
    return array_at(frames.first.address + offsets[0], (1, form.height, form.width, 3), strides, "u1")


def _converted(x: Any, fmt: Format, options: Options, frames: Frames, channels: str) -> bool:
    """Whether the frame could be written as a tensor, which a CPU does twice as fast as it draws."""
    if (array := _as_array(frames, channels)) is None:
        return False
    task, operands, extents = read_call(fmt, "NHWC", options, None, has_out=True, denormalises=True)
    views = {SRC: library_of(x).view(x, None), DST: view_of_out(array, None), **operands.views}
    program = find_program(task, list(views.values()), extents, library_of(x))
    conversion = program.setting.job.about
    if conversion.work.rule.is_wide or conversion.work.rule.src.bits > 32:
        # Drawing rounds to float32 first.
        return False
    frames.check_apart_from(views[SRC], program.footprints[0])
    run(program._replace(footprints=()), views, [operands.values_for(conversion)])
    frames.first.library.written(frames.first.array)
    return True


def _draw(
    x: Any,
    fmt: Format,
    sizes: Mapping[str, int],
    frames: Frames,
    writing: Writing,
    device: Device,
    stream: Any,
) -> None:
    options = Options(sizes=sizes, mean=writing.mean, std=writing.std, checks_units=frames.run_to_255)
    if not (device or stream) and _converted(x, fmt, options, frames, writing.channels):
        return
    tensor, operands, extents = read_call(fmt, PICTURES, options, stream, has_out=True, denormalises=True)
    codings = [coding_of(form, writing.channels, draws=True) for form, _ in frames.series]
    is_aligned, is_one = device is not None and frames.have_aligned_rows(), len(frames.series) == 1
    series = tuple(
        Series(
            coding.pixels,
            form.orientation,
            len(form.spans),
            room_for(count) if is_one else count,
            has_aligned_rows=is_aligned,
        )
        for (form, count), coding in zip(frames.series, codings, strict=True)
    )
    task, source = frames_task(tensor, writing.channels, series, draws=True), library_of(x).view(x, stream)
    views = {SRC: source, FIRST_FRAME: frames.first, **operands.views}
    count, height, width = (sizes[axis] for axis in "NHW")
    program = find_program(
        task, list(views.values()), (*extents, count, height, width), library_of(x), None, stream
    )
    frames.check_apart_from(source, *program.footprints)
    shared = {
        **operands.values_for(program.setting.job.about),
        **drawing(width, height, patch_width(device, None)),
        FILL: _OPAQUE,
    }
    run(
        program,
        {**views, **frames.named(task.frame_arrays)},
        [shared | coding.numbers for coding in codings],
        stream,
    )
