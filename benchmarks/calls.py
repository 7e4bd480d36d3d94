"""What a call costs besides its kernel: Python's share, compiling, and importing."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import restride as rs
from benchmarks import cases
from benchmarks.random_cases import random_case
from benchmarks.timing import turn_about

_IMPORT = """
import time
start = time.perf_counter()
import numpy
middle = time.perf_counter()
import restride
print(middle - start, time.perf_counter() - middle)
"""

_FIRST_CALL = """
import time, numpy
x = numpy.zeros((1, 64, 56, 56), "float32")
start = time.perf_counter()
import restride
restride.convert(x, "NCHW", "NHWC")
print(time.perf_counter() - start)
"""

_FIRST_CALLS = """
import time, numpy, restride as rs
start = time.perf_counter()
x = rs.permute(rs.permute(numpy.zeros((8, 64, 56, 56), "float32"), range(4), device="{device}"), range(4))
started = time.perf_counter()
rs.convert(x, "NCHW", "NHWC8c", dtype="float16")
print(started - start, time.perf_counter() - started)
"""

_PLANS = """
from benchmarks.calls import planning_times
print(*planning_times("{device}"))
"""

_DTYPES = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "uint8", "int32")


def planning_times(device):
    """How long it takes to plan each listed case, some random ones, and a transpose between any two dtypes."""
    transposes = (
        cases.Case("", "HW", "WH", {"H": 4096, "W": 4096}, *pair)
        for pair in itertools.product(_DTYPES, repeat=2)
    )
    listed = (case for group in ("small", "large", "ttc") for case in cases.listed_cases(group))
    rs.convert(np.zeros((2, 2)), "HW", "WH", device=device)
    for case in (*listed, *map(random_case, range(24)), *transposes):
        if device == "cpu":
            whole = np.empty(case.whole_shape, cases.numpy_dtype(case.src_dtype))
        else:
            import torch

            whole = torch.empty(case.whole_shape, dtype=getattr(torch, case.src_dtype), device=device)
        start = time.perf_counter()
        rs.plan(case.sliced(whole), case.src, case.dst, **case.options)
        yield time.perf_counter() - start


def _in_new_processes(code, *, keeps_cache=False):
    """The median of each number that some code prints."""
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for run in range(5):
            environment = os.environ | {
                "RESTRIDE_CACHE_DIR": f"{folder}/{0 if keeps_cache else run}",
                # An installed package has been compiled to bytecode.
                "PYTHONPYCACHEPREFIX": f"{folder}/bytecode",
                "PYTHONDONTWRITEBYTECODE": "",
            }
            output = subprocess.run(
                [sys.executable, "-c", code], env=environment, capture_output=True, check=True
            )
            runs.append(map(float, output.stdout.split()))
    return map(statistics.median, zip(*runs, strict=True))


def calls(device):
    """`start` is the first two calls of a process: loading the engine, LLVM and any driver, and two kernels."""
    if device == "cpu":
        import einops

        x = np.zeros((1, 4, 4, 4), np.float32)
        plan = rs.plan(x, "NCHW", "NHWC")
        theirs = {"einops": lambda: np.ascontiguousarray(einops.rearrange(x, "n c h w -> n h w c"))}
        yield "tiny, convert", turn_about({"restride": lambda: rs.convert(x, "NCHW", "NHWC"), **theirs})
        yield "tiny, plan", turn_about({"restride": lambda: plan(x), **theirs})
        yield "import", dict(zip(("numpy", "restride"), _in_new_processes(_IMPORT), strict=True))
        yield (
            "import and first call, warm cache",
            {"restride": max(_in_new_processes(_FIRST_CALL, keeps_cache=True))},
        )
    for cache, keeps_cache in (("empty", False), ("warm", True)):
        start, first = _in_new_processes(_FIRST_CALLS.format(device=device), keeps_cache=keeps_cache)
        yield f"start, {cache} cache", {"restride": start}
        yield f"new kernel, {cache} cache", {"restride": first}
    if device != "opencl":
        yield "slowest new plan", {"restride": max(_in_new_processes(_PLANS.format(device=device)))}
