"""`Frame`: a picture's bytes, where they lie."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from restride._base.arguments import read_integer
from restride._base.arithmetic import ceil_div
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.placement import ArraySpec
from restride._format.pixels import PIXEL_FORMATS, Pixels, pixel_format_name, planar_420
from restride._frames.colour import read_matrix, read_range
from restride._runtime.arrays import View, library_of

MAX_SIDE = (1 << 15) - 1
"""Keeps the exact coordinates of a resize within 31 bits."""
_MAX_PIXEL_STRIDE = 4

_AV_MATRICES = {1: "bt709", 5: "bt601", 6: "bt601", 9: "bt2020"}
_AV_RANGES = {1: "limited", 2: "full"}


class Plane(NamedTuple):
    array: int
    """Which of the frame's arrays holds it."""
    offset: int
    stride: int
    rows: int
    row_bytes: int


class Form(NamedTuple):
    """A frame apart from where its bytes are."""

    pixel_format: str
    pixels: Pixels
    width: int
    height: int
    planes: tuple[tuple[int, int], ...]
    """The stride of each, and the bytes in its rows."""
    matrix: str | None
    range: str | None


class Frame:
    """A camera or video frame in memory that the caller owns, on the host or on a device. Nothing is copied.

    Args:
        data: One buffer, or a list with one for each plane. An array with rows brings its own stride.
        pixel_format: rgba, bgra, rgb24, bgr24, gray, nv12, nv21, yuv420p, yv12, yuyv422, uyvy422 or p010.
        width: In pixels.
        height: In pixels.
        strides: The bytes from row to row of each plane. One number is the first plane's, and the others follow
            from it. By default rows have no gaps.
        offsets: Where each plane starts in its buffer, in bytes. By default the planes of one buffer follow
            one another, each taking rows x stride.
        matrix: For YUV, "bt601", "bt709" or "bt2020".
        range: For YUV, "limited" or "full".
    """

    def __init__(
        self,
        data: Any,
        pixel_format: str,
        width: int,
        height: int,
        *,
        strides: int | Sequence[int] | None = None,
        offsets: int | Sequence[int] | None = None,
        matrix: str | None = None,
        range: str | None = None,
    ) -> None:
        name = pixel_format_name(pixel_format)
        self._set_up(data, name, PIXEL_FORMATS[name], (width, height), strides, offsets, (matrix, range))

    @classmethod
    def from_av(cls, frame: Any, *, matrix: str | None = None, range: str | None = None) -> Self:
        """A PyAV `VideoFrame`, with the matrix and the range that it states, unless others are given."""
        if not (hasattr(frame, "planes") and hasattr(frame, "width")):
            raise ArgumentTypeError(f"expected a PyAV VideoFrame, not {type(frame).__name__}")
        name, planes = frame.format.name, list(frame.planes)
        stated_range = "full" if name.startswith("yuvj") else _AV_RANGES.get(getattr(frame, "color_range", 0))
        return cls(
            planes,
            name.replace("yuvj", "yuv"),
            frame.width,
            frame.height,
            strides=[plane.line_size for plane in planes],
            matrix=matrix or _AV_MATRICES.get(getattr(frame, "colorspace", 0)),
            range=range or stated_range,
        )

    @classmethod
    def from_android(
        cls,
        planes: Sequence[Any],
        width: int,
        height: int,
        *,
        row_strides: Sequence[int],
        pixel_strides: Sequence[int],
        offsets: Sequence[int] | None = None,
        matrix: str | None = None,
        range: str | None = None,
    ) -> Self:
        """The Y, U and V planes of a YUV_420_888 image or a locked hardware buffer, with their strides in bytes."""
        steps = _per_plane("pixel_strides", pixel_strides, 3)
        if not all(1 <= step <= _MAX_PIXEL_STRIDE for step in steps):
            raise ArgumentError(
                f"pixel_strides is {steps}, but each must be from 1 to {_MAX_PIXEL_STRIDE} bytes"
            )
        frame = cls.__new__(cls)
        pixels = planar_420(steps=tuple(steps))
        frame._set_up(planes, "yuv_420_888", pixels, (width, height), row_strides, offsets, (matrix, range))
        return frame

    def _set_up(
        self,
        data: Any,
        name: str,
        pixels: Pixels,
        size: tuple[int, int],
        strides: Any,
        offsets: Any,
        colour: tuple[str | None, str | None],
    ) -> None:
        self._name, self._pixels, self._given = name, pixels, (strides, offsets)
        self._width, self._height = read_side("width", size[0]), read_side("height", size[1])
        self._matrix, self._range = read_matrix(colour[0]), read_range(colour[1])
        self._arrays = tuple(data) if isinstance(data, (list, tuple)) else (data,)
        if len(self._arrays) not in (1, len(pixels.planes)):
            raise ArgumentError(
                f"{name} has {len(pixels.planes)} planes, but data is a list of {len(self._arrays)}"
            )
        self._locate_planes()

    def _locate_planes(self) -> None:
        pixels, (strides, offsets) = self._pixels, self._given
        views = [library_of(array).view(array, None) for array in self._arrays]
        self._signatures = [view.signature for view in views]
        self._specs = specs = list(map(self._spec_of, views))
        homes = [plane if len(specs) > 1 else 0 for plane in pixels.planes]
        if strides is not None or offsets is not None:
            for spec in specs:
                if not spec.is_dense and (offsets is not None or spec.strides[0] not in _as_list(strides)):
                    raise ArgumentError(
                        "data is an array with gaps, which has its own strides; give none, and no offsets"
                    )
        row_strides = self._row_strides(strides, specs, homes)
        starts = None if offsets is None else _per_plane("offsets", offsets, len(homes))

        self._planes: list[Plane] = []
        for plane, (home, stride) in enumerate(zip(homes, row_strides, strict=True)):
            before = self._planes[-1] if plane and not home else None
            start = starts[plane] if starts else before.offset + before.rows * before.stride if before else 0
            rows, row_bytes = pixels.rows(plane, self._height), pixels.row_bytes(plane, self._width)
            self._planes.append(Plane(home, start, stride, rows, row_bytes))
            self._check_fits(plane, specs[home])

    def _spec_of(self, view: View) -> ArraySpec:
        spec = view.library.spec(view)
        if view.library.image(view):
            raise ArgumentTypeError(
                "an OpenCL image is no frame's buffer; convert reads and writes it as a texture"
            )
        is_bytes = spec.dtype.is_integer and spec.dtype.bits in (8, 8 * self._pixels.sample_bytes)
        if spec.byte_swapped or not (is_bytes or (spec.dtype.is_integer and len(spec.shape) == 1)):
            raise ArgumentTypeError(
                f"data has dtype {spec.dtype}, but must hold the bytes of {self._name} pixels"
            )
        if not (
            spec.is_dense
            or (len(spec.shape) > 1 and ArraySpec(spec.shape[1:], spec.strides[1:], spec.dtype).is_dense)
        ):
            raise ArgumentError(
                f"the rows of data must be contiguous, but it has shape {spec.shape} and strides {spec.strides}"
            )
        return spec

    def _row_strides(self, given: Any, specs: Sequence[ArraySpec], homes: Sequence[int]) -> list[int]:
        pixels = self._pixels
        if given is not None and len(_as_list(given)) != 1:
            return _per_plane("strides", given, len(homes))
        strides: list[int] = []
        for plane, home in enumerate(homes):
            first = pixels.in_plane(plane)[0]
            unit = max(pixels.in_plane(plane), key=lambda component: component.step)
            packed = ((self._width - 1 >> unit.x_shift) + 1) * unit.step
            spec = specs[home]
            if not plane and given is not None:
                strides += _per_plane("strides", given, 1)
            elif (
                len(spec.shape) > 1
                and (home or not plane)
                and spec.nbytes >= spec.shape[0] * pixels.row_bytes(plane, self._width) > 0
            ):
                self._check_rows(plane, spec, unit.step if unit.x_shift == first.x_shift else first.step)
                strides.append(spec.strides[0] if spec.shape[0] > 1 else packed)
            elif plane:
                in_proportion = ceil_div(strides[0] * unit.step, pixels.components[0].step << unit.x_shift)
                strides.append(max(in_proportion, packed) if strides[0] > 0 else in_proportion)
            else:
                strides.append(packed)
        return strides

    def _check_rows(self, plane: int, spec: ArraySpec, pixel_bytes: int) -> None:
        if len(spec.shape) > 3 or (len(spec.shape) == 3 and spec.shape[2] * spec.dtype.size != pixel_bytes):
            raise ArgumentError(
                f"data has shape {spec.shape}, but a pixel in plane {plane} of {self._name} has {pixel_bytes} bytes"
            )

    def _check_fits(self, index: int, spec: ArraySpec) -> None:
        plane, described = (
            self._planes[index],
            f"plane {index} of a {self._width} x {self._height} {self._name} frame",
        )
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

    @property
    def _form(self) -> Form:
        planes = tuple((plane.stride, plane.row_bytes) for plane in self._planes)
        return Form(self._name, self._pixels, self._width, self._height, planes, self._matrix, self._range)

    def _with_arrays(self, replace: Callable[[Any], Any]) -> Self:
        """The same frame in contiguous copies of its arrays."""
        frame = copy.copy(self)
        frame._arrays = tuple(map(replace, self._arrays))
        frame._specs = [ArraySpec.dense(spec.shape, spec.dtype) for spec in self._specs]
        frame._signatures, frame._planes = [None] * len(self._arrays), []
        for plane in self._planes:
            old, new = self._specs[plane.array], frame._specs[plane.array]
            if not old.is_dense:
                plane = plane._replace(
                    offset=plane.offset // plane.stride * new.strides[0], stride=new.strides[0]
                )
            frame._planes.append(plane)
        return frame

    @property
    def data(self) -> Any:
        """The one buffer, or the list of planes."""
        return self._arrays[0] if len(self._arrays) == 1 else list(self._arrays)

    @property
    def pixel_format(self) -> str:
        return self._name

    @property
    def width(self) -> int:
        return self._width

    @property
    def height(self) -> int:
        return self._height

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(plane.stride for plane in self._planes)

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(plane.offset for plane in self._planes)

    @property
    def matrix(self) -> str | None:
        return self._matrix

    @property
    def range(self) -> str | None:
        return self._range

    def __repr__(self) -> str:
        colour = "".join(f" {each}" for each in (self._matrix, self._range) if each)
        return f"<Frame {self._width} x {self._height} {self._name}{colour}, strides {self.strides}>"


def read_side(name: str, given: object) -> int:
    side = read_integer(name, given)
    if not 1 <= side <= MAX_SIDE:
        raise ArgumentError(f"{name} is {side}, but must be from 1 to {MAX_SIDE} pixels")
    return side


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) or getattr(given, "shape", ()) != () else [given]


def _per_plane(name: str, given: Any, count: int) -> list[int]:
    values = [read_integer(name, value) for value in _as_list(given)]
    if len(values) != count:
        raise ArgumentError(f"{name} has {len(values)} values, but needs {count}: one for each plane")
    return values
