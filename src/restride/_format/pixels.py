"""Pixel formats: where the samples of each pixel lie in a frame's planes."""

from __future__ import annotations

import math
from typing import NamedTuple

from restride._base.arithmetic import ceil_div

LUMA, GRAY = "Y", "L"
"""As channels of a tensor: the luma plane as it is, and a weighted sum of R, G and B."""
FILLER = "X"
"""As a component: the unused byte of bgr0 and its kin."""


class Component(NamedTuple):
    """The sample for pixel (x, y) is `offset + (x >> x_shift) * step` bytes into row `y >> y_shift` of a plane."""

    name: str
    plane: int
    offset: int
    step: int
    x_shift: int = 0
    y_shift: int = 0


class Pixels(NamedTuple):
    components: tuple[Component, ...]
    bits: int = 8
    """More than 8 lie in two little-endian bytes. 32 are a float."""
    has_fields: bool = False
    """Interlaced 4:2:0, in which rows 0 and 2 share the first row of chroma, and rows 1 and 3 the second."""
    has_low_bits: bool = False
    """A sample is the low bits of its bytes, and not the high ones."""
    is_yuv: bool = False
    """It stays so when only the luma is taken."""
    is_on_white: bool = False
    """Colours are those of the picture laid over white, rounded."""

    @property
    def sample_bytes(self) -> int:
        return ceil_div(self.bits, 8)

    @property
    def shift(self) -> int:
        """The unused bits below a sample."""
        return 0 if self.has_low_bits else 8 * self.sample_bytes - self.bits

    @property
    def is_float(self) -> bool:
        return self.bits == 32

    @property
    def is_data(self) -> bool:
        """Grey and RGB of 16 bits or more may be depths or labels, so their values are not scaled to 0 to 255."""
        return self.bits >= 16 and not self.is_yuv

    @property
    def is_gray(self) -> bool:
        return LUMA in self.names and not self.is_yuv

    @property
    def highest_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def highest(self) -> float:
        """Of a value in a tensor."""
        return math.inf if self.is_float else 65535 if self.is_data else 255

    @property
    def opaque(self) -> float:
        return 1 if self.is_float else self.highest

    @property
    def names(self) -> str:
        return "".join(component.name for component in self.components)

    @property
    def planes(self) -> range:
        return range(1 + max([component.plane for component in self.components]))

    def in_plane(self, plane: int) -> list[Component]:
        return [component for component in self.components if component.plane == plane]

    @property
    def has_no_gaps(self) -> bool:
        """Whether each byte of a row belongs to one of its samples."""
        return all(
            sum(self.sample_bytes * (2 >> each.x_shift) for each in components)
            == first.step * (2 >> first.x_shift)
            for components in map(self.in_plane, self.planes)
            for first in components[:1]
        )

    def only(self, names: str) -> Pixels:
        return self._replace(components=tuple(each for each in self.components if each.name in names))

    def row_bytes(self, plane: int, width: int) -> int:
        """Up to the end of the last sample."""
        ends = (each.offset + (width - 1 >> each.x_shift) * each.step for each in self.in_plane(plane))
        return max(ends) + self.sample_bytes

    def rows(self, plane: int, height: int) -> int:
        return (height - 1 >> self.in_plane(plane)[0].y_shift) + 1


class Orientation(NamedTuple):
    """What makes the stored picture upright: a clockwise turn, and then an exchange of left and right.

    a b c    turned by 90:  d a    and mirrored:  a d
    d e f                   e b                   b e
                            f c                   c f
    """

    rotate: int = 0
    mirror: bool = False

    @property
    def transposes(self) -> bool:
        """Whether upright rows are stored as columns."""
        return self.rotate in (90, 270)

    @property
    def reverses_x(self) -> bool:
        """Whether going right in the upright picture goes backwards in the stored one."""
        return (self.rotate in (90, 180)) != self.mirror

    @property
    def reverses_y(self) -> bool:
        return self.rotate in (180, 270)

    def then(self, other: Orientation) -> Orientation:
        """Seen in a mirror, a turn goes the other way."""
        turn = -other.rotate if self.mirror else other.rotate
        return Orientation((self.rotate + turn) % 360, self.mirror != other.mirror)


UPRIGHT = Orientation()
