"""`Work`: one pass over memory, described with no formats, arrays or devices."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from restride._base.arithmetic import ceil_div
from restride._base.lazy import lazy
from restride._describe.indexes import moved_by
from restride._describe.nest import DST, SRC, Index, Lookup, Nest, build_nest, padded_axes, simplified
from restride._describe.placement import AxisPlacement, Digit, Placement
from restride._describe.rule import Rule
from restride._format.sampling import COPY, Resampling, Sampling

MEMBERS = "members"
"""The arrays of a `ListWork`, and the track that counts through them."""
_SLOWNESS_OF_RESIZING = 2


@dataclass(frozen=True, eq=False)
class Work:
    sizes: Mapping[str, int]
    rule: Rule
    target: Placement
    inputs: Mapping[str, Placement]
    """The source, and the operands that differ from element to element."""
    loader_traffic: int = 0
    """The bytes that a loader reads to make the source."""
    indexes: tuple[Index, ...] = ()
    """Along their axes, the sizes count ids, and the placements are still those of the whole arrays."""

    @property
    def source(self) -> Placement:
        return self.inputs[SRC]

    @property
    def arrays(self) -> dict[str, Placement]:
        return {DST: self.target, **self.inputs}

    @lazy
    def written(self) -> Placement:
        """The target as the loops see it: they do not move along an axis that ids reach."""
        slots = {
            index.axis: AxisPlacement((Digit(1, index.length, 0),))
            for index in self.indexes
            if index.side == DST and index.moves_array
        }
        return replace(self.target, axes={**self.target.axes, **slots}) if slots else self.target

    def reached(self, side: str) -> Placement:
        """The source or the target, as if the positions that ids reach lay in a row."""
        whole = self.source if side == SRC else self.target
        rows = {
            axis: AxisPlacement((Digit(1, self.sizes[axis], whole.axes[axis].digits[-1].stride),))
            for axis in (index.axis for index in self.indexes if index.side == side)
        }
        return replace(whole, axes={**whole.axes, **rows}) if rows else whole

    @property
    def traffic(self) -> int:
        """About how many bytes are read and written."""
        return (
            ceil_div(self.nest.positions * round(8 * sum(self.rule.element_bytes)), 8) + self.loader_traffic
        )

    @property
    def effort(self) -> int:
        """What threads have to share: the traffic, or more where pictures are resized, which is bound by arithmetic."""
        loader = self.rule.loader
        resizes = isinstance(loader, Resampling) or (isinstance(loader, Sampling) and loader.filter != COPY)
        return self.traffic * (_SLOWNESS_OF_RESIZING if resizes else 1)

    def valid_counters(self, axes: Container[str]) -> tuple[str, ...]:
        """The counters that tell padding from data along some axes."""
        pairs = zip(padded_axes(self.sizes, self.written), self.destination_nest.valid, strict=True)
        return tuple(bound.track for axis, bound in pairs if axis in axes)

    @lazy
    def nest(self) -> Nest:
        return self.nest_over(self.written, may_overshoot=True)

    @lazy
    def destination_nest(self) -> Nest:
        """A nest whose loops never overshoot, so that its nth position is the destination's nth element."""
        return self.nest_over(self.written, may_overshoot=False)

    def nest_over(self, written: Placement, *, may_overshoot: bool) -> Nest:
        """The loops over some of the axes that are written, at index 0 of the others."""
        arrays = self.arrays
        read, indexes, leads = dict(self.inputs), [], {}
        for index in self.indexes:
            lookups = []
            for name in moved_by(index, arrays):
                counter, (digits, lead) = f"{index.track}_{name}", arrays[name].axes[index.axis]
                lookups.append(Lookup(counter, name, simplified(digits, lead + index.extent)))
                leads[counter] = lead
                if name in read:
                    read[name] = read[name].without({index.axis})
            indexes.append(index._replace(lookups=tuple(lookups)))
            read[index.track] = Placement({index.axis: AxisPlacement((Digit(1, index.length, 1),))}, 1)
        nest = build_nest(self.sizes, written, read, may_overshoot=may_overshoot)
        return replace(nest, indexes=tuple(indexes)).shifted(leads) if indexes else nest


@dataclass(frozen=True, eq=False, kw_only=True)
class ListWork(Work):
    """Its source is several arrays with the same strides. `inputs[MEMBERS]` says which of them has an element."""

    room: int
    """How many the kernel can be passed."""
    alignment: int
    """What divides all their addresses."""
