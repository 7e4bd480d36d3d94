"""From frames and what is wanted of them to a task, its values and its run."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

from restride._api import convert, permute
from restride._base.dtypes import FLOAT32
from restride._describe.conversion import check_says_dtype
from restride._describe.nest import DST
from restride._format.formats import Format, as_format, storage_of
from restride._format.sampling import COPY
from restride._frames.batching import in_batches
from restride._frames.form import Form
from restride._frames.geometry import Box, Size
from restride._frames.lists import Frames
from restride._frames.numbers import Numbers, coding_of, cropping, filter_for, placing, starts_odd
from restride._frames.request import Reading
from restride._frames.tasks import (
    FIRST_FRAME,
    PICTURES,
    FramesTask,
    Series,
    frames_task,
    patch_width,
    room_for,
)
from restride._plan import ConvertTask, Options, find_program, read_call, run, view_of_out
from restride._runtime.arrays import Device, View, library_of
from restride._runtime.opencl.device import OpenCl


def read(
    frames: Frames, reading: Reading, dst: str | Format, options: Options, out: Any, device: Any, stream: Any
) -> Any:
    """The work is done on the GPU if either side is there."""
    target = None if out is None else view_of_out(out, stream)
    source_device, target_device = frames.devices(target, device, stream)
    if source_device and not target_device:
        named, out_spec = options.dtype or as_format(dst).dtype, target and target.library.spec(target)
        fmt = Format(dst, named or (out_spec.dtype if out_spec else FLOAT32))
        shown = {
            "N": reading.pictures,
            "C": len(reading.channels),
            "H": reading.size[1],
            "W": reading.size[0],
        }
        sizes = {axis: shown.get(axis, 1) for axis in fmt.axes}
        if out_spec and not named:
            check_says_dtype(out_spec, storage_of(fmt), FLOAT32, sizes)
        result = _run(frames, reading, fmt, options, None, source_device, stream)
        return convert(result, fmt, fmt, sizes=sizes, out=out, device="cpu", stream=stream)
    if target_device and not source_device:
        frames = frames.copied(partial(_copied_to, target_device, stream), stream)
    result = _run(frames, reading, dst, options, target, target_device, stream)
    return result if out is None else out


def upload_if_needed(frames: Frames, device: Any, stream: Any) -> Frames:
    """For those who read them in parts."""
    source_device, target_device = frames.devices(None, device, stream)
    return (
        frames.copied(partial(_copied_to, target_device, stream), stream)
        if target_device and not source_device
        else frames
    )


def stream_on(device: Device, stream: Any, view: View) -> Any:
    """An OpenCL device's name does not say which of its contexts is meant, but a queue does."""
    if stream is None and isinstance(device, OpenCl):
        return view.library.stream(view, device) or device.default_queue
    return stream


def _copied_to(device: Device, stream: Any, array: Any) -> Any:
    view = library_of(array).view(array, None)
    rank = len(view.library.spec(view).shape)
    return permute(array, range(rank), device=str(device), stream=stream_on(device, stream, view))


def _run(
    frames: Frames,
    reading: Reading,
    dst: str | Format,
    options: Options,
    out: View | None,
    device: Device,
    stream: Any,
) -> Any:
    tensor, operands, _ = read_call(PICTURES, dst, options, stream, has_out=out is not None)
    task, sizes, values = (_alike if _are_alike(frames, reading) else in_batches)(
        frames, reading, tensor, device
    )
    views = {FIRST_FRAME: frames.first, **({DST: out} if out else {}), **operands.views}
    program = find_program(task, list(views.values()), sizes, frames.library, None, stream)
    if out:
        frames.check_apart_from(out, *program.footprints)
    values |= operands.values_for(program.setting.job.about)
    values |= zip(_BORDERS, reading.borders, strict=False)
    return run(program, {**views, **frames.named(task.frame_arrays)}, [values], stream).get(DST)


_BORDERS = [f"border{channel}" for channel in range(4)]


def _are_alike(frames: Frames, reading: Reading) -> bool:
    """Whether one set of values describes all pictures. Those go to any layout in one pass."""
    cuts = reading.cuts
    return (
        len(frames.series) == 1
        and not (frames.stack or reading.has_weights)
        and cuts.count(cuts[0] if cuts else None) == len(cuts) == len(frames.sources)
        and not (cuts[0].fractions or cuts[0].crosses(frames.series[0][0].size))
    )


def _alike(
    frames: Frames, reading: Reading, tensor: ConvertTask, device: Device
) -> tuple[Any, tuple[int, ...], dict[str, Any]]:
    ((form, count),), (crop, picture, *_) = frames.series, reading.cuts[0]
    filter_, size = filter_for(crop, picture, reading.interpolation), reading.size
    is_odd = filter_ == COPY and starts_odd(form, crop.x - picture.x - tensor.dst.sides("W")[0])
    task, values = _for_any_crop(
        form, count, reading.channels, filter_, is_odd, picture, size, tensor, device
    )
    return task, (count, size[1], size[0]), values | cropping(crop)


@lru_cache(maxsize=256)
def _for_any_crop(
    form: Form,
    count: int,
    channels: str,
    filter_: str,
    is_odd: bool,
    picture: Box,
    size: Size,
    tensor: ConvertTask,
    device: Device,
) -> tuple[FramesTask, Numbers]:
    pixels, has_short_rows, numbers = coding_of(form, channels, draws=False)
    arrays, room = len(form.spans), room_for(count)
    series = Series(pixels, form.orientation, arrays, room, filter_, is_odd, has_short_rows)
    place = placing(picture, size, tensor.dst.sides("W")[0], patch_width(device, filter_))
    return frames_task(tensor, channels, (series,), draws=False), numbers | place
