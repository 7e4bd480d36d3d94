"""Targets: all that lowering knows about a device. They are plain data, so any machine can lower for any other."""

from __future__ import annotations

from collections.abc import Container
from collections.abc import Set as AbstractSet
from typing import NamedTuple

from restride._codegen.ir import Op

Native = AbstractSet[Op]
"""The operations for which a device has an exact instruction. Each is tested equal to the rule that it replaces."""


class CpuCosts(NamedTuple):
    """What the CPU's cost models charge, in cycles unless noted. The defaults suit a Skylake Xeon."""

    step: float = 2  # To start a step of split or merge.
    shuffle: float = 0.5  # For each register, in each round of a transpose.
    cell_load: float = 0.6  # To load a cell, where the kernel knows the records' stride.
    full_record_load: float = 0.9  # To load one lane's record, if it fills a cell.
    short_record_load: float = 1.3  # The same, if it does not.
    row: float = 0.4  # To find a row in merge.
    row_load: float = 0.5  # For each register of that row.
    cast: float = 2  # For each register of floats, if values change.
    gathered_lane: float = 1.5  # To fetch an operand for one lane.
    record_store: float = 1.2  # To store one lane's record on its own.
    tile: float = 1000  # From here on, in the time that a copy takes for one byte: to start a tile,
    src_run: float = 10  # a run of the source,
    dst_run: float = 10  # and one that is flushed.
    cut_lines: float = 100  # For a run's two ends, if they need plain stores.
    short_src_run: float = 16  # For each byte of a run of n bytes, this / sqrt(n).
    many_src_runs: float = 0  # The same again, if there are more than the processor follows by itself,
    left_src_run: float = 0  # and again if the next tile does not continue them.
    short_dst_run: float = 8
    short_run_of_lines: float = 1  # The same, where merge streams whole lines.
    scratch: float = 0.5  # For each byte that passes through scratch memory,
    spilled_scratch: float = 0.02  # again if its two buffers outgrow the first-level cache,
    crowded_scratch: float = 0  # and for each time that they double, from half of that to twice.
    tile_byte: float = 0.8 / (1 << 20)  # For each byte, this times the tile's bytes, which crowd the cache.
    cache_sets: int = 64  # The shape of the first-level cache.
    cache_ways: int = 8
    cache_bytes: int = 16 << 20  # What work can count on in the last level.
    cache_for_groups: int = 1  # A tile that quantises may be so many times as large.


class GpuCosts(NamedTuple):
    """What the GPU's cost model charges, in the time that a copy takes for one byte. Fitted on an H200."""

    src_run: float = 0.57  # From here on, on the bus: for a row of n bytes, this times sqrt(n).
    dst_run: float = 0.96
    src_cut_sector: float = 5.2  # For a row that starts inside a sector,
    src_cut_line: float = 8.9  # or inside a line.
    dst_cut_sector: float = 110
    tile_byte: float = 9.4e-7  # For each byte, this times the tile's bytes.
    tile: float = 5400  # From here on, in the cores: to start a tile,
    src_rows: float = 61  # and for each warp that locates rows.
    dst_rows: float = 200
    fetched_word: float = 5.9
    read: float = 0.068  # For each read of shared memory,
    byte_read: float = 0.51  # or of bytes there,
    shifted_read: float = 0.074  # and again if words are not whole.
    edge: float = 6.8  # For each element of a word, in each row that has parts of words.
    table_read: float = 1.1  # These three are for each element: of irregular words,
    padded: float = 0.44  # where there is padding,
    regrouped: float = 0.62  # and if it is regrouped.
    slid_word: float = 3.7  # For each misaligned word that is regrouped.
    tiles_in_cache: int = 400  # So many tiles later, a line of the source is still in the cache.
    word: float = 24  # These three are in turns of shared memory: a word's arithmetic,
    swizzle: float = 0.5  # the swizzle of one read,
    stored_line: float = 8  # and each line that a warp stores to.


SKYLAKE, HOPPER = CpuCosts(), GpuCosts()
THROUGH_REGISTERS = GpuCosts(
    src_run=0.59, dst_run=0.89, src_cut_sector=1.9, src_cut_line=19, dst_cut_sector=91, tile_byte=5.2e-7, tile=8400,
    src_rows=140, dst_rows=310, fetched_word=4.2, byte_read=0.6, shifted_read=0.19, edge=8.5, table_read=1.5,
    regrouped=0.81, slid_word=5.9,
)  # fmt: skip
"""For GPUs that cannot copy straight into shared memory, as in OpenCL. Fitted on an H200 that was kept from it."""
EMERALD_RAPIDS = CpuCosts(
    tile=250, src_run=110, dst_run=230, cut_lines=4500, short_src_run=5.6, short_dst_run=5.6, short_run_of_lines=1,
    scratch=0.26, spilled_scratch=0.64, tile_byte=6e-6,
)  # fmt: skip
"""From `python -m benchmarks.fit`. Small tiles win, since prefetches wait behind the first-level cache's misses."""
ICE_LAKE = CpuCosts(
    tile=0, src_run=0, dst_run=48, cut_lines=85, short_src_run=0, many_src_runs=1.9, left_src_run=3.7, short_dst_run=0,
    short_run_of_lines=0.16, scratch=0, spilled_scratch=0.046, crowded_scratch=0.11, tile_byte=3.8e-7,
    cache_for_groups=2,
)  # fmt: skip
"""From the same script, but for the last, which makes awq a fifth faster."""
ZEN = EMERALD_RAPIDS._replace(cache_bytes=32 << 20)
"""A Zen 5's own fit chose no better tiles, with AVX-512 or with AVX2."""
CORTEX = CpuCosts(
    step=4, shuffle=1, cell_load=2, full_record_load=2.5, short_record_load=3, row=1, row_load=2, cast=3,
    gathered_lane=3, record_store=2, cache_sets=128, cache_ways=4,
)  # fmt: skip
"""Not fitted, but from the instructions' costs on a Cortex-A55, which loads a vector in two cycles."""


class CpuTarget(NamedTuple):
    vector_bytes: int
    native: Native
    streams_quickly: bool = True
    """If not, plain stores into prefetched lines are faster, unless those are scattered."""
    line_bytes: int = 64
    """Of the cache: a power of two, and at least a vector."""
    costs: CpuCosts = SKYLAKE
    structures: Container[int] = ()
    """The lengths of records that one instruction loads into rows, or stores from them."""


class GpuTarget(NamedTuple):
    native: Native
    max_threads: int
    shared_bytes: int

    @property
    def costs(self) -> GpuCosts:
        return HOPPER if Op.COPY_TO_SHARED in self.native else THROUGH_REGISTERS


Target = CpuTarget | GpuTarget
