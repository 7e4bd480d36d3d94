"""Choosing how threads are spread over a tile, and how shared memory is swizzled, by counting bank conflicts."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._arithmetic import round_up
from restride._lower.gpu.shared import BANK_BYTES, STAGE, UNSWIZZLED
from restride._lower.surfaces import WORD_BYTES
from restride._nest import Loop

_WARP = 32
_SAMPLED_WARPS = 4
SWIZZLES = (UNSWIZZLED, *range(3, 11))
"""Shifts that bring three bits of a line's number onto those of a word's."""
LINE_BY_LINE = (3,)
"""For tiles of which each thread writes a line of its own."""
_SWIZZLE_COST, _IDLE_SLOT_COST = 1, 3
"""In conflicts: what swizzling a read costs, and a thread's index arithmetic, with a word or without."""


class Spread(NamedTuple):
    side_by_side: int
    """How many threads take neighbouring words of one row."""
    swizzle: int


def best_spread(
    rows: Sequence[Loop],
    run: Sequence[Loop],
    run_places: Sequence[int],
    *,
    words: int,
    per_word: int,
    read_bytes: int,
    unit: int,
    per_byte: int,
    swizzles: Sequence[int],
    widths: Sequence[int],
) -> Spread:
    row_count = math.prod(loop.extent for loop in rows)
    row_places = list(itertools.accumulate((loop.extent for loop in rows), operator.mul, initial=1))
    costs = {}
    for side_by_side in widths:
        slots = round_up(words, side_by_side) * row_count
        warps = np.linspace(0, (slots - 1) // _WARP, _SAMPLED_WARPS).astype(np.int64)
        slot = np.minimum(np.add.outer(warps * _WARP, np.arange(_WARP)), slots - 1)
        rest, word = np.divmod(slot, side_by_side)
        column, row = np.divmod(rest, row_count)
        elements = np.add.outer(np.arange(0, per_word, unit), (word + column * side_by_side) * per_word)
        offsets = (_offsets(rows, row_places, row) + _offsets(run, run_places, elements)) // per_byte
        for swizzle in swizzles:
            conflicts = _conflicts(offsets ^ (offsets >> swizzle & BANK_BYTES - WORD_BYTES), read_bytes)
            costs[Spread(side_by_side, swizzle)] = slots * (
                conflicts + _SWIZZLE_COST * (swizzle != UNSWIZZLED) + _IDLE_SLOT_COST
            )
    return min(costs, key=costs.__getitem__)


def _offsets(loops: Sequence[Loop], places: Sequence[int], number: NDArray[np.int64]) -> NDArray[np.int64]:
    offsets = np.zeros_like(number)
    for loop, place in reversed(list(zip(loops, places, strict=False))):
        coordinate, number = np.divmod(number, place)
        offsets += coordinate * loop.steps[STAGE]
    return offsets


def _conflicts(offsets: NDArray[np.int64], read_bytes: int) -> float:
    """The mean number of turns that a read takes: the most distinct addresses that meet in one bank."""
    width = max(read_bytes, 4)
    banks = BANK_BYTES // width
    addresses = np.sort(offsets.reshape(-1, banks) // width, axis=1)
    is_distinct = np.diff(addresses, axis=1, prepend=addresses[:, :1] - 1) != 0
    bank = addresses % banks + np.arange(len(addresses))[:, None] * banks
    return float(
        np.bincount(bank[is_distinct], minlength=addresses.size).reshape(-1, banks).max(axis=1).mean()
    )
