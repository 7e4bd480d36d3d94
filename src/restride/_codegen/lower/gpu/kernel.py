"""The GPU's tile kernel. One work-group moves one tile, in phases.

    locate  gives each thread a row of the source and one of the destination, and records where they lie;
    fetch   copies the aligned words that hold the source's rows into shared memory, untouched;
    regroup is only for narrow elements in short, odd runs, and copies them into the destination's order;
    store   gives each thread an aligned word of the destination, for which it gathers the elements from
            shared memory, applies the rule and packs them.

So both sides see only wide, coalesced accesses, however odd the extents are, and the arithmetic of loops
and bounds is done once for each row. Rows in shared memory keep the misalignment that they have in the
source, which keeps an element's address there linear in the loops.
"""

from __future__ import annotations

from dataclasses import dataclass

from restride._codegen.ir import I32, Builder, Kernel, Op, Type, const, intrinsic, select
from restride._codegen.lower import indexing
from restride._codegen.lower.body import Body
from restride._codegen.lower.gpu.fetch import Fetcher, Fetching
from restride._codegen.lower.gpu.regroup import REGROUPED, RegroupKey
from restride._codegen.lower.gpu.shared import STAGE, RowRecords, Stage
from restride._codegen.lower.gpu.store import Storer, Storing
from restride._codegen.lower.ids import Slices
from restride._codegen.lower.indexing import Unravel
from restride._codegen.lower.surfaces import Channel, Surface
from restride._codegen.target import Native
from restride._describe.nest import DST, SRC
from restride._describe.rule import Rule


@dataclass(frozen=True)
class GpuTileKernel:
    rule: Rule
    native: Native
    index_type: Type
    threads: int
    stage_bytes: int
    grid: Unravel
    valid: tuple[str, ...]
    exists: tuple[str, ...]
    channels: tuple[Channel | None, Channel | None]
    fetching: Fetching
    storing: Storing
    slices: Slices | None = None
    regrouping: RegroupKey | None = None

    @property
    def tracks(self) -> tuple[str, ...]:
        return (SRC, DST, STAGE, *self.valid, *self.exists, *self.rule.tracks)

    def build(self) -> Kernel:
        code, rule = Builder(), self.rule
        src, dst = Surface.pair(code, rule, self.channels)
        stage = Stage(code, self.stage_bytes, self.threads, self.index_type, rule.src_packing)
        fetcher = Fetcher(code, self.fetching, stage, src, self.valid, self.exists)
        body = Body(code, rule, self.native, shared=set(rule.tracks) - set(self.storing.words.varying))
        storer = Storer(code, self.storing, stage, dst, body, self.valid, self.exists)

        regroup_start = RowRecords(code, 1)

        # The two kinds of row are located by threads from opposite ends, so that few warps have both to do.
        fetch_row, store_row = stage.thread, self.threads - 1 - stage.thread
        has_fetch_row, has_store_row = fetch_row < fetcher.row_count, store_row < storer.row_count
        with code.when(has_fetch_row | has_store_row):
            start = indexing.origin(code, (track for track in self.tracks if track != STAGE), self.index_type)
            number = intrinsic(Op.GROUP, I32)
            if self.slices:
                number, offsets, is_wanted = self.slices.locate(
                    code, number, (SRC, DST, *rule.tracks), self.index_type
                )
                start |= {track: start[track] + offset for track, offset in offsets.items()}
                # No row exists in a tile that starts at a counter's limit.
                counter = self.exists[-1]
                start[counter] = select(
                    is_wanted, start[counter], indexing.limit(code, counter, self.index_type)
                )
            tile = self.grid.advance(code, start, number)
            # A run that is stored backwards starts below its first element.
            lead = code.field("run_lead", I32)
            tile[SRC] = tile[SRC] - lead.to(self.index_type)
            tile[STAGE] = (tile[SRC] & src.word - 1).to(I32)
            for value in tile.values():
                code.let(value)
            with code.when(has_fetch_row):
                fetcher.locate(tile, fetch_row)
            first = staged = tile[STAGE] + lead
            if self.regrouping:
                into_word = (tile[DST] & dst.word - 1).to(I32) >> rule.dst.size.bit_length() - 1
                first = code.field("regrouped_at", I32) + into_word * rule.src.size
                with code.when(fetch_row.equals(0)):
                    regroup_start.write(fetch_row, {STAGE: staged, REGROUPED: first})
            with code.when(has_store_row):
                storer.locate(tile | {STAGE: first}, store_row)
        storer.tabulate()
        code.effect(Op.BARRIER)
        fetcher.fetch()
        code.effect(Op.BARRIER)
        if self.regrouping:
            self.regrouping.write(code, stage, rule.src.size, regroup_start.read(const(0, I32)))
            code.effect(Op.BARRIER)
        storer.store()
        if self.fetching.keeps_source:
            fetcher.release()
        return code.finish("tiles", self.threads)
