"""Fit the CPU's cost models to this machine, and say how far their choices are from the best that were timed.

`measure` times every tile that the model compares for some random conversions, and then the first few arrangements
of vectors. `solve` fits the constants on two cases of three, and reports on the third.
"""

import itertools
import json
import statistics
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from benchmarks import cases
from benchmarks.fitting import linear_terms, parser_for, print_constants, print_slowdowns
from benchmarks.random_cases import random_case
from benchmarks.trials import Pass, Trials
from restride._codegen.lower.cpu import choices, schedule, tiles
from restride._codegen.target import CpuCosts
from restride._runtime.cpu import device as cpu
from tests.support.internals import older_x86

_FITTED = [name for name in CpuCosts._fields if not name.startswith("cache_")]
_BYTES, _CACHED_BYTES, _ARRANGEMENTS, _TURNS = 256 << 20, 1 << 20, 3, 3
_SOFTNESS = 0.03
"""Candidates whose costs are this close count as a tie, which keeps the fit from hanging on single cases."""
_PULL = 0.0005
"""Of each constant towards its first value."""


def _terms(cost, target):
    return linear_terms(lambda costs: cost(target._replace(costs=costs)), target.costs, _FITTED)


def _timed(trials, pass_, candidates):
    """Each candidate is its terms and its kernel."""
    clocks = [trials.clock(pass_, loaded) for _, loaded in candidates]
    readings = [[clock() for clock in clocks] for _ in range(_TURNS)]
    return {"terms": [terms for terms, _ in candidates], "seconds": np.median(readings, axis=0).tolist()}


def _tiles(trials, pass_, target):
    with mock.patch.object(schedule, "ranked_tiles", wraps=tiles.ranked_tiles) as ranking:
        trials.load(pass_, {})
    nest, rule, *_, into_line = arguments = ranking.call_args.args
    for tile in tiles.ranked_tiles(*arguments):
        cost = partial(tiles.tile_cost, nest, rule, is_aligned=into_line == 0, tile=tile)
        with mock.patch.object(schedule, "ranked_tiles", return_value=[tile]):
            yield _terms(cost, target), trials.load(pass_, {})


def _arrangements(trials, pass_, target):
    for number in range(_ARRANGEMENTS):
        with (
            mock.patch.object(choices, "cycles", wraps=choices.cycles) as pricing,
            mock.patch.object(schedule, "_assemble", wraps=schedule._assemble) as assembling,
        ):
            loaded = trials.load(pass_, {"choice": number})
        if assembling.called:
            taken = assembling.call_args.args[3][0].choice
            *_, priced = (call.args[:3] for call in pricing.call_args_list if call.args[1] == taken)
            yield _terms(partial(choices.cycles, *priced), target), loaded


def measure(path, seeds):
    trials, target = Trials(), cpu.host_target()
    # The transposes among the listed cases have what random ones lack: whole, aligned lines.
    listed = cases.listed_cases("ttc")
    for seed in seeds:
        large = random_case(seed, _BYTES) if seed % 4 else listed[seed // 4 % len(listed)]
        jobs = [("tile", _tiles, replace(large, numpy_out=(seed + seed // 4) % 2))]
        jobs.append(("arrangement", _arrangements, random_case(seed, _CACHED_BYTES)))
        for model, candidates, case in jobs:
            pass_ = Pass(case, is_on_gpu=False)
            if len(found := list(candidates(trials, pass_, target))) > 1:
                with path.open("a") as lines:
                    print(
                        json.dumps({"model": model, "seed": seed, **_timed(trials, pass_, found)}), file=lines
                    )


def _slowdowns(rows, constants, softness=0.0):
    """For each case, the logarithm of the chosen candidate's time over the best one's."""
    for row in rows:
        costs, times = np.log(row["terms"] @ np.append(constants, 1)), np.log(row["seconds"])
        shares = np.exp((costs.min() - costs) / (softness or 1e-9))
        yield shares @ times / shares.sum() - times.min()


def _regress(rows, first):
    """Least squares on the differences between a case's candidates, minding the fast ones most."""
    terms, times = [], []
    for row in rows:
        slowness = row["seconds"] / np.min(row["seconds"])
        weights = slowness**-3 / len(slowness) ** 0.25
        for all_, own in ((terms, row["terms"][:, :-1].T), (times, slowness)):
            all_.append(((own - np.average(own, -1, weights**2, keepdims=True)) * weights).T)
    terms, times = np.concatenate(terms), np.concatenate(times)
    scales = abs(terms).max(axis=0)
    used = np.flatnonzero(scales)
    constants = np.where(scales, 0.0, first)
    while (found := np.linalg.lstsq(terms[:, used] / scales[used], times)[0]).min() < 0:
        used = np.delete(used, found.argmin())
    constants[used] = found / scales[used]
    return constants


def _descend(rows, first):
    """Arrangements differ in too many ways for least squares, so this searches near the first constants."""

    def loss(constants):
        pull = _PULL * abs(np.log(constants[first > 0] / first[first > 0])).sum()
        return statistics.mean(_slowdowns(rows, constants, _SOFTNESS)) + pull

    best, least = first, loss(first)
    for factor in (8, 4, 4, 2, 2, 2, 1.4, 1.4):
        for index, power in itertools.product(range(len(first)), (1, -1)):
            trial = np.where(np.arange(len(first)) == index, best * factor**power, best)
            if (value := loss(trial)) < least:
                best, least = trial, value
    return best


def solve(paths):
    rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    for row in rows:
        row["terms"] = np.array(row["terms"])
        # A tile's cost is what it adds to a copy's.
        row["terms"][:, -1] += row["model"] == "tile"
    first = fitted = np.array([getattr(cpu.host_target().costs, name) for name in _FITTED], float)
    for model, solver in (("tile", _regress), ("arrangement", _descend)):
        own = [row for row in rows if row["model"] == model]
        fitted = solver([row for row in own if row["seed"] % 3], fitted)
        for label, constants in (("now", first), ("fitted", fitted)):
            slowdowns = list(_slowdowns([row for row in own if not row["seed"] % 3], constants))
            print_slowdowns(f"{model}, {label}", slowdowns)
    print_constants(CpuCosts, _FITTED, fitted)


def main():
    parser = parser_for("fit", __doc__, first_seed=0)
    parser.add_argument("--avx2", action="store_true", help="measure as if the processor had no AVX-512")
    arguments = parser.parse_args()
    first, count = arguments.seeds
    if arguments.step == "measure":
        with older_x86("avx2") if arguments.avx2 else nullcontext():
            measure(arguments.files[0], range(first, first + count))
    else:
        solve(arguments.files)


if __name__ == "__main__":
    main()
