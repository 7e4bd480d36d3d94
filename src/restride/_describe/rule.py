"""What happens to each value on its way, as data. `lower.body` turns it into code."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from restride._base.dtypes import UNPACKED, DType, Packing
from restride._format.quant import USUAL_CODING, Coding
from restride._format.sampling import Drawing, Resampling, Sampling

SRC_SCALE, SRC_ZERO_POINT = "src_scale", "src_zero_point"
MEAN, STD, INVERSE_STD = "mean", "std", "inverse_std"
OUTPUT_STD, OUTPUT_MEAN = "output_std", "output_mean"
DST_SCALE, DST_ZERO_POINT = "dst_scale", "dst_zero_point"
FILL = "fill"
ZERO_POINTS = (SRC_ZERO_POINT, DST_ZERO_POINT)

SIDES = {SRC_SCALE: "src", SRC_ZERO_POINT: "src", DST_SCALE: "dst", DST_ZERO_POINT: "dst"}
"""The format whose quant each of these comes from."""
_SPOKEN = {
    **dict.fromkeys((SRC_SCALE, DST_SCALE), "scale"),
    **dict.fromkeys((SRC_ZERO_POINT, DST_ZERO_POINT), "zero_point"),
    **dict.fromkeys((INVERSE_STD, OUTPUT_STD), STD),
    OUTPUT_MEAN: MEAN,
}

SHORT_OPERAND = 4
"""Up to this many values travel with a kernel's arguments, which spares a GPU an upload."""


class Grouping(NamedTuple):
    """A loader for which a patch is the codes of one group of weights."""

    encode: Hashable
    """How they are found, in the lowering's terms."""
    group: int
    patch_bytes: int
    """As the source's offsets count."""


Loader = Sampling | Resampling | Grouping


def spoken_name(operand: str) -> str:
    """As the caller knows it."""
    return _SPOKEN.get(operand, operand)


class Operand(NamedTuple):
    """Run-time data that the rule reads, on the nest's track of the same name."""

    name: str
    dtype: DType
    inline: int = 0
    """How many values the arguments have room for, or 0 if they lie in memory of their own."""


@dataclass(frozen=True)
class Rule:
    src: DType
    dst: DType
    operands: tuple[Operand, ...] = ()
    toward_zero: bool = False
    saturate: bool = False
    swap_src: bool = False
    swap_dst: bool = False
    src_packing: Packing = UNPACKED
    dst_packing: Packing = UNPACKED
    loader: Loader | None = None
    """If the source lies nowhere, but is computed a patch at a time."""
    drawing: Drawing | None = None
    """If the destination stands for frames."""
    accepts: tuple[int, int] | None = None
    """If given, a value outside this range sets the alarm, as it stands before it is cast or quantised."""
    is_wide: bool = False
    """Its arithmetic is in float64, not float32."""
    fill_bounds: tuple[str, ...] | None = None
    """If padding holds its block's zero point: the counters outside whose bounds there is no block."""
    coding: Coding = USUAL_CODING
    has_inverse_scale: bool = False
    """The destination's scale comes as its inverse, which the host has worked out."""

    def has(self, operand_name: str) -> bool:
        return any(operand.name == operand_name for operand in self.operands)

    def operand(self, name: str) -> Operand:
        return next(operand for operand in self.operands if operand.name == name)

    @property
    def tracks(self) -> tuple[str, ...]:
        """The operands that differ from element to element."""
        return tuple(operand.name for operand in self.operands if operand.inline != 1)

    @property
    def normalises(self) -> bool:
        return any(map(self.has, (MEAN, STD, INVERSE_STD, OUTPUT_MEAN, OUTPUT_STD)))

    @property
    def computes(self) -> bool:
        """Whether values pass through arithmetic."""
        return any(operand.name != FILL for operand in self.operands)

    @property
    def truncates_codes(self) -> bool:
        """Ties go away from zero by adding almost a half, and then truncating."""
        return self.toward_zero or self.coding.half_away

    @property
    def keeps_values(self) -> bool:
        return self.src == self.dst and not (self.computes or self.saturate or self.accepts)

    def is_within_patch(self, src_step: int, dst_step: int) -> bool:
        """Whether a loop stays inside a patch that must be made, or drawn, as a whole."""
        if isinstance(self.loader, Grouping):
            return src_step < self.src_unit
        return self.drawing is not None and dst_step < self.dst_unit

    @property
    def src_unit(self) -> int:
        """The least of the source that can be read, as offsets count; 1 if any element can."""
        return self.loader.patch_bytes if self.loader else self.src_packing.per_byte

    @property
    def dst_unit(self) -> int:
        """The least of the destination that can be written, likewise."""
        return self.drawing.patch_bytes if self.drawing else self.dst_packing.per_byte

    @property
    def element_bytes(self) -> tuple[float, float]:
        """The memory that one element takes in the source, and in the destination."""
        return self.src.size / self.src_packing.per_byte, self.dst.size / self.dst_packing.per_byte

    def __str__(self) -> str:
        if self.keeps_values:
            steps = [f"move {self.src.bits} bits"]
        else:
            steps = ["dequantise"] * self.has(SRC_SCALE) + ["normalise"] * self.normalises
            steps += [f"quantise{self.coding}"] * self.has(DST_SCALE) + [f"{self.src} to {self.dst}"]
            steps += ["toward zero"] * self.toward_zero + ["saturated"] * self.saturate
        return ", ".join(["swap bytes"] * self.swap_src + steps + ["swap bytes"] * self.swap_dst)
