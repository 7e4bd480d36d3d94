"""Work that finds its destination's scales in the data, in place of reading them.

Each function here starts from the conversion that would read those scales. Usually one pass finds them and makes
the codes. Otherwise the scales get passes of their own, and that conversion follows as it is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import FLOAT32, UNPACKED, DType
from restride._base.symbols import hint, is_known, smaller
from restride._describe.job import NewArray, Pass, Within
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, AxisPlacement, Digit, Placement
from restride._describe.rule import DST_SCALE, DST_ZERO_POINT, FILL, Rule
from restride._describe.work import Work

FOUND = (DST_SCALE, DST_ZERO_POINT, FILL)
"""The operands that come of a block's values. Its padding holds its zero point."""
_PARTS, _ENDS = "extremes_of_parts", "ends"
_HUGE_ELEMENTS, _FEW_BLOCKS, _PART_ELEMENTS = 1 << 20, 128, 1 << 15
"""One team takes a whole block, so a few huge ones would leave most of a device idle."""


class Finding(Enum):
    """How far a pass goes."""

    EXTREMES = auto()
    """In place of a block's scale it stores its largest magnitude, or its highest and lowest value."""
    SCALES = auto()
    CODES = auto()


class Scaling(NamedTuple):
    is_symmetric: bool
    finding: Finding


@dataclass(frozen=True, eq=False, kw_only=True)
class ScalingWork(Work):
    scaling: Scaling


class Blocks(NamedTuple):
    work: Work
    extents: Mapping[str, int]
    """Of one block. It takes the whole of any other axis."""
    is_symmetric: bool

    @property
    def elements(self) -> int:
        return math.prod(
            smaller(self.extents.get(axis, size), size) for axis, size in self.work.sizes.items()
        )

    @property
    def are_few_and_huge(self) -> bool:
        count = math.prod(ceil_div(self.work.sizes[axis], extent) for axis, extent in self.extents.items())
        return not self.work.indexes and self.elements > _HUGE_ELEMENTS and count < _FEW_BLOCKS

    @property
    def are_large_and_transposed(self) -> bool:
        """Teams would scatter their codes one by one, which takes longer than a second pass through tiles."""
        nest, size = self.work.nest, self.work.rule.src.size
        is_transposed = any(not is_known(loop.steps[SRC], size) for loop in nest.loops[:1])
        return is_transposed and not self.work.indexes and nest.positions > _HUGE_ELEMENTS

    @property
    def found(self) -> dict[str, Placement]:
        return {name: each for name, each in self.work.inputs.items() if name in FOUND}


def middle_code(dtype: DType) -> int:
    """The zero point of symmetric codes."""
    return 1 << dtype.bits - 1 if dtype.kind == "uint" else 0


def largest_level(dtype: DType) -> float:
    """What a block's largest magnitude becomes, if its codes are symmetric."""
    return dtype.highest - middle_code(dtype) if dtype.is_integer else dtype.largest_float


def in_one_pass(blocks: Blocks) -> ScalingWork:
    # The scales come first, so that loops are cut where their blocks end, whatever the source's blocks are.
    work, scaling = blocks.work, Scaling(blocks.is_symmetric, Finding.CODES)
    inputs = {**blocks.found, SRC: work.source}
    return ScalingWork(work.sizes, work.rule, work.target, inputs, indexes=work.indexes, scaling=scaling)


def scale_passes(blocks: Blocks) -> tuple[list[Pass], dict[str, NewArray]]:
    """Those that find only the scales, and any array that they need on the way."""
    work, found = blocks.work, {name: each for name, each in blocks.found.items() if name != FILL}
    operands = tuple(each for each in work.rule.operands if each.name != FILL)
    rule = replace(work.rule, operands=operands, dst_packing=UNPACKED, fill_bounds=None)

    def measuring(
        finding: Finding, sizes: Mapping[str, int], rule: Rule, inputs: Mapping[str, Placement]
    ) -> Work:
        # Nothing is written there, but the target's strides put the loops in order.
        order = {
            axis: AxisPlacement((Digit(1, sizes[axis], abs(each.digits[0].stride)),))
            for axis, each in inputs[SRC].axes.items()
        }
        scaling = Scaling(blocks.is_symmetric, finding)
        return ScalingWork(sizes, rule, Placement(order, 1), inputs, indexes=work.indexes, scaling=scaling)

    if not blocks.are_few_and_huge:
        return [Pass(measuring(Finding.SCALES, work.sizes, rule, {**found, SRC: work.source}), {DST: []})], {}

    # The extremes of parts of blocks are a small tensor, whose blocks have the same extremes as the large one's.
    part = _part_of_block(blocks)
    counts = {axis: ceil_div(work.sizes[axis], extent) for axis, extent in part.items()}
    counts[_ENDS] = 1 if blocks.is_symmetric else 2
    parts = ArraySpec.dense(tuple(counts.values()), FLOAT32)
    strides = dict(zip(counts, parts.strides, strict=True))
    written = _in_blocks(
        {axis: (extent, counts[axis], strides[axis]) for axis, extent in part.items()}, FLOAT32.size
    )
    read = _in_blocks({axis: (1, count, strides[axis]) for axis, count in counts.items()}, FLOAT32.size)
    by_parts = {
        name: _in_blocks(
            {
                axis: (block.step // part.get(axis, 1), *block[1:])
                for axis, ((_, block), _) in each.axes.items()
            },
            each.element_size,
        )
        for name, each in found.items()
    }
    on_floats = replace(rule, src=FLOAT32, swap_src=False)
    passes = [
        Pass(
            measuring(Finding.EXTREMES, work.sizes, rule, {DST_SCALE: written, SRC: work.source}),
            {DST: [], DST_SCALE: [Within(_PARTS)]},
        ),
        Pass(
            measuring(Finding.SCALES, counts, on_floats, {**by_parts, SRC: read}),
            {DST: [], SRC: [Within(_PARTS)]},
        ),
    ]
    # As no temporary, it comes from the caller's library, which can allocate while a CUDA graph is captured.
    return passes, {_PARTS: NewArray(parts)}


def _part_of_block(blocks: Blocks) -> dict[str, int]:
    """Extents that divide a block's. The source's fastest axes stay whole."""
    work, room, part = blocks.work, _PART_ELEMENTS, {}
    for axis in sorted(work.source.axes, key=lambda axis: abs(hint(work.source.axes[axis].digits[0].stride))):
        size = hint(work.sizes[axis])
        if axis in blocks.extents:
            extent = blocks.extents[axis]
            part[axis] = extent if extent <= room else math.gcd(extent, room)
        elif size > room:
            part[axis] = room
        room = 1 << max(room // min(part.get(axis, size), size), 1).bit_length() - 1
    return part


def _in_blocks(axes: Mapping[str, tuple[int, int, int]], element_size: int) -> Placement:
    """From each axis's extent of a block, number of blocks and stride."""
    digits = {axis: (Digit(1, extent, 0), Digit(extent, *rest)) for axis, (extent, *rest) in axes.items()}
    return Placement({axis: AxisPlacement(each) for axis, each in digits.items()}, element_size)
