"""What the scripts that fit the CPU's and the GPU's cost models share."""

import argparse
from pathlib import Path

import numpy as np


def linear_terms(cost, costs, fitted):
    """A cost is linear in the fitted constants. These are its coefficients, and last what is left without any."""
    zero = costs._replace(**dict.fromkeys(fitted, 0))
    rest = cost(zero)
    return [cost(zero._replace(**{name: 1})) - rest for name in fitted] + [rest]


def print_slowdowns(label, slowdowns):
    """Each is the logarithm of the chosen candidate's time over the best one's."""
    mean, worst = np.expm1([np.mean(slowdowns), max(slowdowns)])
    print(f"{label}: {mean:.1%} behind the best on {len(slowdowns)} cases, at most {worst:.0%}")


def print_constants(kind, names, values):
    print(
        f"{kind.__name__}({', '.join(f'{name}={value:.2g}' for name, value in zip(names, values, strict=True))})"
    )


def parser_for(module, description, first_seed):
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("step", choices=["measure", "solve"])
    parser.add_argument("files", nargs="+", type=Path, help="of timings; measure adds to the first")
    parser.add_argument("--seeds", nargs=2, type=int, default=(first_seed, 360), metavar=("FIRST", "COUNT"))
    return parser
