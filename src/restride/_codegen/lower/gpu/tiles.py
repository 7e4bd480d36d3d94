"""Choosing the GPU's tile, and the order in which tiles run.

Transpose 1024 x 1024 float32 with 256 threads, which can stage 20 kB. Of the 39 tiles tried, the best is 96 x 40: it
fetches 40 rows of 384 bytes and stores 96 rows of 160, and `cost` prices 286 such tiles at 1.09 copies. A 256 x 4 tile
comes to 2.9, because its stored rows are 16 bytes long and so share sectors with other tiles.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from restride._base.arithmetic import ceil_div, round_down
from restride._codegen.lower.gpu.cost import tile_cost
from restride._codegen.lower.gpu.geometry import LINE_BYTES, Geometry
from restride._codegen.lower.gpu.shared import BANK_BYTES
from restride._codegen.lower.gpu.store import SECTOR_BYTES, table_length
from restride._codegen.lower.knobs import Knobs, knob
from restride._codegen.lower.surfaces import WORD_BYTES, Surfaces, words_of
from restride._codegen.lower.tiling import Extents, by_stride
from restride._codegen.target import GpuCosts, GpuTarget
from restride._describe.nest import DST, SRC, Loop, Nest
from restride._describe.rule import Rule

_MAX_TILE_ELEMENTS = 1 << 15
"""Keeps indices within a tile small, so that dividing them is cheap."""
_RUN_LENGTHS = sorted({quarters << power >> 2 for power in range(16) for quarters in (4, 5, 6, 7)})
_IMAGE_ROWS = 8


class TileOrder(IntEnum):
    """In which order tiles run. Tuning results store the numbers."""

    DST_THEN_SRC_NEIGHBOURS = 1  # The destination's fastest loop, the source's, then the destination's order.
    DST_THEN_SRC_ORDER = 2  # The destination's fastest loop, then the source's order.
    DST_ORDER = 3
    SRC_NEIGHBOURS_FIRST = 4  # The source's fastest loop, then the destination's order.


@dataclass(frozen=True)
class GpuKnobs(Knobs):
    choice: int = knob(0, 1, 2, 4, 6, 9)
    """Which tile to take, counting from the one that looks best."""
    words: int = knob(0, 8, 4, 2)
    """About how many words a thread moves on the tile's wider side."""
    order: int = knob(0, 1, 2, 3, 4)
    """A TileOrder's number, or 0 to let `grid_order` choose."""
    threads: int = knob(256, 128, 512, 64)
    max_depth: int = knob(4, 2)
    driver_chooses: int = knob(0, 1)
    """A gather, which needs no shared memory, in work-groups of the size that the driver likes."""
    src_run: int = 0
    dst_run: int = 0
    """If given, the tile whose runs are nearest to these lengths is taken."""


class GroupLimits(NamedTuple):
    """What a work-group can hold, and the costs that rank the tiles which fit."""

    threads: int
    words: tuple[int, int]
    """The length of a word in the source and in the destination, in the units of the nest's offsets."""
    fetch_turns: int
    stage_bytes: int
    room: int
    """For the stage and the tables together."""
    table_bytes: int
    costs: GpuCosts

    @classmethod
    def of(
        cls, nest: Nest, rule: Rule, surfaces: Surfaces, target: GpuTarget, knobs: GpuKnobs
    ) -> GroupLimits:
        words = words_of(rule, surfaces.channels)
        src_word = words[0] // rule.src_packing.per_byte
        # A misaligned row spills into one more word, so give the threads one more turn to fetch those.
        turns = max(knobs.words * WORD_BYTES // src_word + (not rule.loader), 1)
        others, entries = len(nest.valid) + len(rule.tracks), table_length(words[1] // rule.dst.size)
        room = target.shared_bytes - (knobs.threads * (3 + others // 2) + 1) * WORD_BYTES
        stage_bytes = round_down(min(knobs.threads * turns * src_word, room), BANK_BYTES)
        return cls(knobs.threads, words, turns, stage_bytes, room, entries * (4 + 8 * others), target.costs)

    def stage_for(self, tile: Geometry) -> int:
        room = self.room - (
            WORD_BYTES if tile.regrouping else 0 if tile.words_are_regular else self.table_bytes
        )
        return round_down(min(self.stage_bytes * (2 if tile.regrouping else 1), room), BANK_BYTES)

    def holds(self, tile: Geometry) -> bool:
        staged = ceil_div(tile.stage_bytes, tile.rule.src_packing.per_byte)
        return (
            max(tile.fetch_row_count, tile.store_row_count) <= self.threads
            and tile.fetch_slots <= self.threads * self.fetch_turns
            and staged <= self.stage_for(tile)
        )


def ranked_tiles(
    nest: Nest, rule: Rule, sizes: Sequence[GroupLimits], least: Extents, *, may_regroup: bool
) -> list[Geometry]:
    """Tiles to try, best first, for work-groups of some sizes."""
    tiles = []
    for limits in sizes:
        plain = _largest_tiles(nest, rule, limits, least)
        regrouped = filter(None, (tile.regrouped() for tile in plain if may_regroup))
        tiles += [*plain, *filter(limits.holds, regrouped)]
    distinct = {(tile.extents, tile.overlap, bool(tile.regrouping)): tile for tile in tiles}
    return sorted(distinct.values(), key=lambda tile: tile_cost(tile, sizes[0].costs))


def _largest_tiles(nest: Nest, rule: Rule, limits: GroupLimits, least: Extents) -> list[Geometry]:
    """For each length of source run, the few longest destination runs that fit."""
    capacity = min(limits.stage_bytes * rule.dst_packing.per_byte // rule.dst.size, _MAX_TILE_ELEMENTS)

    @cache
    def fitting(extents: Extents) -> Geometry | None:
        if math.prod(extents) > capacity:
            return None
        tile = Geometry(nest, rule, extents, limits.words)
        return tile if limits.holds(tile) else None

    @cache
    def overlapping(extents: Extents) -> Geometry | None:
        tile = fitting(extents)
        tile = tile and tile.overlapping()
        return tile if tile and limits.holds(tile) else None

    lengths = [length for length in _RUN_LENGTHS if length <= capacity]
    found: dict[Geometry | None, None] = {}
    for start in dict.fromkeys(_lengthened(nest, rule, least, SRC, length) for length in lengths[::2]):
        longer = list(dict.fromkeys(_lengthened(nest, rule, start, DST, length) for length in lengths))
        count = bisect.bisect_left(longer, True, key=lambda extents: fitting(extents) is None)
        found |= dict.fromkeys(map(fitting, longer[max(count - 3, 0) : count]))
        found |= dict.fromkeys(map(overlapping, longer[max(count - 4, 0) : count]))
    return [tile for tile in found if tile and tile.is_usable]


def _lengthened(nest: Nest, rule: Rule, extents: Extents, track: str, length: int) -> Extents:
    """Grow a tile until its run on a track nears `length` elements. The last loop is cut into even parts."""
    grown, element_bytes, elements = list(extents), rule.element_bytes[track == DST], 1
    for level in by_stride(nest.loops, track):
        whole = nest.loops[level].extent
        if whole > length:
            # Cut at a sector's boundary, or at a line's if the run is three lines or longer.
            boundary = LINE_BYTES if length * elements * element_bytes >= 3 * LINE_BYTES else SECTOR_BYTES
            multiple = int(boundary / element_bytes) // math.gcd(int(boundary / element_bytes), elements)
            multiple = math.gcd(multiple, 1 << length.bit_length() - 1)
            count = ceil_div(whole, round_down(length, multiple))
            grown[level] = max(grown[level], min(ceil_div(whole, count * multiple) * multiple, whole))
            break
        grown[level], length, elements = whole, length // whole, elements * whole
    return tuple(grown)


def grid_order(tile: Geometry, order: int, costs: GpuCosts) -> list[Loop]:
    """The grid's loops, fastest first, in a TileOrder or, for 0, in the one that looks best."""
    along_dst, along_src = (by_stride(tile.grid, track) for track in (DST, SRC))
    firsts = {
        TileOrder.DST_THEN_SRC_NEIGHBOURS: along_dst[:1] + along_src[:1],
        TileOrder.DST_THEN_SRC_ORDER: along_dst[:1] + along_src,
        TileOrder.DST_ORDER: [],
        TileOrder.SRC_NEIGHBOURS_FIRST: along_src[:1],
    }
    orders = {each: list(dict.fromkeys(first + along_dst)) for each, first in firsts.items()}
    chosen = TileOrder(order or _default_order(tile, orders, costs))
    return [tile.grid[level] for level in orders[chosen]]


def _default_order(tile: Geometry, orders: Mapping[TileOrder, list[int]], costs: GpuCosts) -> TileOrder:
    """Tiles that share a line of the source should run close together, before the cache drops that line."""
    if not tile.grid or tile.src_alignment % (LINE_BYTES * tile.rule.src_packing.per_byte) == 0:
        return TileOrder.DST_ORDER
    fastest = {SRC: orders[TileOrder.SRC_NEIGHBOURS_FIRST][0], DST: orders[TileOrder.DST_ORDER][0]}

    def neighbours_apart(order: TileOrder, track: str) -> int:
        levels = orders[order]
        return math.prod(tile.grid[level].extent for level in levels[: levels.index(fastest[track])])

    if neighbours_apart(TileOrder.DST_ORDER, SRC) <= costs.tiles_in_cache:
        return TileOrder.DST_ORDER
    dst_apart = neighbours_apart(TileOrder.SRC_NEIGHBOURS_FIRST, DST)
    if neighbours_apart(TileOrder.DST_THEN_SRC_NEIGHBOURS, SRC) > max(costs.tiles_in_cache, dst_apart):
        return TileOrder.SRC_NEIGHBOURS_FIRST
    # Shorter runs mean more lines that two tiles share, so follow the side that has them.
    runs = {side: tile.grid[at].extent * abs(tile.grid[at].steps[side]) for side, at in fastest.items()}
    follows_src = tile.overlap and runs[SRC] < runs[DST]
    return TileOrder.DST_THEN_SRC_ORDER if follows_src else TileOrder.DST_THEN_SRC_NEIGHBOURS


def with_least_tile(nest: Nest, rule: Rule, surfaces: Surfaces) -> tuple[Nest, Extents]:
    """Split the nest so that one loop steps down each image's rows, and find the smallest tile allowed.

    It takes several rows of an image, which is cached in 2-D patches, and a whole patch of a frame's pixels.
    """
    loops, downwards = list(nest.loops), []
    sides = ((SRC, surfaces.src_image, rule.src_packing), (DST, surfaces.dst_image, rule.dst_packing))
    for track, image, packing in sides:
        if image is None:
            continue
        pitch = image.width * image.channel.texel_bytes * packing.per_byte
        downwards.append((track, pitch))
        for level, (extent, steps) in enumerate(loops):
            across = pitch // steps[track] if steps[track] > 0 and pitch % steps[track] == 0 else 0
            if 1 < across < extent and extent % across == 0:
                loops[level : level + 1] = Loop(across, steps), Loop(extent // across, steps * across)
                break

    def least(loop: Loop) -> int:
        if rule.is_within_patch(loop.steps[SRC], loop.steps[DST]):
            return loop.extent
        return (
            min(loop.extent, _IMAGE_ROWS)
            if any(loop.steps[track] == pitch for track, pitch in downwards)
            else 1
        )

    return replace(nest, loops=tuple(loops)), tuple(map(least, loops))
