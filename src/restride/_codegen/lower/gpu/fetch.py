"""The tile kernel's way in: from the source to shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from restride._codegen.ir import (
    I32,
    U8,
    Builder,
    Expr,
    Op,
    all_of,
    const,
    intrinsic,
    maximum,
    minimum,
    select,
)
from restride._codegen.lower import indexing
from restride._codegen.lower.bits import word_type
from restride._codegen.lower.frames.sampler import Sampler
from restride._codegen.lower.gpu.shared import STAGE, RowRecords, Stage
from restride._codegen.lower.indexing import Divisor, Position, Unravel
from restride._codegen.lower.surfaces import Surface
from restride._codegen.target import Native
from restride._describe.nest import SRC
from restride._describe.rule import Loader
from restride._format.sampling import Sampling

WORDS_PER_ROW = Divisor("fetch_words", is_small=True)


class Fetching(NamedTuple):
    rows: Unravel
    turns: int
    """The most words that a thread fetches; 0 on a device that copies straight into shared memory."""
    loader: Loader | None
    native: Native
    keeps_source: bool = False
    """Its lines get priority in the cache. Few are read twice, yet large work gains 2% on an H200."""


class Fetcher:
    def __init__(
        self,
        code: Builder,
        key: Fetching,
        stage: Stage,
        src: Surface,
        valid: Sequence[str],
        exists: Sequence[str],
    ) -> None:
        self._code, self._key, self._stage, self._src = code, key, stage, src
        self._valid, self._exists = valid, exists
        self._word_bytes = src.word >> stage.packing.shift
        self._rows = RowRecords(code, stage.threads)
        self.row_count = code.field("fetch_rows", I32)

    def _index(self, name: str) -> Expr:
        return self._code.field(name, self._stage.index_type)

    def locate(self, tile: Position, number: Expr) -> None:
        """Record the words of one row, in bytes."""
        code, word, shift = self._code, self._src.word, self._stage.packing.shift
        counters = (*self._valid, *self._exists)
        row = self._key.rows.advance(code, {track: tile[track] for track in (SRC, STAGE, *counters)}, number)
        needs = [row[track] < indexing.limit(code, track, row[track].type) for track in counters]
        needs += [row[track] >= self._index(f"first_needed_{track}") for track in self._valid]
        length = self._index("run_bytes")
        for track in self._exists:
            # The last tile along a loop does not fetch the part of its runs that hangs over.
            overhang = maximum(tile[track] - self._index(f"last_full_{track}"), 0)
            length = length - overhang * self._index(f"run_stride_{track}")

        start, stage = code.let((row[SRC] & -word) >> shift), code.let((row[STAGE] & -word) >> shift)
        stop = code.let(select(all_of(needs), (row[SRC] + length + (word - 1) & -word) >> shift, start))
        first = code.let(maximum(start, self._index("first_word")))
        last = code.let(maximum(minimum(stop, self._index("past_words")), first))
        stage_of_first = stage + (first - start).to(I32)
        self._rows.write(number, {SRC: first, STAGE: stage_of_first, "length": (last - first).to(I32)})
        if self._src.channel or self._key.loader:
            return
        # A word that straddles an end of the array is fetched here, by the byte.
        stop = minimum(stop, self._index("past_bytes"))
        for begin, end in ((maximum(start, self._index("first_byte")), minimum(first, stop)), (last, stop)):
            with code.loop(begin, end) as byte:
                self._stage.store(
                    self._stage.swizzled(stage + (byte - start).to(I32)), self._src.load(byte, U8)
                )

    def fetch(self) -> None:
        """All loads start before the first is waited for."""
        code, stage = self._code, self._stage
        slots = code.field("fetch_slots", I32)
        if loader := self._key.loader:
            assert isinstance(loader, Sampling)
            with code.loop(stage.thread, slots, stage.threads) as slot, self._word(slot) as (offset, byte):
                code.let(byte)
                Sampler(code, loader).patch(
                    offset << stage.packing.shift,
                    lambda within, piece: stage.store(stage.swizzled(byte + within), piece),
                )
            return
        if not self._key.turns:
            copy = Op.COPY_AND_KEEP if self._key.keeps_source else Op.COPY_TO_SHARED
            with code.loop(stage.thread, slots, stage.threads) as slot, self._word(slot) as (offset, byte):
                code.effect(copy, stage.swizzled(byte), offset)
            code.effect(Op.WAIT_FOR_COPIES)
            return
        word = word_type(self._word_bytes)
        loaded = [
            (code.variable(const(0, word)), code.variable(const(-1, I32))) for _ in range(self._key.turns)
        ]
        for turn, (value, target) in enumerate(loaded):
            slot = stage.thread + turn * stage.threads
            with code.when(slot < slots), self._word(slot) as (offset, byte):
                code.set(value, self._src.load(offset, word))
                code.set(target, stage.swizzled(byte))
        for value, target in loaded:
            with code.when(code.get(target) >= 0):
                stage.store(code.get(target), code.get(value))

    def release(self) -> None:
        """The last tiles give the priority up, or their lines would crowd the cache for the kernels that follow."""
        code, stage = self._code, self._stage
        with (
            code.when(intrinsic(Op.GROUP, I32) >= code.field("first_releasing", I32)),
            code.loop(stage.thread, code.field("fetch_slots", I32), stage.threads) as slot,
            self._word(slot) as (offset, _),
        ):
            code.effect(Op.RELEASE, offset)

    @contextmanager
    def _word(self, slot: Expr) -> Iterator[tuple[Expr, Expr]]:
        """If a slot has a word to fetch: its offset in the source, and in the staged tile."""
        number, index = WORDS_PER_ROW.divmod(self._code, slot)
        row, within = self._rows.read(number), index * self._word_bytes
        with self._code.when(within < row["length"]):
            yield row[SRC] + within.to(row[SRC].type), row[STAGE] + within
