"""`from_frame` and `to_frame`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

from restride._api import convert, permute
from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.conversion import check_says_dtype
from restride._format.formats import Format, as_format, read_sizes, storage_of
from restride._format.pixels import BILINEAR, COPY, GRAY, LUMA, NEAREST, Pixels
from restride._frames import colour
from restride._frames.batch import PICTURES, Batch, Member, Reading
from restride._frames.frame import Form, Frame
from restride._frames.geometry import LETTERBOX, STRETCH, Box, placed, read_crop, read_size
from restride._frames.routes import FromFrames, ToFrames
from restride._plan.cache import cached_plan, stream_or_queue
from restride._plan.plan import view_of_out
from restride._plan.planning import choose_devices, near_device
from restride._runtime.arrays import Device, View, library_of
from restride._runtime.devices import read_device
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
        crop: The part of the frame to take: (x, y, width, height).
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
    frames, names = _read_frames(frame_or_list), _read_channels(channels)
    _check_choice("fit", fit, (STRETCH, LETTERBOX))
    _check_choice("interpolation", interpolation, (BILINEAR, NEAREST))
    crops = [read_crop(crop, frame) for frame in frames]
    if size is None and len({box[2:] for box in crops}) > 1:
        raise ArgumentError("the frames differ in size; give size=(width, height) for all of them")
    result_size = crops[0][2:] if size is None else read_size(size)
    borders = _read_border(border, len(names))
    stream = stream_or_queue(stream, device)

    def batch_of(frames: Sequence[Frame]) -> Batch:
        readings = (
            _sampling(frame._form, names, box, result_size, fit, interpolation, borders)
            for frame, box in zip(frames, crops, strict=True)
        )
        members = [Member.of(*pair, stream, is_written=False) for pair in zip(frames, readings, strict=True)]
        return Batch(members, names, result_size)

    target = None if out is None else view_of_out(out, stream)
    wanted = None if device is None else read_device(device)
    near = near_device(stream, wanted, target)
    source = batch_of(frames).view(near)
    source_device, target_device = choose_devices(source, target, wanted, near)
    options = {"dtype": dtype, "mean": mean, "std": std}
    if source_device and not target_device:
        named, out_spec = dtype or as_format(dst).dtype, target and target.library.spec(target)
        fmt = Format(dst, named or (out_spec.dtype if out_spec else FLOAT32))
        plan = cached_plan(
            source, None, PICTURES, fmt, stream, options, library_of(frames[0]._arrays[0]), FromFrames
        )
        sizes = plan._into_out.conversion.sizes
        sizes = {axis: sizes[axis] for axis in fmt.axes}
        if out_spec and not named:
            check_says_dtype(out_spec, storage_of(fmt), FLOAT32, sizes)
        return convert(
            plan._run(source, None, None, stream), fmt, fmt, sizes=sizes, out=out, device="cpu", stream=stream
        )
    if target_device and not source_device:
        frames = [
            frame._with_arrays(lambda array: _copied_to(target_device, array, stream)) for frame in frames
        ]
        source = batch_of(frames).view(target_device)
    plan = cached_plan(
        source, target, PICTURES, dst, stream, options, library_of(frames[0]._arrays[0]), FromFrames
    )
    return plan._run(source, target, out, stream)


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
        channels: What the tensor's channels are. With "y", only the frame's luma plane is written.
        sizes: Extents that neither the array nor the frame shows.
        mean: Added to each value, after it has been multiplied by `std`.
        std: As given to `from_frame`; one number, or one for each channel.
        stream: The CUDA stream or OpenCL queue for the work.
    """
    frames, names, fmt = _read_frames(frame), _read_channels(channels), as_format(src)
    if len({(each.width, each.height) for each in frames}) > 1:
        raise ArgumentError("the frames differ in size, but a tensor has one height and one width")
    shown = {"N": len(frames), "C": len(names), "H": frames[0].height, "W": frames[0].width}
    given = read_sizes(sizes)
    for axis in shown.keys() & given.keys():
        if shown[axis] != given[axis]:
            raise ArgumentError(
                f"sizes says that {axis} is {given[axis]}, but the frame and channels make it {shown[axis]}"
            )
    members = [Member.of(each, _drawing(each._form, names), stream, is_written=True) for each in frames]
    batch, source = Batch(members, names, (shown["W"], shown["H"])), library_of(x).view(x, stream)

    near = near_device(stream, None, source)
    target = batch.view(near)
    source_device, target_device = choose_devices(source, target, None, near)
    all_sizes = dict.fromkeys(fmt.axes, 1) | given | shown
    if bool(source_device) != bool(target_device):
        own_sizes = {axis: all_sizes[axis] for axis in fmt.axes}
        fmt = Format(fmt, fmt.dtype or source.library.spec(source).dtype)
        stream = _stream_on(target_device, stream, target) if target_device else stream
        x = convert(
            x, fmt, fmt, dtype=fmt.dtype, sizes=own_sizes, device=str(target_device or "cpu"), stream=stream
        )
        stream = stream if target_device else None
        source = library_of(x).view(x, stream)
    options = {"sizes": all_sizes, "mean": mean, "std": std, "denormalises": True}
    cached_plan(source, target, fmt, PICTURES, stream, options, library_of(x), ToFrames)._run(
        source, target, batch, stream
    )
    return frame


def _stream_on(device: Device, stream: Any, view: View) -> Any:
    """An OpenCL device's name does not say which of its contexts is meant, but a queue does."""
    if stream is None and isinstance(device, OpenCl):
        return view.library.stream(view, device) or device.default_queue
    return stream


def _copied_to(device: Device, array: Any, stream: Any) -> Any:
    view = library_of(array).view(array, None)
    rank = len(view.library.spec(view).shape)
    return permute(array, range(rank), device=str(device), stream=_stream_on(device, stream, view))


@lru_cache(maxsize=256)
def _sampling(
    frame: Form,
    channels: str,
    crop: Box,
    size: tuple[int, int],
    fit: str,
    interpolation: str,
    borders: tuple[float, ...],
) -> Reading:
    picture = placed(crop, size, fit)
    pixels = _components(frame, channels).only("YUVRGB" + "A" * ("A" in channels))
    pairs = ((crop.width, picture.width), (crop.height, picture.height))
    if all(whole == part for whole, part in pairs):
        interpolation = COPY
    elif all(whole % (2 * part) == part for whole, part in pairs):
        # Shrunk by an odd factor, each pixel's centre is that of one pixel of the frame.
        interpolation = NEAREST
    values: dict[str, float] = {
        **_plane_numbers(frame),
        **colour.decoding(pixels, channels, frame.matrix, frame.range),
        **{f"border{index}": value for index, value in enumerate(borders)},
        "left": picture.x,
        "top": picture.y,
    }
    for extent, start, (whole, part) in zip(("width", "height"), crop[:2], pairs, strict=True):
        values |= {
            extent: part,
            f"crop_{extent}": whole,
            f"start_{extent}": start,
            f"fraction_{extent}": 0.5 / part,
        }
    return Reading(pixels, interpolation, values)


@lru_cache(maxsize=64)
def _drawing(frame: Form, channels: str) -> Reading:
    pixels = _components(frame, channels)
    values = {
        "width": frame.width,
        "height": frame.height,
        **colour.encoding(pixels, channels, frame.matrix, frame.range),
    }
    return Reading(pixels, COPY, values | _plane_numbers(frame))


def _components(frame: Form, channels: str) -> Pixels:
    if channels != LUMA:
        return frame.pixels
    if LUMA not in frame.pixels.names:
        raise ArgumentError(f'a {frame.pixel_format} frame has no luma plane; use channels="gray"')
    return frame.pixels.only(LUMA)


def _plane_numbers(frame: Form) -> dict[str, float]:
    values: dict[str, float] = {}
    for index, (stride, row_bytes) in enumerate(frame.planes):
        values |= {f"stride{index}": stride, f"row_bytes{index}": row_bytes}
    return values


def _read_frames(given: Any) -> list[Frame]:
    frames = list(given) if isinstance(given, (list, tuple)) else [given]
    for frame in frames:
        if not isinstance(frame, Frame):
            raise ArgumentTypeError(
                f"expected a Frame, not {type(frame).__name__}; wrap a buffer in Frame(data, ...), "
                "or a PyAV frame in Frame.from_av"
            )
    if not frames:
        raise ArgumentError("the list of frames is empty")
    return frames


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
