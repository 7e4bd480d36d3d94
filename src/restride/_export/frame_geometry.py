"""Where an exported frame's crop goes in the result.

These are the numbers of `_frames.geometry` and `_frames.numbers`, worked out without a branch or a float, so that
symbols can record them for every call.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.symbols import Trace, larger, positive, smaller
from restride._codegen.lower.frames.planes import PATCHES_PER_ROW, ROWS_PER_FRAME
from restride._codegen.lower.frames.sampler import ACROSS, DOWN
from restride._export.subject import Quotient
from restride._format.pixels import Pixels
from restride._frames import Form
from restride._frames.form import MAX_SIDE
from restride._frames.geometry import COVER, LETTERBOX, Box
from restride._frames.numbers import cropping

_MAX_STRIDE = (1 << 31) - 1


def least_stride(pixels: Pixels, plane: int, width: int) -> int:
    """A row's bytes, up to the end of its last sample."""
    ends = (each.offset + (width - 1) // (1 << each.x_shift) * each.step for each in pixels.in_plane(plane))
    return functools.reduce(larger, ends) + pixels.sample_bytes


def plane_bytes(pixels: Pixels, plane: int, width: int, height: int, stride: int) -> int:
    return (height - 1) // (1 << pixels.in_plane(plane)[0].y_shift) * stride + least_stride(
        pixels, plane, width
    )


class OpenGeometry(NamedTuple):
    trace: Trace
    form: Form
    fit: str
    size: tuple[int, int]
    """The result's width and height."""
    strides: Mapping[int, int]
    """Of each plane that is read."""
    src_w: int
    src_h: int
    crop_x: int
    crop_y: int
    crop_w: int
    crop_h: int

    @property
    def upright(self) -> tuple[int, int]:
        return (self.src_h, self.src_w) if self.form.orientation.transposes else (self.src_w, self.src_h)

    def plane_bytes(self, plane: int) -> int:
        return plane_bytes(self.form.pixels, plane, self.src_w, self.src_h, self.strides[plane])

    def picture(self) -> Box:
        (width, height), across, down = self.size, self.crop_w, self.crop_h
        if self.fit == LETTERBOX:
            inner = [
                smaller(side, larger(_rounded(own * other_side, other), 1))
                for side, own, other_side, other in (
                    (width, across, height, down),
                    (height, down, width, across),
                )
            ]
            return Box((width - inner[0]) // 2, (height - inner[1]) // 2, *inner)
        if self.fit == COVER:
            outer = larger(width, height * across // down), larger(height, width * down // across)
            return Box(-((outer[0] - width) // 2), -((outer[1] - height) // 2), *outer)
        return Box(0, 0, width, height)

    def require_valid(self) -> None:
        """In an order in which each guard's arithmetic is safe once those before it hold."""
        require = self.trace.require_at_least
        for side in (self.src_w, self.src_h, self.crop_w, self.crop_h, *self.size):
            require(side, 1)
            require(MAX_SIDE, side)
        require(self.upright[0], self.crop_x + self.crop_w)
        require(self.upright[1], self.crop_y + self.crop_h)
        for plane, stride in self.strides.items():
            require(stride, least_stride(self.form.pixels, plane, self.src_w))
            require(_MAX_STRIDE, stride)
        for side in self.picture()[2:] if self.fit == COVER else ():
            require(MAX_SIDE, side)

    def require_copy(self, lead: int) -> None:
        """Where neighbours share their chroma, patches must also start at even stored columns."""
        picture, orientation = self.picture(), self.form.orientation
        self.trace.require(self.crop_w - picture.width)
        self.trace.require(self.crop_h - picture.height)
        if any(each.x_shift for each in self.form.pixels.components) and not orientation.transposes:
            self.trace.require((self.crop_x - picture.x - lead + orientation.reverses_x * self.src_w) % 2)

    def values(self, lead: int, patch_width: int) -> dict[str, int | Quotient]:
        """For the sampler. The result's rows start with `lead` pixels of padding."""
        x, y, width, height = self.picture()
        width, height = positive(width), positive(height)
        values: dict[str, int | Quotient] = {
            "left": x + lead,
            "top": y,
            "columns": self.size[0] - x,
            "width": width,
            "height": height,
            "fraction_width": Quotient(0.5, width),
            "fraction_height": Quotient(0.5, height),
            "frame_width": self.upright[0],
            "frame_height": self.upright[1],
            **ACROSS.arguments(2 * width),
            **DOWN.arguments(2 * height),
            **PATCHES_PER_ROW.arguments(positive(ceil_div(self.size[0] + lead, patch_width))),
            **ROWS_PER_FRAME.arguments(self.size[1]),
        }
        values |= cropping(Box(self.crop_x, self.crop_y, self.crop_w, self.crop_h))  # type: ignore[arg-type]
        for plane, stride in self.strides.items():
            row_bytes = least_stride(self.form.pixels, plane, self.src_w)
            values |= {f"offset{plane}": 0, f"stride{plane}": stride, f"row_bytes{plane}": row_bytes}
        return values


def _rounded(dividend: int, divisor: int) -> int:
    """The quotient, with ties to even."""
    return (2 * dividend + divisor - 1 + dividend // divisor % 2) // (2 * divisor)
