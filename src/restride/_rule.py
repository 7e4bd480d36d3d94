"""What happens to each value on its way, as data. `_lower.body` turns it into code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from restride._dtypes import DType

MEAN, STD, INVERSE_STD, FILL = "mean", "std", "inverse_std", "fill"

SHORT_OPERAND = 4
"""Up to this many values travel with a kernel's arguments, which spares a GPU an upload."""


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

    def has(self, operand_name: str) -> bool:
        return any(operand.name == operand_name for operand in self.operands)

    @property
    def tracks(self) -> tuple[str, ...]:
        """The operands that differ from element to element."""
        return tuple(operand.name for operand in self.operands if operand.inline != 1)

    @property
    def normalises(self) -> bool:
        return self.has(MEAN) or self.has(STD) or self.has(INVERSE_STD)

    @property
    def keeps_values(self) -> bool:
        return self.src == self.dst and not (self.normalises or self.saturate)

    def __str__(self) -> str:
        if self.keeps_values:
            steps = [f"move {self.src.bits} bits"]
        else:
            steps = ["normalise"] * self.normalises + [f"{self.src} to {self.dst}"]
            steps += ["toward zero"] * self.toward_zero + ["saturated"] * self.saturate
        return ", ".join(["swap bytes"] * self.swap_src + steps + ["swap bytes"] * self.swap_dst)
