"""What a tile costs, in the time that a copy takes for one byte.

The bus and the cores work side by side, so each has a bill of its own, and the larger counts most. For wide elements in
long runs that is the bus's: short and misaligned rows waste some of each access. For narrow elements in short runs it
is the cores', which must locate every row and pick every element. `benchmarks/fit_gpu.py` finds the prices.
"""

from __future__ import annotations

import math

from restride._base.arithmetic import ceil_div
from restride._codegen.lower.gpu.geometry import LINE_BYTES, Geometry
from restride._codegen.lower.gpu.shared import WARP
from restride._codegen.lower.gpu.store import SECTOR_BYTES
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.target import GpuCosts

OVERLAP = 4
"""The two bills add up as a norm of this order."""


def tile_cost(tile: Geometry, costs: GpuCosts) -> float:
    """Of all tiles together."""
    return math.pow(bus_cost(tile, costs) ** OVERLAP + core_cost(tile, costs) ** OVERLAP, 1 / OVERLAP)


def bus_cost(tile: Geometry, costs: GpuCosts) -> float:
    rule, positions = tile.rule, tile.nest.positions
    src_per_byte, dst_per_byte = rule.src_packing.per_byte, rule.dst_packing.per_byte
    moved = positions * (rule.src.size / src_per_byte + rule.dst.size / dst_per_byte)
    src_run, dst_run = tile.run_bytes / src_per_byte, tile.run_length * rule.dst.size / dst_per_byte
    # The tiles at an edge lack some rows, or have shorter ones.
    lengths = tile.fetch_row_count * costs.src_run * math.sqrt(src_run)
    lengths += tile.store_row_count * costs.dst_run * math.sqrt(dst_run)
    src_cuts = costs.src_cut_sector * _cut_share(tile.src_alignment, SECTOR_BYTES * src_per_byte)
    src_cuts += costs.src_cut_line * _cut_share(tile.src_alignment, LINE_BYTES * src_per_byte)
    dst_cuts = costs.dst_cut_sector * _cut_share(tile.run_alignment, tile.dst_sector) / _sharers(tile)
    cuts = tile.fetch_row_count * src_cuts + tile.store_row_count * dst_cuts
    crowding = costs.tile_byte * moved / tile.count
    return moved * (1 + crowding) + positions / math.prod(tile.extents) * lengths + tile.count * cuts


def core_cost(tile: Geometry, costs: GpuCosts) -> float:
    elements = tile.nest.positions / tile.count
    cost = costs.tile + costs.fetched_word * tile.fetch_slots
    cost += costs.src_rows * ceil_div(tile.fetch_row_count, WARP)
    cost += costs.dst_rows * ceil_div(tile.store_row_count, WARP)
    reads = elements / (tile.per_word // 2 if tile.words_slide else math.prod(tile.read_together(4)))
    cost += reads * (costs.byte_read if tile.rule.src.size == 1 else costs.read)
    if not tile.words_are_whole:
        cost += costs.shifted_read * reads + costs.edge * tile.store_row_count * tile.per_word / _sharers(
            tile
        )
    if not tile.words_are_regular:
        cost += costs.table_read * elements
    if tile.nest.valid:
        cost += costs.padded * elements
    if tile.regrouping:
        *others, (length, _) = tile.regrouping.loops
        count, rows = WORD_BYTES // tile.rule.src.size, math.prod(loop.extent for loop in others)
        words = rows * ceil_div(length, count)
        # Warps that have a short word go through both the whole words' code and its own.
        cost += costs.regrouped * count * (words + rows * (length % count > 0))
        cost += costs.slid_word * words * (not tile.regrouping.is_aligned)
    return tile.count * cost


def _cut_share(alignment: int, boundary: int) -> float:
    """The share of rows that start inside a sector or a line."""
    return 1 - math.gcd(alignment, boundary) / boundary


def _sharers(tile: Geometry) -> int:
    """Overlapping tiles meet at sector boundaries, so a whole row of them pays for its two ends just once."""
    if not tile.overlap:
        return 1
    return ceil_div(tile.nest.loops[tile.overlap[0]].extent, tile.extents[tile.overlap[0]])
