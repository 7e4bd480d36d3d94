"""The size that a processor gives a picture, and what it then cuts. Each rounding here is one of transformers'."""

from __future__ import annotations

import math
from collections.abc import Mapping

from restride._base.errors import ArgumentError
from restride._frames.form import MAX_SIDE
from restride._frames.geometry import Box, Cut, Size
from restride._frames.processors.config import CONVNEXT, Settings

_STRETCHED_FROM = 384
"""From this size on, ConvNext cuts nothing."""
_MAX_ASPECT = 200


def cut_for(frame: Size, settings: Settings) -> tuple[Size, Cut]:
    """With the size of the result, before any padding."""
    resized, crops = _resized(frame, settings)
    if not all(1 <= side <= MAX_SIDE for side in (*resized, *(settings.crop or ()))):
        raise ArgumentError(
            f"the processor would resize a picture of {frame[0]} x {frame[1]} to {resized[0]} x {resized[1]}, "
            f"but a side must have 1 to {MAX_SIDE} pixels"
        )
    picture = shown = Box(0, 0, *resized)
    size = resized
    for crop in filter(None, (*crops, settings.crop)):
        shown = Box(0, 0, *size)
        x, y = ((outer - inner) // 2 for outer, inner in zip(size, crop, strict=True))
        picture, shown = (box._replace(x=box.x - x, y=box.y - y) for box in (picture, shown))
        size = crop
    return size, Cut(Box(0, 0, *frame), picture, shown=shown)


def _resized(frame: Size, settings: Settings) -> tuple[Size, list[Size]]:
    """With any crop that belongs to the resize."""
    size = settings.size
    if size is None:
        return frame, []
    if settings.patches:
        unit = settings.patches.side * settings.patches.merged
        return _within_area(frame, unit, size["shortest_edge"], size["longest_edge"]), []
    if settings.family != CONVNEXT:
        return _to_size(frame, size), []
    side = size["shortest_edge"]
    if side >= _STRETCHED_FROM:
        return (side, side), []
    return _by_short_side(frame, int(side / settings.crop_share)), [(side, side)]


def _to_size(frame: Size, size: Mapping[str, int]) -> Size:
    if "height" in size:
        return size["width"], size["height"]
    if "max_height" in size:
        scale = min(size["max_width"] / frame[0], size["max_height"] / frame[1])
        return int(frame[0] * scale), int(frame[1] * scale)
    short, long, wanted = min(frame), max(frame), size["shortest_edge"]
    if long / short * wanted > size.get("longest_edge", math.inf):
        return _by_short_side(frame, size["longest_edge"] * short / long)
    return _by_short_side(frame, wanted)


def _by_short_side(frame: Size, wanted: float) -> Size:
    short, long = sorted(frame)
    if round(wanted) == short:
        return frame
    sides = round(wanted), int(wanted * long / short)
    return sides if frame[0] < frame[1] else sides[::-1]


def _within_area(frame: Size, unit: int, least: int, most: int) -> Size:
    """In whole units, and as near to its own size as those numbers of pixels allow."""
    if max(frame) / min(frame) > _MAX_ASPECT:
        raise ArgumentError(
            f"a picture is {frame[0]} x {frame[1]}, but one side may be at most {_MAX_ASPECT} times the other"
        )
    units, area = [round(side / unit) for side in frame], math.prod(frame)
    if math.prod(units) * unit**2 > most:
        units = [max(math.floor(side / math.sqrt(area / most) / unit), 1) for side in frame]
    elif math.prod(units) * unit**2 < least:
        units = [math.ceil(side * math.sqrt(least / area) / unit) for side in frame]
    return units[0] * unit, units[1] * unit
