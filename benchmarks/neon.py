"""Instructions and modelled Cortex-A55 cycles of restride's NEON kernels, beside libyuv's and XNNPACK's.

    .ci/platforms/aarch64 FOLDER && python -m benchmarks.neon FOLDER/python

With `--export COMPILER` it also models exported C, which is told only the number of channels.

Emulated time says nothing. So qemu lists each block of instructions that it runs, and llvm-mca (Debian's llvm-19)
gives a block's cycles as if it ran in a loop, with all data in the cache.
"""

import argparse
import ctypes
import mmap
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache

import numpy as np

import restride as rs

HEIGHT, WIDTH = 256, 512
_TRACED = range(0x60_0000_0000, 0x70_0000_0000)
_TOOLS = ("llvm-mc-19", "llvm-mca-19")
_ITERATIONS = 50


def _libyuv(name, *arrays):
    """Each array is a plane, with its rows on the first axis."""
    planes = [each for array in arrays for each in (ctypes.c_void_p(array.ctypes.data), array.strides[0])]
    return lambda: getattr(ctypes.CDLL("libyuv.so.0"), name)(*planes, WIDTH, HEIGHT)


def _xnnpack(name, x, out, *quantisation):
    library, operator, count = ctypes.CDLL("libXNNPACK.so.0"), ctypes.c_void_p(), ctypes.c_size_t(WIDTH)
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (x, out))
    statuses = (
        library.xnn_initialize(None),
        library[f"xnn_create_convert_nc_{name}"](
            count, count, count, *quantisation, 0, ctypes.byref(operator)
        ),
        library[f"xnn_setup_convert_nc_{name}"](operator, ctypes.c_size_t(HEIGHT), *pointers, None),
    )
    assert not any(statuses), statuses
    return lambda: library.xnn_run_operator(operator, None)


def _rows():
    """Each with its source, its two layouts, its result, and a function from those arrays to the peer's call."""
    rng = np.random.default_rng(0)
    planes = rng.integers(256, size=(4, HEIGHT, WIDTH), dtype=np.uint8)
    rgb, floats = planes[:3].transpose(1, 2, 0).copy(), np.float32(rng.normal(0, 60, (HEIGHT, WIDTH)))
    codes = np.rint(floats).clip(-128, 127).astype(np.int8)
    return {
        "uint8 transpose": (planes[0], "HW", "WH", planes[0].T, lambda x, out: _libyuv("TransposePlane", x, out)),
        "RGB to planes": (rgb, "HWC", "CHW", planes[:3], lambda x, out: _libyuv("SplitRGBPlane", x, *out)),
        "planes to RGBA": (
            planes, "CHW", "HWC", planes.transpose(1, 2, 0),
            lambda x, out: _libyuv("MergeARGBPlane", x[2], x[1], x[0], x[3], out),
        ),
        "float32 to float16": (floats, "HW", "HW", np.float16(floats), lambda *both: _xnnpack("f32_f16", *both)),
        "float32 to int8": (
            floats, "HW", "HW", codes, lambda *both: _xnnpack("f32_qs8", *both, ctypes.c_float(1), 0, -128, 127)
        ),
    }  # fmt: skip


def build_exports(compiler, folder):
    for index, (x, src, dst, expected, _) in enumerate(_rows().values()):
        sizes = {"C": x.shape[src.index("C")]} if "C" in src else {}
        _, source = rs.export(
            folder, rs.Format(src, x.dtype), dst, name="f", dtype=expected.dtype, sizes=sizes
        )
        subprocess.run(
            [*shlex.split(compiler), "-shared", "-fPIC", source, "-o", f"{folder}/{index}.so"], check=True
        )


def _exported(library, x, out):
    function, addresses = ctypes.CDLL(library).f, [ctypes.c_void_p(each.ctypes.data) for each in (x, out)]
    return lambda: function(*addresses, ctypes.c_int64(HEIGHT), ctypes.c_int64(WIDTH))


def run_emulated(exports):
    """qemu maps upwards, so after one huge mapping only the kernels and the peers lie in the range that it logs."""
    rows = _rows()
    rs.convert(np.ones(2), "C", "C")
    probe = mmap.mmap(-1, 1 << 24)
    filler = mmap.mmap(-1, _TRACED.start - np.frombuffer(probe).ctypes.data, mmap.MAP_PRIVATE, prot=0)
    for index, (name, (x, src, dst, expected, peer)) in enumerate(rows.items()):
        out = np.empty(expected.shape, expected.dtype)
        plan = rs.plan(x, src, dst, out=out)
        for who, call in {
            "restride": lambda p=plan, x=x, out=out: p(x, out=out),
            **({"exported": _exported(f"{exports}/{index}.so", x, out)} if exports else {}),
            "peer": peer(x, out),
        }.items():
            call()
            out[...] = 0
            os.write(2, f"start {name}|{who}|{out.nbytes}\n".encode())
            call()
            os.write(2, b"stop\n")
            assert np.array_equal(out, expected), f"{who} gave a wrong result for {name}"
    filler.close()


def executed_blocks(python, exports):
    """For each row, runner and size of result, how often each block of machine code ran."""
    settings = {
        "QEMU_LOG": "in_asm,exec,nochain",
        "QEMU_DFILTER": f"{_TRACED.start:#x}..{_TRACED.stop:#x}",
        "RESTRIDE_NUM_THREADS": "1",
    }
    command = [python, "-c", f"from benchmarks.neon import run_emulated; run_emulated({exports!r})"]
    done = subprocess.run(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    blocks, runs, counts, block = {}, {}, Counter(), None
    for line in done.stderr.splitlines():
        if line.startswith("IN:"):
            block = None
        elif found := re.match(r"0x(\w+): +(\w{8}) ", line):
            if block is None:
                block = blocks[int(found[1], 16)] = []
            block.append(found[2])
        elif found := re.match(r"Trace .*\[\w+/(\w+)/", line):
            counts[tuple(blocks[int(found[1], 16)])] += 1
        elif line.startswith(("start ", "stop")):
            counts = runs.setdefault(tuple(line[6:].split("|")), Counter()) if line != "stop" else Counter()
    return runs


def _output(tool, text, *options):
    command = [tool, "--mcpu=cortex-a55", *options]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def assembly(block):
    octets = " ".join(f"{byte:#x}" for word in block for byte in bytes.fromhex(word)[::-1])
    return _output(_TOOLS[0], octets, "--triple=aarch64", "--disassemble")


@cache
def cycles(block):
    # llvm-mca charges a hundred cycles for a call, whose callee is counted here anyway.
    text = re.sub(r"\t(bl|blr|ret)\b.*", "\tnop", assembly(block))
    report = _output(_TOOLS[1], text, "--mtriple=aarch64", f"--iterations={_ITERATIONS}")
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / _ITERATIONS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="the script that runs Python under qemu")
    parser.add_argument("--show", action="store_true", help="print the hottest block of each run")
    parser.add_argument("--export", metavar="COMPILER", help='such as "aarch64-linux-gnu-gcc -O2"')
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.export:
            build_exports(arguments.export, folder)
        runs = executed_blocks(arguments.python, arguments.export and folder)
    print(f"{'for 16 bytes out':<32}instructions  cycles")
    for (name, who, nbytes), counts in runs.items():
        per_16_bytes = [
            sum(cost(block) * count for block, count in counts.items()) * 16 / int(nbytes)
            for cost in (len, cycles)
        ]
        print("{:<20}{:<12}{:>12.1f}{:>8.1f}".format(name, who, *per_16_bytes), flush=True)
        if arguments.show:
            print(assembly(max(counts, key=lambda block: len(block) * counts[block])))


if __name__ == "__main__":
    main()
