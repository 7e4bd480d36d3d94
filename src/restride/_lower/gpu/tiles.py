"""Choosing the GPU's tile, and the order in which tiles run."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from restride._lower.casts import Native
from restride._lower.gpu.geometry import SECTOR_BYTES, Geometry
from restride._lower.gpu.shared import BANK_BYTES
from restride._lower.gpu.store import MAX_PERIOD
from restride._lower.surfaces import WORD_BYTES, Surfaces, word_bytes
from restride._lower.tiling import Extents, by_stride
from restride._nest import DST, SRC, Loop, Nest
from restride._rule import Rule

_MAX_TILE_ELEMENTS = 1 << 15
"""Keeps the divisions within a tile small."""
_RUN_LENGTHS = sorted({quarters << power >> 2 for power in range(16) for quarters in (4, 5, 6, 7)})
_LINE_BYTES = 128
_IMAGE_ROWS = 8


class GpuTarget(NamedTuple):
    native: Native
    max_threads: int
    shared_bytes: int


@dataclass(frozen=True)
class GpuOptions:
    threads: int = 256
    words: int = 4
    """The words that a thread moves on the tile's wider side."""
    choice: int = 0
    """Which tile to take, counting from the one that looks best."""
    max_depth: int = 4
    overlap: float = 0.25
    """How much more than its own share of a run a tile may stage."""
    dst_weight: float = 1
    dst_span: int = 0
    """Tiles run side by side along the destination until they cover this many bytes, and then along the source."""


class Room(NamedTuple):
    """What a work-group can hold."""

    words: tuple[int, int]
    """Of the source and the destination, as the nest's offsets count."""
    fetch_turns: int
    stage_bytes: int

    @classmethod
    def of(cls, nest: Nest, rule: Rule, surfaces: Surfaces, target: GpuTarget, options: GpuOptions) -> Room:
        src_word, dst_word = map(word_bytes, surfaces.channels)
        # Misaligned rows take a word more each, which one more turn makes up for.
        turns = options.words * WORD_BYTES // src_word + 1
        others = len(nest.valid) + len(rule.tracks)
        notes = (options.threads * (3 + -(-others // 2)) + 1) * WORD_BYTES + (MAX_PERIOD + 64) * (
            4 + 8 * others
        )
        stage_bytes = (
            min(options.threads * turns * src_word, target.shared_bytes - notes) // BANK_BYTES * BANK_BYTES
        )
        return cls(
            (src_word * rule.src_packing.per_byte, dst_word * rule.dst_packing.per_byte), turns, stage_bytes
        )


def ranked_tiles(nest: Nest, rule: Rule, room: Room, options: GpuOptions, least: Extents) -> list[Geometry]:
    """For each length of the source's run, the tile with the longest destination run that fits. Best first."""
    capacity = min(room.stage_bytes * rule.dst_packing.per_byte // rule.dst.size, _MAX_TILE_ELEMENTS)

    @cache
    def fitting(extents: Extents) -> Geometry | None:
        if math.prod(extents) > capacity:
            return None
        tile = Geometry(nest, rule, extents, room.words).overlapping(options.overlap)
        fits = (
            max(tile.fetch_row_count, tile.store_row_count) <= options.threads
            and tile.stage_bytes <= room.stage_bytes * rule.src_packing.per_byte
            and tile.fetch_slots <= options.threads * room.fetch_turns
        )
        return tile if fits else None

    lengths = [length for length in _RUN_LENGTHS if length <= capacity]
    tiles: dict[Extents, Geometry | None] = {}
    for start in dict.fromkeys(_lengthened(nest, rule, least, SRC, length) for length in lengths[::2]):
        longer = list(dict.fromkeys(_lengthened(nest, rule, start, DST, length) for length in lengths))
        count = bisect.bisect_left(longer, True, key=lambda extents: fitting(extents) is None)
        tiles |= {extents: fitting(extents) for extents in longer[max(count - 2, 0) : count]}
    usable = (
        tile
        for tile in tiles.values()
        if tile
        and (tile.run_length > 1 or nest.positions == 1)
        and tile.run_alignment % rule.dst_packing.per_byte == 0
    )
    return sorted(usable, key=_cost)


def _lengthened(nest: Nest, rule: Rule, extents: Extents, track: str, length: int) -> Extents:
    """A tile grown until its run on a track has at most so many elements, with the last loop cut evenly."""
    grown = list(extents)
    element_bytes = rule.element_bytes[track == DST]
    for level in by_stride(nest.loops, track):
        whole = nest.loops[level].extent
        if whole > length:
            granule = math.gcd(1 << length.bit_length() - 1, int(_LINE_BYTES / element_bytes))
            granule = min(granule, max(length // 4, int(SECTOR_BYTES / element_bytes)))
            granule = 1 << granule.bit_length() - 1
            granule = max(
                granule
                // math.gcd(
                    granule,
                    abs(nest.loops[level].steps[track]) // (rule.src, rule.dst)[track == DST].size or 1,
                ),
                1,
            )
            count = -(-whole // (length // granule * granule))
            grown[level] = max(grown[level], min(-(-whole // (count * granule)) * granule, whole))
            break
        grown[level], length = whole, length // whole
    return tuple(grown)


def _cost(tile: Geometry) -> float:
    return 1 / tile.run_length + 1 / tile.run_bytes


def grid_order(tile: Geometry, options: GpuOptions) -> list[Loop]:
    """Neighbours in the destination run side by side, so that memory that they share is written at one time."""
    rest = [tile.grid[level] for level in by_stride(tile.grid, DST)]
    first, span = rest[:1], options.dst_span * tile.rule.dst_packing.per_byte
    del rest[:1]
    while rest and abs(rest[0].steps[DST]) < span:
        extent, steps = rest.pop(0)
        wanted = -(-span // abs(steps[DST]))
        inner = next(
            (count for count in range(wanted, min(4 * wanted, extent)) if extent % count == 0), extent
        )
        first.append(Loop(inner, steps))
        if inner < extent:
            rest.append(Loop(extent // inner, steps * inner))
            break
    return first + sorted(
        rest,
        key=lambda loop: min(abs(loop.steps[SRC]) or math.inf, abs(loop.steps[DST]) / options.dst_weight),
    )


def with_image_rows(nest: Nest, rule: Rule, surfaces: Surfaces) -> tuple[Nest, Extents]:
    """A nest with a loop down each image, and the least that a tile takes: an image's neighbours lie in 2-D."""
    loops, downwards = list(nest.loops), []
    for track, image, packing in (
        (SRC, surfaces.src_image, rule.src_packing),
        (DST, surfaces.dst_image, rule.dst_packing),
    ):
        if image is None:
            continue
        pitch = image.width * image.channel.texel_bytes * packing.per_byte
        downwards.append((track, pitch))
        for level, (extent, steps) in enumerate(loops):
            across = pitch // steps[track] if steps[track] > 0 and pitch % steps[track] == 0 else 0
            if 1 < across < extent and extent % across == 0:
                loops[level : level + 1] = Loop(across, steps), Loop(extent // across, steps * across)
                break
    least = (
        min(loop.extent, _IMAGE_ROWS) if any(loop.steps[track] == pitch for track, pitch in downwards) else 1
        for loop in loops
    )
    return replace(nest, loops=tuple(loops)), tuple(least)
