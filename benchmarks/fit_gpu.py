"""Fit the GPU's cost model to this card, and say how far its choices are from the best that were timed.

`measure` times the most promising tiles of some large conversions. `solve` fits the constants on two cases of three,
and reports on the third.
"""

import argparse
import json
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

from benchmarks import cases
from benchmarks.devices import cuda_copy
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


def terms(tile, nbytes):
    """Each bill is linear in the constants. These are its coefficients, and last what is left without any."""
    zero = HOPPER._replace(**dict.fromkeys(_FITTED, 0))
    return [
        [(bill(tile, zero._replace(**{name: 1})) - bill(tile, zero)) / nbytes for name in _FITTED]
        + [bill(tile, zero) / nbytes]
        for bill in (bus_cost, core_cost)
    ]


def _timed(trials, case):
    pass_, copy = Pass(case, is_on_gpu=True), cuda_copy(case.nbytes)()
    with mock.patch.object(schedule, "ranked_tiles", wraps=tiles.ranked_tiles) as ranking:
        trials.load(pass_, {})
    for tile in tiles.ranked_tiles(*ranking.call_args.args, **ranking.call_args.kwargs)[:_CANDIDATES]:
        with mock.patch.object(schedule, "ranked_tiles", return_value=[tile]):
            clock = trials.clock(pass_, trials.load(pass_, {}))
        yield {"terms": terms(tile, case.nbytes), "slowness": min(clock() for _ in range(_TURNS)) / copy}


def measure(path, seeds):
    listed = [case for group in ("large", "engines", "ttc") for case in cases.listed_cases(group)]
    with cuda_device(0).timed_queue() as queue:
        trials = Trials(queue)
        for seed in seeds:
            case = random_case(seed) if seed % 4 else listed[seed // 4 % len(listed)]
            # The model knows nothing of gaps in an output, which cost the same in all tiles.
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
        mean, worst = np.expm1([np.mean(slowdowns), max(slowdowns)])
        print(f"{label}: {mean:.1%} behind the best on {len(slowdowns)} cases, at most {worst:.0%}")
    print(
        f"GpuCosts({', '.join(f'{name}={value:.2g}' for name, value in zip(_FITTED, fitted, strict=True))})"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_gpu", description=__doc__)
    parser.add_argument("step", choices=["measure", "solve"])
    parser.add_argument("files", nargs="+", type=Path, help="of timings; measure adds to the first")
    parser.add_argument("--seeds", nargs=2, type=int, default=(3000, 360), metavar=("FIRST", "COUNT"))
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
