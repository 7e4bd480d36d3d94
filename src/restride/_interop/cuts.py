"""Where a tensor can be cut into chunks that convert on their own.

Take NCHW4c to NCHW16c. Each array has a dimension that runs along C, so both can be cut there, but only
at multiples of 16 channels: anywhere else a block would straddle two chunks. The dimensions 4c and 16c are
never cut.

In general an axis can be cut if, in both arrays, its outer piece is the slowest piece of a dimension.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from restride._base.arithmetic import round_down
from restride._base.dtypes import UINT8
from restride._describe.placement import ArraySpec, match_shape
from restride._format.notation import Piece
from restride._format.storage import Sizes, Storage


class Run(NamedTuple):
    """The dimension of an array that runs along an axis."""

    dimension: int
    step: int
    """The indices of the axis in one whole block."""
    items: Fraction
    """How far one such block moves along the dimension. Less than 1 where elements share a byte or a texel."""
    lead: int
    """The padding before index 0."""

    @property
    def period(self) -> int:
        return self.step * self.items.denominator

    def position_of(self, index: int) -> int:
        return int((index + self.lead) * self.items / self.step)

    def index_at(self, position: int) -> int:
        return round(position * self.step / self.items) - self.lead


def runs(fmt: Storage, array: ArraySpec, sizes: Sizes) -> dict[str, Run]:
    """For each axis that has one."""
    if array.dtype.bits < 8:
        fmt = fmt.with_dtype(UINT8)
    found = {}
    for dimension, pieces in enumerate(
        _pieces_by_dimension(fmt, array, sizes) if 0 not in sizes.values() else ()
    ):
        # Even a piece of extent 1 brings gaps, where the format has any.
        slowest = next(
            (piece for piece in pieces if fmt.has_gaps or fmt.extent(piece, sizes) > 1),
            None,
        )
        if slowest is None or slowest.size:
            continue
        if len(array.shape) == 1:
            stride = next(each.stride for each in fmt.dimensions(sizes) if each.piece == slowest)
            items = Fraction(stride, fmt.packing.per_byte * array.dtype.size)
        else:
            items = Fraction(array.shape[dimension], fmt.extent(slowest, sizes))
        found[slowest.axis] = Run(dimension, slowest.step, items, fmt.sides(slowest.axis)[0])
    return found


def _pieces_by_dimension(fmt: Storage, array: ArraySpec, sizes: Sizes) -> Sequence[Sequence[Piece]]:
    pieces, bar = fmt.layout.pieces, fmt.layout.row_pieces
    if len(array.shape) == 1:
        return [pieces]
    if fmt.packing.per_byte > 1 and (array.dtype, array.shape) != (UINT8, fmt.shape(sizes)):
        return []
    if fmt.is_texture:
        return [pieces[:bar], pieces[bar:]]
    if len(array.shape) == len(pieces):
        return [[piece] for piece in pieces]
    return match_shape(fmt, array.shape, sizes) or []


def cuts_near(
    chunks: Sequence[int], source: Run, target: Run, extent: int, scale_blocks: Iterable[int]
) -> list[int]:
    """The indices, from 0 to the extent, that lie nearest to where the source is already cut."""
    first, period = 0, 1
    for lead, multiple in [
        *((run.lead, run.period) for run in (source, target)),
        *((0, block) for block in scale_blocks),
    ]:
        common = math.lcm(period, multiple)
        fitting = next(
            (index for index in range(first, common, period) if (index + lead) % multiple == 0), None
        )
        if fitting is None:
            return [0, extent]
        first, period = fitting, common
    wanted = map(source.index_at, itertools.accumulate(chunks[:-1]))
    nearest = {first + round_down(index - first + period // 2, period) for index in wanted}
    return [0, *sorted(index for index in nearest if 0 < index < extent), extent]


def chunk_lengths(
    shape: Sequence[int], along: dict[str, Run], cuts: dict[str, list[int]]
) -> list[tuple[int, ...]]:
    """For each dimension of an array."""
    lengths: list[tuple[int, ...]] = [(extent,) for extent in shape]
    for axis, indices in cuts.items():
        run = along[axis]
        edges = [0, *map(run.position_of, indices[1:-1]), shape[run.dimension]]
        lengths[run.dimension] = tuple(stop - start for start, stop in itertools.pairwise(edges))
    return lengths
