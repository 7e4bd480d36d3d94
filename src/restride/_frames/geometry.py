"""Which part of a frame goes where in the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from restride._api import permute
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._frames.form import FORMS_KEPT, MAX_SIDE, read_side
from restride._plan import host_array
from restride._runtime.arrays import library_of

STRETCH, LETTERBOX, COVER = FITS = "stretch", "letterbox", "cover"
_SLACK = 1 / 256
"""A box that was clipped in float32 may still reach this far past the edge."""
_NUMPY_READS = int, float, list, tuple, np.ndarray, np.generic, str, type(None)

Size = tuple[int, int]
Sides = tuple[int | None, int | None]
"""A size as it was asked for."""
_Frame = TypeVar("_Frame")
_Item = TypeVar("_Item")


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Cut(NamedTuple):
    """A crop of the upright frame is resized to a picture in the result, which may stick out of that."""

    crop: Box
    """The whole pixels that it touches. They may lie outside the frame."""
    picture: Box
    fractions: tuple[float, float, float, float] | None = None
    """If it is not whole pixels: its own x, y, width and height, from the corner of those."""
    shown: Box | None = None
    """For a resize by weights: the part of the result outside which all is border."""

    def crosses(self, frame: Size) -> bool:
        x, y, width, height = self.crop
        return x < 0 or y < 0 or x + width > frame[0] or y + height > frame[1]


def read_cuts(
    frames: Sequence[Size], crop: Any, sides: Sides, fit: str, *, may_cross: bool
) -> tuple[Size, list[Cut]]:
    """The result's size, and a cut for each of its pictures. `frames` has the size of each frame."""
    boxes = _read_boxes(crop)
    if len(boxes) == 1 and frames and frames.count(frames[0]) == len(frames):
        result, cut = _sized_cut(frames[0], boxes[0], sides, fit, may_cross)
        return result, [cut] * len(frames)
    found = [_sized_cut(frame, box, sides, fit, may_cross) for frame, box in paired("crop", frames, boxes)]
    (width, height), *others = {size for size, _ in found} or [sides]
    if others or width is None or height is None:
        raise ArgumentError(
            f"the {'frames' if len(boxes) == 1 else 'boxes'} {'differ in size' if others else 'are none'}; "
            "give size=(width, height) for all of them"
        )
    return (width, height), [cut for _, cut in found]


def paired(name: str, frames: Sequence[_Frame], items: Sequence[_Item]) -> list[tuple[_Frame, _Item]]:
    """One frame may have many boxes or matrices, and many frames one."""
    if 1 in (len(frames), len(items)):
        return list(itertools.product(frames, items))
    if len(frames) != len(items):
        raise ArgumentError(
            f"{name} is a list of {len(items)}, but there are {len(frames)} frames; give one for each, or one for all"
        )
    return list(zip(frames, items, strict=True))


@lru_cache(maxsize=FORMS_KEPT)
def _sized_cut(
    frame: Size,
    box: tuple[float, ...] | None,
    sides: Sides,
    fit: str,
    may_cross: bool,
) -> tuple[Size, Cut]:
    x, y, width, height = (0, 0, *frame) if box is None else _checked(box, frame, may_cross=may_cross)
    across, down = sides
    if across is None:
        across = max(round(width if down is None else width * down / height), 1)
        down = down or max(round(height), 1)
    size = across, down or max(round(height * across / width), 1)
    picture = _placed_within_limits((width, height), size, fit)
    if not (x % 1 or y % 1 or width % 1 or height % 1):
        return size, Cut(Box(int(x), int(y), int(width), int(height)), picture)
    left, top = math.floor(x), math.floor(y)
    crop = Box(left, top, max(math.ceil(x + width) - left, 1), max(math.ceil(y + height) - top, 1))
    return size, Cut(crop, picture, (x - left, y - top, width, height))


def places_of(widths: Any, heights: Any, size: Size, fit: str) -> list[Box]:
    """Of whole pictures, whose sides are in NumPy's arrays."""
    if fit == STRETCH:
        return [Box(0, 0, *size)] * len(widths)
    return [
        _placed_within_limits(shape, size, fit)
        for shape in zip(widths.tolist(), heights.tolist(), strict=True)
    ]


def _placed_within_limits(shape: tuple[float, float], size: Size, fit: str) -> Box:
    picture = placed(shape, size, fit)
    if picture.width > MAX_SIDE or picture.height > MAX_SIDE:
        raise ArgumentError(
            f"a picture of {shape[0]:g} x {shape[1]:g} would be resized to {picture.width} x {picture.height}, "
            f"but a side may have at most {MAX_SIDE} pixels"
        )
    return picture


def _checked(box: tuple[float, ...], frame: Size, *, may_cross: bool) -> tuple[float, float, float, float]:
    x, y, width, height = box
    if not (abs(x) < MAX_SIDE and abs(y) < MAX_SIDE and width <= MAX_SIDE and height <= MAX_SIDE):
        problem = f"must be finite, and within {MAX_SIDE} pixels"
    elif width < _SLACK or height < _SLACK:
        problem = "is empty"
    elif (overshoot := max(-x, -y, x + width - frame[0], y + height - frame[1])) <= 0:
        return x, y, width, height
    elif overshoot < _SLACK:
        left, top = max(x, 0), max(y, 0)
        return left, top, min(x + width, frame[0]) - left, min(y + height, frame[1]) - top
    elif may_cross:
        return x, y, width, height
    else:
        problem = f"reaches outside the {frame[0]} x {frame[1]} frame, which needs a border"
    raise ArgumentError(f"crop ({x:g}, {y:g}, {width:g}, {height:g}) {problem}; it is (x, y, width, height)")


def placed(shape: tuple[float, float], size: Size, fit: str) -> Box:
    """A picture of some width and height in the result. An odd pixel of border, or of excess, is right or below."""
    if fit == STRETCH:
        return Box(0, 0, *size)
    (across, down), (width, height) = shape, size
    is_wider = width * down <= height * across
    if fit == LETTERBOX:
        width, height = (
            (width, max(round(down * width / across), 1))
            if is_wider
            else (max(round(across * height / down), 1), height)
        )
    else:
        # As torchvision and transformers resize a short side, the long one is rounded down.
        width, height = (
            (max(int(height * across / down), width), height)
            if is_wider
            else (width, max(int(width * down / across), height))
        )
    return Box(int((size[0] - width) / 2), int((size[1] - height) / 2), width, height)


def read_sides(given: Any) -> Sides:
    if given is None:
        return None, None
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != 2:
        raise ArgumentTypeError(f"size must be (width, height), not {given!r}")
    width, height = given
    return (
        None if width is None else read_side("the width in size", width),
        None if height is None else read_side("the height in size", height),
    )


def _read_boxes(given: Any) -> Sequence[tuple[float, ...] | None]:
    if given is None:
        return [None]
    if type(given) is tuple and [*map(type, given)] == [int] * 4:
        return [given]
    boxes = numbers_on_host("crop", given)
    if boxes.shape != (0,) and (boxes.ndim not in (1, 2) or boxes.shape[-1] != 4):
        raise ArgumentTypeError(
            f"crop must be (x, y, width, height) or a list of those, but has shape {boxes.shape}"
        )
    return list(map(tuple, boxes.reshape(-1, 4).tolist()))


def numbers_on_host(name: str, given: Any) -> Any:
    """As float64. They must be checked before anything is written, so those on a device are fetched."""
    if isinstance(given, (list, tuple)) and any(not isinstance(each, _NUMPY_READS) for each in given):
        given = [numbers_on_host(name, each) for each in given]
    elif not isinstance(given, _NUMPY_READS):
        array = given.detach() if hasattr(given, "detach") else given
        view = library_of(array).view(array, None)
        if view.library.device(view, None):
            array = permute(array, range(len(view.library.spec(view).shape)), device="cpu")
            view = library_of(array).view(array, None)
        given = host_array(view)
    try:
        return np.asarray(given).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"{name} must hold real numbers in rows of one length, not {given!r}"
        ) from None
