"""Exports for CUDA and OpenCL. Their self-tests compare them with the library on the CPU."""

import re

import numpy as np
import pytest

import restride as rs
from tests.export.samples import FrameSample, Sample, random_sample
from tests.export.toolchains import NVCC, OPENCL, run
from tests.support.backends import need, unavailable

slow = pytest.mark.slow
_SCALES = rs.Quant(np.ones((1, 1), "float16"), np.ones((1, 1), "uint8"), {"O": 1, "I": 32})
_NCNN = rs.Quant(np.ones(1, "float32"), block={"C": 1}, rounding="half_away", limits=(-127, 127))
_TENSORS = {
    "ncnn's codes": (rs.Format("CW", "float8_e4m3fnuz"), rs.Format("WC", "int8", quant=_NCNN), {}),
    "to an image": (
        rs.Format("HWC", "uint8"),
        "H|CW4c",
        {"dtype": "float16", "sizes": {"C": 3}, "std": [2, 3, 4]},
    ),
    "from an image": (rs.Format("H|W4w", "int8"), "WH", {"dtype": "bfloat16", "mean": 0.5}),
    "tiles that hang over": (rs.Format("NCW", "float16"), "NWC", {"dtype": "float32", "std": 3}),
    "4 bits": (rs.Format("OI", "float32"), rs.Format("OI", "uint4", quant=_SCALES), {}),
    "many means": (rs.Format("CW", "float64"), "WC", {"dtype": "float32", "mean": list(range(40))}),
}
_BT601 = {"matrix": "bt601", "range": "full"}
_FRAMES = {
    "a letterbox": ("nv12", "NCHW", {"size": (64, 48), "fit": "letterbox", "std": 255, **_BT601}),
    "a turned frame": ("bgra", "H|WC4c", {"rotate": 90, "dtype": "float16", "mean": [3, 4, 5]}),
}
EXPORTS = {name: Sample(*each) for name, each in _TENSORS.items()}
EXPORTS |= {name: FrameSample(*each) for name, each in _FRAMES.items()}


_FINDS_A_PLATFORM = """
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
int main(void) { cl_uint count = 0; clGetPlatformIDs(0, NULL, &count); return !count; }
"""


def exported(which, folder, target):
    """The sources, with the self-test's."""
    sample = EXPORTS[which] if which in EXPORTS else random_sample(which)
    files = sample.export(folder, "f", target=target, test=True)
    return [file for file in files if file.suffix in (".c", ".cu")]


def check_passes(program):
    assert re.fullmatch(rb"f: (\d+) of \1 runs passed\n", run(*program))


@pytest.fixture
def opencl_compiler(opencl, tmp_path):
    """A C program sees only the system's drivers, and not the one that pip brings for pyopencl."""
    (probe := tmp_path / "probe.c").write_text(_FINDS_A_PLATFORM)
    try:
        run(*OPENCL.build([probe], tmp_path / "probe"))
    except AssertionError:
        unavailable(OPENCL.needs, "the system lacks CL/cl.h, libOpenCL or a driver")
    return OPENCL


@slow
@pytest.mark.parametrize("which", [*EXPORTS, 1, 2])
def test_opencl(opencl_compiler, which, tmp_path):
    check_passes(opencl_compiler.build(exported(which, tmp_path, "opencl"), tmp_path / "f"))


def test_opencl_on_a_callers_queue(opencl_compiler, tmp_path):
    sources = rs.export(tmp_path, rs.Format("HW", "uint8"), "W|H4h", name="f", target="opencl")[1:2]
    (tmp_path / "main.c").write_text(_CALLER)
    compiler = opencl_compiler._replace(line="g++ -x c++")
    lines = run(*compiler.build([*sources, tmp_path / "main.c"], tmp_path / "f")).decode().splitlines()
    assert lines == ["refused: -10004 -10004 -10001", "1 3 5 0 2 4 6 0"]


_CALLER = """
#include <stdio.h>
#include "f.h"
int main() {
  cl_platform_id platform; cl_device_id device; cl_program program; cl_event done;
  unsigned char x[6] = {1, 2, 3, 4, 5, 6}, y[8];
  const cl_image_format format = {CL_RGBA, CL_UNSIGNED_INT8};
  const size_t origin[3] = {0, 0, 0}, region[3] = {1, 2, 1};
  cl_image_desc shape = {};
  shape.image_type = CL_MEM_OBJECT_IMAGE2D, shape.image_width = 1, shape.image_height = 2;
  clGetPlatformIDs(1, &platform, NULL);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  cl_mem src = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof x, x, NULL);
  cl_mem dst = clCreateImage(context, 0, &format, &shape, NULL, NULL);
  if (f_build(context, device, &program)) return 1;
  printf("refused: %d %d %d\\n", f(src, dst, 4, 2, program, queue, NULL), f(src, dst, 2, 3, program, queue, NULL),
         f(src, dst, -1, 2, program, queue, NULL));
  if (f(src, dst, 3, 2, program, queue, &done)) return 2;
  clEnqueueReadImage(queue, dst, CL_TRUE, origin, region, 0, 0, y, 1, &done, NULL);
  for (int i = 0; i < 8; ++i) printf(i < 7 ? "%d " : "%d\\n", y[i]);
}
"""


@pytest.mark.parametrize(
    "which", [pytest.param(each, marks=[slow] * (each != "to an image")) for each in EXPORTS]
)
def test_cuda_kernels_keep_their_bits_under_fast_math(which, tmp_path):
    """Compiled by NVRTC for a GPU that lacks the newer instructions, and for one that has them."""
    nvrtc = need("cuda.bindings.nvrtc", "nvrtc")
    text = EXPORTS[which].export(tmp_path, "f", target="cuda")[1].read_text()
    kernels = text[text.index("#pragma nv_diag") : text.index("} // namespace")].replace("namespace {", "")
    for architecture in (b"compute_75", b"compute_90"):
        _, program = nvrtc.nvrtcCreateProgram(kernels.replace("static __", "__").encode(), b"f.cu", 0, [], [])
        assert not nvrtc.nvrtcCompileProgram(program, 2, [b"--use_fast_math", b"-arch=" + architecture])[0]
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        nvrtc.nvrtcDestroyProgram(program)
        assert b".rn.f" in ptx
        # A subnormal gives the integer 0 whether or not it is flushed.
        assert not re.findall(rb"\S*\.(?:approx|ftz(?!\.[su]\d+\.f32))\S*", ptx)


@slow
def test_two_cuda_exports_link_into_one_program(tmp_path):
    sources = exported("to an image", tmp_path, "cuda")
    sources.append(rs.export(tmp_path, rs.Format("W", "uint8"), "W", name="g", target="cuda", std=2)[1])
    NVCC._replace(line="nvcc -arch=sm_75 -rdc=true").build(sources, tmp_path / "f")
    assert {b"f", b"g"} <= {*run("nm", tmp_path / "f").split()}


@pytest.mark.parametrize("which", [*EXPORTS, 1, 2, 3, 4])
def test_cuda(cuda, which, tmp_path):
    check_passes(NVCC.build(exported(which, tmp_path, "cuda"), tmp_path / "f"))
