"""Where each logical element of a particular array lies.

A format names an array's indices and the array brings the strides. Together they give a `Placement`:
for each axis, the digits of its index with the bytes that each digit moves. From here on nothing needs
to know whether the memory was a strided view, a texture or a flat buffer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import UINT8, DType
from restride._base.errors import ArgumentError
from restride._base.lazy import lazy
from restride._base.symbols import hint, is_known, larger, magnitude, smaller
from restride._format.notation import Piece
from restride._format.storage import Dimension, Sizes, Storage


class ArraySpec(NamedTuple):
    """All that planning needs to know about an array. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    byte_swapped: bool = False

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DType) -> ArraySpec:
        strides = [dtype.size * math.prod(shape[position + 1 :]) for position in range(len(shape))]
        return cls(tuple(shape), tuple(strides), dtype)

    @classmethod
    def scalar(cls, dtype: DType = UINT8) -> ArraySpec:
        return cls((), (), dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def is_byte_buffer(self) -> bool:
        return self.dtype == UINT8 and len(self.shape) == 1

    @property
    def is_dense(self) -> bool:
        wanted = ArraySpec.dense(self.shape, self.dtype).strides
        return 0 in self.shape or all(
            is_known(stride, dense) or extent == 1 or stride == dense
            for extent, stride, dense in zip(self.shape, self.strides, wanted, strict=True)
        )


class Span(NamedTuple):
    """A range of offsets. Unlike a `range`, it may hold symbols."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def __bool__(self) -> bool:
        return self.stop > self.start


class Digit(NamedTuple):
    """Index i moves i // step % extent * stride bytes; elements, if those share bytes."""

    step: int
    extent: int
    stride: int


class AxisPlacement(NamedTuple):
    digits: tuple[Digit, ...]
    """Smallest step first."""
    lead: int = 0
    """The padding before index 0."""

    @property
    def stored(self) -> int:
        """The extent with all padding."""
        return math.prod(digit.extent for digit in self.digits)


@dataclass(frozen=True)
class Placement:
    axes: Mapping[str, AxisPlacement]
    element_size: int
    per_byte: int = 1

    def without(self, axes: Container[str]) -> Placement:
        return replace(self, axes={name: axis for name, axis in self.axes.items() if name not in axes})

    @property
    def dimensions(self) -> list[tuple[int, int]]:
        """The extent and the stride of each digit that moves, fastest first."""
        digits = (
            digit for axis in self.axes.values() for digit in axis.digits if not is_known(digit.extent, 1)
        )
        return [
            (digit.extent, digit.stride)
            for digit in sorted(digits, key=lambda digit: magnitude(digit.stride))
        ]

    @lazy
    def span(self) -> Span:
        """From the lowest to the highest offset, padding included."""
        return span_of(self.dimensions, self.element_size)

    @lazy
    def in_bytes(self) -> Placement:
        """The bytes that hold the elements."""
        if self.per_byte == 1:
            return self
        within = [pair for pair in self.dimensions if pair[1] % self.per_byte]
        run = Digit(1, ceil_div(span_of(within, 1).stop, self.per_byte), 1)
        whole = (Digit(1, *pair) for pair in self.dimensions if pair[1] % self.per_byte == 0)
        digits = (run, *(digit._replace(stride=digit.stride // self.per_byte) for digit in whole))
        return Placement({"bytes": AxisPlacement(digits)}, 1)

    @property
    def may_overlap_itself(self) -> bool:
        spanned = self.element_size
        for extent, stride in self.dimensions:
            # An open extent may be 1 in this call, and its stride then ties with the next.
            if abs(stride) < spanned and extent != 1:
                return bool(self.span)
            spanned += (extent - 1) * abs(stride)
        return False


def span_of(dimensions: Sequence[tuple[int, int]], element_size: int) -> Span:
    if any(extent == 0 for extent, _ in dimensions):
        return Span(0, 0)
    reaches = [(extent - 1) * stride for extent, stride in dimensions]
    return Span(
        sum(smaller(reach, 0) for reach in reaches), sum(larger(reach, 0) for reach in reaches) + element_size
    )


def shown_extents(
    name: str, fmt: Storage, array: ArraySpec, known: Sizes, full: Container[str] = ()
) -> dict[str, int]:
    """The logical extents that an array's shape gives away: those of axes without blocks, or with `full` ones."""
    layout = fmt.layout
    if fmt.is_texture or _is_raw(fmt, array) or _may_hide_gaps(fmt, array):
        return {}
    if len(array.shape) == 1 and (len(layout.pieces) != 1 or layout.axes[0] in known):
        return {}
    shape = _in_elements(fmt, array).shape
    groups = match_shape(fmt, shape, known)
    if groups is None:
        if _fills_exactly(fmt, array, known):
            return {}
        raise _shape_error(name, fmt, array, known)
    stored: dict[str, int] = {}
    for (first, *_), extent in zip(groups, shape, strict=True):
        if first.axis in full or first.axis not in layout.blocked_axes:
            stored[first.axis] = stored.get(first.axis, 1) * extent
    return {axis: extent - sum(fmt.sides(axis)) for axis, extent in stored.items()}


def place(name: str, fmt: Storage, array: ArraySpec, sizes: Sizes, *, is_source: bool) -> Placement:
    """Check that an array can hold a tensor of this format and these sizes, and say where all of it lies."""
    dimensions = None if _is_raw(fmt, array) else _shaped_dimensions(name, fmt, array, sizes)
    if dimensions is not None:
        if fmt.has_gaps and not is_source:
            _check_has_gaps(name, fmt, array, dimensions, sizes)
        return _placement(fmt, dimensions)
    if len(array.shape) != 1 and not _fills_exactly(fmt, array, sizes):
        if fmt.packing.per_byte > 1 and array.dtype != UINT8:
            raise ArgumentError(
                f"{name} has {array.nbytes} bytes, but {fmt} at {spell_sizes(sizes)} takes {fmt.nbytes(sizes)}; "
                "check the layout and sizes"
            )
        raise _shape_error(name, fmt, array, sizes)
    if not array.is_dense:
        raise ArgumentError(f"{name} stands for a flat buffer of {fmt.layout}, so it must be contiguous")
    placement = own_placement(fmt, sizes)
    needed = placement.in_bytes.span.stop if is_source else fmt.nbytes(sizes)
    if array.nbytes < needed:
        raise ArgumentError(
            f"{name} is too short: it has {array.nbytes} bytes, but {fmt} at {spell_sizes(sizes)} takes {needed}"
        )
    return placement


def own_placement(fmt: Storage, sizes: Sizes) -> Placement:
    """The placement in memory that the format itself lays out."""
    return _placement(fmt, fmt.dimensions(sizes))


def spell_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{axis}={extent}" for axis, extent in sizes.items())


def _is_raw(fmt: Storage, array: ArraySpec) -> bool:
    """Whether an array is only storage, whose shape says nothing."""
    if fmt.has_gaps and (len(array.shape) < 2 or fmt.is_texture or fmt.packing.per_byte > 1):
        return True
    if fmt.packing.per_byte > 1:
        return array.dtype != UINT8 or len(array.shape) < 2
    return array.dtype.size != fmt.element.size


def _may_hide_gaps(fmt: Storage, array: ArraySpec) -> bool:
    """A buffer that was only reshaped has its gaps inside its dimensions, where they would pass for data."""
    if not fmt.has_gaps:
        return False
    has_gaps_after_rows = any(piece.axis in fmt.align for piece in fmt.layout.pieces[-2:-1])
    return (has_gaps_after_rows or bool(fmt.strides)) and array.is_dense


def _check_has_gaps(
    name: str, fmt: Storage, array: ArraySpec, dimensions: Sequence[Dimension], sizes: Sizes
) -> None:
    """An engine will read the result's memory as the format lays it out, whatever the array's strides say."""
    wanted = {each.piece: each.stride for each in fmt.dimensions(sizes)}
    if 0 not in array.shape and any(
        each.extent > 1 and each.stride != wanted[each.piece] for each in dimensions
    ):
        raise ArgumentError(
            f"{name} has strides {array.strides}, but {fmt} at {spell_sizes(sizes)} has {tuple(wanted.values())}; "
            f"pass an array with those, or a flat buffer of {fmt.nbytes(sizes)} bytes"
        )


def _fills_exactly(fmt: Storage, array: ArraySpec, sizes: Sizes) -> bool:
    """Packed elements may lie in integers of any shape. Bytes to spare would hint at rows that the format lacks."""
    if fmt.packing.per_byte == 1 or not sizes.keys() >= set(fmt.axes):
        return False
    return 0 <= array.nbytes - fmt.nbytes(sizes) < array.dtype.size


def _in_elements(fmt: Storage, array: ArraySpec) -> ArraySpec:
    """The last dimension of packed bytes counts elements, though its stride stays that of a whole byte."""
    per_byte = fmt.packing.per_byte
    if per_byte == 1:
        return array
    shape = (*array.shape[:-1], array.shape[-1] * per_byte)
    return array._replace(shape=shape, strides=tuple(stride * per_byte for stride in array.strides))


def _placement(fmt: Storage, dimensions: Sequence[Dimension]) -> Placement:
    def axis_placement(axis: str) -> AxisPlacement:
        digits = (
            Digit(piece.step, extent, stride) for piece, extent, stride in dimensions if piece.axis == axis
        )
        return AxisPlacement(
            tuple(sorted(digits, key=lambda digit: (digit.step, hint(digit.extent)))), lead=fmt.sides(axis)[0]
        )

    return Placement(
        {axis: axis_placement(axis) for axis in fmt.axes}, fmt.element.size, fmt.packing.per_byte
    )


def _shaped_dimensions(name: str, fmt: Storage, array: ArraySpec, sizes: Sizes) -> list[Dimension] | None:
    """The dimensions of an array that has the format's shape, or None if it has another."""
    if fmt.is_texture:
        return _texture_dimensions(name, fmt, array, sizes) if array.shape == fmt.shape(sizes) else None
    shape, strides, *_ = _in_elements(fmt, array)
    groups = match_shape(fmt, shape, sizes)
    if groups is None:
        return None
    unmerged = [_unmerge(fmt, group, stride, sizes) for group, stride in zip(groups, strides, strict=True)]
    if (per_byte := fmt.packing.per_byte) > 1:
        unmerged[-1] = _in_bundles(name, fmt, groups[-1], sizes, Digit(1, per_byte, 1), strides[-1])
    return [dimension for dimensions in unmerged for dimension in dimensions]


def _unmerge(fmt: Storage, pieces: Sequence[Piece], stride: int, sizes: Sizes) -> list[Dimension]:
    """The pieces that share one dimension of an array, fastest first."""
    dimensions = []
    for piece in reversed(pieces):
        dimensions.append(Dimension(piece, fmt.extent(piece, sizes), stride))
        stride *= dimensions[-1].extent
    return dimensions


def _texture_dimensions(name: str, fmt: Storage, array: ArraySpec, sizes: Sizes) -> list[Dimension]:
    pieces, bar = fmt.layout.pieces, fmt.layout.row_pieces
    row_stride, texel_stride, element_stride = _in_elements(fmt, array).strides
    if (per_byte := fmt.packing.per_byte) > 1:
        if element_stride != per_byte and array.shape[2] > 1:
            raise ArgumentError(f"the bytes of each texel of {name} must be contiguous")
        element_stride = 1
    texel = Digit(1, fmt.texel, element_stride)
    return _unmerge(fmt, pieces[:bar], row_stride, sizes) + _in_bundles(
        name, fmt, pieces[bar:], sizes, texel, texel_stride
    )


def _in_bundles(
    name: str, fmt: Storage, pieces: Sequence[Piece], sizes: Sizes, bundle: Digit, stride: int
) -> list[Dimension]:
    """Pieces whose elements come in bundles, texels or bytes, that have a stride of their own."""
    if (
        stride == bundle.extent * bundle.stride
        or math.prod(fmt.extent(piece, sizes) for piece in pieces) <= bundle.extent
    ):
        return _unmerge(fmt, pieces, bundle.stride, sizes)
    dimensions = []
    for piece, extent, elements in _unmerge(fmt, pieces, 1, sizes):
        if elements % bundle.extent == 0:
            dimensions.append(Dimension(piece, extent, elements // bundle.extent * stride))
            continue
        inside = min(extent, bundle.extent // elements)
        if bundle.extent % elements or extent % inside:
            raise ArgumentError(
                f"the texels or bytes of {name} cut across the pieces of {fmt.layout}, so its rows must be contiguous"
            )
        dimensions.append(Dimension(piece, inside, elements * bundle.stride))
        dimensions.append(Dimension(piece._replace(step=piece.step * inside), extent // inside, stride))
    return dimensions


def match_shape(fmt: Storage, shape: tuple[int, ...], known: Sizes) -> tuple[tuple[Piece, ...], ...] | None:
    """The pieces that each dimension holds. Adjacent pieces of one axis may share a dimension."""
    pieces = fmt.layout.pieces

    def fits(group: tuple[Piece, ...], extent: int) -> bool:
        axis = group[0].axis
        if axis in known or all(piece.size for piece in group):
            return extent == math.prod(fmt.extent(piece, known) for piece in group)
        if axis in fmt.layout.blocked_axes:
            return extent % math.prod(piece.size or 1 for piece in group) == 0
        return extent >= sum(fmt.sides(axis))

    @cache
    def match(first: int, dimension: int) -> tuple[tuple[Piece, ...], ...] | None:
        if first == len(pieces) or dimension == len(shape):
            return () if (first, dimension) == (len(pieces), len(shape)) else None
        neighbours = tuple(
            itertools.takewhile(lambda piece: piece.axis == pieces[first].axis, pieces[first:])
        )
        for count in range(1, len(neighbours) + 1):
            if fits(neighbours[:count], shape[dimension]):
                rest = match(first + count, dimension + 1)
                if rest is not None:
                    return (neighbours[:count], *rest)
        return None

    return match(0, 0)


def _shape_error(name: str, fmt: Storage, array: ArraySpec, known: Sizes) -> ArgumentError:
    known = {axis: known[axis] for axis in fmt.axes if axis in known}
    if len(known) == len(fmt.axes):
        expected = str(fmt.shape(known))
    else:
        extents = (fmt.extent(p, known) if p.size or p.axis in known else p.axis for p in fmt.layout.pieces)
        expected = f"({', '.join(map(str, extents))})"
    given = f" at {spell_sizes(known)}" if known else ""
    return ArgumentError(
        f"{name} has shape {array.shape}, but {fmt.layout}{given} has shape {expected}; check the layout and sizes"
    )
