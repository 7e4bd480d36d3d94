"""Cutting a conversion into boxes that fit in memory.

A box is a range of indices along each axis. Its part of a file, gathered into a buffer, is a small tensor of
the same format, so the engine converts it like any other. Slabs of the result would be simpler, but each
slab of a transpose takes a little of every row of the source. Boxes are shaped to give long runs in both.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from restride._base.arithmetic import ceil_div, round_down, round_up
from restride._cli.files.region import Runs
from restride._describe.cuts import Cuts, array_cuts, common_cuts
from restride._format.formats import Format, storage_of
from restride._format.storage import Sizes


class FileBox(NamedTuple):
    indices: Mapping[str, range]
    src: Format
    dst: Format
    reads: Runs
    writes: Runs

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: len(indices) for axis, indices in self.indices.items()}


class _Dimension(NamedTuple):
    axis: str
    step: int
    extent: int
    stride_bits: int
    is_outer: bool


def cut_into_boxes(src: Format, dst: Format, sizes: Sizes, max_bytes: int) -> Iterator[FileBox]:
    """Boxes whose source and result together take about `max_bytes` at most, in the order of the result."""
    source, result = _Side(src, sizes), _Side(dst, sizes)
    extents = _box_extents(source, result, max_bytes)
    starts = (range(0, result.stored[axis], extent) for axis, extent in extents.items())
    for corner in itertools.product(*starts):
        yield _box(source, result, dict(zip(extents, corner, strict=True)), extents)


def _box_extents(source: _Side, result: _Side, max_bytes: int) -> dict[str, int]:
    """For the axes that must be cut, in the result's padded indices. Halve whichever keeps the runs longest."""

    def first_box(extents: Mapping[str, int]) -> FileBox:
        return _box(
            source, result, {axis: result.first_cut(axis, extents[axis]) for axis in extents}, extents
        )

    def nbytes(extents: Mapping[str, int]) -> int:
        box = first_box(extents)
        return box.reads.buffer_bytes + box.writes.buffer_bytes

    def calls_per_byte(extents: Mapping[str, int]) -> float:
        box = first_box(extents)
        return 1 / max(box.reads.length, 1) + 1 / max(box.writes.length, 1)

    allowed = {axis: common_cuts(source.cuts(axis), result.cuts(axis)) for axis in result.format.axes}
    periods = {axis: cuts.period for axis, cuts in allowed.items() if cuts}
    extents: dict[str, int] = {}
    while (taken := nbytes(extents)) > max_bytes:
        halvings = [
            extents | {axis: ceil_div(extents.get(axis, result.stored[axis]), 2 * period) * period}
            for axis, period in periods.items()
        ]
        smaller = [halved for halved in halvings if nbytes(halved) < taken]
        if not smaller:
            break
        extents = min(smaller, key=calls_per_byte)
    return {axis: extents[axis] for axis in periods if axis in extents}


def _box(source: _Side, result: _Side, corner: Mapping[str, int], extents: Mapping[str, int]) -> FileBox:
    indices = {axis: range(extent) for axis, extent in result.sizes.items()}
    read, written = {}, {}
    for axis, start in corner.items():
        written[axis] = range(start, min(start + extents[axis], result.stored[axis]))
        lead = result.lead(axis)
        indices[axis] = indices[axis][max(start - lead, 0) : max(written[axis].stop - lead, 0)]
        if axis in source.stored:
            read[axis] = source.window(axis, indices[axis])
    (src, reads), (dst, writes) = source.part(read, indices), result.part(written, indices)
    return FileBox(indices, src, dst, reads, writes)


class _Side:
    """The source or the result, whole."""

    def __init__(self, fmt: Format, sizes: Sizes) -> None:
        self.format, self.sizes = fmt, sizes
        self._dimensions = _dimensions(fmt, sizes)
        self._outer = {dimension.axis: dimension for dimension in self._dimensions if dimension.is_outer}
        self.stored = {axis: outer.step * outer.extent for axis, outer in self._outer.items()}
        """The extents with all padding."""

    def lead(self, axis: str) -> int:
        return self.format.pad.get(axis, (0, 0))[0]

    def first_cut(self, axis: str, extent: int) -> int:
        """The start of the first box that holds more than padding."""
        return round_down(self.lead(axis), extent)

    def cuts(self, axis: str) -> Cuts | None:
        """In padded indices."""
        outer = self._outer.get(axis)
        if outer is None:
            return Cuts(1)
        slower = self._dimensions[: self._dimensions.index(outer)]
        strides = (each.stride_bits for each in slower if each.extent != 1)
        return array_cuts(outer.step, outer.stride_bits, 8, strides)

    def window(self, axis: str, indices: range) -> range:
        """The padded indices that must be read to get these logical ones."""
        cuts, lead = self.cuts(axis), self.lead(axis)
        assert cuts
        stop = round_up(indices.stop + lead, cuts.period)
        return range(round_down(indices.start + lead, cuts.period), min(stop, self.stored[axis]))

    def part(self, window: Mapping[str, range], indices: Mapping[str, range]) -> tuple[Format, Runs]:
        """The format of a window of padded indices that holds these logical ones, and where its bytes lie."""
        pad = dict(self.format.pad)
        for axis, stored in window.items():
            before = min(max(indices[axis].start + self.lead(axis) - stored.start, 0), len(stored))
            pad[axis] = before, len(stored) - before - len(indices[axis])
        # The rows of a part need not be whole texels, and in a file the bar makes no difference.
        part = with_layout(self.format, self.format.layout.replace("|", " "), pad=pad, texel=None)
        sizes = {axis: len(indices[axis]) for axis in part.axes}
        return part, self._runs(_dimensions(part, sizes), window, part.nbytes(sizes))

    def _runs(self, parts: list[_Dimension], window: Mapping[str, range], nbytes: int) -> Runs:
        outer = self._outer
        start = sum(
            stored.start // outer[axis].step * outer[axis].stride_bits for axis, stored in window.items()
        )
        pairs = list(zip(parts, self._dimensions, strict=True))
        cuts = [position for position, (part, whole) in enumerate(pairs) if part.extent != whole.extent]
        if not cuts or not nbytes:
            return Runs([(0, start // 8)] if nbytes else [], nbytes, nbytes)
        # All that is faster than the last cut is contiguous.
        slower, (cut, _) = pairs[: cuts[-1]], pairs[cuts[-1]]
        return Runs(_offsets(slower, start), ceil_div(cut.extent * cut.stride_bits, 8), nbytes)


def with_layout(fmt: Format, layout: str, **changes: Any) -> Format:
    """A format's options, those that its preset implies too, on another layout."""
    options: dict[str, Any] = storage_of(fmt).options | {"quant": fmt.quant} | changes
    return Format(layout, **options)


def _offsets(pairs: list[tuple[_Dimension, _Dimension]], start_bits: int) -> Iterator[tuple[int, int]]:
    if not pairs:
        yield 0, start_bits // 8
        return
    *slower, (part, whole) = pairs
    for in_buffer, in_file in _offsets(slower, start_bits):
        for position in range(part.extent):
            yield in_buffer + position * part.stride_bits // 8, in_file + position * whole.stride_bits // 8


def _dimensions(fmt: Format, sizes: Sizes) -> list[_Dimension]:
    """One for each piece, slowest first."""
    storage = storage_of(fmt)
    dtype = storage.element
    return [
        _Dimension(piece.axis, piece.step, extent, stride // dtype.size * dtype.bits, piece.size is None)
        for piece, extent, stride in storage.dimensions(sizes)
    ]
