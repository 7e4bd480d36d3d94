"""What a call wants of its frames, once its arguments are read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from restride._format.sampling import BILINEAR, NEAREST
from restride._frames.geometry import Box, Cut, Size


class Warps(NamedTuple):
    inverses: Any
    """One for each picture."""
    has_perspective: bool


class Reading(NamedTuple):
    channels: str
    size: Size
    cuts: Sequence[Cut]
    """One for each picture, unless they are warped or an album's."""
    interpolation: str
    antialias: bool
    borders: Sequence[float]
    warps: Warps | None = None
    places: Sequence[Box] = ()
    """Of an album's pictures, in the result."""

    @property
    def pictures(self) -> int:
        return len(self.warps.inverses if self.warps else self.cuts or self.places)

    @property
    def has_weights(self) -> bool:
        return not self.warps and (self.antialias or self.interpolation not in (NEAREST, BILINEAR))
