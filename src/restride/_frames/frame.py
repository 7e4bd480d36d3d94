"""`Frame`: a picture's bytes, where they lie."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.placement import ArraySpec
from restride._format.pixels import PIXEL_FORMATS, Pixels, pixel_format_name, planar_420
from restride._frames.form import Form, lay_out, per_plane
from restride._plan import view_of_out
from restride._runtime.arrays import View, library_of

_MAX_PIXEL_STRIDE = 4
_AV_MATRICES = {1: "bt709", 5: "bt601", 6: "bt601", 9: "bt2020"}
_AV_RANGES = {1: "limited", 2: "full"}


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
        steps = per_plane("pixel_strides", pixel_strides, 3)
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
        self._arrays = tuple(data) if isinstance(data, (list, tuple)) else (data,)
        views = [library_of(array).view(array, None) for array in self._arrays]
        if any(view.library.channel(view) for view in views):
            raise ArgumentTypeError(
                "an OpenCL image is no frame's buffer; convert reads and writes it as a texture"
            )
        self._specs = [view.library.spec(view) for view in views]
        self._form, starts = lay_out(
            self._specs, name, pixels, size, strides, offsets, colour, tuple(map(_home, views))
        )
        self._known = [
            (array, view, start) for array, view, start in zip(self._arrays, views, starts, strict=True)
        ]

    @property
    def data(self) -> Any:
        """The one buffer, or the list of planes."""
        return self._arrays[0] if len(self._arrays) == 1 else list(self._arrays)

    @property
    def pixel_format(self) -> str:
        return self._form.pixel_format

    @property
    def width(self) -> int:
        return self._form.width

    @property
    def height(self) -> int:
        return self._form.height

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(plane.stride for plane in self._form.planes)

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(self._known[plane.array][-1] + plane.offset for plane in self._form.planes)

    @property
    def matrix(self) -> str | None:
        return self._form.matrix

    @property
    def range(self) -> str | None:
        return self._form.range

    def __repr__(self) -> str:
        colour = "".join(f" {each}" for each in (self.matrix, self.range) if each)
        return f"<Frame {self.width} x {self.height} {self.pixel_format}{colour}, strides {self.strides}>"


def forms_of(frames: Sequence[Frame]) -> list[Form]:
    return [frame._form for frame in frames]


def views_of(frames: Sequence[Frame], stream: object, *, are_written: bool) -> list[View]:
    """Of each array of each frame in turn, from the first plane in it."""
    views = []
    for frame in frames:
        for array, view, start in frame._known:
            if view.array is not array or not view.library.is_current(view):
                view = _viewed_again(frame, array, view, stream, is_written=are_written)
            views.append(view._replace(address=view.address + start) if start else view)
    return views


def with_copies(frame: Frame, copy: Callable[[Any], Any]) -> Frame:
    """The same frame in contiguous copies of its arrays."""
    form, strides, offsets = frame._form, list(frame.strides), list(frame.offsets)
    for index, plane in enumerate(form.planes):
        if not (spec := frame._specs[plane.array]).is_dense:
            strides[index] = ArraySpec.dense(spec.shape, spec.dtype).strides[0]
            offsets[index] = offsets[index] // plane.stride * strides[index]
    other, size = Frame.__new__(Frame), (form.width, form.height)
    arrays = list(map(copy, frame._arrays))
    other._set_up(arrays, form.pixel_format, form.pixels, size, strides, offsets, (form.matrix, form.range))
    return other


def _home(view: View) -> Hashable:
    if view.memory is None:
        return view.library.device(view, None)
    # Shared virtual memory does not say which context it is in.
    return "opencl", getattr(view.array, "context", None)


def _viewed_again(frame: Frame, array: Any, old: View, stream: object, *, is_written: bool) -> View:
    view = view_of_out(array, stream) if is_written else library_of(array).view(array, stream)
    if not is_written:
        view.library.check_readable(view.array)
    if view.signature != old.signature:
        index = next(index for index, each in enumerate(frame._arrays) if each is array)
        if view.library.spec(view) != frame._specs[index] or _home(view) != frame._form.home[index]:
            raise ArgumentError(
                "an array has changed its shape since its Frame was made; make the Frame anew"
            )
    return view
