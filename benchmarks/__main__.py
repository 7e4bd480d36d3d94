"""Time restride, a copy of as many bytes, and each installed peer."""

import argparse
import fnmatch
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import restride as rs
from benchmarks import calls, cases, devices, frames, transfers, weights
from benchmarks.growth import growth
from benchmarks.report import ratios, summaries, with_best_peer

LISTED = ("large", "small", "ttc")
OTHERS = {
    "images": transfers.images,
    "crossing": transfers.crossing,
    "weights": weights.weights,
    "frames": frames.frames,
    "calls": calls.calls,
}
MEASURE = {"cpu": devices.on_cpu, "cuda": devices.on_cuda, "opencl": devices.on_opencl}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="+", choices=[*LISTED, "random", "growth", *OTHERS])
    parser.add_argument("--device", choices=MEASURE, default="cpu")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=devices.PEERS,
        default=devices.PEERS,
        help="default: all that are installed",
    )
    parser.add_argument(
        "--match", nargs="+", default=["*"], metavar="GLOB", help="only the cases with such a name"
    )
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=(0, 24), metavar=("FIRST", "COUNT"), help="for random"
    )
    parser.add_argument("--tune", default="none", help="the level; the cache starts empty in any case")
    parser.add_argument("--json", type=Path, help="also write the seconds to this file")
    arguments = parser.parse_args()
    if "growth" in arguments.groups and arguments.device != "cpu":
        parser.error("growth is measured on the CPU")
    return arguments


def measure(group, arguments):
    if group in OTHERS:
        yield from OTHERS[group](arguments.device)
        return
    first, count = arguments.seeds
    if group == "random":
        chosen = map(cases.random_case, range(first, first + count))
    else:
        chosen = cases.listed_cases("large" if group == "growth" else group)
    on_device = partial(MEASURE[arguments.device], chosen=arguments.peers, options={"tune": arguments.tune})
    for case in chosen:
        if any(fnmatch.fnmatch(case.name, pattern) for pattern in arguments.match):
            yield case.name, (growth if group == "growth" else on_device)(case)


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
        print(f"\n{group:<24}{'restride':>12}  speed, as a fraction of a copy's, or else of restride's")
        rows = results[group] = {}
        for name, seconds in measure(group, arguments):
            rows[name] = seconds
            print_row(name, f"{seconds['restride'] * 1e6:,.1f} us", ratios(seconds))
        for name, values in summaries([with_best_peer(ratios(seconds)) for seconds in rows.values()]).items():
            print_row(name, "", values)
        if arguments.json:
            run = {"device": device.name, "hardware": hardware, "seconds": results}
            arguments.json.write_text(json.dumps(run, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["RESTRIDE_CACHE_DIR"]:
        main()
