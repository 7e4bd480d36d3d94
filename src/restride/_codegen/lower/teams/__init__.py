"""The kernel in which a *team* of threads takes a *block* of the work, a run at a time and in registers.

Quantise float16 tokens of 8 heads of 128 into the slots of a cache, with a scale for each token and head:

    for 256: src+2048 out_index_T+1         these loops move ids or scales, and so go from block to block
    for 8: dst+2048 src+256 dst_scale+4
    for 128: dst+1 src+2                    this one stays within a block

On a GPU a run is 8 values, which is one load of 16 bytes. A team of 8 threads takes a block's 16 runs in two
*turns*. They pool their largest magnitudes in shared memory, and each then quantises the runs that it holds.
On a CPU a run is a vector, a team is one thread, and the block is read a second time from the cache.

Work with no scales to find, which has ids or a list of sources, takes only the second step.
"""

from restride._codegen.lower.teams.schedule import can_store_codes, team_schedule

__all__ = ["can_store_codes", "team_schedule"]
