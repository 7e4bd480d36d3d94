"""Random layouts, ids and blocks against the oracle, on every back end and for machines that are not here."""

import numpy as np
import pytest

import restride as rs
from tests.codegen.test_gpu_schedules import simulator
from tests.codegen.test_other_targets import ELF_CUDA, _nvrtc, machine  # noqa: F401
from tests.serving import cases
from tests.serving.test_ids import PAGE_LAYOUTS, check_pages
from tests.support.backends import open_backend
from tests.support.internals import (
    across_a_bus,
    cubin,
    launches,
    no_programs,
    objects_of,
    older_x86,
    small_chunks,
    tiles_for_small_slices,
    work_of,
)
from tests.support.seeds import for_seeds

CHECKS = {"ids": cases.check_random_ids, "scales": cases.check_random_scales}
each_check = pytest.mark.parametrize("name", CHECKS)


@each_check
@pytest.mark.sanitizer
@pytest.mark.slow("opencl")
def test_on_one_device(backend, name):
    check = CHECKS[name]
    if backend.compiles_slowly:
        # These kernels take PoCL a second, and some others half a minute.
        for seed in (62, 64, 65):
            check(seed, backend)
    else:
        for_seeds(50, f"{name} on {backend.name}", lambda seed: check(seed, backend))


@each_check
@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_as_built_for_an_older_x86(cpu, level, name):
    with older_x86(level):
        for_seeds(10, f"{name}, {level}", lambda seed: CHECKS[name](seed, cpu))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_streams_of_new_extents(backend):
    for_seeds(3, f"streams on {backend.name}", lambda seed: cases.check_stream(seed, backend))


def check_in_tiles(backend, seeds):
    with no_programs(), tiles_for_small_slices(), launches() as launched:
        for seed in seeds:
            cases.check_random_ids(seed, backend, 4000)
    assert any("tiles" in each for each in launched)


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_ids_move_the_grids_of_tiles(backend):
    check_in_tiles(backend, range(20 if backend.name == "cpu" else 100))


def check_across_the_bus(gpu, seeds):
    with across_a_bus(gpu) as device, small_chunks(256):
        for seed in seeds:
            source, target = (device, open_backend("cpu"))[:: 1 if seed % 2 else -1]
            cases.check_random_ids(seed, source, 4000, target)


@pytest.mark.slow("opencl")
def test_ids_between_host_and_device(gpu):
    check_across_the_bus(gpu, range(2 if gpu.compiles_slowly else 40))


def run_in_the_simulator(name):
    for seed in range(14):
        CHECKS[name](seed, simulator(), 4000)
    if name == "scales":
        cases.check_stream(1, simulator(), 2)
    else:
        check_across_the_bus(simulator(), range(6))
        check_in_tiles(simulator(), range(100, 120))
        for layout in PAGE_LAYOUTS:
            check_pages(simulator(), layout)


@each_check
def test_oclgrind_finds_nothing(oclgrind_log, name):
    assert oclgrind_log(run_in_the_simulator, name) == ""


def typical_works():
    tokens, ids = np.zeros((32, 8, 128), np.float16), np.arange(32)
    cache, scales = np.zeros((4, 8, 16, 128), np.int8), np.zeros((64, 8), np.float32)
    pages, block = tokens.reshape(2, 16, 8, 128), {"T": 1, "H": 1}
    calls = [
        lambda: rs.convert(pages, "BTHD", "BHTD", index={"B": ids[:2]}),
        lambda: rs.convert(pages, "BTHD", "BHDT", index={"B": ids[:2]}),
        lambda: rs.quantize(tokens, "THD", "THD", dtype="float8_e4m3fn", block=block),
        lambda: rs.quantize(
            tokens, "THD", "TH16tD", block=block, out=cache, scales=scales, out_index={"T": ids}
        ),
    ]
    return map(work_of, calls)


@pytest.mark.usefixtures("_nvrtc")
def test_nvrtc_compiles_them():
    assert all(machine(cubin(work, 90)) == ELF_CUDA for work in typical_works())


@pytest.mark.slow
def test_they_compile_for_other_platforms():
    assert all(all(objects_of(work).values()) for work in typical_works())
