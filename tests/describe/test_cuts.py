"""The rule for where an axis may be cut, checked at every index."""

import itertools

from restride._describe.cuts import Cuts, array_cuts, common_cuts

INDICES = range(130)


def indices_of(cuts):
    return {i for i in INDICES if cuts and (i + cuts.lead) % cuts.period == 0}


def test_an_array_is_cut_wherever_a_block_starts_a_unit_in_every_row():
    for step, stride, unit, row, lead in itertools.product((1, 3), (1, 2, 6, -4), (1, 4), (24, 26), (0, 5)):
        starts = {i: (i + lead) // step * stride for i in INDICES if (i + lead) % step == 0}
        expected = {i for i, start in starts.items() if start % unit == (start + row) % unit == 0}
        assert indices_of(array_cuts(step, stride, unit, [row], lead)) == expected


def test_common_cuts_are_those_that_all_allow():
    choices = [None, *(Cuts(period, lead) for period in (1, 4, 5, 6) for lead in (0, 1, 2, 9))]
    for allowed in itertools.product(choices, repeat=3):
        assert indices_of(common_cuts(*allowed)) == set.intersection(*map(indices_of, allowed))
