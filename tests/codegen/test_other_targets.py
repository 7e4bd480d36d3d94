"""Kernels for processors that need not be here: they compile, and call nothing."""

import ctypes
import functools
import mmap
import struct
import sys

import numpy as np
import pytest

import restride as rs
from tests.support import oracle
from tests.support.backends import need, unavailable
from tests.support.cases import random_case, schedules
from tests.support.internals import aarch64_object, aarch64_object_of_text, cubin, work_of
from tests.support.processes import in_new_process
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


def load_with_only_scattered_pages_free():
    """As after a GPU driver has reserved its address ranges: the next few pages to be mapped lie gigabytes apart."""
    rs.permute(np.zeros((2, 2), "u1"), (1, 0))
    libc, page, gap, holes = ctypes.CDLL(None), mmap.PAGESIZE, 4 << 30, 64
    libc.mmap.restype = ctypes.c_size_t

    def reserve(size):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))

    start = reserve(gap * holes)
    while reserve(page) > start:
        pass
    for hole in range(1, holes):
        libc.munmap(ctypes.c_size_t(start + hole * gap), ctypes.c_size_t(page))
    x = np.linspace(-3, 300, 64, dtype="float32")
    np.testing.assert_array_equal(rs.convert(x, "C", "C", dtype="uint8"), np.rint(x.clip(0, 255)))


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_code_finds_its_constants_however_the_address_space_is_cut_up():
    in_new_process(load_with_only_scattered_pages_free)
