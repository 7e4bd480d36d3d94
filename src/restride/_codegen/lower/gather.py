"""The gather schedule: each work item owns a word of the destination and works out where its elements come from.

It is right for every conversion on every device. Tiled schedules are faster ways to the same bytes.
A word is one element, or where memory cannot be written in such small pieces, one byte or texel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from restride._base.arithmetic import ceil_div
from restride._base.symbols import is_known, known_divisor
from restride._codegen.ir import (
    I32,
    U8,
    Builder,
    Expr,
    Kernel,
    Op,
    Type,
    all_of,
    const,
    intrinsic,
    minimum,
    parameter,
    select,
)
from restride._codegen.lower import indexing
from restride._codegen.lower.bits import elements_from, join_bits, split_bits, word_of, word_type
from restride._codegen.lower.body import Body
from restride._codegen.lower.frames.drawer import Drawer
from restride._codegen.lower.ids import Ids
from restride._codegen.lower.indexing import Divisor, LookupDigits, Unravel
from restride._codegen.lower.loaders import loader_for
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import Channel, Surface, Surfaces
from restride._codegen.target import Native
from restride._describe.nest import DST, SRC, Nest
from restride._describe.rule import Rule
from restride._describe.work import Work

_WORDS_PER_THREAD = 4
_WORDS_PER_RUN = Divisor("run_words")


@dataclass(frozen=True)
class GatherKernel:
    rule: Rule
    native: Native
    index_type: Type
    unravel: Unravel
    tracks: tuple[str, ...]
    valid: tuple[str, ...]
    lookups: tuple[LookupDigits, ...]
    channels: tuple[Channel | None, Channel | None]
    is_aligned: bool
    is_ragged: bool
    """Runs of the destination end inside a byte, whose spare bits are 0."""
    threads: int
    """The size of a GPU's work-group; 0 on a CPU."""
    driver_chooses: bool
    """That size only says how many work items to launch, and the driver groups them."""
    ids: Ids

    @property
    def per_word(self) -> int:
        if drawing := self.rule.drawing:
            return drawing.patch_bytes // drawing.blocks // self.rule.dst.size
        channel = self.channels[1]
        return (channel.texel_bytes // self.rule.dst.size if channel else 1) * self.rule.dst_packing.per_byte

    def build(self) -> Kernel:
        return _GatherWriter(self).kernel()


class _GatherWriter:
    def __init__(self, key: GatherKernel) -> None:
        self.key, self.code = key, Builder()
        self.body = Body(self.code, key.rule, key.native)
        self.src, self.dst = Surface.pair(self.code, key.rule, key.channels)

    def kernel(self) -> Kernel:
        key, code = self.key, self.code
        if key.threads:
            group, thread, threads = (
                intrinsic(op, I32).to(key.index_type) for op in (Op.GROUP, Op.THREAD, Op.THREADS)
            )
            with code.loop(0, const(_WORDS_PER_THREAD, key.index_type)) as turn:
                number = (group * _WORDS_PER_THREAD + turn) * threads + thread
                with code.when(number < code.field("words", key.index_type)):
                    self._word(number)
        else:
            first, last = (parameter(name).to(key.index_type) for name in ("first", "last"))
            with code.loop(first, last) as number:
                self._word(number)
        return replace(code.finish("gather", key.threads), driver_chooses=key.driver_chooses)

    def _word(self, number: Expr) -> None:
        key, code = self.key, self.code
        first, last = number * key.per_word, None
        if key.is_ragged:
            run, within = _WORDS_PER_RUN.divmod(code, number)
            length = code.field("run_length", key.index_type)
            first, last = run * length + within * key.per_word, run * length + length - 1

        start = indexing.origin(code, key.tracks, key.index_type)
        spacing = key.rule.drawing.blocks if key.rule.drawing else 1
        if spacing > 1:
            # A work item takes one of the blocks that are interleaved in a patch of pixels.
            first = (number & -spacing) * key.per_word + (number & spacing - 1)
        numbers = [first + index * spacing for index in range(key.per_word)]
        positions = [
            key.unravel.advance(code, start, each if last is None else minimum(each, last))
            for each in numbers
        ]
        if not key.ids.tables:
            self._store(positions, numbers, last)
            return
        reached, are_in_range = zip(*(key.ids.follow(code, each) for each in positions), strict=True)
        with code.when(all_of(are_in_range)):
            self._store(reached, numbers, last)

    def _store(
        self, positions: Sequence[dict[str, Expr]], numbers: Sequence[Expr], last: Expr | None
    ) -> None:
        key, code, packing = self.key, self.code, self.key.rule.dst_packing
        elements = [self._element(position) for position in positions]
        if last is not None:
            elements = [
                select(each <= last, element, 0) for each, element in zip(numbers, elements, strict=True)
            ]
        if key.rule.drawing:
            Drawer(code, key.rule.drawing).block(positions[0][DST], elements)
            return
        word = word_of(elements, packing)
        for index, piece in enumerate([word] if key.is_aligned or self.dst.channel else split_bits(word, 8)):
            self.dst.store((positions[0][DST] >> packing.shift) + index, piece)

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
        key, packing = self.key, self.key.rule.src_packing
        if key.rule.loader:
            loader = loader_for(self.code, key.rule.loader, key.native)
            return loader.element(offset, self.body.src_type, packing)
        stored = self._load_bytes(offset >> packing.shift)
        return stored if packing.per_byte == 1 else elements_from(stored, offset, 1, packing)[0]

    def _load_bytes(self, offset: Expr) -> Expr:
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
    work: Work,
    native: Native,
    surfaces: Surfaces = Surfaces(),
    threads: int = 0,
    *,
    driver_chooses: bool = False,
    index_type: Type | None = None,
) -> Schedule:
    """By default with the shortest indices that are enough."""
    rule, nest = work.rule, placed(work.destination_nest, work.rule, surfaces)
    run_length = _run_length(nest, rule)
    counters = (*(bound.track for bound in nest.valid), *(lookup.counter for lookup in nest.lookups))
    ids = Ids.of(nest)
    tracks = (SRC, DST, *rule.tracks, *counters, *ids.tracks)
    is_aligned = not threads or elements_are_aligned(nest, rule, surfaces)
    if not is_aligned:
        # Asked to store the low byte of such an instruction's result, NVRTC 13.0 stores its value as an integer.
        native = frozenset(native - {Op.FLOAT_TO_HALF, Op.FLOAT_TO_BFLOAT})
    kernel = GatherKernel(
        rule,
        native,
        index_type
        or indexing.index_type(
            nest, tracks, nest.positions, *indexing.ends_of(work), *surfaces.image_reaches
        ),
        Unravel("loop", indexing.rank_class(len(nest.loops), 4)),
        tracks,
        tuple(bound.track for bound in nest.valid),
        tuple(map(LookupDigits.of, nest.lookups)),
        surfaces.channels,
        is_aligned=is_aligned,
        is_ragged=not is_known(run_length % rule.dst_packing.per_byte, 0),
        threads=threads,
        driver_chooses=driver_chooses,
        ids=ids,
    )
    run_words = ceil_div(run_length, kernel.per_word)
    words = (
        nest.positions // run_length * run_words if kernel.is_ragged else nest.positions // kernel.per_word
    )
    arguments = {"words": words, **kernel.unravel.arguments(nest.loops, tracks), **surfaces.arguments()}
    arguments |= indexing.origin_arguments(nest.origin, tracks) | indexing.limit_arguments(nest.valid)
    arguments |= {"run_length": run_length, **_WORDS_PER_RUN.arguments(run_words), **ids.arguments(nest)}
    for unravel, lookup in zip(kernel.lookups, nest.lookups, strict=True):
        arguments |= unravel.arguments(lookup)
    return Schedule(
        kernel, arguments, ceil_div(words, threads * _WORDS_PER_THREAD or 1), "gather, an element at a time"
    )


def _run_length(nest: Nest, rule: Rule) -> int:
    """How many elements lie end to end in a destination whose elements share bytes."""
    length, per_byte = 1, rule.dst_packing.per_byte
    if per_byte == 1:
        return length
    for extent, steps in nest.loops:
        # A run may be ended early only where a byte starts. Anywhere else, open extents need a guard.
        step, dense = steps[DST], length * rule.dst.size
        starts_byte = known_divisor(step) % per_byte == 0
        if is_known(step, dense) or (not starts_byte and step == dense):
            length *= extent
        elif starts_byte or extent != 1:
            break
    return length


def placed(nest: Nest, rule: Rule, surfaces: Surfaces) -> Nest:
    """The nest with its offsets counted from the words that the kernel is passed."""
    src, dst = surfaces.misalignments or (0, 0)
    return nest.shifted({SRC: src * rule.src_packing.per_byte, DST: dst * rule.dst_packing.per_byte})


def elements_are_aligned(nest: Nest, rule: Rule, surfaces: Surfaces) -> bool:
    return (
        surfaces.misalignments is not None
        and nest.is_multiple(SRC, rule.src.size)
        and nest.is_multiple(DST, rule.dst.size)
    )
