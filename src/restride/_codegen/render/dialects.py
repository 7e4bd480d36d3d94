"""How CUDA and OpenCL spell what they have in common. Neither needs a header or an extension."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Dialect(NamedTuple):
    preamble: str
    head: str
    group_size: str
    parameter: str
    """How a memory is passed: {name} and {pointer}, the type of a pointer to its bytes."""
    arrival: str
    """What makes {name} point at the memory's first byte."""
    spaces: Mapping[str, str]
    images: Mapping[str, str]
    shared: str
    aligned_to_8: str
    integers: Mapping[int, str]
    make_vector: str
    views: Mapping[str, str]
    """The function that gives bits a new type, by that type's name."""
    intrinsics: Mapping[str, str]
    helpers: Mapping[str, str]
    """The definitions that some intrinsics need."""


def _cuda_cast(name: str, result: str, argument: str, instruction: str) -> str:
    registers = {"float": "f", "unsigned short": "h", "short": "h"}
    return (
        f"__device__ inline {result} {name}({argument} x) {{\n"
        f'  {result} y; asm("{instruction} %0, %1;" : "={registers[result]}"(y) : "{registers[argument]}"(x));\n'
        "  return y;\n}"
    )


CUDA = Dialect(
    preamble="",
    head='extern "C" __global__ void {group_size} {name}',
    group_size="__launch_bounds__({})",
    parameter="{pointer} __restrict__ {name}",
    arrival="",
    spaces={"input": "const ", "output": "", "shared": ""},
    images={},
    shared="__shared__ uint4 {name}_words[{words}];",
    aligned_to_8="__align__(8)",
    integers={8: "char", 16: "short", 32: "int", 64: "long long"},
    make_vector="make_{type}({items})",
    views={
        "float": "__uint_as_float({0})",
        "double": "__longlong_as_double({0})",
        "from float": "__float_as_uint({0})",
        "from double": "__double_as_longlong({0})",
    },
    intrinsics={
        "thread": "threadIdx.x",
        "threads": "blockDim.x",
        "group": "blockIdx.x",
        "barrier": "__syncthreads()",
        "multiply_high": "__umulhi({0}, {1})",
        "copy_to_shared": (
            'asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" '
            ':: "r"((unsigned)__cvta_generic_to_shared(stage) + {0}), "l"(src + {1}) : "memory")'
        ),
        "wait_for_copies": 'asm volatile("cp.async.wait_all;" ::: "memory")',
    },
    helpers={
        "half_to_float": _cuda_cast("half_to_float", "float", "unsigned short", "cvt.f32.f16"),
        "float_to_half": _cuda_cast("float_to_half", "unsigned short", "float", "cvt.rn.f16.f32"),
        "round_to_short": _cuda_cast("round_to_short", "short", "float", "cvt.rni.s16.f32"),
        "float_to_bfloat": _cuda_cast("float_to_bfloat", "unsigned short", "float", "cvt.rn.bf16.f32"),
    },
)

OPENCL = Dialect(
    preamble=(
        "#pragma OPENCL FP_CONTRACT OFF\n"
        "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif"
    ),
    head="__kernel {group_size} void {name}",
    group_size="__attribute__((reqd_work_group_size({}, 1, 1)))",
    parameter="{pointer} restrict {name}_buffer, long {name}_offset",
    arrival="{pointer} {name} = {name}_buffer + {name}_offset;",
    spaces={"input": "__global const ", "output": "__global ", "shared": "__local "},
    images={"input_image": "__read_only image2d_t", "output_image": "__write_only image2d_t"},
    shared="__local uint4 {name}_words[{words}];",
    aligned_to_8="__attribute__((aligned(8)))",
    integers={8: "char", 16: "short", 32: "int", 64: "long"},
    make_vector="({type})({items})",
    views={
        "float": "as_float({0})",
        "double": "as_double({0})",
        "from float": "as_uint({0})",
        "from double": "as_ulong({0})",
    },
    intrinsics={
        "thread": "get_local_id(0)",
        "threads": "get_local_size(0)",
        "group": "get_group_id(0)",
        "barrier": "barrier(CLK_LOCAL_MEM_FENCE)",
        "multiply_high": "mul_hi({0}, {1})",
        "src_offset": "src_offset",
        "dst_offset": "dst_offset",
        "read_float": "as_uint4(read_imagef(src, (int2)({0}, {1})))",
        "read_int": "as_uint4(read_imagei(src, (int2)({0}, {1})))",
        "read_uint": "read_imageui(src, (int2)({0}, {1}))",
        "write_float": "write_imagef(dst, (int2)({0}, {1}), as_float4({2}))",
        "write_int": "write_imagei(dst, (int2)({0}, {1}), as_int4({2}))",
        "write_uint": "write_imageui(dst, (int2)({0}, {1}), {2})",
    },
    helpers={
        "half_to_float": "float half_to_float(ushort x) { return vload_half(0, (const half*)&x); }",
        "float_to_half": "ushort float_to_half(float x) { ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }",
    },
)
