"""Fit the GPU's cost model to this card, and say how far its choices are from the best that were timed.

`measure` times the most promising tiles of some large conversions. `solve` fits the constants on two cases of three,
and reports on the third.
"""

import json
from functools import partial
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

from benchmarks import cases
from benchmarks.devices import cuda_copy
from benchmarks.fitting import linear_terms, parser_for, print_constants, print_slowdowns
from benchmarks.random_cases import random_case
from benchmarks.trials import Pass, Trials
from restride._codegen.ir import Op
from restride._codegen.lower.gpu import schedule, tiles
from restride._codegen.lower.gpu.cost import OVERLAP, bus_cost, core_cost
from restride._codegen.target import HOPPER, GpuCosts
from restride._runtime.cuda.device import cuda_device

_FITTED = GpuCosts._fields[: GpuCosts._fields.index("tiles_in_cache")]
_CANDIDATES, _TURNS = 24, 3
_SHARED_ERROR = 0.7
"""An error that all tiles of a case share does no harm, so this much of it is forgiven."""


def _terms(tile, nbytes):
    """Of each bill, for one byte."""
    bills = [linear_terms(partial(bill, tile), HOPPER, _FITTED) for bill in (bus_cost, core_cost)]
    return np.divide(bills, nbytes).tolist()


def _timed(trials, case):
    pass_, copy = Pass(case, is_on_gpu=True), cuda_copy(case.nbytes)()
    with mock.patch.object(schedule, "ranked_tiles", wraps=tiles.ranked_tiles) as ranking:
        trials.load(pass_, {})
    for tile in tiles.ranked_tiles(*ranking.call_args.args, **ranking.call_args.kwargs)[:_CANDIDATES]:
        with mock.patch.object(schedule, "ranked_tiles", return_value=[tile]):
            clock = trials.clock(pass_, trials.load(pass_, {}))
        yield {"terms": _terms(tile, case.nbytes), "slowness": min(clock() for _ in range(_TURNS)) / copy}


def measure(path, seeds):
    listed = [case for group in ("large", "engines", "ttc") for case in cases.listed_cases(group)]
    with cuda_device(0).timed_queue() as queue:
        trials = Trials(queue)
        for seed in seeds:
            case = random_case(seed) if seed % 4 else listed[seed // 4 % len(listed)]
            # The model knows nothing of gaps in an output, so their cost would distort the fit.
            if not any(map(any, case.out_margins)):
                with path.open("a") as lines:
                    print(json.dumps(list(_timed(trials, case))), file=lines)


def _predicted(terms, constants):
    return np.log(np.linalg.norm(terms @ np.append(constants, 1), OVERLAP, axis=-1))


def _regress(rows, first):
    """Least squares on the logarithms, minding each case's fast tiles most."""

    def errors(factors):
        found = []
        for terms, times in rows:
            error, weights = _predicted(terms, first * factors) - times, np.exp(3 * (times.min() - times))
            found.append((error - _SHARED_ERROR * np.average(error, weights=weights**2)) * weights)
        return np.concatenate(found)

    return first * least_squares(errors, np.ones(len(first)), bounds=(0, 100), loss="soft_l1", f_scale=0.02).x


def solve(paths):
    timed = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    rows = [
        (np.array([tile["terms"] for tile in case]), np.log([tile["slowness"] for tile in case]))
        for case in timed
    ]
    first = np.array(HOPPER[: len(_FITTED)], float)
    fitted = _regress([row for index, row in enumerate(rows) if index % 3], first)
    for label, constants in (("CUDA's now", first), ("fitted", fitted)):
        slowdowns = [times[_predicted(terms, constants).argmin()] - times.min() for terms, times in rows[::3]]
        print_slowdowns(label, slowdowns)
    print_constants(GpuCosts, _FITTED, fitted)


def main():
    parser = parser_for("fit_gpu", __doc__, first_seed=3000)
    parser.add_argument(
        "--through-registers", action="store_true", help="measure tiles that fetch as OpenCL's do"
    )
    arguments = parser.parse_args()
    first, count = arguments.seeds
    if arguments.step == "measure":
        if arguments.through_registers:
            device = cuda_device(0)
            device.target = device.target._replace(
                native=device.target.native - {Op.COPY_TO_SHARED, Op.COPY_AND_KEEP}
            )
        measure(arguments.files[0], range(first, first + count))
    else:
        solve(arguments.files)


if __name__ == "__main__":
    main()
