"""The chunks of a Dask array and of its result: the legal cuts that lie nearest to the array's own.

Dask cuts an array's dimensions, so an axis can be cut only if, in both arrays, its outer piece is the slowest
piece of a dimension. From NCHW4c to NCHW16c, both have one that runs along C; 4c and 16c are never cut.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from restride._base.arithmetic import round_down
from restride._base.dtypes import UINT8
from restride._describe.cuts import Cuts, array_cuts, common_cuts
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
    def cuts(self) -> Cuts | None:
        return array_cuts(self.step, self.items.numerator, self.items.denominator, lead=self.lead)

    def position_of(self, index: int) -> int:
        return int((index + self.lead) * self.items / self.step)

    def index_at(self, position: int) -> int:
        return round(position * self.step / self.items) - self.lead


def runs(fmt: Storage, array: ArraySpec, sizes: Sizes) -> dict[str, Run]:
    """For each axis that has one."""
    if 0 in sizes.values():
        return {}
    if array.dtype.bits < 8:
        fmt = fmt.with_dtype(UINT8)
    found = {}
    for dimension, pieces in enumerate(_pieces_by_dimension(fmt, array, sizes)):
        # Even a piece of extent 1 brings gaps, where the format has any.
        slowest = next((piece for piece in pieces if fmt.has_gaps or fmt.extent(piece, sizes) > 1), None)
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
    cuts = common_cuts(source.cuts, target.cuts, *map(Cuts, scale_blocks))
    if cuts is None:
        return [0, extent]
    wanted = map(source.index_at, itertools.accumulate(chunks[:-1]))
    nearest = {round_down(index + cuts.lead + cuts.period // 2, cuts.period) - cuts.lead for index in wanted}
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
