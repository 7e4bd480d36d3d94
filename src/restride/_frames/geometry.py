"""Which part of a frame goes where in the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from restride._base.arguments import read_integer
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._frames.form import Form, read_side
from restride._frames.frame import Frame

STRETCH, LETTERBOX = "stretch", "letterbox"


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


def placed(crop: Box, size: tuple[int, int], fit: str) -> Box:
    """The picture within the result. If the border is odd, its right or bottom side is a pixel wider."""
    width, height = size
    if fit == LETTERBOX and width * crop.height <= height * crop.width:
        height = max(round(crop.height * width / crop.width), 1)
    elif fit == LETTERBOX:
        width = max(round(crop.width * height / crop.height), 1)
    return Box((size[0] - width) // 2, (size[1] - height) // 2, width, height)


def read_size(given: Any) -> tuple[int, int]:
    width, height = _numbers("size", given, ("width", "height"))
    return read_side("the width in size", width), read_side("the height in size", height)


def read_crop(given: Any, frame: Frame | Form) -> Box:
    width, height = (frame.width, frame.height) if isinstance(frame, Frame) else frame.size
    if given is None:
        return Box(0, 0, width, height)
    box = Box(*_numbers("crop", given, Box._fields))
    spans = ((box.x, box.width, width), (box.y, box.height, height))
    if not all(0 <= start < start + extent <= whole for start, extent, whole in spans):
        raise ArgumentError(
            f"crop {tuple(box)} is empty or reaches outside the {width} x {height} frame; "
            "it is (x, y, width, height)"
        )
    return box


def _numbers(name: str, given: Any, fields: Sequence[str]) -> list[int]:
    if type(given) is tuple and len(given) == len(fields) and all(type(each) is int for each in given):
        return list(given)
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != len(fields):
        raise ArgumentTypeError(f"{name} must be ({', '.join(fields)}), not {given!r}")
    return [read_integer(f"the {field} in {name}", value) for field, value in zip(fields, given, strict=True)]
