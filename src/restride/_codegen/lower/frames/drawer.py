"""From patches of float32 pixels to a frame's bytes.

The unit is a block of 2 x 2 pixels, which shares its chroma. A GPU thread draws one, and a CPU a vector of them.
In an interlaced frame a block's rows are two apart. A frame that is not upright gets its blocks one at a time.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from restride._base.arithmetic import power_of_two_from
from restride._base.dtypes import DTYPES, FLOAT32, UINT8
from restride._codegen.ir import F32, I32, I64, U8, Builder, Expr, Type, const, select, shuffle, vector
from restride._codegen.lower.bits import split_bits
from restride._codegen.lower.casts import to_integer
from restride._codegen.lower.frames.planes import Planes, chroma_row, clamped
from restride._codegen.lower.frames.reader import float_bits
from restride._codegen.lower.indexing import is_below
from restride._describe.placement import own_placement
from restride._describe.work import Work
from restride._format.formats import Format, storage_of
from restride._format.pixels import FILLER, UPRIGHT, Component
from restride._format.sampling import Drawing, channel_slots

Read = Callable[[Expr, Type], Expr]
"""The floats at an offset in the patch."""


class _Sample(NamedTuple):
    component: Component
    dx: int
    dy: int
    """Of the first pixel in the block that has it."""
    stored: Expr

    @property
    def offset(self) -> int:
        return self.component.offset + self.dx * self.component.step


def in_blocks(work: Work, key: Drawing) -> Work:
    """The work of drawing: its destination is patches, which lie as `Drawing` says."""
    return _in_patches(work, key, f"2w@1 {channel_slots(key.channels)}c {key.blocks}w@2")


def in_rows(work: Work) -> Work:
    """The same work, with each row and channel of a patch's pixels side by side, so that vectors move them whole."""
    if not (key := work.rule.drawing):
        return work
    return _in_patches(work, key, f"{channel_slots(key.channels)}c {2 * key.blocks}w")


def _in_patches(work: Work, key: Drawing, row: str) -> Work:
    rows = "NH 2h@1 WC 2h@2" if key.pixels.has_fields else "NHWC 2h"
    # Blocks start at the stored picture's corner, so along an odd side that is reversed, half a block comes first.
    reverses = {"H": key.orientation.reverses_y, "W": key.orientation.reverses_x}
    pad = {axis: (1, 0) for axis in reverses if reverses[axis] and work.sizes[axis] % 2}
    patches = Format(f"{rows} {row}", FLOAT32, pad=pad)
    return replace(work, target=own_placement(storage_of(patches), work.sizes))


class Drawer:
    def __init__(self, code: Builder, key: Drawing) -> None:
        self._code, self._key, self._planes = code, key, Planes(code, key)

    def patch(self, offset: Expr, read: Read) -> None:
        """A whole patch, from memory, where it lies as `in_rows` says. Its padding may hold anything."""
        code, key, number = self._code, self._key, self._planes.number
        y, x = map(code.let, self._locate(offset))
        slots, row_bytes = channel_slots(key.channels), 8 * key.blocks

        def values(value: Callable[[int, int], Expr], lanes: int) -> list[Expr]:
            unused = const(0, F32.times(lanes))
            return [
                value((dy * slots + slot) * row_bytes, dx) if slot < len(key.channels) else unused
                for dy, dx, slot in itertools.product((0, 1), (0, 1), range(slots))
            ]

        def block_by_block() -> None:
            with code.loop(0, const(key.blocks, I32)) as block:
                self._block(
                    values(lambda row, dx: read(block * 8 + (row + 4 * dx), F32), 1), y, x + block * 2
                )

        # The order in which two vectors give up their blocks if no float leaves its 16 bytes.
        order = sorted(range(key.blocks), key=lambda block: block % (key.blocks // 2) // 2)

        def column(row: int, dx: int) -> Expr:
            pixels = read(const(row, I32), F32.times(2 * key.blocks))
            return shuffle(pixels, pixels, (2 * block + dx for block in order))

        if not key.pixels.has_no_gaps or key.orientation != UPRIGHT:
            block_by_block()
            return
        with code.when((x + 2 * key.blocks <= number("width")) & (y + 2 <= number("height"))):
            self._blocks(values(column, key.blocks), order, y, x)
        with code.otherwise():
            block_by_block()

    def block(self, offset: Expr, values: Sequence[Expr]) -> None:
        """One block, whose first value has this offset in the destination."""
        y, x = self._locate(offset)
        self._block(
            [value.view(F32) for value in values], y, x + (offset.to(I32) >> 2 & self._key.blocks - 1) * 2
        )

    def _locate(self, offset: Expr) -> tuple[Expr, Expr]:
        row, column = self._planes.locate(offset, self._key.patch_bytes)
        y = row >> 1 << 2 | row & 1 if self._key.pixels.has_fields else row * 2
        return y, column * (2 * self._key.blocks)

    def _as_stored(self, values: Sequence[Expr], y: Expr, x: Expr) -> tuple[Sequence[Expr], Expr, Expr]:
        """An upright block's values and corner, as the frame has them."""
        orientation, slots, number = self._key.orientation, len(values) // 4, self._planes.number
        if orientation.reverses_y:
            y = (number("frame_height") - 1 & -2) - y
        if orientation.reverses_x:
            x = (number("frame_width") - 1 & -2) - x
        pixels = (0, 2, 1, 3) if orientation.transposes else (0, 1, 2, 3)
        flips = 2 * orientation.reverses_y + orientation.reverses_x
        values = [values[(pixel ^ flips) * slots + slot] for pixel in pixels for slot in range(slots)]
        return (values, x, y) if orientation.transposes else (values, y, x)

    def _block(self, values: Sequence[Expr], y: Expr, x: Expr) -> None:
        code, number = self._code, self._planes.number
        values, y, x = self._as_stored(values, y, x)
        for (dy, dx), samples in _grouped(self._samples(values, y, x), lambda sample: (sample.dy, sample.dx)):
            with code.when(is_below(y + dy, number("height")) & is_below(x + dx, number("width"))):
                for sample in samples:
                    start = self._start(sample.component, y, dy, x) + sample.offset
                    for index, byte in enumerate(split_bits(sample.stored, 8)):
                        code.store(self._planes.memory(sample.component.plane), start + index, byte)

    def _blocks(self, values: Sequence[Expr], order: Sequence[int], y: Expr, x: Expr) -> None:
        """Blocks that are all within the frame, and that leave no gaps in its rows. `order` has each lane's block."""
        samples = self._shared(self._pixels(values))
        for (plane, dy), in_row in _grouped(samples, lambda sample: (sample.component.plane, sample.dy)):
            parts = [sample.stored for sample in sorted(in_row, key=lambda sample: sample.offset)]
            count, lanes = len(parts), self._key.blocks
            joined = vector([*parts, *parts[:1] * (power_of_two_from(count) - count)])
            picks = (part * lanes + order.index(block) for block in range(lanes) for part in range(count))
            start = self._start(in_row[0].component, y, dy, x)
            self._code.store(self._planes.memory(plane), start, shuffle(joined, joined, picks).view(U8))

    def _start(self, component: Component, y: Expr, dy: int, x: Expr) -> Expr:
        """Of row `dy` of the block at (x, y)."""
        has_fields = self._key.pixels.has_fields
        row = chroma_row(y, has_fields=has_fields) if component.y_shift else y + (dy << has_fields)
        return self._planes.row(component.plane, row) + ((x >> 1) * _block_bytes(component)).to(I64)

    def _pixels(self, values: Sequence[Expr]) -> list[list[Expr]]:
        pixels, slots = self._key.pixels, channel_slots(self._key.channels)
        kept = [value if pixels.is_float else clamped(value, pixels.highest) for value in values]
        return [kept[first : first + slots] for first in range(0, 4 * slots, slots)]

    def _samples(self, values: Sequence[Expr], y: Expr, x: Expr) -> list[_Sample]:
        block, number = self._pixels(values), self._planes.number
        # At an odd edge, the pixels that exist stand in for those that do not.
        for step, exists in ((1, x + 1 < number("width")), (2, y + 1 < number("height"))):
            for index in (step, 3):
                block[index] = [
                    select(exists, *pair) for pair in zip(block[index], block[index - step], strict=True)
                ]
        return self._shared(block)

    def _shared(self, block: Sequence[Sequence[Expr]]) -> list[_Sample]:
        """Each sample, from the mean of the pixels that share it."""
        samples = []
        for component in self._key.pixels.components:
            width, height = 1 << component.x_shift, 1 << component.y_shift
            for dy, dx in itertools.product(range(0, 2, height), range(0, 2, width)):
                shared = [
                    block[2 * (dy + down) + dx + across] for down in range(height) for across in range(width)
                ]
                mean = [
                    functools.reduce(operator.add, each) * (1 / len(shared))
                    for each in zip(*shared, strict=True)
                ]
                samples.append(_Sample(component, dx, dy, self._stored(component.name, mean)))
        return samples

    def _stored(self, name: str, pixel: Sequence[Expr]) -> Expr:
        pixels, value = self._key.pixels, self._code_of(name, pixel)
        if pixels.is_float:
            return float_bits(value)
        if pixels.bits == 8:
            return to_integer(value, UINT8, toward_zero=False)
        code = to_integer(clamped(value, pixels.highest_code), DTYPES["uint16"], toward_zero=False)
        return code << pixels.shift

    def _code_of(self, name: str, pixel: Sequence[Expr]) -> Expr:
        """Not yet rounded."""
        channels, pixels, real = self._key.channels, self._key.pixels, self._planes.real
        if name == FILLER or (name == "A" and name not in channels):
            value = const(pixels.opaque, pixel[0].type)
        elif name in "RGBA" or (pixels.is_data and len(channels) == 1):
            value = pixel[max(channels.find(name), 0)]
        else:
            terms = (pixel[index] * real(f"{name}{index}") for index in range(min(len(channels), 3)))
            return functools.reduce(operator.add, terms) + real(f"{name}_zero")
        return value if pixels.bits == 8 or pixels.is_data else value * (pixels.highest_code / 255)


def _block_bytes(component: Component) -> int:
    return component.step * (2 >> component.x_shift)


def _grouped(
    samples: Sequence[_Sample], key: Callable[[_Sample], tuple[int, int]]
) -> Iterator[tuple[tuple[int, int], list[_Sample]]]:
    return ((name, list(group)) for name, group in itertools.groupby(sorted(samples, key=key), key))
