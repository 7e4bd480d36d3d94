"""Cutting work into chunks, each a box of the tensor that is a smaller work of the same kind."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from restride._nest import SRC
from restride._placement import AxisPlacement, Digit, Placement
from restride._work import Work


class Chunk(NamedTuple):
    work: Work
    """Chunks that are alike share one object."""
    src_offset: int
    dst_offset: int


def cut_into_chunks(work: Work, along: Placement, elements: int, word_bytes: int) -> Iterator[Chunk]:
    """Chunks of about `elements` at most, cut across the slowest axes of one placement.

    No two chunks share an aligned word of `word_bytes` in the destination.
    """
    extents = _chunk_extents(work, along, elements, word_bytes)
    starts = (range(0, work.target.axes[name].stored, extent) for name, extent in extents.items())
    alike: dict[object, Work] = {}
    for corner in itertools.product(*starts):
        chunk = _window(
            work,
            {name: range(start, start + extents[name]) for name, start in zip(extents, corner, strict=True)},
        )
        placements = (chunk.work.target, *chunk.work.inputs.values())
        shape = (
            *chunk.work.sizes.values(),
            *(axis for placement in placements for axis in placement.axes.values()),
        )
        yield chunk._replace(work=alike.setdefault(shape, chunk.work))


def compacted(placement: Placement) -> Placement:
    """The same digits in the same order, with no gaps between them. Those that repeat an element still do."""
    digits = [(name, digit) for name, axis in placement.axes.items() for digit in axis.digits]
    strides, stride = {}, placement.element_size
    for name, digit in sorted(digits, key=lambda pair: abs(pair[1].stride)):
        strides[name, digit] = stride if digit.stride else 0
        stride *= digit.extent if digit.stride else 1
    axes = {
        name: axis._replace(
            digits=tuple(digit._replace(stride=strides[name, digit]) for digit in axis.digits)
        )
        for name, axis in placement.axes.items()
    }
    return Placement(axes, placement.element_size)


def _chunk_extents(work: Work, along: Placement, elements: int, word_bytes: int) -> dict[str, int]:
    """The extent of a chunk along each axis, slowest first, counted in the destination's stored indices."""

    def slowness(name: str) -> int:
        return abs(along.axes[name].digits[-1].stride) if name in along.axes else 0

    extents = {
        name: work.target.axes[name].stored for name in sorted(work.target.axes, key=slowness, reverse=True)
    }
    for name, stored in extents.items():
        others = math.prod(extents.values()) // stored
        granule = _granule(work, name, word_bytes)
        extents[name] = min(stored, max(elements // others // granule, 1) * granule)
    return extents


def _granule(work: Work, name: str, word_bytes: int) -> int:
    """Cuts fall on whole blocks of the destination and, to keep the chunks alike, of the source."""
    axis = work.target.axes[name]
    outer = axis.digits[-1]
    if any(stride % word_bytes for _, stride in work.target.dimensions if abs(stride) > abs(outer.stride)):
        return axis.stored
    source_block = work.source.axes[name].digits[-1].step if name in work.source.axes else 1
    return math.lcm(outer.step * word_bytes // math.gcd(word_bytes, outer.stride), source_block)


def _window(work: Work, box: Mapping[str, range]) -> Chunk:
    sizes, target = dict(work.sizes), {}
    inputs = {operand: dict(placement.axes) for operand, placement in work.inputs.items()}
    src_offset = dst_offset = 0
    for name, axis in work.target.axes.items():
        stored = range(box[name].start, min(box[name].stop, axis.stored))
        first = min(max(stored.start - axis.lead, 0), work.sizes[name])
        sizes[name] = max(min(stored.stop - axis.lead, work.sizes[name]) - first, 0)
        target[name], offset = _part_of_axis(axis, stored)
        target[name] = target[name]._replace(lead=min(max(axis.lead - stored.start, 0), len(stored)))
        dst_offset += offset
        for operand, axes in inputs.items():
            if name not in axes:
                continue
            start = axes[name].lead + first
            if operand == SRC:
                axes[name], offset = _part_of_axis(axes[name], range(start, start + sizes[name]))
                src_offset += offset
            else:
                axes[name] = axes[name]._replace(lead=start)
    placements = {
        operand: Placement(axes, work.inputs[operand].element_size) for operand, axes in inputs.items()
    }
    return Chunk(
        Work(sizes, work.rule, Placement(target, work.target.element_size), placements),
        src_offset,
        dst_offset,
    )


def _part_of_axis(axis: AxisPlacement, stored: range) -> tuple[AxisPlacement, int]:
    """The whole blocks that hold some stored indices, and the offset of the first."""
    *inner, outer = axis.digits
    skipped, lead = divmod(stored.start, outer.step)
    blocks = -(-(lead + len(stored)) // outer.step) if stored else 0
    return AxisPlacement((*inner, Digit(outer.step, blocks, outer.stride)), lead), skipped * outer.stride
