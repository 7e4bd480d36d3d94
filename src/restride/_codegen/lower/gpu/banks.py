"""Choosing how threads are spread over a tile, and how shared memory is swizzled.

With narrow elements, a tile waits for shared memory and not for the bus. So a few warps are played through
for each choice, and their bank conflicts are counted.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import round_up
from restride._base.symbols import hint
from restride._codegen.lower.gpu.geometry import Geometry
from restride._codegen.lower.gpu.shared import BANK_BYTES, STAGE, UNSWIZZLED, WARP
from restride._codegen.lower.gpu.store import WordPattern, table_place
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.target import GpuCosts
from restride._describe.nest import DST, Loop

Numbers = NDArray[np.int64]

_SAMPLED_WARPS, _SAMPLED_READS = 6, 4
_SWIZZLES = (UNSWIZZLED, *range(3, 11))
"""Shifts that bring three bits of a line's number onto those of a word's."""
_LINE_BY_LINE = (3,)
"""For tiles of which each thread writes a line of its own."""
_IMAGE_PATCH_WIDTH = 8


class Spread(NamedTuple):
    side_by_side: int
    """How many threads take neighbouring words of one row."""
    row_stride: int
    """How many rows further on the next threads are. It has no factor in common with the number of rows."""
    swizzle: int


def best_spread(
    tile: Geometry, rows: Sequence[Loop], pattern: WordPattern, costs: GpuCosts, *, is_image: bool
) -> Spread:
    warps = _Warps(tile, rows, pattern, costs)
    choices = itertools.product(warps.widths(is_image=is_image), warps.row_strides)
    priced = {spread: cost for choice in choices for spread, cost in warps.costs(*choice)}
    return min(priced, key=priced.__getitem__)


class _Warps:
    def __init__(self, tile: Geometry, rows: Sequence[Loop], pattern: WordPattern, costs: GpuCosts) -> None:
        self._tile, self._rows, self._pattern, self._costs = tile, rows, pattern, costs
        self._row_count = int(math.prod(loop.extent for loop in rows))
        self._row_spacings = list(
            itertools.accumulate((loop.extent for loop in rows), operator.mul, initial=1)
        )

    def widths(self, *, is_image: bool) -> list[int]:
        words = hint(self._tile.words_per_run)
        widths = (_IMAGE_PATCH_WIDTH,) if is_image else (words, 16, 8, 4, 2)
        return [width for width in dict.fromkeys(widths) if width <= words and self._row_count > 1] or [words]

    @property
    def row_strides(self) -> list[int]:
        """Neighbouring rows lie in one bank. That is free only if their words are made of the same source rows."""
        if self._pattern.are_whole or self._tile.rule.src.size >= 4:
            return [1]
        return [stride for stride in (1, 2, 3, 4, 5, 7) if math.gcd(stride, self._row_count) == 1]

    def costs(self, side_by_side: int, row_stride: int) -> Iterator[tuple[Spread, float]]:
        tile, pattern, rule = self._tile, self._pattern, self._tile.rule
        slots = round_up(hint(tile.words_per_run), side_by_side) * self._row_count
        warps = np.linspace(0, (slots - 1) // WARP, _SAMPLED_WARPS).astype(np.int64)
        slot = np.minimum(np.add.outer(warps * WARP, np.arange(WARP)), slots - 1)
        rest, word = np.divmod(slot, side_by_side)
        column, row = np.divmod(rest, self._row_count)
        row = row * row_stride % self._row_count
        run = hint(tile.nest.origin[DST]) + _offsets(self._rows, self._row_spacings, row, DST)
        first = -run % (tile.dst_sector if tile.overlap else tile.dst_word) // rule.dst.size
        first += np.minimum(word + column * side_by_side, hint(tile.words_per_run) - 1) * tile.per_word

        stored = (run + first * rule.dst.size) // rule.dst_packing.per_byte
        lines = pattern.depth * float(_distinct(stored // BANK_BYTES)[1].sum(axis=-1).mean())
        unit = min(tile.per_word, WORD_BYTES // rule.src.size) if pattern.slides else pattern.unit
        reads = tile.per_word // unit + pattern.slides
        table_turns = 0.0
        if not pattern.are_regular:
            table_turns = len(pattern.varying) * float(
                _turns(table_place(first % hint(tile.run_spacings[-1]), tile.per_word) * 4, 4).mean()
            )

        elements = np.add.outer(np.arange(0, reads, reads // _SAMPLED_READS + 1) * unit, first)
        staged = _offsets(self._rows, self._row_spacings, row, STAGE)
        staged = (
            staged + _offsets(tile.run, tile.run_spacings, elements, STAGE)
        ) // rule.src_packing.per_byte
        swizzles = _LINE_BY_LINE if rule.loader else _SWIZZLES[:1] if tile.regrouping else _SWIZZLES
        swizzled = staged ^ (staged >> np.reshape(swizzles, (-1, 1, 1, 1)) & BANK_BYTES - WORD_BYTES)
        read_bytes = rule.src.size * unit * pattern.depth // rule.src_packing.per_byte
        for swizzle, turns in zip(swizzles, _turns(swizzled, read_bytes).mean(axis=(1, 2)), strict=True):
            per_read = turns + table_turns + self._costs.swizzle * (swizzle != UNSWIZZLED)
            cost = slots * (self._costs.word + reads * per_read + lines * self._costs.stored_line)
            yield Spread(side_by_side, row_stride, swizzle), cost


def _offsets(loops: Sequence[Loop], spacings: Sequence[int], number: Numbers, track: str) -> Numbers:
    offsets = np.zeros_like(number)
    for loop, spacing in reversed(list(zip(loops, spacings, strict=False))):
        coordinate, number = np.divmod(number, hint(spacing))
        offsets += coordinate * hint(loop.steps[track])
    return offsets


def _distinct(values: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
    """The values sorted along the last axis, and which of them differ from the one before."""
    values = np.sort(values)
    return values, np.diff(values, prepend=values[..., :1] - 1) != 0


def _turns(offsets: Numbers, read_bytes: int) -> Numbers:
    """The turns that each warp's read takes: the most distinct addresses that meet in one bank."""
    width = max(read_bytes, 4)
    banks = BANK_BYTES // width
    addresses, is_distinct = _distinct(offsets.reshape(-1, banks) // width)
    bank = addresses % banks + np.arange(len(addresses))[:, None] * banks
    fullest = np.bincount(bank[is_distinct], minlength=addresses.size).reshape(-1, banks).max(axis=1)
    turns: Numbers = fullest.reshape(*offsets.shape[:-1], -1).sum(axis=-1)
    return turns
