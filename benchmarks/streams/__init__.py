"""Whole calls whose sizes, crops and scales change: public functions, default options, new results.

Each row is restride's seconds and at most one other's. One result of each row is checked.
"""

from benchmarks.benches import BENCHES
from benchmarks.streams import frames, tensors, weights

INPUTS = 400
MOST_INPUTS = 900
"""There are hardly more tiny shapes."""


def streams(device, is_wanted, inputs=INPUTS):
    bench = BENCHES[device]()
    rows = tensors.rows(bench, inputs) | weights.rows(bench) | frames.rows(bench, inputs)
    for name, measure in rows.items():
        if is_wanted(name):
            yield name, measure()
