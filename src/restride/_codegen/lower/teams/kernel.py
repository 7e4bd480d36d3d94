"""The code of a team."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from restride._base.arithmetic import round_up
from restride._codegen.ir import (
    BOOL,
    F32,
    I32,
    U32,
    Builder,
    Expr,
    Kernel,
    Op,
    Type,
    Variable,
    any_lane,
    const,
    intrinsic,
    maximum,
    minimum,
    parameter,
    select,
    uint,
)
from restride._codegen.lower import indexing
from restride._codegen.lower.body import Body
from restride._codegen.lower.ids import Ids
from restride._codegen.lower.indexing import Divisor, LookupDigits, Position, Unravel
from restride._codegen.lower.reductions import largest_of_each, reduce_in_pairs
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.lower.teams.runs import RunSide
from restride._codegen.lower.teams.scales import BlockScale, Scaler
from restride._codegen.target import Native
from restride._describe.nest import DST, SRC
from restride._describe.rule import DST_SCALE, DST_ZERO_POINT, FILL, Rule
from restride._describe.scaling import Finding, Scaling
from restride._describe.work import MEMBERS

PARTS = Divisor("block_parts")
"""With no scale to find, a large block is shared among teams."""
ALONG = "along"
"""Where runs do not divide their loop, this counter says how far along it a run starts."""
_POOLED_AT_ONCE = 16
_ALWAYS = const(1, BOOL)


class Team(NamedTuple):
    size: int = 1
    turns: int = 1
    """The runs that a thread loads before it uses the first."""
    threads: int = 0
    """Of a GPU's work-group, which holds whole teams."""
    spacing: int = 1
    """From a thread to the next of its team. Teams interleave if the source's neighbours are in different blocks."""
    holds_block: bool = False
    """One round of turns takes all of its runs, which are then read only once."""
    is_full: bool = False
    """Every turn has a run."""


@dataclass(frozen=True)
class TeamKernel:
    rule: Rule
    native: Native
    vector_bytes: int
    index_type: Type
    number_type: Type
    """For counting blocks and runs."""
    team: Team
    src: RunSide
    dst: RunSide
    blocks: Unravel
    runs: Unravel
    tracks: tuple[str, ...]
    inner_tracks: tuple[str, ...]
    """Those that move within a block."""
    valid: tuple[str, ...]
    exists: tuple[str, ...]
    outer_counters: tuple[str, ...]
    """Outside their bounds, a whole block is padding or does not exist, and has no scale."""
    lookups: tuple[LookupDigits, ...]
    ids: Ids
    scaling: Scaling | None
    lanes_are_blocks: bool
    """Each lane of a CPU's vector is in a block of its own."""
    room: int
    """For a list of sources, or 0."""

    def build(self) -> Kernel:
        return _TeamWriter(self).kernel()


class _Block(NamedTuple):
    start: Position
    first: Expr
    stop: Expr
    """This thread's runs, by their numbers. There are none if the block is to be left alone."""
    stores_scale: Expr


class _Turn(NamedTuple):
    position: Position
    is_own: Expr
    """If not, it repeats the block's last run."""


Convert = Callable[[Sequence[Expr], Position], list[Expr]]
Held = Sequence[Sequence[Variable]]
"""For each turn, the words that a GPU's thread keeps."""


class _TeamWriter:
    def __init__(self, key: TeamKernel) -> None:
        self.key, self.code = key, Builder()
        self.src = self.code.memory(MEMBERS if key.room else SRC, "input", key.room)
        self.dst = self.code.memory(DST, "output")
        is_symmetric = not key.scaling or key.scaling.is_symmetric
        self.scaler = Scaler(self.code, key.rule, key.native, key.vector_bytes, is_symmetric=is_symmetric)

    def _number(self, name: str) -> Expr:
        return self.code.field(name, self.key.number_type)

    def kernel(self) -> Kernel:
        code, key, (size, _, threads, spacing, *_) = self.code, self.key, self.key.team
        if not threads:
            self._each_unit(*(parameter(name).to(key.number_type) for name in ("first", "last")))
            return code.finish("teams")
        group, thread = (intrinsic(op, I32).to(key.number_type) for op in (Op.GROUP, Op.THREAD))
        own = thread & spacing - 1 if spacing > 1 else thread >> size.bit_length() - 1
        unit, units = group * (threads // size) + own, self._number("units")
        # Teams past the end still come to the barriers.
        self._work(
            self._block(minimum(unit, units - 1), thread >> spacing.bit_length() - 1 & size - 1, unit < units)
        )
        return code.finish("teams", threads)

    def _each_unit(self, first: Expr, last: Expr) -> None:
        code, scaling = self.code, self.key.scaling
        if not scaling or scaling.finding is not Finding.CODES:
            with code.loop(first, last) as unit:
                self._work(self._block(unit))
            return
        # The way to a scale is one long chain. A CPU follows the next block's while it makes this block's codes.
        ahead = list(map(code.variable, self._scale(self._block(first))))
        with code.loop(first, last) as unit:
            found = BlockScale(*map(code.get, ahead))
            with code.when(unit + 1 < last):
                self._assign(ahead, self._scale(self._block(unit + 1)))
            self._store_codes(self._block(unit), found)

    def _block(self, unit: Expr, member: Expr | int = 0, is_real: Expr = _ALWAYS) -> _Block:
        code, key = self.code, self.key
        first, stop = const(0, key.number_type), self._number("block_runs")
        is_leader = (first + member).equals(0)
        if not key.scaling:
            unit, part = PARTS.divmod(code, unit)
            first = part * self._number("part_runs")
            stop = minimum(first + self._number("part_runs"), stop)
        origin = indexing.origin(code, key.tracks, key.index_type)
        start, is_in_range = key.ids.follow(code, key.blocks.advance(code, origin, unit))
        is_wanted = code.let(is_real & is_in_range)
        for value in start.values():
            code.let(value)
        stores_scale = is_leader & is_wanted & indexing.within_bounds(code, start, key.outer_counters)
        return _Block(start, code.let(first + member), code.let(select(is_wanted, stop, 0)), stores_scale)

    def _work(self, block: _Block) -> None:
        code, key = self.code, self.key
        if not key.scaling:
            body = Body(code, key.rule, key.native, vector_bytes=key.vector_bytes)
            self._store(
                block, body, lambda elements, position: [body(each, position, None) for each in elements]
            )
        elif key.scaling.finding is Finding.EXTREMES:
            extremes = self.scaler.extremes(self._largest_keys(block))
            with code.when(block.stores_scale):
                for index, extreme in enumerate(extremes):
                    self._store_found(DST_SCALE, block.start[DST_SCALE] + index * F32.size, extreme)
        elif key.scaling.finding is Finding.SCALES:
            self._scale(block)
        else:
            held = [
                list(map(code.variable, key.src.zeros()))
                for _ in range(key.team.turns * key.team.holds_block)
            ]
            self._store_codes(block, self._scale(block, held), held)

    @contextmanager
    def _rounds(self, block: _Block) -> Iterator[list[_Turn]]:
        code, key, team = self.code, self.key, self.key.team

        def turn(number: Expr, is_own: Expr) -> _Turn:
            moving = {track: block.start[track] for track in key.inner_tracks}
            position = {**block.start, **key.runs.advance(code, moving, number)}
            if ALONG in position:
                excess = maximum(position[ALONG] - code.field("last_run", key.index_type), 0)
                for track in (SRC, DST):
                    position[track] -= excess * code.field(f"lane_{track}", key.index_type)
            for lookup in key.lookups:
                position[lookup.array] = lookup.apply(code, position)
            return _Turn(position, is_own)

        step = team.size * team.turns
        with (
            code.when(block.first < block.stop)
            if team.holds_block
            else code.loop(block.first, block.stop, step) as counter
        ):
            first = block.first if counter is None else counter
            later = (first + index * team.size for index in range(1, team.turns))
            yield [
                turn(first, _ALWAYS),
                *(
                    turn(each, _ALWAYS)
                    if team.is_full
                    else turn(minimum(each, block.stop - 1), each < block.stop)
                    for each in later
                ),
            ]

    def _load(self, position: Position) -> list[Expr]:
        code, key = self.code, self.key
        src = self.src[position[MEMBERS].to(I32)] if key.room else self.src
        if not (key.valid or key.exists):
            return key.src.load(code, src, position[SRC])
        words = list(map(code.variable, key.src.zeros()))
        with code.when(indexing.within_bounds(code, position, (*key.valid, *key.exists))):
            self._assign(words, key.src.load(code, src, position[SRC]))
        return list(map(code.get, words))

    def _assign(self, variables: Sequence[Variable], values: Sequence[Expr]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.code.set(variable, value)

    def _store(self, block: _Block, body: Body, convert: Convert, held: Held = ()) -> None:
        code, key = self.code, self.key
        with self._rounds(block) as turns:
            loaded = [list(map(code.get, each)) for each in held] or [
                self._load(each.position) for each in turns
            ]
            for (position, is_own), words in zip(turns, loaded, strict=True):
                with code.when(is_own & indexing.within_bounds(code, position, key.exists)):
                    with (
                        code.when(indexing.within_bounds(code, position, key.valid))
                        if key.valid
                        else nullcontext()
                    ):
                        key.dst.store(
                            code, self.dst, position[DST], convert(key.src.elements(words), position)
                        )
                    if key.valid:
                        with code.otherwise():
                            key.dst.store(
                                code, self.dst, position[DST], key.dst.repeated(body.fill(position))
                            )

    def _scale(self, block: _Block, held: Held = ()) -> BlockScale:
        """Found and stored."""
        found = self.scaler.fit(self._largest_keys(block, held))
        with self.code.when(block.stores_scale):
            self._store_found(DST_SCALE, block.start[DST_SCALE], found.scale)
            if not self.scaler.is_symmetric:
                self._store_found(DST_ZERO_POINT, block.start[DST_ZERO_POINT], found.zero_point)
        return found

    def _largest_keys(self, block: _Block, held: Held = ()) -> list[Expr]:
        code, key, scaler = self.code, self.key, self.scaler
        lanes = 1 if key.src.word_bytes else key.src.lanes
        maxima = [code.variable(floor.spread(lanes)) for floor in scaler.floors]
        with self._rounds(block) as turns:
            loaded = [self._load(each.position) for each in turns]
            for variables, words in zip(held, loaded, strict=False):
                self._assign(variables, words)
            keys = (scaler.keys(each) for words in loaded for each in key.src.elements(words))
            for so_far, new in zip(maxima, zip(*keys, strict=True), strict=True):
                code.set(so_far, reduce_in_pairs(maximum, [code.get(so_far), *new]))
        own = list(map(code.get, maxima))
        return (
            own if key.lanes_are_blocks else self._pooled([code.let(largest_of_each([each])) for each in own])
        )

    def _pooled(self, keys: list[Expr]) -> list[Expr]:
        """Each thread of a team gets the largest of all theirs. A large team takes two rounds."""
        code, (size, _, threads, spacing, *_) = self.code, self.key.team
        while size > 1:
            thread, stage = intrinsic(Op.THREAD, I32), code.memory("stage", "shared")
            starts = [code.reserve_shared(round_up(threads * U32.size, WORD_BYTES)) for _ in keys]
            for start, key in zip(starts, keys, strict=True):
                code.store(stage, thread * U32.size + start, key)
            code.effect(Op.BARRIER)
            count = min(size, _POOLED_AT_ONCE)
            first = (thread & ~((count - 1) * spacing)) * U32.size
            others = range(0, count * spacing * U32.size, spacing * U32.size)
            keys = [
                code.let(reduce_in_pairs(maximum, [stage.load(first + (start + at), U32) for at in others]))
                for start in starts
            ]
            size, spacing = size // count, spacing * count
        return keys

    def _store_found(self, name: str, offset: Expr, values: Expr) -> None:
        code = self.code
        for lane in range(values.type.lanes):
            step = code.field(f"lane_{name}", offset.type) * lane if lane else 0
            code.store(
                code.memory(name, "output"), offset + step, values.lane(lane).view(uint(values.type.bits))
            )

    def _store_codes(self, block: _Block, found: BlockScale, held: Held = ()) -> None:
        code, key, scaler = self.code, self.key, self.scaler
        known = {DST_SCALE: found.scale, DST_ZERO_POINT: found.zero_point, FILL: found.zero_point}
        body = Body(code, key.rule, key.native, vector_bytes=key.vector_bytes, known=known)

        def by_rule(elements: Sequence[Expr], position: Position) -> list[Expr]:
            # Devices differ in which NaN comes of two.
            return [
                body(select(found.scale.equals(found.scale), each, 0), position, None) for each in elements
            ]

        if not scaler.has_quick_codes:
            self._store(block, body, by_rule, held)
            return
        with code.when(any_lane(~scaler.is_ordinary(found.scale))):
            self._store(block, body, by_rule)
        with code.otherwise():
            inverse = code.let(const(1, F32) / found.scale)
            self._store(block, body, lambda elements, _: scaler.quick_codes(elements, found, inverse), held)
