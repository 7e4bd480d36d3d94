"""Random layouts, bit orders, scales and zero points against the oracle."""

import pytest

from tests.support.cases import random_quantised_case, schedules
from tests.support.internals import across_a_bus, older_x86, small_chunks
from tests.support.seeds import for_seeds

KINDS = ["default", "small tiles", "gather"]
each_way = pytest.mark.parametrize("uploads", [True, False], ids=["upload", "download"])


def check_seeds(count, kind, source, target):
    def check(seed):
        with schedules(kind, seed):
            random_quantised_case(seed).check(source, target)

    for_seeds(count, f"quantised, {kind} from {source.name} to {target.name}", check)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow("opencl")
def test_on_one_device(backend, kind):
    check_seeds(1 if backend.compiles_slowly else 25, kind, backend, backend)


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_as_built_for_an_older_x86(cpu, level):
    def check(seed):
        with schedules(KINDS[seed % 3], seed):
            random_quantised_case(seed).check(cpu, cpu)

    with older_x86(level):
        for_seeds(8, f"quantised, {level}", check)


@each_way
def test_between_host_and_device(cpu, gpu, uploads):
    count, kind = (4, "gather") if gpu.compiles_slowly else (15, "default")
    check_seeds(count, kind, *((cpu, gpu) if uploads else (gpu, cpu)))


@each_way
def test_staged_in_many_chunks(cpu, gpu, uploads):
    count, kind = (3, "gather") if gpu.compiles_slowly else (20, "small tiles")
    with across_a_bus(gpu) as device, small_chunks(256):
        check_seeds(count, kind, *((cpu, device) if uploads else (device, cpu)))
