"""Kernels that look at a whole block of weights before they write anything.

A CPU's thread walks its block twice, and finds it in the cache the second time. On a GPU a *team* of threads shares
it out, and keeps it in their registers. A group of 128 is a team of four with 32 weights each:

    thread      0        1        2        3        4   ...
    holds     0..31   32..63   64..95   96..127  128..159
    largest   \\______ through shared memory _____/ \\___ ...
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from restride._base.arithmetic import ceil_div, power_of_two_from
from restride._codegen.ir import (
    BOOL,
    I32,
    I64,
    U8,
    Builder,
    Expr,
    Kernel,
    Memory,
    Op,
    Type,
    address_of,
    const,
    intrinsic,
    maximum,
    minimum,
    parameter,
    uint,
)  # fmt: skip
from restride._codegen.lower.bits import split_bits, word_type
from restride._codegen.lower.indexing import Divisor, index_type_up_to
from restride._codegen.lower.records.slots import Row, Slot
from restride._codegen.lower.records.sweep import PREFETCH_BYTES, UNITS_PER_ROW, Extents, Machine
from restride._codegen.lower.reductions import largest_of_each, reduce_in_pairs
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.target import Target

SPAN = 32
_FEWEST_THREADS, _LARGEST_TEAM, _TURNS = 128, 256, 2
_HEARD_AT_ONCE = 16
"""So many threads' values does each read in one round of a team's exchange."""
_BANDS, _BLOCK_SPANS = Divisor("bands"), Divisor("block_spans")
_ALWAYS = const(1, BOOL)

Keys = Callable[[Expr, Expr], list[Expr]]
"""From some weights and the first one's place in its row of the block, to the integers whose maxima are wanted."""


class LoadedSpan(NamedTuple):
    row: Row
    column: Expr
    weights: list[Expr]


class BlockWriter(Protocol):
    def __hash__(self) -> int: ...

    @property
    def src(self) -> Slot: ...

    def write_block(self, block: WeightBlock) -> None: ...


class BlockKernel(NamedTuple):
    writer: BlockWriter
    machine: Machine
    span: int
    index_type: Type
    is_tall: bool
    team: int = 1
    turns: int = 1
    """The spans that a thread of the team has in its registers at once."""
    is_held: bool = False
    """Those are the whole block."""
    is_full: bool = False
    """Every block has a span for each turn of each thread."""
    is_backwards: bool = False

    def build(self) -> Kernel:
        code = Builder()
        if self.machine.threads:
            self.writer.write_block(_TeamBlock(code, self))
        else:
            with code.loop(*(parameter(name).to(self.index_type) for name in ("first", "last"))) as number:
                self.writer.write_block(_ThreadBlock(code, self, number))
        return code.finish(type(self.writer).__name__.lower(), self.machine.threads or 1)


def block_schedule(
    writer: BlockWriter,
    extents: Extents,
    target: Target,
    height: int,
    width: int,
    *,
    is_backwards: bool = False,
) -> Schedule:
    """Blocks at the edges are smaller. A GPU can take them backwards, which leaves the first in its cache."""
    experts, n, k, *_ = extents
    height, width = min(height, n), min(width, k)
    span, bands, across = math.gcd(k, width, SPAN), ceil_div(n, height), ceil_div(k, width)
    blocks, spans = experts * bands * across, height * width // span
    machine = Machine.of(target, min(max(power_of_two_from(spans), _FEWEST_THREADS), _LARGEST_TEAM))
    kernel, units = BlockKernel(writer, machine, span, index_type_up_to(blocks), height > 1), blocks
    if machine.threads:
        team = min(power_of_two_from(spans), machine.threads)
        turns = min(ceil_div(spans, team), _TURNS)
        is_full = n % height == k % width == spans % (team * turns) == 0
        kernel = kernel._replace(
            team=team, turns=turns, is_held=team * turns >= spans, is_full=is_full, is_backwards=is_backwards
        )
        units = ceil_div(blocks * team, machine.threads)
    arguments = {
        **extents.arguments,
        **UNITS_PER_ROW.arguments(across),
        **_BANDS.arguments(bands),
        **_BLOCK_SPANS.arguments(width // span),
        "blocks": blocks,
        "height": height,
        "width": width,
    }
    return Schedule(kernel, arguments, units, f"blocks of {height} x {width} weights")


class WeightBlock(ABC):
    """One block, as its kernel is built."""

    is_leader: Expr = _ALWAYS
    """Whether this thread is the one to store what the block has once."""

    def __init__(self, code: Builder, key: BlockKernel, number: Expr) -> None:
        self.code, self.machine, self.number, self.span = code, key.machine, number, key.span
        self._key, self._src = key, key.writer.src
        band, across = (each.to(I32) for each in UNITS_PER_ROW.divmod(code, number))
        self.left = code.let(across * code.field("width", I32))
        self._width = code.let(minimum(code.field("inputs", I32) - self.left, code.field("width", I32)))
        self._top, self._height = code.let(band), const(1, I32)
        if key.is_tall:
            expert, down = _BANDS.divmod(code, band)
            n, height = code.field("outputs", I32), code.field("height", I32)
            self._top = code.let(expert * n + down * height)
            self._height = code.let(minimum(n - down * height, height))

    def row(self, slots: Sequence[Slot], down: Expr | int = 0, *, has_tall_blocks: bool = False) -> Row:
        row = Row(self.code, self.machine, self._top + down, has_tall_blocks=has_tall_blocks)
        row.enter(slots)
        return row

    def largest(self, keys: Keys, *, is_read_again: bool) -> list[Expr]:
        """Of each key, over the whole block."""
        code, lanes = self.code, 1 if self.machine.threads else self._key.span
        kinds = [each.type for each in keys(const(0, uint(self._src.dtype.bits).times(lanes)), const(0, I32))]
        maxima = [code.variable(const(-(kind.kind == "int") << kind.bits - 1, kind)) for kind in kinds]
        for column, weights in self._weights(is_read_again=is_read_again):
            listed = zip(
                *(keys(each, column - self.left + place) for place, each in enumerate(weights)), strict=True
            )
            for so_far, more in zip(maxima, listed, strict=True):
                code.set(so_far, reduce_in_pairs(maximum, [code.get(so_far), *more]))
        return [code.let(each) for each in self._joined([code.get(each) for each in maxima])]

    @contextmanager
    def gathering_records(self, slot: Slot) -> Iterator[None]:
        """For the stores to a field, in case it lies in records."""
        yield

    @abstractmethod
    def spans(self, written: Sequence[Slot]) -> Iterator[LoadedSpan]:
        """What a `for` over these writes is the code for each."""

    @abstractmethod
    def _weights(self, *, is_read_again: bool) -> Iterator[tuple[Expr, list[Expr]]]:
        """Spans with their columns. Some may come twice."""

    @abstractmethod
    def _joined(self, maxima: list[Expr]) -> list[Expr]: ...


class _ThreadBlock(WeightBlock):
    def spans(self, written: Sequence[Slot], *, prefetches: bool = True) -> Iterator[LoadedSpan]:
        code, span = self.code, self.span
        fetched = [self._src, *(written if self._key.is_tall else ())] * prefetches
        with code.loop(0, self._height) as down:
            row = self.row([self._src, *written], down)
            ahead = code.let(self._ahead() + (down * self._width).to(I64))
            with code.loop(0, self._width, span) as along:
                yield LoadedSpan(row, self.left + along, row.load_each(self._src, self.left + along, span))
                for slot in fetched:
                    start = address_of(code.memory(slot.memory, "input" if slot is self._src else "output"))
                    for line in range(0, span * slot.dtype.bits // 8, 64):
                        code.effect(Op.PREFETCH, start + slot.place(ahead + along.to(I64))[0] + line)

    def _ahead(self) -> Expr:
        """The weight from which to prefetch.

        Memory is slow to give a tall block's short rows, so each fetches its share of the next band in order.
        """
        k, top, left, height, width = (
            each.to(I64)
            for each in (self.code.field("inputs", I32), self._top, self.left, self._height, self._width)
        )
        if self._key.is_tall:
            return (top + height) * k + left * height
        return top * k + left + minimum(maximum(width, PREFETCH_BYTES // 2), 4 * PREFETCH_BYTES)

    def _weights(self, *, is_read_again: bool) -> Iterator[tuple[Expr, list[Expr]]]:
        """The walk that has more to compute hides the wait for the next block."""
        return ((each.column, each.weights) for each in self.spans((), prefetches=not is_read_again))

    def _joined(self, maxima: list[Expr]) -> list[Expr]:
        return [largest_of_each([each]) for each in maxima]


class _TeamBlock(WeightBlock):
    """All threads must reach the barriers, so those past an edge read the last weights again, and store nothing."""

    def __init__(self, code: Builder, key: BlockKernel) -> None:
        self._thread, blocks = intrinsic(Op.THREAD, I32), code.field("blocks", key.index_type)
        self._first = intrinsic(Op.GROUP, I32).to(key.index_type) * (key.machine.threads // key.team)
        wanted = self._first + (self._thread >> key.team.bit_length() - 1).to(key.index_type)
        number = minimum(wanted, blocks - 1)
        super().__init__(code, key, code.let(blocks - 1 - number if key.is_backwards else number))
        self._exists, self._member = code.let(wanted < blocks), self._thread & key.team - 1
        self.is_leader = self._exists & self._member.equals(0)
        self._staged: tuple[str, Memory, Expr] | None = None
        self._held = self._loaded(self._member) if key.is_held else None

    def row(self, slots: Sequence[Slot], down: Expr | int = 0, *, has_tall_blocks: bool = False) -> Row:
        row = super().row(slots, down, has_tall_blocks=has_tall_blocks)
        if self._staged and self._staged[0] in (slot.memory for slot in slots):
            row.divert(*self._staged)
        return row

    def spans(self, written: Sequence[Slot]) -> Iterator[LoadedSpan]:
        for is_inside, down, column, weights in self._turns():
            with self.code.when(is_inside):
                yield LoadedSpan(self.row(written, down), column, weights)

    def _weights(self, *, is_read_again: bool) -> Iterator[tuple[Expr, list[Expr]]]:
        return ((column, weights) for *_, column, weights in self._turns())

    def _turns(self) -> Iterator[tuple[Expr, Expr, Expr, list[Expr]]]:
        code, key = self.code, self._key
        if self._held:
            yield from self._held
            return
        count = self._height * code.field(_BLOCK_SPANS.name, I32)
        with code.loop(self._member, count, key.team * key.turns) as first:
            yield from self._loaded(first)

    def _loaded(self, first: Expr) -> list[tuple[Expr, Expr, Expr, list[Expr]]]:
        """For each turn: whether its span is in the block, its row there, its column, and its weights."""
        code, key, turns = self.code, self._key, []
        for turn in range(key.turns):
            number = first + turn * key.team
            down, along = _BLOCK_SPANS.divmod(code, number) if key.is_tall else (const(0, I32), number)
            is_inside, along = self._exists, along * key.span
            if not key.is_full:
                is_inside &= (down < self._height) & (along < self._width)
                down, along = minimum(down, self._height - 1), minimum(along, self._width - key.span)
            column = code.let(self.left + along)
            weights = self.row([self._src], down).load_each(self._src, column, key.span)
            turns.append((is_inside, down, column, [code.let(each) for each in weights]))
        return turns

    def _joined(self, maxima: list[Expr]) -> list[Expr]:
        """In each round, runs of threads that agree on their maxima join into longer ones."""
        code, agreed = self.code, 1
        while agreed < self._key.team:
            stage, runs = code.memory("stage", "shared"), self.machine.threads // agreed
            heard, run = (
                min(self._key.team // agreed, _HEARD_AT_ONCE),
                self._thread >> agreed.bit_length() - 1,
            )
            size = maxima[0].type.size
            starts = [code.reserve_shared(max(size * runs, WORD_BYTES)) for _ in maxima]
            with code.when((self._thread & agreed - 1).equals(0)):
                for start, each in zip(starts, maxima, strict=True):
                    code.store(stage, run * size + start, each.view(uint(8 * size)))
            code.effect(Op.BARRIER)
            word = word_type(min(size * heard, WORD_BYTES))
            for index, start in enumerate(starts):
                words = [
                    stage.load((run & -heard) * size + start + at, word)
                    for at in range(0, size * heard, word.size)
                ]
                others = [
                    each.view(maxima[index].type) for word in words for each in split_bits(word, 8 * size)
                ]
                maxima[index] = code.let(reduce_in_pairs(maximum, others))
            agreed *= heard
        return maxima

    @contextmanager
    def gathering_records(self, slot: Slot) -> Iterator[None]:
        """A thread's record has an odd length. So a work-group's meet in shared memory, and leave as whole words."""
        code, threads, (weights, size) = self.code, self.machine.threads, slot.record
        if weights != self._key.span or self._key.team > 1 or threads < WORD_BYTES:
            yield
            return
        code.reserve_shared(threads * size)
        start, stage = code.let(self._first.to(I64) * size), code.memory("stage", "shared")
        self._staged = slot.memory, stage, start
        yield
        code.effect(Op.BARRIER)
        out = code.memory(slot.memory, "output")
        count = minimum(code.field("blocks", self._key.index_type) - self._first, threads).to(I32) * size
        with code.loop(self._thread * WORD_BYTES, count & -WORD_BYTES, threads * WORD_BYTES) as at:
            code.store(out, start + at.to(I64), stage.load(at, word_type(WORD_BYTES)))
        at = (count & -WORD_BYTES) + self._thread
        with code.when(at < count):
            code.store(out, start + at.to(I64), stage.load(at, U8))
