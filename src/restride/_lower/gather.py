"""The gather schedule: each work item owns a word of the destination and works out where its elements come from.

It is right for every conversion on every device. Tiled schedules are faster ways to the same bytes.
A word is one element, or where memory cannot be written in such small pieces, one texel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from restride._ir import I32, I64, U8, Builder, Expr, Kernel, Type, const, intrinsic, select
from restride._lower import indexing
from restride._lower.bits import join_bits, split_bits, word_type
from restride._lower.body import Body, Position
from restride._lower.casts import Native
from restride._lower.indexing import Arguments, Walk
from restride._lower.schedule import Schedule
from restride._lower.surfaces import Channel, Surface, Surfaces
from restride._nest import DST, SRC, Lookup, Loop, Nest, Tracks
from restride._rule import Rule
from restride._work import Work

_WORDS_PER_THREAD = 4


class LookupWalk(NamedTuple):
    """A lookup, as the code that evaluates it."""

    array: str
    digits: Walk

    @classmethod
    def of(cls, lookup: Lookup) -> LookupWalk:
        return cls(lookup.array, Walk(lookup.counter, len(lookup.digits)))

    def apply(self, code: Builder, position: Position) -> Expr:
        return self.digits.advance(code, {self.array: position[self.array]}, position[self.digits.name])[
            self.array
        ]

    def arguments(self, lookup: Lookup) -> Arguments:
        loops = [Loop(digit.extent, Tracks({self.array: digit.stride})) for digit in lookup.digits]
        return self.digits.arguments(loops, [self.array], [digit.step for digit in lookup.digits])


@dataclass(frozen=True)
class GatherKernel:
    rule: Rule
    native: Native
    index_type: Type
    walk: Walk
    tracks: tuple[str, ...]
    valid: tuple[str, ...]
    lookups: tuple[LookupWalk, ...]
    channels: tuple[Channel | None, Channel | None]
    is_aligned: bool
    threads: int
    """The size of a GPU's work-group; 0 on a CPU."""

    @property
    def per_word(self) -> int:
        channel = self.channels[1]
        return channel.texel_bytes // self.rule.dst.size if channel else 1

    def build(self) -> Kernel:
        return _Writer(self).kernel()


class _Writer:
    def __init__(self, key: GatherKernel) -> None:
        self.key, self.code = key, Builder()
        self.body = Body(self.code, key.rule, key.native)
        self.src, self.dst = (
            Surface(self.code, *side) for side in zip((SRC, DST), key.channels, strict=True)
        )

    def kernel(self) -> Kernel:
        key, code = self.key, self.code
        if key.threads:
            group, thread = (intrinsic(name, I32).to(key.index_type) for name in ("group", "thread"))
            with code.loop(0, const(_WORDS_PER_THREAD, key.index_type)) as turn:
                number = (group * _WORDS_PER_THREAD + turn) * key.threads + thread
                with code.when(number < code.field("words", key.index_type)):
                    self._word(number)
        else:
            first, last = (intrinsic(name, I64).to(key.index_type) for name in ("first", "last"))
            with code.loop(first, last) as number:
                self._word(number)
        return code.finish("gather", key.threads)

    def _word(self, number: Expr) -> None:
        key = self.key
        start = indexing.origin(self.code, key.tracks, key.index_type)
        positions = [
            key.walk.advance(self.code, start, number * key.per_word + index) for index in range(key.per_word)
        ]
        word = join_bits([self._element(position) for position in positions])
        for index, piece in enumerate([word] if key.is_aligned or self.dst.channel else split_bits(word, 8)):
            self.dst.store(positions[0][DST] + index, piece)

    def _element(self, position: dict[str, Expr]) -> Expr:
        code = self.code
        for lookup in self.key.lookups:
            position[lookup.array] = lookup.apply(code, position)
        if not self.key.valid:
            return self.body(self._load(position[SRC]), position, None)
        value = code.variable(self.body.fill(position))
        with code.when(indexing.within_bounds(code, position, self.key.valid)):
            code.set(value, self.body(self._load(position[SRC]), position, None))
        return code.get(value)

    def _load(self, offset: Expr) -> Expr:
        element = self.body.src_type
        if channel := self.src.channel:
            within = offset & channel.texel_bytes - 1
            value, *others = split_bits(
                self.src.load(offset - within, word_type(channel.texel_bytes)), element.bits
            )
            for index, other in enumerate(others, 1):
                value = select(within.equals(index * element.size), other, value)
            return value
        piece = element if self.key.is_aligned else U8
        return join_bits(
            [self.src.load(offset + index, piece) for index in range(0, element.size, piece.size)]
        )


def gather_schedule(
    work: Work, native: Native, surfaces: Surfaces = Surfaces(), threads: int = 0
) -> Schedule:
    rule, nest = work.rule, placed(work.destination_nest, surfaces)
    counters = (*(bound.track for bound in nest.valid), *(lookup.counter for lookup in nest.lookups))
    tracks = (SRC, DST, *rule.tracks, *counters)
    farthest = max(max(-placement.span.start, placement.span.stop) for placement in work.inputs.values())
    kernel = GatherKernel(
        rule,
        native,
        indexing.index_type(nest, tracks, nest.positions, 2 * farthest, surfaces.image_bytes),
        Walk("loop", indexing.rank_class(len(nest.loops), 4)),
        tracks,
        tuple(bound.track for bound in nest.valid),
        tuple(map(LookupWalk.of, nest.lookups)),
        surfaces.channels,
        is_aligned=not threads or elements_are_aligned(nest, rule, surfaces),
        threads=threads,
    )
    words = nest.positions // kernel.per_word
    arguments = {"words": words, **kernel.walk.arguments(nest.loops, tracks), **surfaces.arguments()}
    arguments |= indexing.origin_arguments(nest.origin, tracks) | indexing.limit_arguments(nest.valid)
    for walk, lookup in zip(kernel.lookups, nest.lookups, strict=True):
        arguments |= walk.arguments(lookup)
    return Schedule(
        kernel, arguments, -(-words // (threads * _WORDS_PER_THREAD or 1)), "gather, an element at a time"
    )


def placed(nest: Nest, surfaces: Surfaces) -> Nest:
    """The nest with its offsets counted from the words that the kernel is passed."""
    return nest.shifted(dict(zip((SRC, DST), surfaces.misalignments or (0, 0), strict=True)))


def elements_are_aligned(nest: Nest, rule: Rule, surfaces: Surfaces) -> bool:
    return (
        surfaces.misalignments is not None
        and nest.is_multiple(SRC, rule.src.size)
        and nest.is_multiple(DST, rule.dst.size)
    )
