"""The GPU's schedule for frames whose patches of pixels make whole words of the destination.

A thread then needs nothing from any other, so the tile stays in its registers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from restride._base.arithmetic import ceil_div, round_down
from restride._base.symbols import hint, is_known_below, known_divisor
from restride._codegen.ir import I32, I64, U32, Builder, Expr, Kernel, Op, Type, const, intrinsic
from restride._codegen.lower import indexing
from restride._codegen.lower.bits import word_of
from restride._codegen.lower.body import Body
from restride._codegen.lower.frames.sampler import Sampler
from restride._codegen.lower.gather import placed
from restride._codegen.lower.indexing import Unravel, rank_class
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import Channel, Surface, Surfaces, words_of
from restride._codegen.lower.tiling import by_stride
from restride._codegen.target import Native
from restride._describe.nest import DST, SRC, Loop, Nest, Tracks
from restride._describe.rule import Rule
from restride._describe.work import Work
from restride._format.sampling import Sampling

_MAX_ELEMENTS = 128


@dataclass(frozen=True)
class CellKernel:
    rule: Rule
    native: Native
    index_type: Type
    threads: int
    grid: Unravel
    channel: Channel | None
    words: tuple[tuple[Tracks | None, ...], ...]
    """For each element of each word, its offsets from the cell's start on the inputs' tracks. Padding has none."""

    def build(self) -> Kernel:
        code, rule = Builder(), self.rule
        assert isinstance(rule.loader, Sampling)
        _, dst = Surface.pair(code, rule, (None, self.channel))
        body = Body(code, rule, self.native)
        number = intrinsic(Op.GROUP, I32) * self.threads + intrinsic(Op.THREAD, I32)
        with code.when(number < code.field("cells", I32)):
            cell = self.grid.advance(
                code, indexing.origin(code, (SRC, DST, *rule.tracks), self.index_type), number
            )
            pieces = {
                offset: code.variable(const(0, U32.times(4)))
                for offset in range(0, rule.loader.patch_bytes, 16)
            }
            Sampler(code, rule.loader).patch(
                cell[SRC], lambda offset, piece: code.set(pieces[offset.detail], piece)
            )
            sampled = {offset: code.get(piece) for offset, piece in pieces.items()}

            def value(offsets: Tracks | None) -> Expr:
                if offsets is None:
                    return body.fill({track: const(0, I64) for track in rule.tracks})
                stored = sampled[offsets[SRC] & -16].lane(offsets[SRC] % 16 // 4)
                return body(stored, {track: cell[track] + offsets[track] for track in rule.tracks}, None)

            for index, word in enumerate(self.words):
                offset = cell[DST] + code.field(f"word{index}", self.index_type)
                dst.store(offset >> rule.dst_packing.shift, word_of(list(map(value, word)), rule.dst_packing))
        return code.finish("cells", self.threads)


def cell_schedule(work: Work, surfaces: Surfaces, native: Native, threads: int) -> Schedule | None:
    rule, nest = work.rule, placed(work.nest, work.rule, surfaces)
    if not isinstance(rule.loader, Sampling) or surfaces.misalignments is None or nest.origin[SRC]:
        return None
    patch, word = words_of(rule, surfaces.channels)
    inside, grid = parted(nest, SRC, patch)
    cells = math.prod(loop.extent for loop in grid)
    if not grid or math.prod(loop.extent for loop in inside) > _MAX_ELEMENTS or cells + threads >= 1 << 31:
        return None
    elements = positions_of(nest, inside)
    if any(offsets[SRC] >= patch for _, offsets in elements if offsets is not None):
        return None

    # Half a word at a time is still quicker than a trip through shared memory.
    alignment = known_divisor(nest.origin[DST], *(loop.steps[DST] for loop in grid))
    for size in (word, word // 2)[: 1 if surfaces.dst_image else 2]:
        per_word = size // rule.dst.size
        words = [elements[first : first + per_word] for first in range(0, len(elements), per_word)]
        whole = list(range(0, size, rule.dst.size))
        if alignment % size == 0 and all(
            [at - round_down(each[0][0], size) for at, _ in each] == whole for each in words
        ):
            break
    else:
        return None
    tracks = (SRC, DST, *rule.tracks)
    key = CellKernel(
        rule,
        native,
        indexing.index_type(nest, tracks, *surfaces.image_reaches),
        threads,
        Unravel("grid", rank_class(len(grid), 2)),
        surfaces.channels[1],
        tuple(tuple(offsets for _, offsets in each) for each in words),
    )
    arguments = {"cells": cells, **{f"word{index}": each[0][0] for index, each in enumerate(words)}}
    arguments |= key.grid.arguments(grid, tracks) | indexing.origin_arguments(nest.origin, tracks)
    summary = f"{cells} cells of {len(words)} words in registers"
    return Schedule(key, arguments | surfaces.arguments(), ceil_div(cells, threads), summary)


def parted(nest: Nest, track: str, patch_bytes: int) -> tuple[list[Loop], list[Loop]]:
    """The loops within a patch, and those between patches. Of the latter none, unless all patches are alike."""
    loops = [nest.loops[level] for level in by_stride(nest.loops, track)]
    inside = [loop for loop in loops if is_known_below(loop.steps[track], patch_bytes)]
    grid = [loop for loop in loops if not is_known_below(loop.steps[track], patch_bytes)]
    is_padding_uneven = any(bound.track in loop.steps for bound in nest.valid for loop in grid)
    return inside, [] if is_padding_uneven or nest.lookups or nest.exists else grid


def positions_of(nest: Nest, loops: list[Loop]) -> list[tuple[int, Tracks | None]]:
    """In the destination's order: each one's offset there, and unless it is padding, those in the inputs."""
    positions = [Tracks()]
    for extent, steps in loops:
        positions = [position + steps * index for position in positions for index in range(extent)]
    counters = {DST, *(bound.track for bound in nest.valid)}

    def inputs(position: Tracks) -> Tracks | None:
        is_data = all(0 <= nest.origin[track] + position[track] < limit for track, limit in nest.valid)
        return (
            Tracks({track: int(position[track]) for track in position.keys() - counters}) if is_data else None
        )

    return [(each[DST], inputs(each)) for each in sorted(positions, key=lambda each: hint(each[DST]))]
