"""How a group of weights gets its scale and its codes, as data. `lower.groups` turns it into code."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from restride._base.arithmetic import power_of_two_from
from restride._base.dtypes import DType

DIVIDE, TIES_UP, TIES_AWAY = "divide", "ties up", "ties away"
"""Ways to quantise. The last two are GGUF's, which multiply: their scale operand is the inverse."""

MIDDLE_CODE = 8
"""The zero point of symmetric 4-bit codes."""

WEIGHTS, FOUND_SCALES, COMPANIONS = "weights", "found_scales", "companions"
"""A loader's memories. A scale's companion is its zero point, or for GGUF the inverse of the unrounded scale."""


class Fit(Enum):
    """How a scale follows from a group's extremes."""

    SYMMETRIC = auto()
    """The first value of largest magnitude, over -8."""
    POSITIVE = auto()
    """The largest magnitude, over 7.5."""
    ASYMMETRIC = auto()
    Q4_0 = auto()
    Q8_0 = auto()

    @property
    def quantiser(self) -> str:
        return {Fit.Q4_0: TIES_UP, Fit.Q8_0: TIES_AWAY}.get(self, DIVIDE)

    @property
    def zero_point(self) -> int:
        """Unless each group has its own."""
        return 0 if self is Fit.Q8_0 else MIDDLE_CODE


class Reads(Enum):
    RUNS = auto()
    ELEMENTS = auto()
    BYTES = auto()


class Codes(NamedTuple):
    """How the codes of a group lie in its patch."""

    group: int
    dtype: DType
    pair_distance: int
    """How many inputs apart the two codes of a byte are."""
    follow_scale: bool
    """The patch is a record that starts with the scale, and the scale is stored nowhere else."""
    are_apart: bool
    """Each code is an element of the source. If not, its elements are the words that they make."""


class Grouping(NamedTuple):
    """A loader for which a patch is one group of weights. With `codes` it quantises that, and else it is its scale.

    A scale is NaN if one of its weights is not finite, and infinite if it overflows. Either sets the alarm.
    """

    dtype: DType
    fit: Fit
    scale_dtype: DType
    codes: Codes | None = None
    reads: Reads = Reads.RUNS
    is_swapped: bool = False

    @property
    def patch_bytes(self) -> int:
        """As the source's offsets count."""
        if self.codes is None:
            return self.scale_dtype.size
        group, dtype, _, follow_scale, are_apart = self.codes
        return (
            group
            if are_apart
            else power_of_two_from(group // dtype.per_byte + follow_scale * self.scale_dtype.size)
        )
