"""Where the planes of a frame lie in its arrays. Only the arrays' shapes are needed for that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from restride._base.arguments import read_integer
from restride._base.arithmetic import ceil_div
from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.lazy import lazy
from restride._describe.placement import ArraySpec, Span
from restride._format.pixels import UPRIGHT, Orientation, Pixels
from restride._frames.colour import read_colour
from restride._frames.shapes import is_stack, size_from_shapes, unstacked
from restride._runtime.arrays import View

MAX_SIDE = (1 << 15) - 1
"""Keeps the exact coordinates of a resize within 31 bits."""
FORMS_KEPT = 2048
"""In caches. One list may have a form for each picture, and each is asked for several times."""
_HAS_OWN_STRIDES = "data is an array with gaps, which has its own strides; give none, and no offsets"


class Plane(NamedTuple):
    array: int
    """Which of the frame's arrays holds it."""
    offset: int
    stride: int
    rows: int
    row_bytes: int

    @property
    def span(self) -> Span:
        reach = (self.rows - 1) * self.stride
        return Span(self.offset + min(reach, 0), self.offset + max(reach, 0) + self.row_bytes)


@dataclass(frozen=True, eq=False)
class Form:
    """All that frames must share to go through one launch. Such frames get the same object."""

    pixel_format: str
    pixels: Pixels
    width: int
    height: int
    """As stored."""
    matrix: str | None
    range: str | None
    planes: tuple[Plane, ...] = ()
    """Their offsets count from the first plane in each array."""
    home: tuple[Hashable, ...] = ()
    """Tells the device that each array is on."""
    orientation: Orientation = UPRIGHT
    is_interlaced: bool = False

    @lazy
    def size(self) -> tuple[int, int]:
        """The width and the height of the upright picture."""
        return (self.height, self.width) if self.orientation.transposes else (self.width, self.height)

    @lazy
    def has_no_gaps(self) -> bool:
        return self.pixels.has_no_gaps

    @lazy
    def spans(self) -> list[Span]:
        """Of the planes in each array."""
        by_array = (
            [[plane.span for plane in self.planes]]
            if not self.planes[-1].array
            else [[plane.span] for plane in self.planes]
        )
        return [Span(min(span.start for span in each), max(span.stop for span in each)) for each in by_array]


_shared = lru_cache(maxsize=FORMS_KEPT)(Form)


def turning(rotate: object, mirror: object) -> Callable[[Form], Form] | None:
    if type(rotate) is int and not rotate and mirror is False:
        return None
    return partial(_turned, read_orientation(rotate, mirror))


@lru_cache(maxsize=256)
def _turned(turn: Orientation, form: Form) -> Form:
    return replace(form, orientation=form.orientation.then(turn))


@lru_cache(maxsize=256)
def on_white(form: Form) -> Form:
    return replace(form, pixels=form.pixels._replace(is_on_white=True)) if "A" in form.pixels.names else form


def lay_out(
    specs: Sequence[ArraySpec],
    name: str,
    pixels: Pixels,
    size: tuple[Any, Any],
    strides: Any,
    offsets: Any,
    colour: tuple[Any, Any],
    home: tuple[Hashable, ...] = (),
    orientation: Orientation = UPRIGHT,
    is_interlaced: bool = False,
) -> tuple[Form, list[int]]:
    """A frame's form, and where its first plane starts in each array. A size of two Nones is taken from the shapes."""
    if len(specs) not in (1, len(pixels.planes)):
        raise ArgumentError(f"{name} has {len(pixels.planes)} planes, but data is a list of {len(specs)}")
    for spec in specs:
        _check_dtype(name, pixels, spec)
    is_placed = offsets is not None or strides is not None
    if size[0] is None or size[1] is None:
        if size[0] is not None or size[1] is not None:
            raise ArgumentError(f"width is {size[0]} and height is {size[1]}; give both, or neither")
        if is_placed:
            raise ArgumentError(
                "with strides or offsets, the shape of data does not say the frame's size; give width and height"
            )
        size = size_from_shapes(specs, name, pixels)
    picture = name, pixels, read_side("width", size[0]), read_side("height", size[1])
    bare = Form(*picture, *read_colour(name, pixels, *colour))
    if is_stack(specs, pixels) and not (is_placed and specs[0].is_dense):
        planes = _stacked_planes(bare, specs[0], strides, offsets)
    else:
        planes = _planes(bare, specs, strides, offsets)
    starts = [plane.offset for plane in planes[: len(specs)]]
    moved = tuple(plane._replace(offset=plane.offset - starts[plane.array]) for plane in planes)
    return _shared(*picture, bare.matrix, bare.range, moved, home, orientation, is_interlaced), starts


def home_of(view: View) -> Hashable:
    if view.memory is None:
        return view.library.device(view, None)
    # Shared virtual memory does not say which context it is in.
    return "opencl", getattr(view.array, "context", None)


def _stacked_planes(bare: Form, stack: ArraySpec, strides: Any, offsets: Any) -> list[Plane]:
    if offsets is not None:
        raise ArgumentError(_HAS_OWN_STRIDES)
    planes = _planes(bare, unstacked(stack), strides, None)
    return [plane._replace(array=0, offset=plane.array * stack.strides[0]) for plane in planes]


def _planes(bare: Form, specs: Sequence[ArraySpec], strides: Any, offsets: Any) -> list[Plane]:
    pixels = bare.pixels
    for spec in specs:
        _check_rows_are_contiguous(spec)
        if not spec.is_dense and (
            offsets is not None or (strides is not None and spec.strides[0] not in _as_list(strides))
        ):
            raise ArgumentError(_HAS_OWN_STRIDES)
    homes = [plane if len(specs) > 1 else 0 for plane in pixels.planes]
    row_strides = _row_strides(bare, strides, specs, homes)
    given = None if offsets is None else per_plane("offsets", offsets, len(homes))
    planes: list[Plane] = []
    for index, (array, stride) in enumerate(zip(homes, row_strides, strict=True)):
        before = planes[-1] if index and not array else None
        start = given[index] if given else before.offset + before.rows * before.stride if before else 0
        planes.append(
            Plane(array, start, stride, pixels.rows(index, bare.height), pixels.row_bytes(index, bare.width))
        )
        _check_fits(bare, index, planes[-1], specs[array])
    return planes


def _check_dtype(name: str, pixels: Pixels, spec: ArraySpec) -> None:
    dtype = spec.dtype
    if pixels.is_float:
        own, fits = "float32", dtype == FLOAT32
    else:
        own = f"uint{8 * pixels.sample_bytes}"
        fits = dtype.is_integer and (dtype.bits == 8 * pixels.sample_bytes or len(spec.shape) == 1)
    if spec.byte_swapped or not (fits or (dtype.is_integer and dtype.bits == 8)):
        raise ArgumentTypeError(
            f"data has dtype {dtype}{', big-endian' * spec.byte_swapped}, but must hold the bytes of {name} "
            f"pixels; pass {own} samples, or name the pixel format that it has"
        )


def _check_rows_are_contiguous(spec: ArraySpec) -> None:
    if not (
        spec.is_dense
        or (len(spec.shape) > 1 and ArraySpec(spec.shape[1:], spec.strides[1:], spec.dtype).is_dense)
    ):
        raise ArgumentError(
            f"the rows of data must be contiguous, but it has shape {spec.shape} and strides {spec.strides}"
        )


def _row_strides(form: Form, given: Any, specs: Sequence[ArraySpec], homes: Sequence[int]) -> list[int]:
    pixels = form.pixels
    if given is not None and len(_as_list(given)) != 1:
        return per_plane("strides", given, len(homes))
    strides: list[int] = []
    for plane, home in enumerate(homes):
        first = pixels.in_plane(plane)[0]
        unit = max(pixels.in_plane(plane), key=lambda component: component.step)
        packed = ((form.width - 1 >> unit.x_shift) + 1) * unit.step
        spec, pixel_bytes = specs[home], unit.step if unit.x_shift == first.x_shift else first.step
        if not plane and given is not None:
            strides += per_plane("strides", given, 1)
        elif (home or not plane) and _has_rows(spec, pixels.row_bytes(plane, form.width), pixel_bytes):
            _check_rows(form, plane, spec, pixel_bytes)
            strides.append(spec.strides[0] if spec.shape[0] > 1 else packed)
        elif plane and not (
            home and given is None and spec.nbytes == packed * pixels.rows(plane, form.height)
        ):
            in_proportion = ceil_div(strides[0] * unit.step, pixels.components[0].step << unit.x_shift)
            strides.append(max(in_proportion, packed) if strides[0] > 0 else in_proportion)
        else:
            strides.append(packed)
    return strides


def _has_rows(spec: ArraySpec, row_bytes: int, pixel_bytes: int) -> bool:
    """Whether its shape is a picture's. A single column of bytes or of pixels is only a buffer."""
    if len(spec.shape) < 2 or not spec.nbytes:
        return False
    own_row = spec.nbytes // spec.shape[0]
    return own_row >= row_bytes or own_row not in (1, pixel_bytes)


def _check_rows(form: Form, plane: int, spec: ArraySpec, pixel_bytes: int) -> None:
    if len(spec.shape) > 3 or (len(spec.shape) == 3 and spec.shape[2] * spec.dtype.size != pixel_bytes):
        raise ArgumentError(
            f"data has shape {spec.shape}, but a pixel in plane {plane} of {form.pixel_format} has {pixel_bytes} bytes"
        )
    rows, own_row = spec.shape[0], spec.nbytes // spec.shape[0]
    is_one_buffer = rows == 1 and own_row == spec.shape[1] * spec.dtype.size
    if own_row < form.pixels.row_bytes(plane, form.width) or (
        rows < form.pixels.rows(plane, form.height) and not is_one_buffer
    ):
        raise ArgumentError(
            f"the shape {spec.shape} of data says {own_row // pixel_bytes} wide and {rows} high, which does not hold "
            f"the {form.pixels.rows(plane, form.height)} rows of plane {plane} of a {form.width} x {form.height} "
            f"{form.pixel_format} frame; give the width first and then the height, or pass a flat buffer"
        )


def check_planes_fill(form: Form, spec: ArraySpec) -> None:
    """For planes in one buffer with no offsets. A row to spare may be padding between them, and not after them."""
    last, shortest = form.planes[-1], min(abs(plane.stride) for plane in form.planes)
    nbytes = spec.nbytes if spec.is_dense else spec.shape[0] * abs(spec.strides[0])
    if (spare := nbytes - abs(last.offset + last.rows * last.stride)) >= shortest:
        _, offsets, strides, _, _ = zip(*form.planes, strict=True)
        way_out = (
            f"give offsets, which are {offsets} if they have none"
            if spec.is_dense
            else "pass a list of planes"
        )
        raise ArgumentError(
            f"data is {spare} bytes longer than a {form.width} x {form.height} {form.pixel_format} frame with strides "
            f"{strides}, so its planes may have padding; check strides, and {way_out}"
        )


def _check_fits(form: Form, index: int, plane: Plane, spec: ArraySpec) -> None:
    described = f"plane {index} of a {form.width} x {form.height} {form.pixel_format} frame"
    is_own_stride = not spec.is_dense and plane.stride == spec.strides[0]
    if (abs(plane.stride) if is_own_stride else plane.stride) < plane.row_bytes:
        raise ArgumentError(
            f"the stride of {described} is {plane.stride}, but a row has {plane.row_bytes} bytes; "
            "strides count bytes, not pixels"
        )
    if spec.is_dense:
        needed = plane.offset + (plane.rows - 1) * plane.stride + plane.row_bytes
        if plane.offset < 0 or needed > spec.nbytes:
            raise ArgumentError(
                f"the buffer is too short: it has {spec.nbytes} bytes, but {described}, "
                f"at offset {plane.offset} with stride {plane.stride}, ends at {needed}"
            )
    elif (
        not is_own_stride
        or plane.offset // plane.stride + plane.rows > spec.shape[0]
        or spec.nbytes < spec.shape[0] * plane.row_bytes
    ):
        raise ArgumentError(
            f"data has shape {spec.shape} and gaps between its rows, and does not hold the {plane.rows} rows "
            f"of {plane.row_bytes} bytes of {described}; pass a contiguous buffer, or a list of planes"
        )


def read_side(name: str, given: object) -> int:
    side = given if type(given) is int else read_integer(name, given)
    if not 1 <= side <= MAX_SIDE:
        raise ArgumentError(f"{name} is {side}, but must be from 1 to {MAX_SIDE} pixels")
    return side


def read_orientation(rotate: object, mirror: object) -> Orientation:
    degrees = read_integer("rotate", rotate)
    if degrees % 90:
        raise ArgumentError(f"rotate is {degrees}, but must be 0, 90, 180 or 270 degrees, clockwise")
    return Orientation(degrees % 360, read_switch("mirror", mirror))


def read_switch(name: str, given: object) -> bool:
    if not isinstance(given, (int, np.bool_)) or given not in (False, True):
        raise ArgumentTypeError(f"{name} must be True or False, not {given!r}")
    return bool(given)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) or getattr(given, "shape", ()) != () else [given]


def per_plane(name: str, given: Any, count: int) -> list[int]:
    values = [read_integer(name, value) for value in _as_list(given)]
    if len(values) != count:
        raise ArgumentError(f"{name} has {len(values)} values, but needs {count}: one for each plane")
    return values
