"""`from_frame` and `to_frame`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from restride._api import convert, permute
from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError
from restride._describe.conversion import check_says_dtype
from restride._describe.nest import DST, SRC
from restride._describe.rule import FILL
from restride._format.formats import Format, as_format, read_sizes, storage_of
from restride._format.pixels import GRAY, LUMA
from restride._format.sampling import BILINEAR, COPY, NEAREST
from restride._frames.frame import Frame, tag_written, with_copies
from restride._frames.geometry import LETTERBOX, STRETCH, Box, placed, read_crop, read_size
from restride._frames.lists import Frames
from restride._frames.numbers import coding_of, cropping, drawing, filter_for, placing, starts_odd
from restride._frames.tasks import FIRST_FRAME, PICTURES, Series, frames_task, patch_width
from restride._interop.graph_breaks import ends_graph
from restride._plan import Options, find_program, read_call, run, stream_or_queue, view_of_out
from restride._runtime.arrays import Device, View, library_of
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._runtime.opencl.device import OpenCl

Channels = Literal["rgb", "bgr", "rgba", "bgra", "gray", "y"]
CHANNEL_NAMES = {
    "rgb": "RGB",
    "bgr": "BGR",
    "rgba": "RGBA",
    "bgra": "BGRA",
    "gray": GRAY,
    "grey": GRAY,
    "y": LUMA,
}
_OPAQUE = FLOAT32.encode(255)


@ends_graph
@in_default_float_mode
def from_frame(
    frame_or_list: Frame | Sequence[Frame],
    dst: str | Format,
    *,
    channels: Channels = "rgb",
    crop: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    fit: Literal["stretch", "letterbox"] = "stretch",
    border: float | Sequence[float] = 0,
    interpolation: Literal["bilinear", "nearest"] = "bilinear",
    mean: Any = None,
    std: Any = None,
    dtype: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Turn a frame into a model's input in one pass: colour, crop, resize, normalise, cast and lay out.

    Args:
        frame_or_list: A `Frame`, or a list of them, which becomes the axis N.
        dst: Any format with the axes C, H and W.
        channels: "rgb", "bgr", "rgba", "bgra", "gray", or "y" for the luma plane as it is. Values go from 0 to 255.
        crop: The part of the upright picture to take: (x, y, width, height).
        size: The result's (width, height). By default the crop's.
        fit: "stretch", or "letterbox" to keep the picture's shape and centre it.
        border: What surrounds a letterboxed picture, from 0 to 255; one number, or one for each channel.
        interpolation: "bilinear" or "nearest", as OpenCV's INTER_LINEAR and INTER_NEAREST_EXACT.
        mean: Subtracted from each value; one number, or one for each channel, in the result's order.
        std: Divides what is left, likewise.
        dtype: The result's dtype. By default that of `dst` or `out`, or else float32.
        out: Where to write the result. It is returned.
        device: Where the result is to live. Only the frame's own bytes cross to a GPU.
        stream: The CUDA stream or OpenCL queue for the work.
    """
    stream = stream_or_queue(stream, device)
    frames, names = Frames(frame_or_list, stream, are_written=False), _read_channels(channels)
    _check_choice("fit", fit, (STRETCH, LETTERBOX))
    _check_choice("interpolation", interpolation, (BILINEAR, NEAREST))
    crops = [read_crop(crop, form) for form, _ in frames.series]
    if size is None and len({box[2:] for box in crops}) > 1:
        raise ArgumentError("the frames differ in size; give size=(width, height) for all of them")
    result_size = crops[0][2:] if size is None else read_size(size)
    reading = _Reading(names, crops, result_size, fit, interpolation, _read_border(border, len(names)))

    target = None if out is None else view_of_out(out, stream)
    source_device, target_device = frames.devices(target, device, stream)
    if source_device and not target_device:
        named, out_spec = dtype or as_format(dst).dtype, target and target.library.spec(target)
        fmt = Format(dst, named or (out_spec.dtype if out_spec else FLOAT32))
        shown = {"N": len(frames.frames), "C": len(names), "H": result_size[1], "W": result_size[0]}
        sizes = {axis: shown.get(axis, 1) for axis in fmt.axes}
        if out_spec and not named:
            check_says_dtype(out_spec, storage_of(fmt), FLOAT32, sizes)
        result = _sample(frames, reading, fmt, Options(dtype, mean=mean, std=std), None, stream)
        return convert(result, fmt, fmt, sizes=sizes, out=out, device="cpu", stream=stream)
    if target_device and not source_device:
        copies = [with_copies(frame, partial(_copied_to, target_device, stream)) for frame in frames.frames]
        frames = Frames(copies, stream, are_written=False)
        reading = reading._replace(crops=[read_crop(crop, form) for form, _ in frames.series])
    result = _sample(frames, reading, dst, Options(dtype, mean=mean, std=std), target, stream)
    return result if out is None else out


class _Reading(NamedTuple):
    channels: str
    crops: Sequence[Box]
    """One for each series of frames."""
    size: tuple[int, int]
    fit: str
    interpolation: str
    borders: tuple[float, ...]


def _sample(
    frames: Frames, reading: _Reading, dst: str | Format, options: Options, out: View | None, stream: Any
) -> Any:
    channels, crops, size, fit, interpolation, borders = reading
    tensor, operands, _ = read_call(PICTURES, dst, options, stream, has_out=out is not None)
    lead, series, parts = tensor.dst.sides("W")[0], [], []
    for (form, length), crop in zip(frames.series, crops, strict=True):
        coding, picture = coding_of(form, channels, draws=False), placed(crop, size, fit)
        filter_ = filter_for(crop, picture, interpolation)
        is_odd = filter_ == COPY and starts_odd(form, crop.x - picture.x - lead)
        series.append(
            Series(
                coding.pixels,
                form.orientation,
                len(form.spans),
                length,
                filter_,
                is_odd,
                coding.has_short_rows,
            )
        )
        parts.append((coding.numbers | cropping(crop), picture, filter_))
    task = frames_task(tensor, channels, tuple(series), draws=False)
    views = {FIRST_FRAME: frames.first, **({DST: out} if out else {}), **operands.views}
    sizes = len(frames.frames), size[1], size[0]
    program = find_program(task, list(views.values()), sizes, frames.library, None, stream)
    if out:
        frames.check_apart_from(out, *program.footprints)
    gpu, shared = program.setting.gpu, operands.values_for(program.setting.job.about)
    values = [
        {**shared, **numbers, **placing(picture, size, lead, patch_width(gpu, filter_), borders)}
        for numbers, picture, filter_ in parts
    ]
    return run(program, {**views, **frames.named(task)}, values, stream).get(DST)


@ends_graph
@in_default_float_mode
def to_frame(
    x: Any,
    src: str | Format,
    frame: Frame | Sequence[Frame],
    *,
    channels: Channels = "rgb",
    sizes: Mapping[str, int] | None = None,
    mean: Any = None,
    std: Any = None,
    stream: Any = None,
) -> Any:
    """Write a tensor into a frame of its height and width, rounded and clamped, and return the frame.

    Args:
        x: An array of any library, with values from 0 to 255 once `mean` and `std` are undone.
        src: Its format, with the axes C, H and W.
        frame: A `Frame`, or a list with one for each index of N. Gaps between its rows stay untouched.
            A PyAV frame that shares its memory, as with its decoder, first gets a copy of its own.
        channels: What the tensor's channels are. With "y", only the frame's luma plane is written.
        sizes: Extents that neither the array nor the frame shows.
        mean: Added to each value, after it has been multiplied by `std`.
        std: As given to `from_frame`; one number, or one for each channel.
        stream: The CUDA stream or OpenCL queue for the work.
    """
    frames, names, fmt = Frames(frame, stream, are_written=True), _read_channels(channels), as_format(src)
    (width, height), *others = {form.size for form, _ in frames.series}
    if others:
        raise ArgumentError("the frames differ in size, but a tensor has one height and one width")
    shown = {"N": len(frames.frames), "C": len(names), "H": height, "W": width}
    given = read_sizes(sizes)
    for axis in shown.keys() & given.keys():
        if shown[axis] != given[axis]:
            raise ArgumentError(
                f"sizes says that {axis} is {given[axis]}, but the frame and channels make it {shown[axis]}"
            )
    codings = [coding_of(form, names, draws=True) for form, _ in frames.series]
    source = library_of(x).view(x, stream)
    target_device, source_device = frames.devices(source, None, stream)
    all_sizes = dict.fromkeys(fmt.axes, 1) | given | shown
    if bool(source_device) != bool(target_device):
        own_sizes = {axis: all_sizes[axis] for axis in fmt.axes}
        fmt = Format(fmt, fmt.dtype or source.library.spec(source).dtype)
        stream = _stream_on(target_device, stream, frames.first) if target_device else stream
        x = convert(
            x, fmt, fmt, dtype=fmt.dtype, sizes=own_sizes, device=str(target_device or "cpu"), stream=stream
        )
        stream = stream if target_device else None
        source = library_of(x).view(x, stream)
    options = Options(sizes=all_sizes, mean=mean, std=std)
    tensor, operands, extents = read_call(fmt, PICTURES, options, stream, has_out=True, denormalises=True)
    is_aligned = target_device is not None and frames.have_aligned_rows()
    pairs = zip(frames.series, codings, strict=True)
    series = tuple(
        Series(coding.pixels, form.orientation, len(form.spans), length, has_aligned_rows=is_aligned)
        for (form, length), coding in pairs
    )
    task = frames_task(tensor, names, series, draws=True)
    views = {SRC: source, FIRST_FRAME: frames.first, **operands.views}
    program = find_program(
        task, list(views.values()), (*extents, shown["N"], height, width), library_of(x), None, stream
    )
    frames.check_apart_from(source, *program.footprints)
    shared = {
        **operands.values_for(program.setting.job.about),
        **drawing(width, height, patch_width(target_device, None)),
        FILL: _OPAQUE,
    }
    run(program, {**views, **frames.named(task)}, [shared | coding.numbers for coding in codings], stream)
    if names != LUMA:
        tag_written(frames.frames)
    return frame


def _stream_on(device: Device, stream: Any, view: View) -> Any:
    """An OpenCL device's name does not say which of its contexts is meant, but a queue does."""
    if stream is None and isinstance(device, OpenCl):
        return view.library.stream(view, device) or device.default_queue
    return stream


def _copied_to(device: Device, stream: Any, array: Any) -> Any:
    view = library_of(array).view(array, None)
    rank = len(view.library.spec(view).shape)
    return permute(array, range(rank), device=str(device), stream=_stream_on(device, stream, view))


def _read_channels(given: object) -> str:
    if (names := CHANNEL_NAMES.get(str(given).strip().lower())) is None:
        raise ArgumentError(f'channels is {given!r}; choose "rgb", "bgr", "rgba", "bgra", "gray" or "y"')
    return names


def _check_choice(name: str, given: object, choices: tuple[str, str]) -> None:
    if given not in choices:
        raise ArgumentError(f'{name} is {given!r}; choose "{choices[0]}" or "{choices[1]}"')


def _read_border(given: Any, count: int) -> tuple[float, ...]:
    if type(given) is int and 0 <= given <= 255:
        return (given,) * count
    values = (
        list(given) if hasattr(given, "__len__") and getattr(given, "shape", None) != () else [given] * count
    )
    if len(values) != count or not all(
        isinstance(value, numbers.Real) and 0 <= float(value) <= 255 for value in values
    ):
        raise ArgumentError(
            f"border is {given!r}, but must be one number from 0 to 255, or one for each channel"
        )
    return tuple(map(float, values))
