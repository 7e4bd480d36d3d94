"""Every kind of GPU schedule, with no race and no stray access.

On CUDA: compute-sanitizer --error-exitcode 1 python -m pytest -m sanitizer
"""

from unittest import mock

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import OpenCl, Placed
from tests.support.cases import random_case, random_quantised_case, schedules
from tests.support.gpu_schedules import SAMPLES, check_images, check_regrouped, check_sample
from tests.support.tensors import counting, poisoned

KINDS = ["default", "small tiles", "gather"]

FAULTY_KERNEL = """
__kernel void faulty(__global int *out) {
    __local int tile[8];
    tile[get_local_id(0)] = get_local_id(0);
    out[get_local_id(0) + 1] = tile[7 - get_local_id(0)];
}
"""


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SAMPLES)
def test_on_cuda(cuda, name, kind):
    check_sample(cuda, SAMPLES[name], kind)


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_random_cases_on_cuda(cuda, seed, kind):
    with schedules(kind, seed):
        random_case(seed).check(cuda, cuda)


@pytest.mark.sanitizer
def test_regrouped_tiles(gpu):
    seeds = range(4 if gpu.compiles_slowly else 40)
    assert sum(check_regrouped(gpu, seed) for seed in seeds) >= len(seeds) // 4


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dtype", "width", "lead"), [("uint8", 38, 1), ("float32", 12, 0), ("float16", 33, 2)]
)
def test_sectors_that_gaps_cut_are_prefetched(cuda, dtype, width, lead):
    x = counting(width, 300, dtype=dtype)
    source, out = cuda.put(x), Placed(cuda, poisoned(300, width + 8, dtype=dtype)[:, :width], lead=lead)
    with mock.patch("restride._codegen.lower.gpu.schedule._LARGE_BYTES", 0):
        plan, dense = (rs.plan(source, "WH", "HW", out=each) for each in (out.array, None))
    plan(source, out=out.array)
    oracle.assert_same(out.read(), x.T)
    assert "prefetch" in plan.source
    assert "prefetch" not in dense.source


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["odd transpose", "backwards", "small odd planes"])
def test_tiles_that_keep_their_source_in_the_cache(cuda, name):
    always = {"_LARGE_BYTES": 0, "_UNCACHED_BYTES": 0, "_IDLE_CORES": float("inf")}
    with mock.patch.multiple("restride._codegen.lower.gpu.schedule", **always):
        check_sample(cuda, sample := SAMPLES[name], "default")
        source = rs.plan(cuda.put(sample.x), sample.src, sample.dst).source
    assert "evict_last" in source
    assert "evict_normal" in source


def simulator():
    backend = OpenCl("opencl")
    assert "Oclgrind" in backend.queue.device.name
    return backend


def run_every_schedule(kind):
    backend = simulator()
    for sample in SAMPLES.values():
        check_sample(backend, sample, kind)
    for dtype in ("float32", "float16", "uint8"):
        check_images(backend, dtype, kind)
    for seed in range(5):
        with schedules(kind, seed):
            random_case(seed + 100 * KINDS.index(kind), most_elements=3000).check(backend, backend)


def run_regrouped_tiles():
    assert sum(check_regrouped(simulator(), seed) for seed in range(24)) >= 8


def run_faulty_kernel():
    import pyopencl as cl

    queue = simulator().queue
    out = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, np.zeros(8, "int32").nbytes)
    cl.Program(queue.context, FAULTY_KERNEL).build().faulty(queue, (8,), (8,), out).wait()


@pytest.mark.parametrize("kind", KINDS)
def test_oclgrind_finds_nothing(oclgrind_log, kind):
    assert oclgrind_log(run_every_schedule, kind) == ""


def test_oclgrind_finds_nothing_in_regrouped_tiles(oclgrind_log):
    assert oclgrind_log(run_regrouped_tiles) == ""


def test_oclgrind_finds_a_planted_race_and_overrun(oclgrind_log):
    log = oclgrind_log(run_faulty_kernel)
    assert "data race" in log
    assert "Invalid write" in log


def test_rows_that_are_read_together_are_not_stored_past_the_end_of_an_axis(gpu):
    case = random_quantised_case(982697935, variant=1)
    assert (case.src.layout, case.options["sizes"]["B"]) == ("BNC 8b@1 2b@8", 40)
    case.check(gpu, gpu)


def test_a_nan_that_saturates_leaves_its_neighbours_alone(gpu):
    x = np.float32([[48] * 129, [1] * 129, [2] * 129, [-np.nan] * 129] * 4).astype(
        oracle.numpy_dtype("bfloat16")
    )
    rules = {"dtype": "float8_e4m3fn", "saturate": True}
    oracle.assert_same(gpu.convert(x, "CW", "WC", **rules), x.T.astype(oracle.numpy_dtype(rules["dtype"])))
