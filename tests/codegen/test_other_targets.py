"""Kernels for processors that need not be here: they compile, and call nothing."""

import ctypes
import functools
import mmap
import struct
import sys

import numpy as np
import pytest

import restride as rs
from restride._base.dtypes import UINT8
from restride._base.symbols import Trace
from restride._codegen.lower.cpu import array_calls, pool
from restride._describe.placement import ArraySpec
from restride._plan import Options, describe_on_host
from restride._runtime.cpu import jit
from tests.support import oracle
from tests.support.backends import need, unavailable
from tests.support.cases import random_case, schedules
from tests.support.internals import PLATFORMS, arm_assembly, cubin, object_for, objects_of, work_of
from tests.support.processes import in_new_process
from tests.support.seeds import for_seeds

each_kind = pytest.mark.parametrize("kind", ["default", "small tiles", "gather"])
ELF_X86_64, ELF_AARCH64, ELF_CUDA = 62, 183, 190
MACH_O = b"\xcf\xfa\xed\xfe"


def machine(elf):
    assert elf[:4] == b"\x7fELF"
    return struct.unpack_from("<H", elf, 18)[0]


def undefined_symbols(image):
    if image[:4] == MACH_O:
        at = 32
        while struct.unpack_from("<I", image, at)[0] != 2:
            at += struct.unpack_from("<I", image, at + 4)[0]
        start, count, names = struct.unpack_from("<III", image, at + 8)
        symbols = struct.iter_unpack("<IxB10x", image[start : start + 16 * count])
    else:
        (table,), (count,) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<H", image, 60)
        sections = [struct.unpack_from("<4xI16xQQI", image, table + 64 * index) for index in range(count)]
        _, start, size, link = next(section for section in sections if section[0] == 2)
        names, symbols = sections[link][1], struct.iter_unpack("<I2xH16x", image[start : start + size])
    return [
        image[names + name :].partition(b"\0")[0].decode()
        for name, section in symbols
        if name and not section
    ]


def random_work(seed):
    case = random_case(seed)
    return work_of(lambda: rs.plan(case.x, case.src, case.dst, out=case.out.copy(), **case.options))


def cast_work(given, wanted, **rules):
    return work_of(lambda: rs.plan(np.zeros(999, oracle.numpy_dtype(given)), "C", "C", dtype=wanted, **rules))


def check_other_platforms(work):
    for platform, image in objects_of(work).items():
        assert (
            image[:4] == MACH_O
            if platform == "Apple silicon"
            else machine(image) in (ELF_AARCH64, ELF_X86_64)
        )
        assert set(undefined_symbols(image)) <= ({"__chkstk"} if platform == "Windows" else set()), platform


@pytest.mark.parametrize("platform", PLATFORMS)
def test_an_unresolved_call_would_be_seen(platform):
    source = "define float @f(float %a, float %b) {\n%c = frem float %a, %b\nret float %c\n}"
    assert any("fmod" in name for name in undefined_symbols(jit.to_object(source, PLATFORMS[platform])))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_pool_compiles(platform):
    kernels = pool.build_run(), array_calls.build_run_on_arrays(16), pool.build_work()
    assert undefined_symbols(object_for(PLATFORMS[platform], *kernels)) == []


def test_a_function_with_a_large_stack_loads_and_runs():
    source = """define i8 @f() nounwind {
      %memory = alloca i8, i32 65536
      store volatile i8 7, i8* %memory
      %value = load volatile i8, i8* %memory
      ret i8 %value
    }"""
    code = jit.load(jit.to_object(source, jit.host_processor()), ["f"])
    assert ctypes.CFUNCTYPE(ctypes.c_int8)(code.addresses["f"])() == 7


@pytest.mark.parametrize("pixel_format", ["nv12", "yuv420p", "p010", "rgb24", "yuyv422"])
def test_frames_compile_for_other_platforms(pixel_format):
    nbytes = {"nv12": 3, "yuv420p": 3, "p010": 6, "rgb24": 6, "yuyv422": 4}[pixel_format] * 64 * 16
    frame = rs.Frame(np.zeros(nbytes, np.uint8), pixel_format, 64, 32, matrix="bt709", range="full")
    for size in (None, (40, 20)):
        check_other_platforms(work_of(lambda size=size: rs.from_frame(frame, "CHW", size=size)))
    check_other_platforms(work_of(lambda: rs.to_frame(np.zeros((3, 32, 64), "float16"), "CHW", frame)))


BATCHES = {
    "antialiased": {"interpolation": "bicubic", "antialias": True},
    "in floats": {"interpolation": "lanczos"},
    "boxes": {"crop": [(0.5, 1, 9, 9), (-3, 2, 30, 20)], "border": 0},
    "warps": {"transform": [[1, 0.1, 0], [0, 1, 0], [0.01, 0, 1]], "interpolation": "bicubic"},
}


def batch_work(pixels, name):
    return work_of(lambda: rs.from_frame(pixels, "NCHW", size=(40, 20), dtype="float16", **BATCHES[name]))


@pytest.mark.parametrize("name", BATCHES)
def test_batches_compile_for_other_platforms(name):
    check_other_platforms(batch_work(np.zeros((32, 64, 3), np.uint8), name))


@pytest.mark.parametrize("dst", ["CHW", "WHC", "CHW4c"])
def test_open_extents_compile_for_other_platforms(dst):
    trace = Trace()
    x = ArraySpec.dense((trace.variable("h", 480), trace.variable("w", 640), 3), UINT8)
    check_other_platforms(describe_on_host(x, "HWC", dst, Options("float16", std=255)).work)


@pytest.mark.parametrize(("src", "dst", "instruction"), [("WC", "CW", "ld"), ("CW", "WC", "st")])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_arm_parts_and_joins_channels_with_one_instruction(src, dst, instruction, channels):
    x = np.zeros([{"C": channels, "W": 999}[axis] for axis in src], np.uint8)
    assert f"{instruction}{channels}\t" in arm_assembly(work_of(lambda: rs.plan(x, src, dst)))


def test_arm_rounds_and_narrows_with_its_own_instructions():
    assembly = arm_assembly(cast_work("float32", "int8"))
    assert "fcvtns" in assembly
    assert "sqxtn" in assembly


@each_kind
def test_schedules_compile_for_other_platforms(kind):
    def check(seed):
        with schedules(kind, seed):
            check_other_platforms(random_work(seed))

    for_seeds(10, f"aarch64 {kind}", check)


@pytest.mark.parametrize("name", oracle.NUMBERS)
def test_casts_compile_for_other_platforms(name):
    check_other_platforms(cast_work("float64", name))
    check_other_platforms(cast_work(name, "bfloat16", rounding="toward_zero"))
    check_other_platforms(cast_work(name, "float16"))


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
@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize("gap", [0, 3])
def test_nvrtc_compiles_the_hints_that_large_work_gives_the_cache(capability, gap):
    x, out = np.empty((32, 1 << 20), np.float32), np.empty((1 << 20, 32 + gap), np.float32)[:, :32]
    assert machine(cubin(work_of(lambda: rs.plan(x, "WH", "HW", out=out)), capability)) == ELF_CUDA


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("capability", [75, 90])
def test_nvrtc_compiles_the_casts_that_have_instructions(capability):
    for given, wanted in [("float16", "bfloat16"), ("float64", "float16")]:
        assert machine(cubin(cast_work(given, wanted), capability)) == ELF_CUDA


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize(
    ("pixel_format", "shape", "dtype"), [("rgbf32le", (4, 16, 3), "f4"), ("yuva444p10le", (4, 4, 16), "u2")]
)
def test_nvrtc_compiles_deep_frames(opencl, pixel_format, shape, dtype):
    """Frames on OpenCL get the same work as on CUDA."""
    frame = rs.Frame(opencl.put(np.zeros(shape, dtype)), pixel_format, matrix="bt709", range="full")
    x = opencl.put(np.zeros((4, 4, 16), np.float32))
    for call in (
        lambda: rs.from_frame(frame, "CHW", channels="rgba"),
        lambda: rs.to_frame(x, "CHW", frame, channels="rgba"),
    ):
        assert machine(cubin(work_of(call), 90)) == ELF_CUDA


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("name", BATCHES)
def test_nvrtc_compiles_batches(opencl, name):
    assert machine(cubin(batch_work(opencl.put(np.zeros((32, 64, 3), np.uint8)), name), 90)) == ELF_CUDA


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
