"""How a stream's inputs are drawn and its calls are timed."""

import gc
import math
import random
import time

import numpy as np

from benchmarks.timing import median_turn


def distinct(seed, count, bounds):
    """Tuples of whole numbers, no two alike. A bound is a number, or the least and the greatest."""
    choices = [range(each[0], each[1] + 1) if isinstance(each, tuple) else [each] for each in bounds]
    counts = [len(each) for each in choices]
    return [
        tuple(each[index] for each, index in zip(choices, np.unravel_index(drawn, counts), strict=True))
        for drawn in random.Random(seed).sample(range(math.prod(counts)), count)
    ]


def each_once(bench, call, inputs):
    """The seconds of a call on an input that it has never met. The first half of the inputs warm up."""

    def seconds(series):
        start = time.perf_counter()
        for each in series:
            call(each)
        bench.wait()
        return (time.perf_counter() - start) / len(series)

    half = len(inputs) // 2
    seconds(inputs[:half])
    # With PyTorch imported, one full collection takes longer than all the calls.
    gc.collect()
    return seconds(inputs[half:])


def beside_copy(bench, call, nbytes):
    """`nbytes` is those of the source and of the destination together."""
    return median_turn({"restride": lambda: bench.whole_call(call), "copy": bench.copy_clock(nbytes)})


def check_close(name, result, expected, tolerance):
    if result.shape != expected.shape or not (abs(np.float32(result) - expected) <= tolerance).all():
        raise AssertionError(f"{name} gave a wrong result")
