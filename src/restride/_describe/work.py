"""`Work`: one pass over memory, described with no formats, arrays or devices."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

from restride._base.arithmetic import ceil_div
from restride._base.lazy import lazy
from restride._describe.nest import SRC, Nest, build_nest, padded_axes
from restride._describe.placement import Placement
from restride._describe.rule import Rule


@dataclass(frozen=True, eq=False)
class Work:
    sizes: Mapping[str, int]
    rule: Rule
    target: Placement
    inputs: Mapping[str, Placement]
    """The source, and the operands that differ from element to element."""
    loader_traffic: int = 0
    """The bytes that a loader reads to make the source."""

    @property
    def source(self) -> Placement:
        return self.inputs[SRC]

    @property
    def traffic(self) -> int:
        """About how many bytes are read and written."""
        return (
            ceil_div(self.nest.positions * round(8 * sum(self.rule.element_bytes)), 8) + self.loader_traffic
        )

    def valid_counters(self, axes: Container[str]) -> tuple[str, ...]:
        """The counters that tell padding from data along some axes."""
        pairs = zip(padded_axes(self.sizes, self.target), self.destination_nest.valid, strict=True)
        return tuple(bound.track for axis, bound in pairs if axis in axes)

    @lazy
    def nest(self) -> Nest:
        return build_nest(self.sizes, self.target, self.inputs)

    @lazy
    def destination_nest(self) -> Nest:
        """A nest whose loops never overshoot, so that its nth position is the destination's nth element."""
        return build_nest(self.sizes, self.target, self.inputs, may_overshoot=False)
