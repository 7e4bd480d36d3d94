"""The values that tell a kernel how to sample a frame, or to draw one. A new crop changes only these."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.errors import ArgumentError
from restride._codegen.lower.frames.planes import PATCHES_PER_ROW, ROWS_PER_FRAME
from restride._codegen.lower.frames.reader import WINDOW_BYTES
from restride._codegen.lower.frames.sampler import ACROSS, DOWN
from restride._format.pixels import LUMA, UPRIGHT, Pixels
from restride._format.sampling import COPY, NEAREST
from restride._frames import colour
from restride._frames.form import FORMS_KEPT, Form
from restride._frames.geometry import Box

Numbers = dict[str, float]


class Colouring(NamedTuple):
    """What follows from a frame's form and the tensor's channels alone."""

    pixels: Pixels
    has_short_rows: bool
    numbers: Numbers


@lru_cache(maxsize=FORMS_KEPT)
def coding_of(form: Form, channels: str, *, draws: bool) -> Colouring:
    pixels = form.pixels
    if channels == LUMA:
        if LUMA not in pixels.names:
            raise ArgumentError(f'a picture in {form.pixel_format} has no luma plane; use channels="gray"')
        pixels = pixels.only(LUMA)
    elif not (draws or "A" in channels or pixels.is_on_white):
        pixels = pixels.only("YUVRGB")
    if form.is_interlaced and any(component.y_shift for component in pixels.components):
        if draws and (form.height % 4 or form.orientation != UPRIGHT):
            raise ArgumentError(
                "an interlaced 4:2:0 frame can be written only if it is upright and its height is a multiple of 4; "
                "write into a Frame with interlaced=False"
            )
        pixels = pixels._replace(has_fields=True)
    numbers = (colour.encoding if draws else colour.decoding)(pixels, channels, form.matrix, form.range)
    numbers["frame_width"], numbers["frame_height"] = form.size
    if draws:
        numbers |= {"width": form.width, "height": form.height}
    for index, plane in enumerate(form.planes):
        numbers |= {
            f"offset{index}": plane.offset,
            f"stride{index}": plane.stride,
            f"rows{index}": plane.rows,
            f"row_bytes{index}": plane.row_bytes,
        }
    return Colouring(
        pixels, any(form.planes[plane].row_bytes < WINDOW_BYTES for plane in pixels.planes), numbers
    )


def filter_for(crop: Box, picture: Box, interpolation: str) -> str:
    if crop[2:] == picture[2:]:
        return COPY
    # Shrunk by an odd factor, each pixel's centre is that of one pixel of the frame.
    is_odd_factor = (
        crop.width % (2 * picture.width) == picture.width
        and crop.height % (2 * picture.height) == picture.height
    )
    return NEAREST if is_odd_factor else interpolation


def starts_odd(form: Form, shift: int) -> bool:
    """Whether copied patches start at odd stored columns. A pixel of the result shows the one `shift` to its right."""
    orientation = form.orientation
    return not orientation.transposes and (shift + orientation.reverses_x * form.width) % 2 == 1


def cropping(crop: Box) -> Numbers:
    return {
        "start_width": crop.x,
        "start_height": crop.y,
        "crop_width": crop.width,
        "crop_height": crop.height,
    }


def picturing(picture: Box) -> Numbers:
    x, y, width, height = picture
    return {
        "left": x,
        "top": y,
        "width": width,
        "height": height,
        "fraction_width": 0.5 / width,
        "fraction_height": 0.5 / height,
        **ACROSS.arguments(2 * width),
        **DOWN.arguments(2 * height),
    }


def placing(picture: Box, size: tuple[int, int], lead: int, patch_width: int) -> Numbers:
    """Of the picture in the result, whose rows start with `lead` pixels of padding."""
    return {
        **picturing(picture),
        "left": picture.x + lead,
        "columns": size[0] - picture.x,
        **PATCHES_PER_ROW.arguments(ceil_div(size[0] + lead, patch_width)),
        **ROWS_PER_FRAME.arguments(size[1]),
    }


@lru_cache(maxsize=64)
def drawing(width: int, height: int, patch_width: int) -> Numbers:
    """Of the upright picture."""
    patches, rows = ceil_div(width, patch_width), ceil_div(height, 2)
    return {**PATCHES_PER_ROW.arguments(patches), **ROWS_PER_FRAME.arguments(rows)}
