"""Two layouts cut into one list of loops.

NCHW to NCHW4c, for float32 with N=1, C=6, H=5 and W=7, is

    for 2: dst+560 src+560 valid0+4
    for 35: dst+16 src+4
    for 4: dst+4 src+140 valid0+1
    fill unless 0 <= valid0 < 6

The loops visit every position of the destination once, padding included. Each step of a loop moves some
*tracks* by a constant: the byte offsets of the destination, the source and the operands, and counters for
the few things that are not linear:

- a `valid` counter says whether the position holds data or padding;
- an `exists` counter ends a loop that overshoots the destination, because the source's blocks are larger;
- a `Lookup` counter runs through the common period of blocks that do not nest, such as 3c and 4c.

Each axis is cut wherever any array has a digit, so that no index needs dividing; then loops that continue
one another on every track are merged. Names of axes end here, and so equal problems share a kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import DType
from restride._base.symbols import hint, is_known, known_divisor, larger, magnitude, smaller
from restride._describe.placement import AxisPlacement, Digit, Placement

SRC, DST = "src", "dst"

_Integers = TypeVar("_Integers", int, NDArray[np.int64])


class Tracks(Mapping[str, int]):
    """An immutable vector with one number for each track. Tracks that it does not list are 0."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, int] = {}) -> None:
        self._values = {track: value for track, value in values.items() if not is_known(value, 0)}

    def __getitem__(self, track: str) -> int:
        return self._values.get(track, 0)

    def __contains__(self, track: object) -> bool:
        return track in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        """In every call, where they hold symbols."""
        return (
            isinstance(other, Tracks)
            and self._values.keys() == other.keys()
            and all(is_known(value, other[track]) for track, value in self._values.items())
        )

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __add__(self, other: Mapping[str, int]) -> Tracks:
        return Tracks(self._values | {track: self[track] + value for track, value in other.items()})

    def __mul__(self, factor: int) -> Tracks:
        return Tracks({track: value * factor for track, value in self._values.items()})

    def __repr__(self) -> str:
        return " ".join(f"{track}{value:+}" for track, value in self._values.items())


class Loop(NamedTuple):
    extent: int
    steps: Tracks


class Bound(NamedTuple):
    """Holds where 0 <= track < limit."""

    track: str
    limit: int


class Lookup(NamedTuple):
    """Adds the offset of a counter's digits to an array's track. The last digit does not wrap."""

    counter: str
    array: str
    digits: tuple[Digit, ...]

    def offset(self, counter: _Integers) -> _Integers:
        *wrapping, last = self.digits
        lower = (counter // step % extent * stride for step, extent, stride in wrapping)
        return sum(lower, counter // last.step * last.stride)


class Index(NamedTuple):
    """A table of ids for one axis of one side, and the track that counts through it. See `indexes`."""

    track: str
    side: str
    axis: str
    dtype: DType
    length: int
    stride: int
    extent: int
    """Ids must be below this."""
    is_checked: bool
    """The host has seen the ids, so a kernel has nothing to report."""
    moves_array: bool = True
    """If not, it moves only its side's scales: that side's positions have been put in a row, to cross the bus."""
    lookups: tuple[Lookup, ...] = ()
    """For each array that it moves. Their counters start at the nest's origin, and an id is added to them."""


@dataclass(frozen=True)
class Nest:
    loops: tuple[Loop, ...]
    """Fastest in the destination first."""
    origin: Tracks
    valid: tuple[Bound, ...] = ()
    exists: tuple[Bound, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    indexes: tuple[Index, ...] = ()

    @property
    def all_lookups(self) -> tuple[Lookup, ...]:
        return (*self.lookups, *(lookup for index in self.indexes for lookup in index.lookups))

    @property
    def is_open(self) -> bool:
        """Whether any of its numbers is a symbol."""
        numbers = [*self.origin.values(), *(bound.limit for bound in (*self.valid, *self.exists))]
        numbers += (number for extent, steps in self.loops for number in (extent, *steps.values()))
        numbers += (number for lookup in self.all_lookups for digit in lookup.digits for number in digit)
        return not all(type(number) is int for number in numbers)

    @property
    def positions(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    def reach(self, track: str) -> tuple[int, int]:
        """The lowest and the highest value that the loops give a track."""
        low, high = reach(self.loops, track)
        return self.origin[track] + low, self.origin[track] + high

    def is_multiple(self, track: str, size: int) -> bool:
        """Whether every value of a track is a multiple of `size`."""
        return known_divisor(self.origin[track]) % size == 0 and self.steps_by(track, size)

    def steps_by(self, track: str, size: int) -> bool:
        """Whether a track moves only by multiples of `size`."""
        return self.step_divisor(track) % size == 0

    def step_divisor(self, track: str) -> int:
        looked_up = (
            digit.stride for lookup in self.all_lookups if lookup.array == track for digit in lookup.digits
        )
        return known_divisor(*(loop.steps[track] for loop in self.loops), *looked_up)

    def shifted(self, by: Mapping[str, int]) -> Nest:
        return replace(self, origin=self.origin + by)

    def with_numbers(self, change: Callable[[int], int]) -> Nest:
        """With a function applied to each extent, step and limit, but for those of lookups."""

        def changed(tracks: Tracks) -> Tracks:
            return Tracks({track: change(value) for track, value in tracks.items()})

        valid, exists = (
            tuple(Bound(track, change(limit)) for track, limit in each) for each in (self.valid, self.exists)
        )
        loops = tuple(Loop(change(extent), changed(steps)) for extent, steps in self.loops)
        return Nest(loops, changed(self.origin), valid, exists, self.lookups)

    def __str__(self) -> str:
        lines = [f"from {self.origin}"] if self.origin else []
        lines += [f"for {loop.extent}: {loop.steps}" for loop in reversed(self.loops)]
        lines += [f"{lookup.array} += digits of {lookup.counter}" for lookup in self.lookups]
        lines += [
            f"{lookup.array} += digits of the id at {index.track}, if that is below {index.extent}"
            for index in self.indexes
            for lookup in index.lookups
        ]
        lines += [f"skip unless {bound.track} < {bound.limit}" for bound in self.exists]
        lines += [f"fill unless 0 <= {bound.track} < {bound.limit}" for bound in self.valid]
        return "\n".join(lines) or "one element"


def reach(loops: Iterable[Loop], track: str) -> tuple[int, int]:
    """How far below and above its start some loops take a track."""
    moves = [(loop.extent - 1) * loop.steps[track] for loop in loops]
    return sum(smaller(move, 0) for move in moves), sum(larger(move, 0) for move in moves)


def build_nest(
    sizes: Mapping[str, int],
    target: Placement,
    inputs: Mapping[str, Placement],
    *,
    may_overshoot: bool = True,
) -> Nest:
    """The loops that write all of `target`, reading each of `inputs` on the track of its name."""
    nest = Nest((), Tracks())
    for axis, written in target.axes.items():
        read = {name: placement.axes[axis] for name, placement in inputs.items() if axis in placement.axes}
        nest = _add_axis(nest, sizes[axis], written, read, may_overshoot=may_overshoot)
    # An axis that only an input has is at index 0, which padding may still move.
    for name, placement in inputs.items():
        for axis in placement.axes.keys() - target.axes.keys():
            digits, lead = placement.axes[axis]
            nest = nest.shifted(
                {name: sum(lead // step % extent * stride for step, extent, stride in digits)}
            )
    return replace(nest, loops=merge_loops(nest.loops))


def padded_axes(sizes: Mapping[str, int], target: Placement) -> list[str]:
    """Each has a `valid` counter, in this order."""
    return [name for name, axis in target.axes.items() if not is_known(axis.stored, sizes[name])]


def merge_loops(loops: Iterable[Loop]) -> tuple[Loop, ...]:
    merged: list[Loop] = []
    moving = (loop for loop in loops if not is_known(loop.extent, 1))
    # A loop that does not move the destination counts through its ids, and goes outermost.
    for loop in sorted(moving, key=lambda loop: (DST not in loop.steps, magnitude(loop.steps[DST]))):
        if merged and loop.steps == merged[-1].steps * merged[-1].extent:
            merged[-1] = Loop(merged[-1].extent * loop.extent, merged[-1].steps)
        else:
            merged.append(loop)
    return tuple(merged)


def _add_axis(
    nest: Nest, size: int, written: AxisPlacement, read: Mapping[str, AxisPlacement], *, may_overshoot: bool
) -> Nest:
    stored = written.stored
    if stored == 0:
        return replace(nest, loops=(*nest.loops, Loop(0, Tracks())))
    # Each track is a set of digits of the stored index; the last of them does not wrap.
    tracks = {DST: simplified(written.digits, stored)}
    cuts = {digit.step for digit in tracks[DST]}

    for name, placement in read.items():
        digits = simplified(placement.digits, placement.lead + size)
        last = digits[-1]
        whole_blocks, phase = divmod(placement.lead - written.lead, last.step)
        nest = nest.shifted({name: whole_blocks * last.stride})
        period = math.lcm(last.step, *cuts)
        can_cut = may_overshoot or is_known(stored % period, 0)
        if can_cut and phase == 0 and _each_divides_the_next(cuts | {digit.step for digit in digits}):
            tracks[name] = digits
        else:
            # The counter runs through one period of the blocks, or failing that through the whole axis.
            counter = f"phase{len(nest.lookups)}"
            tracks[name] = (Digit(period, 0, period // last.step * last.stride),) if can_cut else ()
            tracks[counter] = (
                (Digit(1, period, 1), Digit(period, 0, 0)) if can_cut else (Digit(1, stored, 1),)
            )
            nest = replace(nest, lookups=(*nest.lookups, Lookup(counter, name, digits))).shifted(
                {counter: phase}
            )
        cuts |= {digit.step for digit in tracks[name] if _is_reached(digit, stored)}

    steps = sorted(cuts)
    if not is_known(stored % steps[-1], 0):
        bound = Bound(f"exists{len(nest.exists)}", stored // tracks[DST][-1].step)
        tracks[bound.track] = (Digit(tracks[DST][-1].step, bound.limit, 1),)
        nest = replace(nest, exists=(*nest.exists, bound))
    if not is_known(stored, size):
        bound = Bound(f"valid{len(nest.valid)}", size)
        tracks[bound.track] = (Digit(1, stored, 1),)
        nest = replace(nest, valid=(*nest.valid, bound)).shifted({bound.track: -written.lead})

    loops = (
        Loop(ceil_div(end, step), Tracks({name: _stride_at(digits, step) for name, digits in tracks.items()}))
        for step, end in itertools.pairwise([*steps, stored])
    )
    return replace(nest, loops=(*nest.loops, *loops))


def simplified(digits: Sequence[Digit], used: int) -> tuple[Digit, ...]:
    """Drop the digits that are 0 for all indices below `used`, and join those that continue one another."""
    kept: list[Digit] = []
    for digit in digits:
        if is_known(digit.extent, 1) or not _is_reached(digit, used):
            continue
        if kept and is_known(digit.stride, kept[-1].stride * kept[-1].extent):
            kept[-1] = kept[-1]._replace(extent=kept[-1].extent * digit.extent)
        else:
            kept.append(digit)
    return tuple(kept) or (Digit(1, 1, 0),)


def _is_reached(digit: Digit, used: int) -> bool:
    """Whether an index below `used` moves it. To say that it does is never wrong, so that needs no guard."""
    if is_known(digit.step, 1):
        return not is_known(used, 1)
    return hint(digit.step) < hint(used) or digit.step < used


def _each_divides_the_next(cuts: set[int]) -> bool:
    return all(larger % smaller == 0 for smaller, larger in itertools.pairwise(sorted(cuts)))


def _stride_at(digits: Sequence[Digit], step: int) -> int:
    """How far a track moves when the index grows by `step`, which lies within one of its digits."""
    return next((step // digit.step * digit.stride for digit in reversed(digits) if digit.step <= step), 0)
