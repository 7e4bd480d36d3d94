"""The GPU's default schedule for a nest."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from restride._lower import indexing
from restride._lower.casts import Native
from restride._lower.gather import elements_are_aligned, gather_schedule, placed
from restride._lower.gpu.banks import best_spread
from restride._lower.gpu.geometry import Geometry
from restride._lower.gpu.kernel import (
    BANK_BYTES,
    ROWS,
    STAGE,
    WORD_BYTES,
    WORDS_PER_ROW,
    WORDS_SIDE_BY_SIDE,
    TileKernel,
    WordPattern,
    word_bytes,
)
from restride._lower.indexing import Arguments, Walk, rank_class
from restride._lower.schedule import Schedule
from restride._lower.surfaces import Surfaces
from restride._lower.tiling import Extents, grow_tile
from restride._nest import DST, SRC, Bound, Loop, Nest, Tracks, reach
from restride._rule import Rule
from restride._work import Work

_MAX_GROUPS = (1 << 31) - 1
_MAX_TILE_ELEMENTS = 1 << 15
"""Keeps the divisions within a tile small."""
_SECTOR_BYTES = 32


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
    max_depth: int = 4


def gpu_schedule(
    work: Work, surfaces: Surfaces, target: GpuTarget, options: GpuOptions = GpuOptions()
) -> Schedule:
    options = replace(options, threads=min(options.threads, target.max_threads))
    return _tile_schedule(work, surfaces, target, options) or gather_schedule(
        work, target.native, surfaces, options.threads
    )


def _tile_schedule(work: Work, surfaces: Surfaces, target: GpuTarget, options: GpuOptions) -> Schedule | None:
    rule, nest = work.rule, placed(work.nest, surfaces)
    if nest.lookups or not work.source.span or not elements_are_aligned(nest, rule, surfaces):
        return None
    shift = nest.origin[SRC] - work.nest.origin[SRC]
    source = range(work.source.span.start + shift, work.source.span.stop + shift)
    src_word, dst_word = map(word_bytes, surfaces.channels)
    if surfaces.src_image:
        source = range(source.start // src_word * src_word, -(-source.stop // src_word) * src_word)
    # Misaligned rows take a word more each, which one more fetch makes up for.
    fetches, tile_bytes = (
        options.words * WORD_BYTES // src_word + 1,
        options.threads * options.words * WORD_BYTES,
    )
    stage_bytes = min(options.threads * fetches * src_word, target.shared_bytes) // BANK_BYTES * BANK_BYTES
    if not stage_bytes:
        return None

    def fits(extents: Extents) -> bool:
        if math.prod(extents) > min(tile_bytes // rule.dst.size, _MAX_TILE_ELEMENTS):
            return False
        tile = Geometry(nest, rule, extents, src_word, dst_word)
        return tile.stage_bytes <= stage_bytes and tile.fetch_slots <= options.threads * fetches

    extents = grow_tile(nest, rule, fits, dst_weight=options.dst_weight)
    evened = _evened(nest, rule, extents)
    tile = Geometry(nest, rule, evened if fits(evened) else extents, src_word, dst_word)
    tiles = math.prod(loop.extent for loop in tile.grid)
    if (
        tiles > _MAX_GROUPS
        or tile.run_length == 1 < nest.positions
        or (surfaces.dst_image and not tile.words_are_whole)
    ):
        return None

    spare_counters = (Bound(f"cut{index}", 1) for index in range(len(tile.exists) - len(nest.exists), 2))
    exists = (*tile.exists, *spare_counters)
    words, store_rows = _word_pattern(tile, options)
    padded = replace(nest, loops=(*tile.loops, *tile.grid))
    key = TileKernel(
        rule,
        target.native,
        indexing.index_type(
            padded,
            {track for loop in padded.loops for track in loop.steps},
            source.stop,
            surfaces.image_bytes,
        ),
        options.threads,
        fetches,
        stage_bytes,
        grid=Walk("grid", rank_class(len(tile.grid), 4)),
        fetch_rows=Walk("fetch", rank_class(len(tile.fetch_rows), 2), is_small=True),
        store_rows=Walk("store", rank_class(len(store_rows), 2), is_small=True),
        run=Walk("run", max(len(tile.run), 2), is_small=True),
        valid=tuple(bound.track for bound in nest.valid),
        exists=tuple(bound.track for bound in exists),
        words=words,
        channels=surfaces.channels,
    )
    arguments = indexing.origin_arguments(nest.origin, key.tracks) | indexing.limit_arguments(
        (*nest.valid, *exists)
    )
    arguments |= key.grid.arguments(tile.grid, key.tracks) | surfaces.arguments()
    arguments |= _fetch_arguments(key, tile, exists, source) | _store_arguments(key, tile, exists, store_rows)
    shape = " x ".join(map(str, reversed(tile.extents))) or "1"
    kind = "whole" if words.are_whole else "shifted"
    return Schedule(
        key,
        arguments,
        tiles,
        f"{tiles} tiles of {shape} through shared memory: {key.threads} threads, {kind} words",
    )


def _evened(nest: Nest, rule: Rule, extents: Extents) -> Extents:
    """As many tiles, but of more equal sizes, and still cut at whole sectors."""

    def even(loop: Loop, extent: int) -> int:
        granule = max(_SECTOR_BYTES // math.gcd(_SECTOR_BYTES, loop.steps[track]) for track in (SRC, DST))
        share = -(-loop.extent // -(-loop.extent // extent))
        return min(extent, -(-share // granule) * granule)

    return tuple(map(even, nest.loops, extents))


def _within_word(tile: Geometry, index: int) -> Tracks:
    """How far the tracks have moved at an element of the run's first word."""
    moved = Tracks()
    for loop, place in reversed(list(zip(tile.run, tile.run_places, strict=True))):
        moved, index = moved + loop.steps * (index // place), index % place
    return moved


def _word_pattern(tile: Geometry, options: GpuOptions) -> tuple[WordPattern, list[Loop]]:
    """The pattern, and the rows that are left once a thread takes several."""
    rule, rows = tile.rule, tile.store_rows
    size, per_word = rule.src.size, tile.dst_word // rule.dst.size
    are_whole = tile.words_are_whole
    are_regular = len(tile.run) < 2 or (
        are_whole and all(per_word % place == 0 or place % per_word == 0 for place in tile.run_places)
    )
    inside = [
        loop
        for loop, place in zip(tile.run, tile.run_places, strict=True)
        if place < per_word or not are_regular
    ]
    others = (*(bound.track for bound in tile.nest.valid), *rule.tracks)
    pattern = WordPattern(
        are_whole,
        are_regular,
        (STAGE, *(track for track in others if any(track in loop.steps for loop in inside))),
    )
    if not (are_whole and are_regular and tile.run):
        return pattern, rows

    def together(loop: Loop, most: int) -> int:
        """How many steps of the source's fastest loop can be read at once."""
        if loop.steps[STAGE] != size:
            return 1
        ends = (bound.limit for bound in tile.exists if bound.track in loop.steps)
        alignment = tile.stage_alignment([other for other in tile.loops if other is not loop])
        return math.gcd(most, alignment // size, loop.extent, *ends)

    if (unit := together(tile.run[0], per_word)) > 1 or not rows:
        return pattern._replace(unit=unit), rows
    depth = together(
        rows[0], min(options.max_depth, max(1, options.words * rule.dst.size // max(size, rule.dst.size)))
    )
    return pattern._replace(depth=depth), [Loop(rows[0].extent // depth, rows[0].steps * depth), *rows[1:]]


def _fetch_arguments(key: TileKernel, tile: Geometry, exists: tuple[Bound, ...], source: range) -> Arguments:
    below, above = reach(tile.fetch_rows, SRC)
    arguments = key.fetch_rows.arguments(tile.fetch_rows, key.tracks) | WORDS_PER_ROW.arguments(
        tile.words_per_row
    )
    arguments |= {
        "fetch_slots": tile.fetch_slots,
        "run_bytes": tile.run_bytes,
        "run_lead": tile.run_lead,
        "src_lowest": source.start,
        "src_highest": source.stop - 1,
        "first_inner_tile": source.start - below + WORD_BYTES,
        "last_inner_tile": source.stop - above - tile.run_bytes - WORD_BYTES,
    }
    unfetched = [loop for loop in tile.loops if not loop.steps[SRC]]
    for track in key.valid:
        arguments[f"first_needed_{track}"] = -reach((*tile.source_run, *unfetched), track)[1]
    for bound in exists:
        cut = next(
            (loop for loop in tile.source_run if bound.track.startswith("cut") and bound.track in loop.steps),
            None,
        )
        arguments[f"last_full_{bound.track}"] = bound.limit - cut.extent if cut else 0
        arguments[f"run_stride_{bound.track}"] = max(cut.steps[SRC], 0) if cut else 0
    return arguments


def _store_arguments(
    key: TileKernel, tile: Geometry, exists: tuple[Bound, ...], rows: list[Loop]
) -> Arguments:
    pattern, per_word = key.words, tile.dst_word // key.rule.dst.size
    words = -(-(tile.run_length + (0 if pattern.are_whole else per_word - 1)) // per_word)
    read_bytes = key.rule.src.size * pattern.unit * pattern.depth
    spread = best_spread(
        rows,
        tile.run,
        tile.run_places,
        words=words,
        per_word=per_word,
        read_bytes=read_bytes,
        unit=pattern.unit,
    )
    row_count = math.prod(loop.extent for loop in rows)

    arguments = key.store_rows.arguments(rows, key.tracks) | key.run.arguments(
        tile.run, key.tracks, tile.run_places
    )
    arguments |= WORDS_SIDE_BY_SIDE.arguments(spread.side_by_side) | ROWS.arguments(row_count)
    arguments |= {
        "store_slots": -(-words // spread.side_by_side) * spread.side_by_side * row_count,
        "run_length": tile.run_length,
        "swizzle": spread.swizzle,
    }
    for bound in exists:
        place = tile.run_place(bound, tile.run) if tile.ends_run(bound) else tile.run_length
        arguments |= {
            f"run_place_{bound.track}": place,
            f"run_span_{bound.track}": -(-tile.run_length // place),
        }
    for index in range(1, per_word):
        moved = _within_word(tile, index)
        arguments |= {f"word{index}_{track}": moved[track] for track in pattern.varying}
    if pattern.depth > 1:
        arguments |= {f"layer_{track}": tile.store_rows[0].steps[track] for track in key.tracks}
    return arguments
