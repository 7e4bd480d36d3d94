"""`from_frame` and `to_frame`: their arguments."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

from restride._base.errors import ArgumentError
from restride._format.formats import Format, as_format, read_sizes
from restride._format.pixels import GRAY, LUMA
from restride._format.sampling import AREA, BICUBIC, BILINEAR, HAMMING, LANCZOS, NEAREST
from restride._frames.albums import Album, whole_pictures
from restride._frames.form import read_switch, turning
from restride._frames.frame import Frame
from restride._frames.geometry import FITS, LETTERBOX, STRETCH, Size, paired, places_of, read_cuts, read_sides
from restride._frames.lists import Frames
from restride._frames.matrices import read_inverses
from restride._frames.reading import read
from restride._frames.request import Reading, Warps
from restride._frames.writing import Writing, write
from restride._interop.graph_breaks import ends_graph
from restride._plan import Options, stream_or_queue
from restride._runtime.cpu.float_mode import in_default_float_mode

Channels = Literal["rgb", "bgr", "rgba", "bgra", "gray", "y"]
Interpolation = Literal["bilinear", "nearest", "bicubic", "lanczos", "area", "hamming"]
CHANNEL_NAMES = {
    "rgb": "RGB",
    "bgr": "BGR",
    "rgba": "RGBA",
    "bgra": "BGRA",
    "gray": GRAY,
    "grey": GRAY,
    "y": LUMA,
}
_FILTERS = BILINEAR, NEAREST, BICUBIC, LANCZOS, AREA, HAMMING


@ends_graph
@in_default_float_mode
def from_frame(
    frame_or_list: Any,
    dst: str | Format,
    *,
    channels: Channels = "rgb",
    rotate: int = 0,
    mirror: bool = False,
    crop: Any = None,
    transform: Any = None,
    size: Sequence[int | None] | None = None,
    fit: Literal["stretch", "letterbox", "cover"] = "stretch",
    border: float | Sequence[float] | None = None,
    interpolation: Interpolation = "bilinear",
    antialias: bool = False,
    mean: Any = None,
    std: Any = None,
    dtype: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Turn pictures into a model's input in one pass: colour, turn, crop, resize, normalise, cast and lay out.

    Args:
        frame_or_list: A `Frame`, an HWC or HW array, or a Pillow image. A list of these, or an NHWC array, becomes N.
        dst: Any format with the axes C, H and W.
        channels: "rgb", "bgr", "rgba", "bgra", "gray", or "y" for the luma plane as it is.
        rotate: A clockwise turn by 0, 90, 180 or 270 degrees, before the crop.
        mirror: Whether left and right are then exchanged.
        crop: The part to take: (x, y, width, height), in whole pixels or not. A list or an array of such boxes
            becomes N. They are all of one frame, or one of each.
        transform: In place of a crop, a 2 x 3 or 3 x 3 matrix from the frame to the result, as OpenCV's warpAffine
            and warpPerspective take it; or a list of them, as for `crop`.
        size: The result's (width, height). By default the crop's. A side that is None keeps the picture's shape.
        fit: "stretch"; "letterbox" to keep the shape and centre the picture; "cover" to keep it and cut the centre.
        border: What lies around the picture; one number, or one for each channel. By default 0, and a box may
            not cross the frame's edge.
        interpolation: "bilinear", "nearest", "bicubic" or "lanczos", as in OpenCV; "area" or "hamming", as in Pillow.
        antialias: Whether to resize as Pillow's `Image.resize` does. For 8-bit pictures the bytes are the same.
        mean: Subtracted from each value; one number, or one for each channel, in the result's order.
        std: Divides what is left, likewise.
        dtype: The result's dtype. By default that of `dst` or `out`, or else float32.
        out: Where to write the result. It is returned.
        device: Where the result is to live. Only the frame's own bytes cross to a GPU.
        stream: The CUDA stream or OpenCL queue for the work.
    """
    stream, names = stream_or_queue(stream, device), _read_channels(channels)
    _check_choice("fit", fit, FITS)
    filtering, sides = _read_filter(interpolation, antialias), read_sides(size)
    are_whole = crop is None and transform is None and None not in sides
    frames = (whole_pictures if are_whole else Frames)(
        frame_or_list, stream, wants_alpha="A" in names, seen_as=turning(rotate, mirror)
    )
    borders, sizes = _read_border(border, len(names), frames), [form.size for form in frames.forms]
    if isinstance(frames, Album):
        result_size = cast("Size", sides)
        places = places_of(*frames.measures.size, result_size, fit)
        reading = Reading(names, result_size, (), *filtering, borders, places=places)
    elif transform is None:
        reading = Reading(
            names, *read_cuts(sizes, crop, sides, fit, may_cross=border is not None), *filtering, borders
        )
    else:
        _check_can_warp(crop, fit, *filtering)
        inverses, has_perspective = read_inverses(transform)
        chosen = [index for _, index in paired("transform", sizes, range(len(inverses)))]
        result_size, _ = read_cuts(sizes, None, sides, STRETCH, may_cross=False)
        reading = Reading(
            names, result_size, (), *filtering, borders, Warps(inverses[chosen], has_perspective)
        )
    return read(
        frames,
        reading,
        dst,
        Options(dtype, mean=mean, std=std, checks_units=frames.run_to_255),
        out,
        device,
        stream,
    )


@ends_graph
@in_default_float_mode
def to_frame(
    x: Any,
    src: str | Format,
    frame: Frame | Sequence[Frame],
    *,
    channels: Channels = "rgb",
    sizes: Mapping[str, int] | None = None,
    fit: Literal["stretch", "letterbox"] = "stretch",
    interpolation: Interpolation = "bilinear",
    antialias: bool = False,
    mean: Any = None,
    std: Any = None,
    stream: Any = None,
) -> Any:
    """Write a tensor into a frame, resized to it, rounded and clamped, and return the frame.

    Args:
        x: An array of any library, with values from 0 to 255 once `mean` and `std` are undone.
        src: Its format, with the axes C, H and W.
        frame: A `Frame`, or a list with one for each index of N. Gaps between its rows stay untouched.
            A PyAV frame that shares its memory, as with its decoder, first gets a copy of its own.
        channels: What the tensor's channels are. With "y", only the frame's luma plane is written.
        sizes: Extents that the array does not show. By default H and W are then the frame's.
        fit: As given to `from_frame`. With "letterbox", the tensor's border is left out.
        interpolation: As for `from_frame`.
        antialias: Likewise.
        mean: Added to each value, after it has been multiplied by `std`.
        std: As given to `from_frame`; one number, or one for each channel.
        stream: The CUDA stream or OpenCL queue for the work.
    """
    _check_choice("fit", fit, (STRETCH, LETTERBOX))
    writing = Writing(_read_channels(channels), fit, *_read_filter(interpolation, antialias), mean, std)
    write(x, as_format(src), read_sizes(sizes), Frames(frame, stream, are_written=True), writing, stream)
    return frame


def _read_channels(given: object) -> str:
    if (names := CHANNEL_NAMES.get(str(given).strip().lower())) is None:
        raise ArgumentError(f'channels is {given!r}; choose "rgb", "bgr", "rgba", "bgra", "gray" or "y"')
    return names


def _check_choice(name: str, given: object, choices: Sequence[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        *others, last = (f'"{choice}"' for choice in choices)
        raise ArgumentError(f"{name} is {given!r}; choose {', '.join(others)} or {last}")


def _read_filter(interpolation: str, antialias: object) -> tuple[str, bool]:
    _check_choice("interpolation", interpolation, _FILTERS)
    return interpolation, read_switch("antialias", antialias) or interpolation in (AREA, HAMMING)


def _check_can_warp(crop: object, fit: str, interpolation: str, antialias: bool) -> None:
    _check_choice("with a transform, interpolation", interpolation, (BILINEAR, NEAREST, BICUBIC))
    for name, is_given in (("crop", crop is not None), ("fit", fit != STRETCH), ("antialias", antialias)):
        if is_given:
            raise ArgumentError(f"transform says where each pixel comes from; leave out {name}")


def _read_border(given: Any, count: int, frames: Frames) -> Sequence[float]:
    if given is None or (type(given) is int and 0 <= given <= 255):
        return (given or 0,) * count
    values = (
        list(given) if hasattr(given, "__len__") and getattr(given, "shape", None) != () else [given] * count
    )
    highest = min(form.pixels.highest for form, _ in frames.series)
    if len(values) != count or not all(
        isinstance(value, numbers.Real)
        and (_fits_float32(float(value)) if highest == math.inf else 0 <= float(value) <= highest)
        for value in values
    ):
        limits = "" if highest == math.inf else f" from 0 to {highest}"
        raise ArgumentError(f"border is {given!r}, but must be one number{limits}, or one for each channel")
    return tuple(map(float, values))


def _fits_float32(value: float) -> bool:
    return not math.isfinite(value) or abs(value) < 2**127
