"""Random layouts, extents, strides, dtypes and rules against the oracle."""

import numpy as np
import pytest

import restride as rs
from tests.support.cases import random_case, schedules
from tests.support.internals import across_a_bus, older_x86, small_chunks
from tests.support.seeds import for_seeds

each_kind = pytest.mark.parametrize("kind", ["default", "small tiles", "gather"])


def check_seeds(count, kind, source, target):
    def check(seed):
        with schedules(kind, seed):
            random_case(seed).check(source, target)

    for_seeds(count, f"{kind} from {source.name} to {target.name}", check)


@each_kind
@pytest.mark.slow("opencl")
def test_on_one_device(backend, kind):
    check_seeds(4 if backend.compiles_slowly else 30, kind, backend, backend)


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_as_built_for_an_older_x86(cpu, level):
    def check(seed):
        with schedules(["default", "small tiles", "gather"][seed % 3], seed):
            random_case(seed).check(cpu, cpu)

    with older_x86(level):
        for_seeds(25, level, check)


@pytest.mark.parametrize("uploads", [True, False], ids=["upload", "download"])
def test_between_host_and_device(cpu, gpu, uploads):
    check_seeds(15, "default", *((cpu, gpu) if uploads else (gpu, cpu)))


@pytest.mark.parametrize("uploads", [True, False], ids=["upload", "download"])
@pytest.mark.slow("opencl")
def test_staged_in_many_chunks(cpu, gpu, uploads):
    with across_a_bus(gpu) as device, small_chunks(256):
        count = 4 if gpu.compiles_slowly else 20
        check_seeds(count, "small tiles", *((cpu, device) if uploads else (device, cpu)))


def test_chunks_keep_the_halves_of_a_complex_fill_together(cpu, gpu):
    seed = 741442074
    assert random_case(seed).dst.dtype == "complex128"
    with across_a_bus(gpu) as device, small_chunks(256), schedules("small tiles", seed):
        random_case(seed).check(cpu, device)


def test_each_half_of_complex_padding_gets_its_own_fill_within_a_long_record():
    x = np.arange(6 * 40).astype("complex128").reshape(6, 40)
    expected = np.pad(x, ((0, 2), (0, 0)), constant_values=1 + 2j).reshape(2, 4, 40).transpose(0, 2, 1)
    np.testing.assert_array_equal(rs.convert(x, "CW", rs.Format("CW4c", fill=1 + 2j)), expected)
