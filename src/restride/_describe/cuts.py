"""Where an axis may be cut, so that the parts convert on their own.

Take int4 weights in NK, with a scale for each 3 along K, that become float16 in NK4k. Along K:

    index                 0 1 2 3 4 5 6 7 8 9 10 11 12
    bytes of the source   |   |   |   |   |   |     |      every 2
    blocks of the result  |       |       |         |      every 4
    blocks of scales      |     |     |     |       |      every 3
    cuts                  |                         |      every 12

If K is odd, every other row starts within a byte. No cut of K then suits all rows, and only N can be cut.

So a cut falls between whole blocks, and between whole units of memory: bytes, texels or an array's items.
Anywhere else, two parts would write the same unit or need the same block. The bus, files and Dask each choose
among these cuts in a way of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple


class Cuts(NamedTuple):
    """The indices i for which `i + lead` is a multiple of `period`. Blocks of scales are `Cuts(block)`."""

    period: int
    lead: int = 0


def array_cuts(step: int, stride: int, unit: int, slower: Iterable[int] = (), lead: int = 0) -> Cuts | None:
    """Those that one array allows, if any.

    A block of `step` indices moves by `stride`, and `lead` is the padding before index 0. `slower` has the
    strides of the dimensions that repeat the axis. Strides and the unit may be in any one measure.
    """
    if any(each % unit for each in slower):
        return None
    return Cuts(step * unit // math.gcd(unit, stride), lead)


def common_cuts(*allowed: Cuts | None) -> Cuts | None:
    """Those that all allow, if any. Padding can shift two arrays' blocks so that their edges never meet."""
    period, lead = 1, 0
    for cuts in allowed:
        if cuts is None:
            return None
        both = math.lcm(period, cuts.period)
        fitting = next((i for i in range(lead, both, period) if (i - cuts.lead) % cuts.period == 0), None)
        if fitting is None:
            return None
        period, lead = both, fitting
    return Cuts(period, lead)
