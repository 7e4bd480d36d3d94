"""Choosing the GPU's tile, and the order in which tiles run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from restride._lower.casts import Native
from restride._lower.gpu.geometry import SECTOR_BYTES, Geometry
from restride._lower.gpu.shared import BANK_BYTES
from restride._lower.surfaces import WORD_BYTES, Surfaces, word_bytes
from restride._lower.tiling import Extents, by_stride, grow_tile
from restride._nest import DST, SRC, Loop, Nest
from restride._rule import Rule

_MAX_TILE_ELEMENTS = 1 << 15
"""Keeps the divisions within a tile small."""


class GpuTarget(NamedTuple):
    native: Native
    max_threads: int
    shared_bytes: int


@dataclass(frozen=True)
class GpuOptions:
    threads: int = 256
    words: int = 4
    """The words that a thread moves on the tile's wider side."""
    dst_weight: float = 1
    shifted_dst_weight: float = 2
    """For runs that start inside words, whose ends cost more."""
    max_depth: int = 4
    overlap: float = 0.25
    """How much more than its own share of a run a tile may stage."""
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
        notes = (options.threads * 8 + WORD_BYTES) * (7 + len(nest.valid) + len(rule.tracks))
        stage_bytes = (
            min(options.threads * turns * src_word, target.shared_bytes - notes) // BANK_BYTES * BANK_BYTES
        )
        return cls(
            (src_word * rule.src_packing.per_byte, dst_word * rule.dst_packing.per_byte), turns, stage_bytes
        )


def choose_tile(nest: Nest, rule: Rule, room: Room, options: GpuOptions) -> Geometry | None:
    """None if the destination has no runs to speak of."""
    dst_capacity = options.threads * (options.words + 1) * WORD_BYTES * rule.dst_packing.per_byte

    def geometry(extents: Extents) -> Geometry:
        return Geometry(nest, rule, extents, room.words).overlapping(options.overlap)

    def fits(extents: Extents) -> bool:
        if math.prod(extents) > min(dst_capacity // rule.dst.size, _MAX_TILE_ELEMENTS):
            return False
        tile = geometry(extents)
        rows = max(tile.fetch_row_count, math.prod(loop.extent for loop in tile.store_rows))
        return (
            rows <= options.threads
            and tile.stage_bytes <= room.stage_bytes * rule.src_packing.per_byte
            and tile.fetch_slots <= options.threads * room.fetch_turns
        )

    def grown(dst_weight: float) -> Geometry:
        extents = grow_tile(nest, rule, fits, dst_weight=dst_weight)
        for level in range(len(extents)):
            extents = next(filter(fits, _even_cuts(nest, rule, extents, level)), extents)
        return geometry(extents)

    if not fits((1,) * len(nest.loops)):
        return None
    tile = grown(options.dst_weight)
    if not tile.words_are_whole:
        tile = grown(options.dst_weight * options.shifted_dst_weight)
    if tile.run_length == 1 < nest.positions or tile.run_alignment % rule.dst_packing.per_byte:
        return None
    return tile


def _even_cuts(nest: Nest, rule: Rule, extents: Extents, level: int) -> list[Extents]:
    """Ways to cut a loop into as many tiles or somewhat fewer, of equal size, at whole sectors. Longest first."""
    loop, extent = nest.loops[level], extents[level]
    if extent == loop.extent or (extent == 1 and loop.extent > 2):
        return []
    sectors = {SRC: SECTOR_BYTES * rule.src_packing.per_byte, DST: SECTOR_BYTES * rule.dst_packing.per_byte}
    granule = max(
        sector // math.gcd(sector, loop.steps[track]) if loop.steps[track] else 1
        for track, sector in sectors.items()
    )
    # Rows that start inside sectors anyway have nothing to lose.
    granule = (
        math.gcd(granule, extent, loop.extent) if loop.extent < 8 * extent else math.gcd(granule, extent)
    )
    counts = {-(-loop.extent * 4 // (extent * quarters)) for quarters in (7, 6, 5, 4)}
    shares = (min(-(-loop.extent // (count * granule)) * granule, loop.extent) for count in sorted(counts))
    if loop.extent >= 8 * extent and loop.extent % extent == 0:
        return []
    return [(*extents[:level], share, *extents[level + 1 :]) for share in shares]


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
    return first + [rest[level] for level in by_stride(rest, SRC)]
