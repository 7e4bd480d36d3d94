"""The search for layouts that may explain a dump.

A layout is built from its fastest piece outwards: first up to three blocks, then the axes in some order.
The fastest pieces alone say where a corner of the tensor lies, so a wrong piece is dropped as soon as it
is placed, and with it every layout that ends that way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from restride._base.arithmetic import ceil_div, round_up
from restride._format.drawing.digits import AxisDigit, Digits
from restride._format.formats import Format
from restride._inspect.elements import Elements
from restride._inspect.probe import Probe

_BLOCK_SIZES = (2, 4, 8, 16, 32, 64, 128, 3, 6, 12, 24)
_ALIGNMENTS = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)

_SELDOM_BLOCKED = "GNDHW"
"""At extent 1 a block of any axis looks the same, so it is put down to the others."""


class TooManyFitsError(Exception):
    """The values are too much alike for the probe to tell layouts apart."""


class Guess(NamedTuple):
    blocks: Digits
    outer: Digits = ()
    """Both fastest first. Axes whose outer piece has one position are left out."""
    gap: tuple[str, str, int] | None = None
    """An option of `Format` that leaves gaps, with its axis and bytes."""

    @property
    def digits(self) -> Digits:
        return self.blocks + self.outer

    @property
    def span(self) -> int:
        """In elements, padding included."""
        return self.digits[-1].extent * self.digits[-1].stride if self.digits else 1

    @property
    def oddness(self) -> tuple[int, ...]:
        """Of the guesses that mean the same bytes, the least odd is the one to report."""
        odd_blocks = sum(block.axis in _SELDOM_BLOCKED or block.extent % 3 == 0 for block in self.blocks)
        is_pitched = self.gap is not None and self.gap[0] == "strides"
        return 2 * len(self.blocks) + 2 * odd_blocks + 3 * bool(self.gap) + 2 * is_pitched, len(self.outer)

    def block_of(self, axis: str) -> int:
        return math.prod(block.extent for block in self.blocks if block.axis == axis)


class Breadth(NamedTuple):
    blocks: int
    tries_gaps: bool = True
    steps: int = 20_000


THOROUGH, QUICK = Breadth(3), Breadth(1, tries_gaps=False)


class LayoutSearch:
    def __init__(self, probe: Probe, effort: Breadth) -> None:
        self._probe, self._sizes, self._effort = probe, probe.sizes, effort
        self._steps_left = effort.steps

    def guesses(self) -> Iterator[Guess]:
        """The layouts that pass the probe. More blocks than one are tried only until one fills the dump."""
        fills_dump = False
        blockings = [Guess(())] if self._fits(Guess(())) else []
        for count in range(self._effort.blocks + 1):
            if count > 1 and fills_dump:
                break
            if count:
                blockings = [grown for guess in blockings for grown in self._with_another_block(guess)]
            for whole in (whole for guess in blockings for whole in self._with_outer_pieces(guess)):
                fills_dump |= self._probe.spare_bytes(whole.span) == 0
                yield whole

    def _with_another_block(self, guess: Guess) -> Iterator[Guess]:
        for axis, extent in self._sizes.items():
            step = guess.block_of(axis)
            has_room = step < extent or (step == 1 and axis not in _SELDOM_BLOCKED)
            if not has_room or (guess.blocks and guess.blocks[-1].axis == axis):
                continue
            for size in _BLOCK_SIZES:
                grown = Guess((*guess.blocks, AxisDigit(axis, step, size, guess.span)))
                if self._fits(grown):
                    yield grown

    def _with_outer_pieces(self, guess: Guess) -> Iterator[Guess]:
        unplaced = self._unplaced(guess)
        if not unplaced:
            yield guess
        for axis, extent in unplaced.items():
            step = guess.block_of(axis)
            continues_block = guess.blocks and not guess.outer and guess.blocks[-1].axis == axis
            if continues_block and self._sizes[axis] % step == 0:
                continue
            for stride, gap in self._strides(guess, axis, math.prod(unplaced.values())).items():
                grown = Guess(guess.blocks, (*guess.outer, AxisDigit(axis, step, extent, stride)), gap)
                if self._fits(grown):
                    yield from self._with_outer_pieces(grown)

    def _unplaced(self, guess: Guess) -> dict[str, int]:
        placed = {digit.axis for digit in guess.outer}
        extents = {axis: ceil_div(size, guess.block_of(axis)) for axis, size in self._sizes.items()}
        return {axis: extent for axis, extent in extents.items() if extent > 1 and axis not in placed}

    def _strides(self, guess: Guess, axis: str, repeats: int) -> dict[int, tuple[str, str, int] | None]:
        """What the next stride may be: tight, aligned, or whatever makes the tensor fill the dump."""
        strides = {guess.span: guess.gap}
        if guess.gap or not guess.digits or not self._effort.tries_gaps:
            return strides
        bits = self._probe.elements.dtype.bits
        for alignment in _ALIGNMENTS:
            multiple = max(alignment * 8 // bits, 1)
            strides.setdefault(round_up(guess.span, multiple), ("align", axis, alignment))
        pitch, rest = divmod(self._probe.capacity, repeats)
        if not rest and pitch > guess.span and pitch * bits % 8 == 0:
            strides.setdefault(pitch, ("strides", axis, pitch * bits // 8))
        return strides

    def _fits(self, guess: Guess) -> bool:
        if guess.span * math.prod(self._unplaced(guess).values()) > self._probe.capacity:
            return False
        self._steps_left -= 1
        if self._steps_left < 0:
            raise TooManyFitsError
        return self._probe.fits(guess.digits)


def spellings(guess: Guess, axes: tuple[str, ...], elements: Elements) -> Iterator[Format]:
    """A guess as formats. An outer piece with one position keeps its place among the reference's axes.

    If its axis has the only block, it may as well stand next to that: NCHW4c and NHWC4c, for 3 channels.
    """
    order = [digit.axis for digit in reversed(guess.outer)]
    for position, axis in reversed(list(enumerate(axes))):
        if axis not in order:
            order.insert(min(map(order.index, axes[position + 1 :]), default=len(order)), axis)
    orders = [order]
    if len(guess.blocks) == 1 and all(digit.axis != guess.blocks[0].axis for digit in guess.outer):
        orders.append(sorted(order, key=lambda axis: axis == guess.blocks[0].axis))
    blocks = "".join(f"{block.extent}{block.axis}" for block in reversed(guess.blocks))
    gap = {guess.gap[0]: {guess.gap[1]: guess.gap[2]}} if guess.gap else {}
    for each in orders:
        yield elements.format("".join(each) + blocks, **gap)
