"""Pictures that come as arrays or Pillow images, and not as a `Frame`."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from restride._api import convert, permute
from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.recent import Recent
from restride._describe.placement import ArraySpec
from restride._format.pixels import Component, Pixels
from restride._frames.form import FORMS_KEPT, Form, Plane, home_of, read_side
from restride._plan import permutation
from restride._runtime.arrays import View, library_of

_CHANNELS = {1: "Y", 2: "YA", 3: "RGB", 4: "RGBA"}
_SAMPLE_DTYPES = ("bool", "uint8", "uint16", "float32")


class Stack(NamedTuple):
    """The pictures in one array."""

    form: Form
    start: int
    """Of the first plane, from the array's first element."""
    length: int | None
    """None if the array is a single picture."""
    stride: int


_stacks: Recent[Hashable, Stack] = Recent(FORMS_KEPT)


def as_array(source: Any, *, wants_alpha: bool | None) -> Any:
    """With None, alpha is kept where there is any."""
    image_type: Any = getattr(sys.modules.get("PIL.Image"), "Image", ())
    if not isinstance(source, image_type):
        return source
    if wants_alpha is None:
        wants_alpha = "A" in source.getbands() or source.info.get("transparency") is not None
    mode = "RGBA" if wants_alpha else "RGB"
    return np.asarray(source if source.mode == mode else source.convert(mode))


def view_pictures(array: Any, stream: object) -> tuple[Stack, View]:
    """The view is from the first plane. It is of a copy if kernels cannot read the array as it lies."""
    view = library_of(array).view(array, stream)
    view.library.check_readable(view.array)
    if (stack := _stacks.get(key := (view.library, view.signature))) is None:
        spec = view.library.spec(view)
        _check_is_picture(view, spec)
        if (stack := _stack_in(spec, home_of(view))) is None:
            return view_pictures(_plain_copy(array, spec, stream), stream)
        _stacks.keep(key, stack)
    return stack, view._replace(address=view.address + stack.start) if stack.start else view


def _check_is_picture(view: View, spec: ArraySpec) -> None:
    shape, dtype = spec.shape, spec.dtype
    if view.library.channel(view):
        raise ArgumentTypeError(
            "an OpenCL image is no frame's buffer; convert reads and writes it as a texture"
        )
    if not 2 <= len(shape) <= 4:
        raise ArgumentError(
            f"an array of shape {shape} is no picture, which is (H, W), (H, W, C) or (N, H, W, C); "
            "wrap a buffer in Frame(data, pixel_format, width, height)"
        )
    if len(shape) > 2 and shape[-1] not in _CHANNELS:
        raise ArgumentError(
            f"an array of shape {shape} has {shape[-1]} channels, but a picture has 1 to 4, and has them last; "
            "if they come first, pass a transposed view, which costs nothing"
        )
    if (dtype.kind == "opaque" and dtype.name != "bool") or (dtype.is_integer and dtype.bits > 16):
        raise ArgumentTypeError(f"a picture has dtype {dtype}; cast it to uint8, uint16 or float32")


def _stack_in(spec: ArraySpec, home: Hashable) -> Stack | None:
    """None unless its channels are interleaved or planar, in either order."""
    if spec.byte_swapped or spec.dtype.name not in _SAMPLE_DTYPES:
        return None
    size, axes = spec.dtype.size, list(zip(spec.shape, spec.strides, strict=True))
    length, stride = axes.pop(0) if len(axes) == 4 else (None, 0)
    (height, down), (width, across), (depth, apart) = (*axes, (1, size))[:3]
    names, start = _CHANNELS[depth], 0
    read_side("a picture's width", width), read_side("a picture's height", height)
    if across == size or width == 1:
        components = [Component(name, plane, 0, size) for plane, name in enumerate(names)]
    elif (abs(apart) == size or depth == 1) and across in (depth * size, 4 * size):
        start = min(apart, 0) * (depth - 1)
        components = [Component(name, 0, index * apart - start, across) for index, name in enumerate(names)]
    else:
        return None
    pixels = Pixels(tuple(components), 8 * size)
    planes = tuple(
        Plane(0, plane * apart, down, height, pixels.row_bytes(plane, width)) for plane in pixels.planes
    )
    return Stack(
        Form(names.lower(), pixels, width, height, None, None, planes, (home,)), start, length, stride
    )


def _plain_copy(array: Any, spec: ArraySpec, stream: object) -> Any:
    rank = len(spec.shape)
    if spec.dtype.name in _SAMPLE_DTYPES:
        return permute(array, range(rank), stream=stream)
    return convert(array, *permutation(tuple(range(rank)), rank), dtype=FLOAT32, stream=stream)
