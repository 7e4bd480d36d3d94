"""Time restride, a copy of as many bytes, and each installed peer."""

import argparse
import fnmatch
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import restride as rs
from benchmarks import (
    beside,
    calls,
    cases,
    cliffs,
    devices,
    frames,
    pictures,
    report,
    resizing,
    serving,
    streams,
    transfers,
    weights,
)
from benchmarks.growth import growth
from benchmarks.random_cases import random_case

LISTED = ("large", "engines", "small", "ttc", "ttc_rest")
OTHERS = {
    "images": transfers.images,
    "crossing": transfers.crossing,
    "weights": weights.weights,
    "frames": frames.frames,
    "pictures": pictures.pictures,
    "calls": calls.calls,
}
MEASURE = {"cpu": devices.on_cpu, "cuda": devices.on_cuda, "opencl": devices.on_opencl}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups",
        nargs="+",
        choices=[
            *LISTED,
            "random",
            "cliffs",
            "resizing",
            "growth",
            "streams",
            "formats",
            "patterns",
            "serving",
            *OTHERS,
        ],
    )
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
        "--only",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="only the cases with such a part in their name",
    )
    parser.add_argument(
        "--inputs",
        type=int,
        default=streams.INPUTS,
        metavar="COUNT",
        help="for streams: the distinct inputs of a row, of which half warm up",
    )
    parser.add_argument(
        "--beside",
        type=Path,
        metavar="SRC",
        help="time the restride in this folder too, in place of the copy and the peers",
    )
    parser.add_argument(
        "--seeds",
        nargs=2,
        type=int,
        default=(0, 24),
        metavar=("FIRST", "COUNT"),
        help="for random and cliffs",
    )
    parser.add_argument("--tune", default="none", help="the level; the cache starts empty in any case")
    parser.add_argument("--json", type=Path, help="also write the seconds to this file")
    arguments = parser.parse_args()
    if {"cliffs", "resizing", "growth"} & set(arguments.groups) and arguments.device != "cpu":
        parser.error("cliffs, resizing and growth are measured on the CPU")
    if not 2 <= arguments.inputs <= streams.MOST_INPUTS:
        parser.error(f"--inputs goes from 2 to {streams.MOST_INPUTS}")
    if arguments.beside:
        if arguments.device == "opencl" or not set(arguments.groups) <= {*LISTED, "random"}:
            parser.error(f"--beside is for {', '.join(LISTED)} and random, on cpu or cuda")
        if not (arguments.beside / "restride" / "__init__.py").is_file():
            parser.error(f"{arguments.beside} has no package restride; name a checkout's src folder")
    return arguments


def is_wanted(arguments, name):
    matches = any(fnmatch.fnmatch(name, pattern) for pattern in arguments.match)
    return matches and any(part in name for part in arguments.only)


def each_case(group, arguments, measure):
    first, count = arguments.seeds
    seeds = range(first, first + count)
    chosen = map(random_case, seeds) if group == "random" else cases.listed_cases(group)
    return ((case.name, measure(case)) for case in chosen if is_wanted(arguments, case.name))


def measure(group, arguments):
    if group in OTHERS:
        return OTHERS[group](arguments.device)
    if group == "streams":
        return streams.streams(arguments.device, partial(is_wanted, arguments), arguments.inputs)
    if group == "formats":
        # It needs the extra `test`.
        from benchmarks import formats

        return formats.rows(arguments.device, partial(is_wanted, arguments), bool(arguments.peers))
    if group == "resizing":
        return resizing.rows(partial(is_wanted, arguments))
    if group == "serving":
        return serving.rows(arguments.device, partial(is_wanted, arguments), arguments.peers)
    if group == "cliffs":
        first, count = arguments.seeds
        return cliffs.rows(range(first, first + count), partial(is_wanted, arguments))
    if group == "growth":
        return each_case("large", arguments, growth)
    on_device = partial(MEASURE[arguments.device], chosen=arguments.peers, options={"tune": arguments.tune})
    return each_case(group, arguments, on_device)


def pattern_tables(arguments):
    # It needs einops.
    from benchmarks import patterns

    yield "patterns", patterns.large(arguments.device, partial(is_wanted, arguments), arguments.peers)
    yield "tiny patterns", patterns.tiny(arguments.device, partial(is_wanted, arguments))


def tables(arguments):
    """Each table's title, and its rows, which are measured as they are read."""
    if not arguments.beside:
        for group in arguments.groups:
            yield from (
                pattern_tables(arguments) if group == "patterns" else [(group, measure(group, arguments))]
            )
        return
    both = partial(beside.beside, beside.Checkout(arguments.beside.resolve()), arguments.device)
    plan_call = partial(beside.plan_call, options={"tune": arguments.tune})
    for group in arguments.groups:
        yield f"{group} beside", each_case(group, arguments, partial(both, plan_call))
        if group == "small":
            yield "small convert beside", each_case(group, arguments, partial(both, beside.convert_call))


def print_row(name, microseconds, values):
    print(
        f"{name:<40}{microseconds:>12}  "
        + "  ".join(f"{peer} {value:.2f}" for peer, value in values.items()),
        flush=True,
    )


def print_fractions(title, measured):
    print(f"\n{title:<40}{'restride':>12}  speed, as a fraction of a copy's, or else of restride's")
    rows = {}
    for name, seconds in measured:
        rows[name] = seconds
        print_row(name, f"{seconds['restride'] * 1e6:,.1f} us", report.ratios(seconds))
    fractions = [report.with_best_peer(report.ratios(seconds)) for seconds in rows.values()]
    for name, values in report.summaries(fractions).items():
        print_row(name, "", values)
    return rows


def print_pair(name, cells):
    print("{:<36}{:>14}  {:<8}{:>14}{:>11}".format(name, *cells).rstrip(), flush=True)


def print_pairs(title, measured):
    print()
    print_pair(title, report.PAIR_HEAD)
    rows = {}
    for name, seconds in measured:
        rows[name] = seconds
        print_pair(name, report.pair_cells(seconds))
    for label, cells in report.pair_summaries(rows).items():
        print_pair(label, cells)
    return rows


def main():
    # JAX would take most of the GPU's memory for itself.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arguments = parse_arguments()
    device = next(info for info in rs.devices() if info.name.startswith(arguments.device))
    hardware = device.problem or f"{device.description}; {', '.join(device.features)}"
    print(f"{device.name}: {hardware}")
    results = {}
    for title, rows in tables(arguments):
        results[title] = (print_pairs if report.is_paired(title) else print_fractions)(title, rows)
        if arguments.json:
            run = {"device": device.name, "hardware": hardware, "seconds": results}
            arguments.json.write_text(json.dumps(run, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["RESTRIDE_CACHE_DIR"]:
        main()
