"""Whether a byte costs more in a larger tensor, on the CPU.

One call on a tensor ten times the size is timed beside ten calls on its tenths. Both move the same memory,
so a cache that would hold the usual size from one call to the next helps neither.
"""

import math
from functools import partial

import restride as rs
from benchmarks.cases import numpy_dtype
from benchmarks.devices import check, expected_result
from benchmarks.timing import aligned_empty, in_turns, wall_clock

_FACTOR = 10


def _parts(array, shape):
    return array.reshape(-1)[: _FACTOR * math.prod(shape)].reshape(_FACTOR, *shape)


def growth(case):
    larger = case.scaled(_FACTOR)
    x, out = larger.random_source(), aligned_empty(larger.dst_shape, numpy_dtype(case.dst_dtype))
    parts = list(zip(_parts(x, case.src_shape), _parts(out, case.dst_shape), strict=True))
    whole = rs.plan(x, case.src, case.dst, out=out, **larger.options)
    tenth = rs.plan(parts[0][0], case.src, case.dst, out=parts[0][1], **case.options)

    def in_tenths():
        for source, target in parts:
            tenth(source, out=target)

    check("restride", whole(x, out=out), expected_result(larger, x))
    calls = {"restride": lambda: whole(x, out=out), "in tenths": in_tenths}
    return in_turns({name: partial(wall_clock, call) for name, call in calls.items()})
