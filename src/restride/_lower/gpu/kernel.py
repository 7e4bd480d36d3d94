"""The GPU's tile kernel. One work-group moves one tile, in two phases.

    fetch   copies the aligned words that hold the tile's source rows into shared memory, untouched;
    store   gives each thread an aligned word of the destination, for which it gathers the elements from
            shared memory, applies the rule and packs them.

So both sides see only wide, coalesced accesses, however odd the extents are. Rows in shared memory keep
the misalignment that they have in the source, which keeps an element's address there linear in the loops.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from restride._ir import (
    BOOL,
    I32,
    U8,
    U32,
    Builder,
    Expr,
    Kernel,
    Type,
    all_of,
    const,
    intrinsic,
    maximum,
    minimum,
    select,
)
from restride._lower import indexing
from restride._lower.bits import join_bits, split_bits, word_type
from restride._lower.body import Body, Position
from restride._lower.casts import Native
from restride._lower.indexing import Divisor, Walk
from restride._lower.surfaces import Channel, Surface
from restride._nest import DST, SRC
from restride._rule import Rule

WORD_BYTES = 16
BANK_BYTES = 128
STAGE = "stage"
"""The track of offsets in shared memory."""

WORDS_PER_ROW = Divisor("fetch_words", is_small=True)
WORDS_SIDE_BY_SIDE = Divisor("store_side_by_side", is_small=True)
ROWS = Divisor("store_rows", is_small=True)


def word_bytes(channel: Channel | None) -> int:
    return channel.texel_bytes if channel else WORD_BYTES


class WordPattern(NamedTuple):
    """What all words of the destination have in common."""

    are_whole: bool
    """No run starts or ends inside a word."""
    are_regular: bool
    """Each track moves in the same way within every word."""
    varying: tuple[str, ...]
    """The tracks that move within a word."""
    unit: int = 1
    """This many neighbours in a word are neighbours in shared memory too, and are read at once."""
    depth: int = 1
    """Or a thread makes this many words, in neighbouring rows, and reads an element for each at once."""


@dataclass(frozen=True)
class TileKernel:
    rule: Rule
    native: Native
    index_type: Type
    threads: int
    fetches: int
    """The most words that a thread fetches."""
    stage_bytes: int
    grid: Walk
    fetch_rows: Walk
    store_rows: Walk
    run: Walk
    valid: tuple[str, ...]
    exists: tuple[str, ...]
    words: WordPattern
    channels: tuple[Channel | None, Channel | None]

    @property
    def counters(self) -> tuple[str, ...]:
        return (*self.valid, *self.exists)

    @property
    def tracks(self) -> tuple[str, ...]:
        return (SRC, DST, STAGE, *self.counters, *self.rule.tracks)

    def build(self) -> Kernel:
        return _Writer(self).kernel()


class _Fetch(NamedTuple):
    offset: Expr
    stage: Expr
    is_needed: Expr


class _Writer:
    def __init__(self, key: TileKernel) -> None:
        self.key, self.code = key, Builder()
        self.body = Body(self.code, key.rule, key.native)
        self.src, self.dst = (
            Surface(self.code, *side) for side in zip((SRC, DST), key.channels, strict=True)
        )
        self.src_word, self.dst_word = map(word_bytes, key.channels)
        self.stage = self.code.memory(STAGE, "shared", key.stage_bytes)
        self.thread = self.code.let(intrinsic("thread", I32))
        self.per_word = self.dst_word // key.rule.dst.size

    def kernel(self) -> Kernel:
        key, code = self.key, self.code
        start = indexing.origin(code, (track for track in key.tracks if track != STAGE), key.index_type)
        tile = key.grid.advance(code, start, intrinsic("group", I32))
        # A run that is stored backwards starts below its first element.
        lead = self._small("run_lead")
        run_start = code.let(tile[SRC] - lead.to(key.index_type))
        misalignment = code.let((run_start & self.src_word - 1).to(I32))
        tile[STAGE] = misalignment + lead
        for value in tile.values():
            code.let(value)

        self._fetch({**tile, SRC: run_start, STAGE: misalignment})
        code.effect("barrier")
        with code.loop(self.thread, self._small("store_slots"), key.threads) as slot:
            self._store({track: value for track, value in tile.items() if track != SRC}, slot)
        return code.finish("tiles", key.threads)

    def _index(self, name: str) -> Expr:
        return self.code.field(name, self.key.index_type)

    def _small(self, name: str) -> Expr:
        return self.code.field(name, I32)

    def _swizzled(self, offset: Expr) -> Expr:
        """Words change places within their line, so that a warp that reads down a column meets many banks."""
        return offset ^ (offset >> self._small("swizzle") & BANK_BYTES - WORD_BYTES)

    def _fetch(self, tile: Position) -> None:
        key, code = self.key, self.code
        word, slots = word_type(self.src_word), self._small("fetch_slots")
        lowest, highest = self._index("src_lowest"), self._index("src_highest")
        run_bytes = self._index("run_bytes")
        for track in key.exists:
            # The last tile along a loop does not fetch the part of its runs that hangs over.
            overhang = maximum(tile[track] - self._index(f"last_full_{track}"), 0)
            run_bytes = run_bytes - overhang * self._index(f"run_stride_{track}")
        code.let(run_bytes)

        def is_inside(fetch: _Fetch) -> Expr:
            return (fetch.offset >= lowest) & (fetch.offset + (self.src_word - 1) <= highest)

        # All loads start before the first is waited for.
        loaded = []
        for turn in range(key.fetches):
            value, stage = code.variable(const(0, word)), code.variable(const(-1, I32))
            with code.when(slots > turn * key.threads):
                fetch = self._locate(tile, self.thread + turn * key.threads, run_bytes)
                with code.when(fetch.is_needed & is_inside(fetch)):
                    code.set(value, self.src.load(fetch.offset, word))
                    code.set(stage, fetch.stage)
            loaded.append((value, stage))
        for value, stage in loaded:
            with code.when(code.get(stage) >= 0):
                code.store(self.stage, code.get(stage), code.get(value))

        if self.src.channel:
            return
        # A word that straddles an end of the array is fetched by the byte.
        is_near_an_end = (tile[SRC] < self._index("first_inner_tile")) | (
            tile[SRC] > self._index("last_inner_tile")
        )
        with code.when(is_near_an_end), code.loop(self.thread, slots, key.threads) as slot:
            fetch = self._locate(tile, slot, run_bytes)
            first, last = maximum(fetch.offset, lowest), minimum(fetch.offset + (self.src_word - 1), highest)
            with code.when(fetch.is_needed & ~is_inside(fetch)), code.loop(first, last + 1) as byte:
                code.store(self.stage, fetch.stage + (byte - fetch.offset).to(I32), self.src.load(byte, U8))

    def _locate(self, tile: Position, slot: Expr, run_bytes: Expr) -> _Fetch:
        key, code = self.key, self.code
        row_number, word = WORDS_PER_ROW.divmod(code, slot)
        row = key.fetch_rows.advance(
            code, {track: tile[track] for track in (SRC, STAGE, *key.counters)}, row_number
        )
        offset = (row[SRC] & -self.src_word) + (word * self.src_word).to(key.index_type)
        needs = [slot < self._small("fetch_slots"), offset < row[SRC] + run_bytes]
        needs += [row[track] < indexing.limit(code, track, key.index_type) for track in key.counters]
        needs += [row[track] >= self._index(f"first_needed_{track}") for track in key.valid]
        return _Fetch(
            offset, self._swizzled((row[STAGE] & -self.src_word) + word * self.src_word), all_of(needs)
        )

    def _store(self, tile: Position, slot: Expr) -> None:
        key, code = self.key, self.code
        rest, word = WORDS_SIDE_BY_SIDE.divmod(code, slot)
        column, row_number = ROWS.divmod(code, rest)
        first = (word + column * self._small(WORDS_SIDE_BY_SIDE.name)) * self.per_word
        row = key.store_rows.advance(code, tile, row_number)
        if key.words.are_whole:
            with code.when(first < self._small("run_length")):
                self._store_whole_words(row, first)
        else:
            self._store_any_word(row, first)

    def _store_whole_words(self, row: Position, first: Expr) -> None:
        key, code = self.key, self.code
        positions = self._positions(row, first)
        with code.when(indexing.within_bounds(code, positions[0], key.exists)):
            elements = self._read_stage(positions)
            for layer in range(key.words.depth):
                here = [self._deeper(position, layer) for position in positions]
                values = [
                    self._value(*pair) for pair in zip(elements[layer :: key.words.depth], here, strict=True)
                ]
                self.dst.store(here[0][DST], join_bits(values))

    def _store_any_word(self, row: Position, first: Expr) -> None:
        """A word at either end of a run is only partly ours, and is stored an element at a time."""
        key, code, size = self.key, self.code, self.key.rule.dst.size
        length = self._small("run_length")
        for track in key.exists:
            room = minimum(
                indexing.limit(code, track, key.index_type) - row[track], self._index(f"run_span_{track}")
            )
            length = minimum(maximum(room, 0).to(I32) * self._small(f"run_place_{track}"), length)
        first = first - ((row[DST] & self.dst_word - 1).to(I32) >> size.bit_length() - 1)
        count = minimum(first + self.per_word, length) - maximum(first, 0)
        with code.when(count > 0):
            positions = self._positions(row, maximum(first, 0))
            pairs = enumerate(zip(self._read_stage(positions), positions, strict=True))
            values = [
                code.let(self._value(element, position, count > index))
                for index, (element, position) in pairs
            ]
            offset = code.let(positions[0][DST])
            with code.when(count.equals(self.per_word)):
                self.dst.store(offset, join_bits(values))
            with code.otherwise():
                for index, value in enumerate(values[:-1]):
                    with code.when(count > index):
                        self.dst.store(offset + index * size, value)

    def _positions(self, row: Position, first: Expr) -> list[Position]:
        """The position of each element of the word that starts `first` elements into a run."""
        key = self.key
        start = key.run.advance(self.code, row, first)
        positions: list[Position] = [start]
        for index in range(1, self.per_word):
            if key.words.are_regular:
                moved = {
                    track: start[track] + self.code.field(f"word{index}_{track}", start[track].type)
                    for track in key.words.varying
                }
            else:
                moved = key.run.advance(
                    self.code, {track: row[track] for track in key.words.varying}, first + index
                )
            positions.append(start | moved)
        return positions

    def _deeper(self, position: Position, layer: int) -> Position:
        if not layer:
            return position
        return {
            track: value + self.code.field(f"layer_{track}", value.type) * layer
            for track, value in position.items()
        }

    def _read_stage(self, positions: list[Position]) -> list[Expr]:
        key, words = self.key, self.key.words
        together = word_type(key.rule.src.size * words.unit * words.depth)
        elements = []
        for position in positions[:: words.unit]:
            offset = position[STAGE]
            if key.valid or not words.are_whole:
                # Padding and elements past a run may point anywhere.
                offset = minimum(offset.view(U32), key.stage_bytes - together.size).view(I32)
            elements += split_bits(
                self.code.let(self.stage.load(self._swizzled(offset), together)), key.rule.src.bits
            )
        return elements

    def _value(self, element: Expr, position: Position, is_in_run: Expr = const(1, BOOL)) -> Expr:  # noqa: B008
        key = self.key
        valid = indexing.within_bounds(self.code, position, key.valid)
        in_memory = (operand.name for operand in key.rule.operands if not operand.inline)
        safe = {
            name: select(all_of(part for part in (valid, is_in_run) if part.op != "const"), position[name], 0)
            for name in in_memory
        }
        return self.body(element, {**position, **safe}, valid if key.valid else None)
