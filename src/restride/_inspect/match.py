"""`Match`: what `identify` has found, as data and in plain words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from restride._describe.placement import spell_sizes
from restride._format.formats import Format

Values = Literal["equal", "nearest", "toward_zero", "close"]


@dataclass(frozen=True)
class Match:
    """A format that explains a dump."""

    format: Format
    """With a quant, if the dump holds scaled integers."""
    presets: tuple[str, ...]
    """The presets with this layout."""
    values: Values
    """Whether the dump's values are the reference's, the reference's after a rounding, or neither."""
    error: float
    """The largest difference between finite values, apart from those that count as differing."""
    spare_bytes: int
    """How many bytes follow the tensor."""
    header_bytes: int = 0
    """How many come before it."""
    reversed_axes: tuple[str, ...] = ()
    """Those along which the dump runs backwards."""
    noise: str | None = None
    """The narrower dtype that would explain values that are only close."""
    differing: int = 0
    """How many values are plain wrong."""
    first_differing: Mapping[str, int] | None = field(default=None, hash=False)
    """The index of the first of those in the reference."""
    nans: int = 0
    """How many of them are NaN in the dump."""
    clamped: int = 0
    """How many of the reference's values lie beyond the range of scaled integers."""

    @property
    def notes(self) -> tuple[str, ...]:
        """All that was found beside the layout, in plain words."""
        notes = [f"{axis} is reversed" for axis in self.reversed_axes]
        if self.header_bytes:
            notes.append(f"after a header of {self.header_bytes:,} byte{'s' * (self.header_bytes > 1)}")
        if quant := self.format.quant:
            zero_point = f" and zero point {quant.zero_point}" if quant.zero_point else ""
            notes.append(f"{self.format.dtype} with scale {quant.scale:g}{zero_point}")
        if self.clamped:
            notes.append(f"{self.clamped:,} value{' is' if self.clamped == 1 else 's are'} clamped")
        if self.noise:
            notes.append(f"noise as from {self.noise}")
        if self.first_differing is not None:
            count = (
                "1 value differs," if self.differing == 1 else f"{self.differing:,} values differ, the first"
            )
            are_nan = "it is" if self.differing == 1 else "all are" if self.nans == self.differing else None
            nans = f" ({are_nan or f'{self.nans:,} of them'} NaN)" * bool(self.nans)
            notes.append(f"{count} at {spell_sizes(self.first_differing)}{nans}")
        return tuple(notes)
