"""Kernels for processors that need not be here: they compile, and call nothing."""

import functools
import struct

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need, unavailable
from tests.support.cases import random_case, schedules
from tests.support.internals import aarch64_object, aarch64_object_of_text, cubin, work_of
from tests.support.seeds import for_seeds

each_kind = pytest.mark.parametrize("kind", ["default", "small tiles", "gather"])
ELF_AARCH64, ELF_CUDA = 183, 190


def machine(elf):
    assert elf[:4] == b"\x7fELF"
    return struct.unpack_from("<H", elf, 18)[0]


def undefined_symbols(elf):
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + 64 * index) for index in range(count)]
    _, start, size, names = next(section for section in sections if section[0] == 2)
    text = elf[sections[names][1] :]
    symbols = struct.iter_unpack("<I2xH16x", elf[start : start + size])
    return [text[name:].partition(b"\0")[0].decode() for name, section in symbols if name and not section]


def random_work(seed):
    case = random_case(seed)
    return work_of(lambda: rs.plan(case.x, case.src, case.dst, out=case.out.copy(), **case.options))


def cast_work(given, wanted, **rules):
    return work_of(lambda: rs.plan(np.zeros(999, oracle.numpy_dtype(given)), "C", "C", dtype=wanted, **rules))


def check_aarch64(work):
    elf = aarch64_object(work)
    assert (machine(elf), undefined_symbols(elf)) == (ELF_AARCH64, [])


def test_an_unresolved_call_would_be_seen():
    source = "define float @f(float %a, float %b) {\n%c = frem float %a, %b\nret float %c\n}"
    assert undefined_symbols(aarch64_object_of_text(source)) == ["fmodf"]


@each_kind
def test_schedules_compile_for_aarch64(kind):
    def check(seed):
        with schedules(kind, seed):
            check_aarch64(random_work(seed))

    for_seeds(10, f"aarch64 {kind}", check)


@pytest.mark.parametrize("name", oracle.NUMBERS)
def test_casts_compile_for_aarch64(name):
    check_aarch64(cast_work("float64", name))
    check_aarch64(cast_work(name, "bfloat16", rounding="toward_zero"))
    check_aarch64(cast_work(name, "float16"))


@functools.cache
def nvrtc_problem():
    try:
        need("cuda.bindings.nvrtc", "nvrtc").nvrtcVersion()
    except (RuntimeError, OSError) as error:
        return str(error)
    return None


@pytest.fixture
def _nvrtc():
    if problem := nvrtc_problem():
        unavailable("nvrtc", problem)


@pytest.mark.usefixtures("_nvrtc")
@each_kind
def test_nvrtc_compiles_schedules(kind):
    def check(seed):
        with schedules(kind, seed):
            assert machine(cubin(random_work(seed), 90)) == ELF_CUDA

    for_seeds(4, f"nvrtc {kind}", check)


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("capability", [75, 90])
def test_nvrtc_compiles_the_casts_that_have_instructions(capability):
    for given, wanted in [("float16", "bfloat16"), ("float64", "float16")]:
        assert machine(cubin(cast_work(given, wanted), capability)) == ELF_CUDA
