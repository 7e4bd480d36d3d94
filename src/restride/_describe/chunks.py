"""Cutting work into chunks, each a box of the tensor that is a smaller work of the same kind."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.symbols import magnitude
from restride._describe.cuts import Cuts, array_cuts, common_cuts
from restride._describe.indexes import moved_by
from restride._describe.nest import DST, SRC
from restride._describe.placement import AxisPlacement, Digit, Placement
from restride._describe.rule import FILL
from restride._describe.work import Work

_SHORT_BLOCK = 256


class Chunk(NamedTuple):
    work: Work
    """Chunks that are alike share one object."""
    offsets: Mapping[str, int] = {}
    """Where it starts in each array, in bytes."""


def cut_into_chunks(work: Work, along: Placement, elements: int, word: int) -> Iterator[Chunk]:
    """Chunks of about `elements` at most, cut across the slowest axes of one placement.

    No two chunks share an aligned `word` of the destination, which is counted as its offsets are.
    """
    extents = _chunk_extents(work, along, elements, word)
    starts = (range(0, work.written.axes[name].stored, extent) for name, extent in extents.items())
    alike: dict[object, Work] = {}
    for corner in itertools.product(*starts):
        chunk = window(
            work,
            {name: range(start, start + extents[name]) for name, start in zip(extents, corner, strict=True)},
        )
        yield chunk._replace(work=alike.setdefault(_shape_of(chunk.work), chunk.work))


def _shape_of(work: Work) -> Hashable:
    """Equal for chunks of one work that the same launch can do."""
    placements = (work.target, *work.inputs.values())
    return *work.sizes.values(), *(axis for placement in placements for axis in placement.axes.values())


def compacted(placement: Placement, like: Placement | None = None) -> Placement:
    """The same digits with no gaps between them, in their own order or as they would lie in another placement.

    Those that repeat an element still do.
    """

    def distance(place: tuple[str, int]) -> tuple[int, int]:
        name, digit = place[0], placement.axes[place[0]].digits[place[1]]
        if like is None or name not in like.axes:
            return magnitude(digit.stride)
        within = next(each for each in reversed(like.axes[name].digits) if each.step <= digit.step)
        return magnitude(within.stride * digit.step // within.step)

    digits = {name: list(axis.digits) for name, axis in placement.axes.items()}
    stride = placement.element_size
    every = [(name, index) for name in digits for index in range(len(digits[name]))]
    for name, index in sorted(every, key=distance):
        if (digit := digits[name][index]).stride:
            digits[name][index], stride = digit._replace(stride=stride), stride * digit.extent
    axes = {name: axis._replace(digits=tuple(digits[name])) for name, axis in placement.axes.items()}
    return replace(placement, axes=axes)


def _chunk_extents(work: Work, along: Placement, elements: int, word: int) -> dict[str, int]:
    """The extent of a chunk along each axis, slowest first, counted in the destination's stored indices."""

    def slowness(name: str) -> int:
        return abs(along.axes[name].digits[-1].stride) if name in along.axes else 0

    extents = {
        name: work.written.axes[name].stored for name in sorted(work.target.axes, key=slowness, reverse=True)
    }
    for name, stored in extents.items():
        others = math.prod(extents.values()) // stored
        step = cut_multiple(work, name, word)
        extents[name] = min(stored, max(elements // others // step, 1) * step)
    return extents


def cut_multiple(work: Work, name: str, word: int) -> int:
    """Cuts fall on whole blocks of the destination and, to keep the chunks alike, of the source and the scales."""
    axis = work.written.axes[name]
    outer = axis.digits[-1]
    if FILL in work.inputs and name in work.inputs[FILL].axes:
        # A fill that differs along the axis is always read from its start.
        return axis.stored
    slower = (stride for _, stride in work.target.dimensions if abs(stride) > abs(outer.stride))
    blocks = {
        operand: each.axes[name].digits[-1].step for operand, each in work.inputs.items() if name in each.axes
    }
    kept_whole = (Cuts(step) for operand, step in blocks.items() if operand == SRC or step <= _SHORT_BLOCK)
    cuts = common_cuts(array_cuts(outer.step, outer.stride, word, slower), *kept_whole)
    return cuts.period if cuts else axis.stored


def window(work: Work, box: Mapping[str, range]) -> Chunk:
    sizes, target = dict(work.sizes), {}
    inputs = {operand: dict(placement.axes) for operand, placement in work.inputs.items()}
    inline = {operand.name for operand in work.rule.operands if operand.inline}
    offsets, dst_offset = dict.fromkeys(inputs, 0), 0
    moved = {(array, index.axis) for index in work.indexes for array in moved_by(index, work.arrays)}
    for name, axis in work.written.axes.items():
        stored = range(box[name].start, min(box[name].stop, axis.stored))
        first = min(max(stored.start - axis.lead, 0), work.sizes[name])
        sizes[name] = max(min(stored.stop - axis.lead, work.sizes[name]) - first, 0)
        target[name], offset = _part_of_axis(axis, stored, work.target.per_byte)
        target[name] = target[name]._replace(lead=min(max(axis.lead - stored.start, 0), len(stored)))
        dst_offset += offset
        # Ids are cut in place of the arrays that they reach.
        offsets |= {index.track: first * index.stride for index in work.indexes if index.axis == name}
        if (DST, name) in moved:
            target[name] = work.target.axes[name]
        for operand, axes in inputs.items():
            if name not in axes or (operand, name) in moved:
                continue
            start = axes[name].lead + first
            if operand in inline:
                axes[name] = axes[name]._replace(lead=start)
                continue
            axes[name], offset = _part_of_axis(
                axes[name], range(start, start + sizes[name]), work.inputs[operand].per_byte
            )
            offsets[operand] += offset
    placements = {operand: replace(work.inputs[operand], axes=axes) for operand, axes in inputs.items()}
    indexes = tuple(each._replace(length=sizes[each.axis]) for each in work.indexes if sizes[each.axis])
    part = replace(
        work, sizes=sizes, target=replace(work.target, axes=target), inputs=placements, indexes=indexes
    )
    return Chunk(part, offsets | {DST: dst_offset})


def _part_of_axis(axis: AxisPlacement, stored: range, per_byte: int) -> tuple[AxisPlacement, int]:
    """The whole blocks that hold some stored indices, from the start of a byte, and that byte's offset."""
    *inner, outer = axis.digits
    skipped = stored.start // outer.step
    skipped -= skipped % (per_byte // math.gcd(per_byte, outer.stride))
    lead = stored.start - skipped * outer.step
    blocks = ceil_div(lead + len(stored), outer.step) if stored else 0
    part = AxisPlacement((*inner, Digit(outer.step, blocks, outer.stride)), lead)
    return part, skipped * outer.stride // per_byte
