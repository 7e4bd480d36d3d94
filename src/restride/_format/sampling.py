"""What shapes the code that reads or writes frames.

To the engine a frame is a float32 tensor that exists only a patch at a time. A patch is a few neighbouring
pixels with all their channels. `Sampling` computes the source's patches from a frame's bytes, and `Drawing`
turns the destination's patches into them, so that layouts, casts and padding are the engine's as ever.
"""

from __future__ import annotations

from typing import NamedTuple

from restride._format.pixels import UPRIGHT, Orientation, Pixels

COPY, NEAREST, BILINEAR, BICUBIC = "copy", "nearest", "bilinear", "bicubic"
LANCZOS, AREA, HAMMING = "lanczos", "area", "hamming"
CROP, BOX, AFFINE, PERSPECTIVE = "crop", "box", "affine", "perspective"
"""How a result's pixel finds its place in the frame. A box is a crop that may be fractional, or cross the edge."""


def channel_slots(channels: str) -> int:
    """A power of two, and so is a patch."""
    return 1 if len(channels) == 1 else 4


class FrameList(NamedTuple):
    room: int
    """How many frames a kernel's parameters have room for."""
    has_one_array: bool
    """All planes of a frame are in one array, and not each in its own."""
    has_records: bool = False
    """Each picture has its own size, crop and so on, in a table. With room for one frame, all come from that."""


class Sampling(NamedTuple):
    """A patch holds `width` pixels of one row, channel by channel."""

    pixels: Pixels
    channels: str
    filter: str
    starts_odd: bool
    """When copying: the first column of the frame that a patch takes is odd."""
    has_short_rows: bool
    """Some plane's rows have fewer bytes than a lane may load at once."""
    frames: FrameList
    width: int
    orientation: Orientation = UPRIGHT
    mapping: str = CROP
    has_scratch: bool = False
    """It runs on one of restride's own threads, and not on a GPU or in an export."""

    @property
    def patch_bytes(self) -> int:
        return channel_slots(self.channels) * self.width * 4


class Resampling(NamedTuple):
    """A resize along one axis and then along the other, by tables of weights. Those also say how the frame lies."""

    pixels: Pixels
    channels: str
    has_short_rows: bool
    frames: FrameList
    is_exact: bool
    """It works in bytes and fixed point, as Pillow does, and not in float32."""
    crosses: bool
    """A crop may cross the frame's edge."""

    @property
    def patch_bytes(self) -> int:
        return channel_slots(self.channels) * 4


class Drawing(NamedTuple):
    """A patch holds `blocks` neighbouring blocks of 2 x 2 pixels, by row, column, channel and then block."""

    pixels: Pixels
    channels: str
    frames: FrameList
    blocks: int
    has_aligned_rows: bool = False
    """All start on multiples of 8 bytes."""
    orientation: Orientation = UPRIGHT

    @property
    def patch_bytes(self) -> int:
        return 4 * channel_slots(self.channels) * self.blocks * 4
