"""Time restride, a copy of as many bytes, and each installed peer."""

import argparse
import fnmatch
import json
import os
import statistics
from pathlib import Path

import restride as rs
from benchmarks import cases, devices, frames, transfers, weights

LISTED = ("large", "small", "ttc")
OTHERS = {
    "images": transfers.images,
    "crossing": transfers.crossing,
    "weights": weights.weights,
    "frames": frames.frames,
}
MEASURE = {"cpu": devices.on_cpu, "cuda": devices.on_cuda, "opencl": devices.on_opencl}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="+", choices=[*LISTED, "random", *OTHERS])
    parser.add_argument("--device", choices=MEASURE, default="cpu")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=devices.PEERS,
        default=devices.PEERS,
        help="default: all that are installed",
    )
    parser.add_argument("--match", default="*", metavar="GLOB", help="only the cases with such a name")
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=(0, 24), metavar=("FIRST", "COUNT"), help="for random"
    )
    parser.add_argument("--json", type=Path, help="also write the seconds to this file")
    return parser.parse_args()


def measure(group, arguments):
    if group in OTHERS:
        yield from OTHERS[group](arguments.device)
        return
    first, count = arguments.seeds
    for case in (
        map(cases.random_case, range(first, first + count))
        if group == "random"
        else cases.listed_cases(group)
    ):
        if fnmatch.fnmatch(case.name, arguments.match):
            yield case.name, MEASURE[arguments.device](case, arguments.peers, {})


def ratios(seconds):
    """Fractions of copy speed; with no copy, of restride's."""
    return {
        name: seconds.get("copy", seconds["restride"]) / time
        for name, time in seconds.items()
        if name != "copy"
    }


def print_row(name, microseconds, values):
    print(
        f"{name:<24}{microseconds:>12}  "
        + "  ".join(f"{peer} {value:.2f}" for peer, value in values.items()),
        flush=True,
    )


def main():
    # JAX would take most of the GPU's memory for itself.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arguments = parse_arguments()
    device = next(info for info in rs.devices() if info.name.startswith(arguments.device))
    hardware = device.problem or f"{device.description}; {', '.join(device.features)}"
    print(f"{device.name}: {hardware}")
    results = {}
    for group in arguments.groups:
        print(f"\n{group:<24}{'restride':>12}  speed, as a fraction of a copy's")
        rows = results[group] = {}
        for name, seconds in measure(group, arguments):
            rows[name] = seconds
            print_row(name, f"{seconds['restride'] * 1e6:,.1f} us", ratios(seconds))
        table = [ratios(seconds) for seconds in rows.values()]
        columns = {peer: [row[peer] for row in table if peer in row] for row in table for peer in row}
        for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
            print_row(name, "", {peer: summary(values) for peer, values in columns.items()})
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"device": device.name, "hardware": hardware, "seconds": results}, indent=1)
        )


if __name__ == "__main__":
    main()
