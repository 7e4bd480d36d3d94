"""From frames and what is wanted of them to a task, its values and its run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from restride._api import convert, permute
from restride._base.dtypes import FLOAT32
from restride._codegen.lower.frames.planes import STACK_STRIDE
from restride._codegen.lower.frames.resampling import taps_per_word
from restride._codegen.lower.frames.weights import WeightsKernel
from restride._describe.conversion import check_says_dtype
from restride._describe.nest import DST
from restride._format.formats import Format, as_format, storage_of
from restride._format.pixels import LUMA, UPRIGHT, Orientation, Pixels
from restride._format.sampling import (
    AFFINE,
    BILINEAR,
    BOX,
    COPY,
    CROP,
    NEAREST,
    PERSPECTIVE,
    FrameList,
    Resampling,
    Sampling,
)
from restride._frames.batches import Batch, batches_task, table_name
from restride._frames.form import Form
from restride._frames.geometry import Box, Cut, Size
from restride._frames.lists import Frames
from restride._frames.numbers import Numbers, coding_of, cropping, filter_for, placing, starts_odd
from restride._frames.records import Tables, cut_records, resize_records, warp_records
from restride._frames.tasks import (
    FIRST_FRAME,
    PICTURES,
    FramesTask,
    Series,
    frames_task,
    most_frames,
    patch_width,
    room_for,
)
from restride._plan import ConvertTask, Options, find_program, read_call, run, view_of_out
from restride._runtime.arrays import Device, View, library_of
from restride._runtime.cpu.device import host_target
from restride._runtime.opencl.device import OpenCl


class Warps(NamedTuple):
    inverses: Any
    """One for each picture."""
    has_perspective: bool


class Reading(NamedTuple):
    channels: str
    size: Size
    cuts: Sequence[Cut]
    """One for each picture, unless they are warped."""
    interpolation: str
    antialias: bool
    borders: Sequence[float]
    warps: Warps | None = None

    @property
    def pictures(self) -> int:
        return len(self.warps.inverses if self.warps else self.cuts)

    @property
    def has_weights(self) -> bool:
        return not self.warps and (self.antialias or self.interpolation not in (NEAREST, BILINEAR))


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
    task, sizes, values = (_alike if _are_alike(frames, reading) else _in_batches)(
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
    enlarges = not device and picture.height > crop.height
    task, values = _for_any_crop(
        form, count, reading.channels, (filter_, is_odd, enlarges), picture, size, tensor, device
    )
    return task, (count, size[1], size[0]), values | cropping(crop)


@lru_cache(maxsize=256)
def _for_any_crop(
    form: Form,
    count: int,
    channels: str,
    sampling: tuple[str, bool, bool],
    picture: Box,
    size: Size,
    tensor: ConvertTask,
    device: Device,
) -> tuple[FramesTask, Numbers]:
    pixels, has_short_rows, numbers = coding_of(form, channels, draws=False)
    filter_, is_odd, enlarges = sampling
    arrays, room = len(form.spans), room_for(count)
    series = Series(
        pixels, form.orientation, arrays, room, filter_, is_odd, has_short_rows, enlarges=enlarges
    )
    place = placing(picture, size, tensor.dst.sides("W")[0], patch_width(device, filter_))
    return frames_task(tensor, channels, (series,), draws=False), numbers | place


def _in_batches(
    frames: Frames, reading: Reading, tensor: ConvertTask, device: Device
) -> tuple[Any, tuple[int, ...], dict[str, Any]]:
    batches, counts = [], []
    values: dict[str, Any] = {STACK_STRIDE: frames.stack.stride if frames.stack else 0}
    for index, (first, forms, sources) in enumerate(_runs(frames, reading, device)):
        form, own = forms[0] if forms else frames.series[0][0], slice(first, first + len(forms))
        frame_list = FrameList(room_for(sources), len(form.spans) == 1, has_records=True)
        if reading.warps:
            loader, tables = _warping(form, forms, reading.warps.inverses[own], reading, frame_list)
        else:
            pictures = tuple(zip(forms, reading.cuts[own], strict=True))
            loader, tables = _resizing(
                form, pictures, reading._replace(cuts=(), borders=()), frame_list, device
            )
        values |= {table_name(table, index): data for table, data in tables.items()}
        batches.append(Batch(loader, len(form.spans), sources))
        counts.append(len(forms))
    batches[-1] = batches[-1]._replace(frames=batches[-1].loader.frames.room)
    return batches_task(tensor, tuple(batches)), (*reading.size[::-1], *counts), values


def _runs(frames: Frames, reading: Reading, device: Device) -> Iterator[tuple[int, list[Form], int]]:
    """For each launch: its first picture, the form of each picture, and the number of sources that hold them."""
    if len(frames.sources) == 1:
        yield 0, [frames.series[0][0]] * reading.pictures, 1
        return

    def code_for(series: tuple[Form, int]) -> tuple[Pixels, int, Orientation]:
        form = series[0]
        pixels = coding_of(form, reading.channels, draws=False).pixels
        return pixels, len(form.spans), UPRIGHT if reading.has_weights else form.orientation

    first = 0
    for (_, arrays, _), group in itertools.groupby(frames.series, code_for):
        forms = [form for form, count in group for _ in range(count)]
        most = most_frames(device, arrays, reading.size[0] * reading.size[1])
        for start in range(0, len(forms), most):
            part = forms[start : start + most]
            yield first + start, part, len(part)
        first += len(forms)


def _has_short_rows(forms: Sequence[Form], channels: str) -> bool:
    return any(coding_of(form, channels, draws=False).has_short_rows for form in set(forms))


def _warping(
    form: Form, forms: Sequence[Form], inverses: Any, reading: Reading, frames: FrameList
) -> tuple[Sampling | Resampling, Tables]:
    channels, mapping = (
        reading.channels,
        PERSPECTIVE if reading.warps and reading.warps.has_perspective else AFFINE,
    )
    pixels, has_short_rows = coding_of(form, channels, draws=False).pixels, _has_short_rows(forms, channels)
    key = Sampling(
        pixels, channels, reading.interpolation, False, has_short_rows, frames, 1, form.orientation, mapping
    )
    return key, warp_records(forms, inverses, channels)


@lru_cache(maxsize=32)
def _resizing(
    form: Form, pictures: tuple[tuple[Form, Cut], ...], reading: Reading, frames: FrameList, device: Device
) -> tuple[Sampling | Resampling, Tables]:
    channels, distinct = reading.channels, dict.fromkeys(pictures)
    pixels = coding_of(form, channels, draws=False).pixels
    has_short_rows = _has_short_rows([each for each, _ in distinct], channels)
    crosses = any(cut.crosses(each.size) for each, cut in distinct)
    if reading.has_weights:
        # Deeper samples are kept apart, but for YUV's colours, which are defined as those of its rounded RGB.
        is_exact = reading.antialias and (pixels.bits == 8 or (pixels.is_yuv and channels != LUMA))
        key = Resampling(pixels, channels, has_short_rows, frames, is_exact, crosses)
        per_word = taps_per_word(key, (device.target if device else host_target()).native)
        kernel = WeightsKernel(reading.interpolation, reading.antialias, is_exact, per_word)
        return key, resize_records(pictures, channels, reading.size, kernel)
    is_box = crosses or any(cut.fractions for _, cut in distinct)
    # A copy must know at which columns neighbours share their chroma.
    is_copy = not (is_box or pixels.is_yuv) and all(cut.crop[2:] == cut.picture[2:] for _, cut in distinct)
    filter_, mapping = COPY if is_copy else reading.interpolation, BOX if is_box else CROP
    enlarges = not device and all(cut.picture.height > cut.crop.height for _, cut in distinct)
    sampling = Sampling(
        pixels, channels, filter_, False, has_short_rows, frames, 1, form.orientation, mapping, enlarges
    )
    return sampling, cut_records(pictures, channels)
