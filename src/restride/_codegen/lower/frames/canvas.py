"""A destination in which each pixel lies at N, H and W times their strides, and each channel a constant further.

NCHW, NHWC and blocks of channels are such. Kernels can then store pixels as they make them, for any extents.
"""

from __future__ import annotations

from typing import NamedTuple

from restride._base.symbols import is_known
from restride._codegen.ir import (
    I32,
    I64,
    U8,
    U32,
    Builder,
    Expr,
    Memory,
    Op,
    address_of,
    const,
    minimum,
    shuffle,
)
from restride._codegen.lower.bits import join_bits, split_bits
from restride._codegen.lower.body import Body
from restride._codegen.lower.cpu.transposes import store_structures
from restride._codegen.lower.frames.reader import Pixel
from restride._codegen.lower.gather import elements_are_aligned, placed
from restride._codegen.lower.indexing import Arguments
from restride._codegen.lower.surfaces import Surfaces
from restride._codegen.target import CpuTarget, Native, Target
from restride._describe.nest import DST, Tracks
from restride._describe.placement import AxisPlacement, Placement
from restride._describe.rule import FILL, Rule
from restride._describe.work import Work

_MAX_SLOTS = 16
_STRUCTURES = (2, 3, 4, 8, 16)
"""So many adjacent channels can be interleaved in registers."""
_PLANAR, _INTERLEAVED, _SCATTERED, _BYTEWISE = "planar", "interleaved", "scattered", "bytewise"
_JOINED = "joined"
"""Interleaved bytes. They are worked out in lanes of 32 bits, and joining them there spares narrowing each channel."""
_ABSENT = AxisPlacement(())


class Canvas(NamedTuple):
    rule: Rule
    native: Native
    slots: tuple[tuple[int, Tracks] | None, ...]
    """For each stored channel but padding: which of a pixel's it is, and its offsets in the operands."""
    stores: str


def is_canvas(work: Work) -> bool:
    rule, target = work.rule, work.target
    operands = (
        axis for name in rule.tracks for letter, axis in work.inputs[name].axes.items() if letter != "C"
    )
    return (
        target.per_byte == 1
        and rule.fill_bounds is None
        and FILL not in rule.tracks
        and target.axes.get("C", _ABSENT).stored <= _MAX_SLOTS
        and all(
            len(axis.digits) <= 1 and axis.lead == 0 and axis.stored == work.sizes[letter]
            for letter, axis in target.axes.items()
            if letter != "C"
        )
        and all(digit.stride == 0 or digit.extent == 1 for axis in operands for digit in axis.digits)
    )


def canvas_of(work: Work, surfaces: Surfaces, target: Target) -> tuple[Canvas, Arguments]:
    rule, native = work.rule, target.native
    slots = tuple(
        (channel, Tracks({name: int(_offset(work.inputs[name], channel)) for name in rule.tracks}))
        if 0 <= channel < work.sizes.get("C", 1)
        else None
        for channel in _channels(work)
    )
    stores = _SCATTERED
    if isinstance(target, CpuTarget):
        stores = _stores_on_cpu(work)
    elif not elements_are_aligned(placed(work.nest, rule, surfaces), rule, surfaces):
        # As in the gather, these instructions' results cannot be stored byte by byte.
        stores, native = _BYTEWISE, frozenset(native - {Op.FLOAT_TO_HALF, Op.FLOAT_TO_BFLOAT})
    origin = (surfaces.misalignments or (0, 0))[1]
    arguments = {f"slot{slot}": origin + offset for slot, offset in enumerate(_slot_offsets(work))}
    arguments |= {f"stride_{letter}": _stride(work, letter) for letter in "NHW"}
    arguments |= {f"extent_{letter}": work.sizes.get(letter, 1) for letter in "HW"}
    return Canvas(rule, native, slots, stores), arguments


def takes_vectors(work: Work) -> bool:
    """Whether a CPU can store neighbouring pixels at once."""
    return _stores_on_cpu(work) != _SCATTERED


def _stores_on_cpu(work: Work) -> str:
    size, offsets, stride = work.rule.dst.size, _slot_offsets(work), _stride(work, "W")
    are_adjacent = all(is_known(offset, slot * size) for slot, offset in enumerate(offsets))
    if is_known(stride, size):
        return _PLANAR
    if not (are_adjacent and len(offsets) in _STRUCTURES and is_known(stride, len(offsets) * size)):
        return _SCATTERED
    return _JOINED if size == 1 and len(offsets) <= U32.size else _INTERLEAVED


def _channels(work: Work) -> range:
    """Those that are stored, with any padding."""
    axis = work.target.axes.get("C", _ABSENT)
    return range(-axis.lead, int(axis.stored) - axis.lead)


def _slot_offsets(work: Work) -> list[int]:
    return [_offset(work.target, channel) for channel in _channels(work)]


def _stride(work: Work, letter: str) -> int:
    return sum(digit.stride for digit in work.target.axes.get(letter, _ABSENT).digits)


def _offset(placement: Placement, channel: int) -> int:
    digits, lead = placement.axes.get("C", _ABSENT)
    return sum((channel + lead) // step % extent * stride for step, extent, stride in digits)


class Painter:
    """Applies the rule to pixels, and stores them."""

    def __init__(self, code: Builder, key: Canvas, lanes: int = 1) -> None:
        self._code, self._key, self._lanes = code, key, lanes
        self._memory = code.memory(DST, "output")
        self.width, self.height = code.field("extent_W", I32), code.field("extent_H", I32)

    def row(self, frame: Expr, y: Expr) -> Expr:
        field = self._code.field
        return self._code.let(frame.to(I64) * field("stride_N", I64) + y.to(I64) * field("stride_H", I64))

    def put(self, row: Expr, x: Expr, pixel: Pixel) -> None:
        """From a column within the canvas. Lanes past its edge are left out."""
        code, key, lanes = self._code, self._key, self._lanes
        body = Body(code, key.rule, key.native, vector_bytes=4 * lanes * (lanes > 1))

        def word(slot: tuple[int, Tracks] | None) -> Expr:
            offsets = {name: const(slot[1][name] if slot else 0, I64) for name in key.rule.tracks}
            return body(pixel[slot[0]].spread(lanes).view(U32), offsets, None) if slot else body.fill(offsets)

        words, stride = [word(slot).spread(lanes) for slot in key.slots], code.field("stride_W", I64)
        if key.stores == _JOINED:
            joined = code.let(join_bits([*words, *[const(0, U8)] * (U32.size - len(words))]))
            words = [(joined >> 8 * slot).to(U8) for slot in range(len(words))]
        else:
            words = list(map(code.let, words))
        start = code.let(row + x.to(I64) * stride)
        starts = [start + code.field(f"slot{slot}", I64) for slot in range(len(words))]

        def lane_by_lane() -> None:
            with code.loop(0, minimum(self.width - x, lanes)) as lane:
                for each, value in zip(starts, words, strict=True):
                    code.store(self._memory, each + lane.to(I64) * stride, value.lane(lane))

        def whole() -> None:
            for each, value in zip(starts, words, strict=True):
                for index, piece in enumerate(split_bits(value, 8) if key.stores == _BYTEWISE else [value]):
                    code.store(self._memory, each + index, piece)

        if lanes == 1:
            whole()
        elif key.stores == _SCATTERED:
            lane_by_lane()
        else:
            with code.when(x + lanes <= self.width):
                if key.stores == _PLANAR:
                    whole()
                elif key.stores == _JOINED:
                    used = (byte for byte in range(joined.type.size) if byte % U32.size < len(words))
                    code.store(self._memory, starts[0], shuffle(joined.view(U8), joined.view(U8), used))
                else:
                    store_structures(code, Memory.at(address_of(self._memory) + starts[0]), words)
            with code.otherwise():
                lane_by_lane()
