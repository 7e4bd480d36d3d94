"""Very large tensors, very many sizes, and the memory that a conversion takes."""

import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import open_backend
from tests.support.cases import schedules
from tests.support.internals import across_a_bus
from tests.support.processes import in_new_process
from tests.support.tensors import counting

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads memory figures from /proc")


def proc_bytes(file, field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc", file).read_text())[1]) << 10


def need_memory(backend, nbytes):
    if proc_bytes("meminfo", "MemAvailable") < 2 * nbytes:
        pytest.skip(f"needs {2 * nbytes >> 30} GiB of free memory")
    if backend.name == "opencl" and backend.queue.device.max_mem_alloc_size < nbytes:
        pytest.skip(f"this OpenCL device allocates no {nbytes >> 30} GiB at once")


def marked(*shape):
    """Zeros, which take no memory, but for each 8 bytes at the start, after 2**31, after 2**32 and at the end."""
    x = np.zeros(shape, "uint8")
    flat = x.reshape(-1)
    places = np.unique(
        np.r_[:8, 2**31 : 2**31 + 8, 2**32 : 2**32 + 8, x.size - 8 : x.size].clip(0, x.size - 1)
    )
    flat[places] = np.arange(1, len(places) + 1)
    return x, places


def on_device_and_back(backend, x, src, dst, **options):
    if backend.compiles_slowly:
        pytest.skip("PoCL would take minutes over so many elements")
    if backend.name == "cpu":
        return rs.convert(x, src, dst, **options)
    result = rs.convert(rs.convert(x, src, src, device=backend.device), src, dst, **options)
    return rs.convert(result, dst, dst, device="cpu")


@on_linux
@pytest.mark.parametrize("power", [31, 32])
def test_transposing_more_elements_than_32_bits_count(backend, power):
    need_memory(backend, 2**power + 8)
    x, places = marked(2 ** (power - 3) + 1, 8)
    result = on_device_and_back(backend, x, "RC", "CR")
    assert result[places % 8, places // 8].tolist() == x.reshape(-1)[places].tolist()
    assert np.count_nonzero(result) == len(places)


@on_linux
def test_casting_more_elements_than_31_bits_count(backend):
    need_memory(backend, 2**31 + 8)
    x, places = marked(2**31 + 8)
    x[-1] = 200
    result = on_device_and_back(backend, x, "C", "C", dtype="int8")
    assert result[places].tolist() == [*x[places[:-1]], 127]


@on_linux
@pytest.mark.parametrize("kind", ["default", "gather"])
def test_offsets_beyond_32_bits(backend, kind):
    """Rows 1 GiB apart, with nothing between them ever touched."""
    x, fmt = counting(6, 40), rs.Format("HW", "float32", strides={"H": 1 << 30})
    nbytes, placed = fmt.nbytes({"H": 6, "W": 40}), backend.put(x)
    need_memory(backend, nbytes)
    memory = backend.untouched(nbytes)
    with schedules(kind):
        rs.plan(placed, "HW", fmt, out=memory)(placed, out=memory)
        result = rs.plan(memory, fmt, "WH", sizes={"H": 6, "W": 40})(memory)
    oracle.assert_same(backend.get(result), x.T)
    last_row = rs.convert(
        memory, rs.Format(fmt, pad={"H": (5, 0)}), "HW", sizes={"H": 1, "W": 40}, device="cpu"
    )
    oracle.assert_same(last_row, x[5:])


def test_more_rows_than_a_grid_has(backend):
    x = counting(2_097_121, 3, dtype="float16")
    oracle.assert_same(backend.convert(x, "RC", "CR"), x.T)


@pytest.mark.parametrize(
    ("src", "dst", "channels", "dtype"), [("NHWC", "NCHW", 3, "uint8"), ("NCHW", "NCHW4c", 6, "float32")]
)
def test_a_hundred_sizes_need_at_most_eight_kernels(backend, src, dst, channels, dtype):
    draw, kernels = random.Random(0), set()
    memory = backend.allocate(np.zeros(8 * 6 * 300 * 300 * 4, "uint8"), False)
    for _ in range(100):
        sizes = {
            "N": draw.randint(1, 8),
            "C": channels,
            "H": draw.randint(16, 300),
            "W": draw.randint(16, 300),
        }
        x = backend.view(memory, 0, np.empty([sizes[axis] for axis in src], dtype))
        kernels.add(rs.plan(x, src, dst, dtype="float16").source)
    assert len(kernels) <= 8


@pytest.mark.parametrize("channels", [3, 9])
def test_new_means_and_stds_need_no_new_kernel(backend, channels):
    x, rng = backend.put(counting(5, channels)), np.random.default_rng(0)
    operands = [np.ones(channels), *rng.uniform(1, 9, (3, channels))]
    assert len({rs.plan(x, "WC", "CW", mean=values, std=values).source for values in operands}) == 1


def print_growth(call):
    """By how much the process's memory peaks above its level before a call."""
    before = proc_bytes("self/status", "VmRSS")
    call()
    print(proc_bytes("self/status", "VmHWM") - before)


def convert_a_large_strided_tensor():
    x = np.ones((16, 61, 224, 224), "float32")[:, ::-1, :, :-1]
    plan = rs.plan(x, "NCHW", "NCHW8c", dtype="float16", mean=np.arange(61))
    print_growth(lambda: plan(x))


@on_linux
def test_a_conversion_takes_only_its_result_and_a_few_mib():
    growth = int(in_new_process(convert_a_large_strided_tensor, env={"RESTRIDE_NUM_THREADS": "2"}))
    assert -8 * MIB < growth - 16 * 64 * 224 * 223 * 2 < 8 * MIB


def cross_with_a_large_tensor(name):
    with across_a_bus(open_backend(name)) as gpu:
        x = np.ones((64, 32, 224, 224), "float32")
        there = gpu.view(
            gpu.allocate(np.ones(x.nbytes // 2, "uint8"), False), 0, np.empty((64, 224, 224, 32), "f2")
        )
        upload, download = rs.plan(x, "NCHW", "NHWC8c", out=there), rs.plan(there, "NHWC8c", "NCHW", out=x)
        ballast = np.ones(proc_bytes("self/status", "VmHWM") - proc_bytes("self/status", "VmRSS"), "uint8")
        print_growth(lambda: download(upload(x, out=there), out=x))
        assert x.min() == x.max() == 1 == ballast.max(initial=1)


@on_linux
def test_staging_takes_at_most_128_mib_of_host_memory(gpu):
    assert int(in_new_process(cross_with_a_large_tensor, gpu.name)) <= 128 * MIB
