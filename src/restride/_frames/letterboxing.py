"""Where a picture lies in a result."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._api import convert
from restride._base.errors import ArgumentError
from restride._frames.form import turning
from restride._frames.geometry import LETTERBOX, numbers_on_host, read_cuts, read_sides
from restride._frames.lists import Frames
from restride._interop.graph_breaks import ends_graph

_Pair = tuple[float, float]


class _Corner(NamedTuple):
    scale: float
    x: int
    y: int


class Letterbox(_Corner):
    """It unpacks as the picture's scale, and its corner (x, y) in the result.

    The methods take lists, or arrays of any library on any device. A box is (x, y, width, height). Points are
    pairs of x and y along the last axis, so corners (x1, y1, x2, y2) are points.
    """

    __module__ = "restride"
    _scales: _Pair
    """Across and down. The picture has whole pixels, so they differ slightly."""
    _origin: _Pair
    """Of the crop."""

    def points_in_frame(self, points: Any) -> Any:
        return self._mapped(points, are_boxes=False, goes_back=True)

    def points_in_result(self, points: Any) -> Any:
        return self._mapped(points, are_boxes=False, goes_back=False)

    def boxes_in_frame(self, boxes: Any) -> Any:
        return self._mapped(boxes, are_boxes=True, goes_back=True)

    def boxes_in_result(self, boxes: Any) -> Any:
        return self._mapped(boxes, are_boxes=True, goes_back=False)

    def _mapped(self, given: Any, *, are_boxes: bool, goes_back: bool) -> Any:
        array = (
            given if hasattr(given, "shape") else numbers_on_host("boxes" if are_boxes else "points", given)
        )
        array = array.reshape(0, 4 if are_boxes else 2) if tuple(array.shape) == (0,) else array
        *others, length = array.shape or (0,)
        if length != 4 if are_boxes else length % 2 or not length:
            wanted = "x, y, width and height" if are_boxes else "pairs of x and y"
            raise ArgumentError(f"the last axis must hold {wanted}, but the shape is {tuple(array.shape)}")
        scales = np.array(getattr(self, "_scales", (self.scale, self.scale)))
        zeros = np.array(self[1:]) - scales * getattr(self, "_origin", 0)
        # Either way it is (value - mean) / std, which `convert` does on any device.
        mean, std = (zeros, scales) if goes_back else (-zeros / scales, 1 / scales)
        mean = [*mean, 0, 0] if are_boxes else np.resize(mean, length)
        layout = string.ascii_uppercase[3:][: len(others)] + "C"
        dtype = "float64" if str(array.dtype).endswith("64") else "float32"
        return convert(array, layout, layout, mean=mean, std=np.resize(std, length), dtype=dtype)


@ends_graph
def letterbox(frame: Any, size: Sequence[int], *, crop: Any = None, rotate: int = 0) -> Letterbox:
    """Where `from_frame(frame, ..., size=size, fit="letterbox")` puts the picture, given this crop and turn."""
    forms = Frames(frame, None, seen_as=turning(rotate, False)).forms
    result, cuts = read_cuts([form.size for form in forms], crop, read_sides(size), LETTERBOX, may_cross=True)
    if len(set(cuts)) != 1:
        raise ArgumentError(
            "each picture has a letterbox of its own; ask for one frame and one box at a time"
        )
    pixels, picture, fractions, _ = cuts[0]
    x, y, width, height = fractions or (0, 0, pixels.width, pixels.height)
    found = Letterbox(min(result[0] / width, result[1] / height), picture.x, picture.y)
    found._scales, found._origin = (
        (picture.width / width, picture.height / height),
        (pixels.x + x, pixels.y + y),
    )
    return found
