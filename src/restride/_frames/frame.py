"""`Frame`: a picture's bytes, where they lie."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from restride._api import permute
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.placement import ArraySpec
from restride._format.pixel_formats import PIXEL_FORMATS, pixel_format_name, planar_420
from restride._format.pixels import Orientation, Pixels
from restride._frames.form import (
    Form,
    check_planes_fill,
    home_of,
    lay_out,
    per_plane,
    read_orientation,
    read_switch,
)
from restride._frames.overlaps import first_overlap, placed_planes
from restride._frames.pyav import AvFrame, is_av_plane
from restride._frames.shapes import is_stack
from restride._interop.graph_breaks import ends_graph
from restride._plan import mapped_file
from restride._runtime.arrays import View, library_of

_MAX_PIXEL_STRIDE = 4
_ANDROID = "yuv_420_888"


class Frame:
    """A camera or video frame in memory that the caller owns, on the host or on a device. Nothing is copied.

    Args:
        data: One buffer, or a list with one for each plane. An array with rows brings its own stride.
        pixel_format: FFmpeg's name for it, such as rgb24, bgr0, gray16le, grayf32le, nv12, p010, yuvj422p or
            yuv420p10le; or rgbp, for the planes of a CHW array.
        width: In pixels, as stored. By default it and the height are those that the shape of `data` says.
        height: In pixels, as stored.
        strides: The bytes from row to row of each plane. One number is the first plane's, and the others follow
            from it. By default rows have no gaps.
        offsets: Where each plane starts in its buffer, in bytes. By default the planes of one buffer follow
            one another, each taking rows x stride, and must fill it.
        matrix: For YUV, "bt601", "bt709", "bt2020", "fcc" or "smpte240m".
        range: For YUV, "limited" or "full".
        rotate: The clockwise turn that makes the picture upright: 0, 90, 180 or 270. Crops, tensors and the
            attributes `width` and `height` are those of the upright picture.
        mirror: Whether left and right are then exchanged.
        interlaced: Whether even and odd rows are two fields, each with its own rows of 4:2:0 chroma.
    """

    # Pickles name the class by this, and must outlive a move of this file.
    __module__ = "restride"
    _av: AvFrame | None = None

    @ends_graph
    def __init__(
        self,
        data: Any,
        pixel_format: str,
        width: int | None = None,
        height: int | None = None,
        *,
        strides: int | Sequence[int] | None = None,
        offsets: int | Sequence[int] | None = None,
        matrix: str | None = None,
        range: str | None = None,
        rotate: int = 0,
        mirror: bool = False,
        interlaced: bool = False,
    ) -> None:
        name = pixel_format_name(pixel_format)
        self._set_up(
            data, name, PIXEL_FORMATS[name], (width, height), strides, offsets, (matrix, range),
            read_orientation(rotate, mirror), is_interlaced=read_switch("interlaced", interlaced),
        )  # fmt: skip

    @classmethod
    @ends_graph
    def from_av(
        cls,
        frame: Any,
        *,
        matrix: str | None = None,
        range: str | None = None,
        rotate: int | None = None,
        mirror: bool | None = None,
        interlaced: bool | None = None,
    ) -> Self:
        """A PyAV `VideoFrame`, with all that it states, unless something else is given.

        Either of `rotate` and `mirror` replaces its whole display matrix.
        """
        av = AvFrame(frame)
        if rotate is None and mirror is None:
            rotate, mirror = av.orientation
        made = cls(
            av.rows(), av.pixel_format, frame.width, frame.height,
            matrix=matrix or av.matrix, range=range or av.range, rotate=rotate or 0, mirror=mirror or False,
            interlaced=frame.interlaced_frame if interlaced is None else interlaced,
        )  # fmt: skip
        made._av = av
        return made

    @classmethod
    @ends_graph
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
        rotate: int = 0,
        mirror: bool = False,
    ) -> Self:
        """The Y, U and V planes of a YUV_420_888 image or a locked hardware buffer, with their strides in bytes."""
        steps = per_plane("pixel_strides", pixel_strides, 3)
        if not all(1 <= step <= _MAX_PIXEL_STRIDE for step in steps):
            raise ArgumentError(
                f"pixel_strides is {steps}, but each must be from 1 to {_MAX_PIXEL_STRIDE} bytes"
            )
        frame, pixels = cls.__new__(cls), planar_420(steps=tuple(steps))
        frame._set_up(
            planes, _ANDROID, pixels, (width, height), row_strides, offsets, (matrix, range),
            read_orientation(rotate, mirror), is_interlaced=False,
        )  # fmt: skip
        return frame

    def _set_up(
        self,
        data: Any,
        name: str,
        pixels: Pixels,
        size: tuple[int | None, int | None],
        strides: Any,
        offsets: Any,
        colour: tuple[str | None, str | None],
        orientation: Orientation,
        *,
        is_interlaced: bool,
    ) -> None:
        self._arrays = tuple(data) if isinstance(data, (list, tuple)) else (data,)
        views = [library_of(array).view(array, None) for array in self._arrays]
        if any(view.library.channel(view) for view in views):
            raise ArgumentTypeError(
                "an OpenCL image is no frame's buffer; convert reads and writes it as a texture"
            )
        self._specs, homes = [view.library.spec(view) for view in views], tuple(map(home_of, views))
        self._form, starts = lay_out(
            self._specs, name, pixels, size, strides, offsets, colour, homes, orientation, is_interlaced
        )
        is_own_stack = is_stack(self._specs, pixels) and (strides is None or not self._specs[0].is_dense)
        if offsets is None and len(views) < len(self._form.planes) and not is_own_stack:
            check_planes_fill(self._form, self._specs[0])
        self._known = list(zip(self._arrays, views, starts, strict=True))
        self._may_be_written, self._maps_file = False, any(mapped_file(view.array) for view in views)

    def _set_up_like(self, form: Form, arrays: Sequence[Any], strides: Any, offsets: Any) -> None:
        self._set_up(
            arrays, form.pixel_format, form.pixels, (form.width, form.height), strides, offsets,
            (form.matrix, form.range), form.orientation, is_interlaced=form.is_interlaced,
        )  # fmt: skip

    def _follow_av(self, *, is_written: bool) -> None:
        if self._av and is_written:
            self._av.prepare_for_writing(self._form)
        if self._av and self._av.has_moved:
            self._set_up_like(self._form, self._av.rows(), None, None)

    def __copy__(self) -> Self:
        other = type(self).__new__(type(self))
        vars(other).update(vars(self), _av=copy.copy(self._av))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """As a call of a public constructor."""
        self._follow_av(is_written=False)
        frame = with_copies(self, _picklable)
        form, has_gaps = frame._form, not all(spec.is_dense for spec in frame._specs)
        options: dict[str, Any] = {"matrix": form.matrix, "range": form.range, **form.orientation._asdict()}
        options["offsets"] = None if has_gaps else frame.offsets
        if form.pixel_format == _ANDROID:
            steps = [component.step for component in form.pixels.components]
            make = partial(type(self).from_android, row_strides=frame.strides, pixel_strides=steps, **options)
            return make, (frame.data, form.width, form.height)
        make = partial(type(self), strides=frame.strides, interlaced=form.is_interlaced, **options)
        return make, (frame.data, form.pixel_format, form.width, form.height)

    @property
    def data(self) -> Any:
        """The one buffer, or the list of planes."""
        arrays = self._av.frame.planes if self._av else self._arrays
        return arrays[0] if len(arrays) == 1 else list(arrays)

    @property
    def pixel_format(self) -> str:
        return self._form.pixel_format

    @property
    def width(self) -> int:
        """Of the upright picture."""
        return self._form.size[0]

    @property
    def height(self) -> int:
        """Of the upright picture."""
        return self._form.size[1]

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

    @property
    def rotate(self) -> int:
        return self._form.orientation.rotate

    @property
    def mirror(self) -> bool:
        return self._form.orientation.mirror

    @property
    def interlaced(self) -> bool:
        return self._form.is_interlaced

    def __repr__(self) -> str:
        colour = "".join(f" {each}" for each in (self.matrix, self.range) if each)
        marks = {
            f"turned by {self.rotate}": self.rotate,
            "mirrored": self.mirror,
            "interlaced": self.interlaced,
        }
        marked = "".join(f", {mark}" for mark, applies in marks.items() if applies)
        return f"<Frame {self.width} x {self.height} {self.pixel_format}{colour}{marked}, strides {self.strides}>"


def add_views(
    frames: Iterable[Frame], views: list[View], stream: object, *, is_written: bool, is_traced: bool
) -> list[Form]:
    """One of each of their arrays, from the first plane in it."""
    forms = []
    for frame in frames:
        if frame._av:
            frame._follow_av(is_written=is_written)
        for array, view, start in frame._known:
            # A tracer would not see the kernel. Viewing the tensor again is what refuses the call.
            if is_traced or view.array is not array or not view.library.is_current(view):
                view = _viewed_again(frame, array, view, stream, is_written=is_written)
            if is_written:
                _check_writable(array, view)
            views.append(view._replace(address=view.address + start) if start else view)
        if is_written and not frame._may_be_written:
            _check_may_be_written(frame, views[-len(frame._known) :])
        forms.append(frame._form)
    return forms


def form_of(frame: Frame) -> Form:
    return frame._form


def first_array(frame: Frame) -> Any:
    return frame._arrays[0]


def maps_file(frame: Frame) -> bool:
    return frame._maps_file


def tag_written(frames: Sequence[Frame]) -> None:
    for frame in frames:
        if frame._av:
            frame._av.tag(frame._form)


def with_copies(frame: Frame, copy_of: Callable[[Any], Any]) -> Frame:
    """The same frame in copies of its arrays. Those are contiguous, or else the arrays themselves."""
    arrays, strides, offsets = list(map(copy_of, frame._arrays)), list(frame.strides), list(frame.offsets)
    other, keeps_gaps = Frame.__new__(Frame), False
    if is_stack(frame._specs, frame._form.pixels) and not frame._specs[0].is_dense:
        other._set_up_like(frame._form, arrays, None, None)
        return other
    for index, plane in enumerate(frame._form.planes):
        if (spec := frame._specs[plane.array]).is_dense:
            continue
        if arrays[plane.array] is frame._arrays[plane.array]:
            keeps_gaps = True
        else:
            strides[index] = ArraySpec.dense(spec.shape, spec.dtype).strides[0]
            offsets[index] = offsets[index] // plane.stride * strides[index]
    other._set_up_like(frame._form, arrays, strides, None if keeps_gaps else offsets)
    return other


def _picklable(array: Any) -> Any:
    """What comes out of a pickle with the strides that it went in with. Only PyTorch's tensors keep their gaps."""
    if isinstance(array, (bytes, bytearray)) or hasattr(array, "storage_offset"):
        return array
    view = library_of(array).view(array, None)
    if isinstance(view.array, np.ndarray):
        return np.ascontiguousarray(view.array)
    spec = view.library.spec(view)
    return array if spec.is_dense else permute(array, range(len(spec.shape)))


def _check_writable(array: Any, view: View) -> None:
    """At each call, since an array can be made read-only at any time."""
    try:
        view.library.check_writable(view.array)
        if view.array is not array:
            library_of(array).check_writable(array)
    except ArgumentError as error:
        raise ArgumentError(
            f"the frame's {type(array).__name__} is read-only; make the Frame over memory that can be written"
        ) from error


def _check_may_be_written(frame: Frame, views: Sequence[View]) -> None:
    """Once for a frame. It is no fault in one that is only read."""
    if any(map(is_av_plane, frame._arrays)):
        raise ArgumentError(
            "a decoder may still be using the planes of a PyAV frame; to write them, make the Frame with Frame.from_av"
        )
    if len(frame._form.planes) > 1 and (pair := first_overlap(list(placed_planes([frame._form], views)))):
        raise ArgumentError(
            f"planes {pair[0]} and {pair[1]} of the frame overlap, so one would overwrite the other; "
            f"check its offsets {frame.offsets} and strides {frame.strides}"
        )
    frame._may_be_written = True


def _viewed_again(frame: Frame, array: Any, old: View, stream: object, *, is_written: bool) -> View:
    view = library_of(array).view(array, stream)
    if not is_written:
        view.library.check_readable(view.array)
    if view.signature != old.signature:
        index = next(index for index, each in enumerate(frame._arrays) if each is array)
        if view.library.spec(view) != frame._specs[index] or home_of(view) != frame._form.home[index]:
            raise ArgumentError(
                "an array has changed its shape since its Frame was made; make the Frame anew"
            )
    return view
