"""Where a picture lies in a result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from restride._base.errors import ArgumentTypeError
from restride._frames.frame import Frame
from restride._frames.geometry import LETTERBOX, placed, read_crop, read_size
from restride._interop.graph_breaks import ends_graph


class Letterbox(NamedTuple):
    """A point (u, v) of the result is ((u - x) / scale, (v - y) / scale) of the frame, or of its crop."""

    scale: float
    x: int
    y: int


@ends_graph
def letterbox(frame: Frame, size: Sequence[int], *, crop: Sequence[int] | None = None) -> Letterbox:
    """Where `from_frame(frame, ..., size=size, fit="letterbox")` puts the picture. `size` is (width, height)."""
    if not isinstance(frame, Frame):
        raise ArgumentTypeError(f"expected a Frame, not {type(frame).__name__}")
    box, (width, height) = read_crop(crop, frame), read_size(size)
    x, y, _, _ = placed(box, (width, height), LETTERBOX)
    return Letterbox(min(width / box.width, height / box.height), x, y)
