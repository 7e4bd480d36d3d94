"""What `export_frame` is told of the frame, and of what to take from it."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._format.pixel_formats import PIXEL_FORMATS, pixel_format_name
from restride._format.pixels import LUMA, Orientation
from restride._format.sampling import BILINEAR, NEAREST
from restride._frames import CHANNEL_NAMES, Form
from restride._frames.colour import read_colour
from restride._frames.form import Plane, read_side
from restride._frames.geometry import FITS, LETTERBOX

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Taking(NamedTuple):
    """What is taken from a frame, in the words of `from_frame`."""

    channels: str
    size: tuple[int, int] | None
    fit: str
    border: Sequence[float]
    interpolation: str


def read_form(pixel_format: object, matrix: object, range_: object, orientation: Orientation) -> Form:
    """That of a frame of one pixel."""
    name = pixel_format_name(pixel_format)
    pixels = PIXEL_FORMATS[name]
    planes = tuple(Plane(plane, 0, 0, 1, pixels.row_bytes(plane, 1)) for plane in pixels.planes)
    return Form(
        name, pixels, 1, 1, *read_colour(name, pixels, matrix, range_), planes, orientation=orientation
    )


def read_taking(form: Form, channels: object, size: Any, fit: str, border: Any, interpolation: str) -> Taking:
    order = str(channels).strip().lower().replace("grey", "gray")
    if order not in CHANNEL_NAMES:
        raise ArgumentError(f'channels is {channels!r}; choose "rgb", "bgr", "rgba", "bgra", "gray" or "y"')
    if form.pixels.is_yuv and CHANNEL_NAMES[order] != LUMA and not (form.matrix and form.range):
        raise ArgumentError(
            f"{form.pixel_format} needs a matrix, such as bt601 or bt709, and a range, limited or full; "
            "a wrong guess costs up to 39 levels"
        )
    if not isinstance(fit, str) or fit not in FITS:
        raise ArgumentError(f'fit is {fit!r}; choose "stretch", "letterbox" or "cover"')
    if not isinstance(interpolation, str) or interpolation not in (BILINEAR, NEAREST):
        raise ArgumentError(
            f'interpolation {interpolation!r} cannot be exported; choose "bilinear" or "nearest"'
        )
    if border is not None and fit != LETTERBOX:
        raise ArgumentError("an exported crop lies within its frame, so only a letterbox has a border")
    borders = _read_border(border, len(CHANNEL_NAMES[order]), form)
    return Taking(order, _read_size(size), fit, borders, interpolation)


def _read_size(given: Any) -> tuple[int, int] | None:
    if given is None:
        return None
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != 2:
        raise ArgumentTypeError(f"size must be (width, height), not {given!r}")
    return read_side("the width in size", given[0]), read_side("the height in size", given[1])


def _read_border(given: Any, count: int, form: Form) -> tuple[float, ...]:
    is_list = isinstance(given, (list, tuple)) or getattr(given, "shape", ()) != ()
    values = list(given) if is_list else [0 if given is None else given] * count
    lowest, highest = (-_LARGEST_FLOAT, _LARGEST_FLOAT) if form.pixels.is_float else (0, form.pixels.highest)
    if len(values) != count or not all(
        isinstance(value, numbers.Real) and lowest <= float(value) <= highest for value in values
    ):
        limits = "finite number" if form.pixels.is_float else f"number from 0 to {highest}"
        raise ArgumentError(f"border is {given!r}, but must be one {limits}, or one for each channel")
    return tuple(map(float, values))
