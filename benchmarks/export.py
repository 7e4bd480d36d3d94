"""Exported code beside the library, on the large cases. The export is told none of their extents.

    python -m benchmarks.export                  # C, on one thread
    python -m benchmarks.export --target cuda    # needs nvcc and CuPy

A figure is the library's time over the export's, taken in turns: 1 is as fast. The library plans for the exact extents.
"""

import argparse
import ctypes
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import restride as rs
from benchmarks.cases import listed_cases

COMPILERS = {"c": "gcc -O2 -march=native -fPIC", "cuda": "nvcc -O2 -arch=native -Xcompiler -fPIC"}
_LINE_BYTES = 64


def build(case, told, folder, arguments):
    """The exported function on two addresses, and the bytes of its object code."""
    source = rs.Format(case.src, case.src_dtype)
    options = case.options | {"sizes": {axis: case.sizes[axis] for axis in told}}
    files = rs.export(folder, source, case.dst, name="f", target=arguments.target, **options)
    compiler, built = shlex.split(arguments.compiler or COMPILERS[arguments.target]), Path(folder, "f.o")

    def finish():
        subprocess.run([*compiler, "-c", files[1], "-o", built], check=True)
        subprocess.run([*compiler, "-shared", built, "-o", built.with_suffix(".so")], check=True)
        function = ctypes.CDLL(str(built.with_suffix(".so"))).f
        extents = [ctypes.c_int64(case.sizes[axis]) for axis in source.axes if axis not in told]
        sizes = subprocess.run(["size", built], check=True, capture_output=True, text=True).stdout

        def call(*addresses):
            # CUDA's launcher takes one more argument, its stream.
            stream = [None] * (arguments.target == "cuda")
            assert function(*map(ctypes.c_void_p, addresses), *extents, *stream) == 0

        return call, int(sizes.splitlines()[1].split()[0])

    return finish


class Cpu:
    told = {"none": lambda case: []}  # noqa: RUF012
    put, equal = staticmethod(np.asarray), staticmethod(np.array_equal)

    def empty(self, nbytes):
        memory = np.zeros(nbytes + _LINE_BYTES, np.uint8)
        return memory[-memory.ctypes.data % _LINE_BYTES :][:nbytes]

    def address(self, array):
        return array.ctypes.data

    def seconds(self, call):
        start = time.thread_time()
        call()
        return time.thread_time() - start


class Cuda:
    told = {  # noqa: RUF012
        "none": lambda case: [],
        "all but one": lambda case: rs.Format(case.src).axes[1:],
        "all": lambda case: case.sizes,
    }

    def __init__(self):
        import cupy

        self._cupy, self.put, self.equal = cupy, cupy.asarray, cupy.array_equal

    def empty(self, nbytes):
        return self._cupy.zeros(nbytes, np.uint8)

    def address(self, array):
        return array.data.ptr

    def seconds(self, call):
        """The first launch keeps the device busy while the host queues the others."""
        start, stop = self._cupy.cuda.Event(), self._cupy.cuda.Event()
        call()
        start.record()
        for _ in range(4):
            call()
        stop.record()
        stop.synchronize()
        return self._cupy.cuda.get_elapsed_time(start, stop) / 4e3


def measure(case, calls, device, turns):
    """The library's seconds, and each export's ratio."""
    src, dst = rs.Format(case.src, case.src_dtype), rs.Format(case.dst, case.dst_dtype)
    x = device.put(case.random_source().reshape(-1).view(np.uint8))
    expected, out = (device.empty(dst.nbytes(case.sizes)) for _ in range(2))
    plan = rs.plan(x, src, dst, out=out, **case.options)
    plan(x, out=expected)
    runners = [lambda call=call: call(device.address(x), device.address(out)) for call in calls]
    for run in runners:
        out[...] = 1
        run()
        assert device.equal(out, expected), f"{case.name} is wrong"
    runners.insert(0, lambda: plan(x, out=out))
    library, *others = np.min([list(map(device.seconds, runners)) for _ in range(turns)], axis=0)
    return library, [library / each for each in others]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", choices=COMPILERS, default="c")
    parser.add_argument("--compiler", help=f"by default {' or '.join(map(repr, COMPILERS.values()))}")
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["RESTRIDE_NUM_THREADS"] = "1"
    device = Cuda() if arguments.target == "cuda" else Cpu()
    cases = [case for case in listed_cases("large") if not arguments.only or case.name in arguments.only]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max(os.cpu_count() - 1, 1)) as pool:
        building = [
            [
                pool.submit(build(case, told(case), Path(folder, f"{case.name}{index}"), arguments))
                for index, told in enumerate(device.told.values())
            ]
            for case in cases
        ]
        built = [[each.result() for each in row] for row in building]
    print(f"{'extents told:':<36}" + "".join(f"{told:>12}" for told in device.told) + f"{'code':>9}")
    rows = []
    for case, exports in zip(cases, built, strict=True):
        seconds, ratios = measure(case, [call for call, _ in exports], device, arguments.turns)
        rows.append(ratios)
        figures = "".join(f"{ratio:>12.2f}" for ratio in ratios)
        print(
            f"{case.name:<22}{case.nbytes / seconds / 1e9:>9.1f} GB/s{figures}{exports[0][1] / 1e3:>6.0f} kB",
            flush=True,
        )
    for heading, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        print(f"{heading:<36}" + "".join(f"{summary(column):>12.2f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
