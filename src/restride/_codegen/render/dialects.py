"""How CUDA and OpenCL spell what they have in common. Neither needs a header or an extension."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from restride._codegen.ir import Op, Type


class Dialect(NamedTuple):
    preamble: str
    head: str
    group_size: str
    parameter: str
    """How a memory is passed: {name} and {pointer}, the type of a pointer to its bytes."""
    restrict: str
    has_addresses: bool
    """Pointers are plain data, so a list of memories is one parameter. If not, each is one."""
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
    intrinsics: Mapping[Op, str]
    helpers: Mapping[Op, str]
    """The definitions that some intrinsics need."""
    constant: str
    """Defines the bytes {name} from their {items}."""
    exact: Mapping[tuple[Op, Type, Type], tuple[str, str]] = {}
    """By an operation, its operand and its result: a function that stands for it, and its definition."""


def _cuda_cast(name: Op, result: str, argument: str, instruction: str) -> str:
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
    parameter="{pointer} {name}",
    restrict=" __restrict__",
    has_addresses=True,
    arrival="",
    spaces={"input": "const ", "output": "", "shared": "", "constant": "const "},
    images={},
    shared="__shared__ uint4 {name}_words[{words}];",
    constant="__device__ __align__(8) const unsigned char {name}[] = {items};",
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
        Op.THREAD: "threadIdx.x",
        Op.THREADS: "blockDim.x",
        Op.GROUP: "blockIdx.x",
        Op.BARRIER: "__syncthreads()",
        Op.MULTIPLY_ADD: "__fmaf_rn({0}, {1}, {2})",
        Op.MULTIPLY_HIGH: "__umulhi({0}, {1})",
        Op.COPY_TO_SHARED: (
            'asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" '
            ':: "r"((unsigned)__cvta_generic_to_shared(stage) + {0}), "l"(src + {1}) : "memory")'
        ),
        Op.COPY_AND_KEEP: (
            'asm volatile("{{ .reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 1.0; '
            'cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, policy; }}" '
            ':: "r"((unsigned)__cvta_generic_to_shared(stage) + {0}), "l"(src + {1}) : "memory")'
        ),
        Op.RELEASE: (
            'asm volatile("applypriority.global.L2::evict_normal [%0], 128;" '
            ':: "l"((unsigned long long)(src + {0}) & ~127ULL) : "memory")'
        ),
        Op.PREFETCH: 'asm volatile("prefetch.global.L2 [%0];" :: "l"(dst + {0}))',
        Op.WAIT_FOR_COPIES: 'asm volatile("cp.async.wait_all;" ::: "memory")',
    },
    helpers={
        Op.HALF_TO_FLOAT: _cuda_cast(Op.HALF_TO_FLOAT, "float", "unsigned short", "cvt.f32.f16"),
        Op.FLOAT_TO_HALF: _cuda_cast(Op.FLOAT_TO_HALF, "unsigned short", "float", "cvt.rn.f16.f32"),
        Op.ROUND_TO_SHORT: _cuda_cast(Op.ROUND_TO_SHORT, "short", "float", "cvt.rni.s16.f32"),
        Op.ROUND_TO_INT8: _cuda_cast(Op.ROUND_TO_INT8, "short", "float", "cvt.rni.s8.f32"),
        Op.ROUND_TO_UINT8: _cuda_cast(Op.ROUND_TO_UINT8, "short", "float", "cvt.rni.u8.f32"),
        Op.FLOAT_TO_BFLOAT: _cuda_cast(Op.FLOAT_TO_BFLOAT, "unsigned short", "float", "cvt.rn.bf16.f32"),
        Op.FLOATS_TO_E4M3: (
            "__device__ inline unsigned short floats_to_e4m3(float low, float high) {\n"
            '  unsigned short y; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(y) : "f"(high), "f"(low));\n'
            "  return y;\n}"
        ),
    },
)

OPENCL = Dialect(
    preamble=(
        "#pragma OPENCL FP_CONTRACT OFF\n"
        "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif"
    ),
    head="__kernel {group_size} void {name}",
    group_size="__attribute__((reqd_work_group_size({}, 1, 1)))",
    parameter="{pointer} {name}_buffer, long {name}_offset",
    restrict=" restrict",
    has_addresses=False,
    arrival="{pointer} {name} = {name}_buffer + {name}_offset;",
    spaces={
        "input": "__global const ",
        "output": "__global ",
        "shared": "__local ",
        "constant": "__constant ",
    },
    images={"input_image": "__read_only image2d_t", "output_image": "__write_only image2d_t"},
    shared="__local uint4 {name}_words[{words}];",
    constant="__constant unsigned char {name}[] __attribute__((aligned(8))) = {items};",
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
        Op.THREAD: "get_local_id(0)",
        Op.THREADS: "get_local_size(0)",
        Op.GROUP: "get_group_id(0)",
        Op.BARRIER: "barrier(CLK_LOCAL_MEM_FENCE)",
        Op.MULTIPLY_ADD: "fma({0}, {1}, {2})",
        Op.MULTIPLY_HIGH: "mul_hi({0}, {1})",
        Op.READ_FLOAT: "as_uint4(read_imagef(src, (int2)({0}, {1})))",
        Op.READ_INT: "as_uint4(read_imagei(src, (int2)({0}, {1})))",
        Op.READ_UINT: "read_imageui(src, (int2)({0}, {1}))",
        Op.WRITE_FLOAT: "write_imagef(dst, (int2)({0}, {1}), as_float4({2}))",
        Op.WRITE_INT: "write_imagei(dst, (int2)({0}, {1}), as_int4({2}))",
        Op.WRITE_UINT: "write_imageui(dst, (int2)({0}, {1}), {2})",
    },
    helpers={
        Op.HALF_TO_FLOAT: "float half_to_float(ushort x) { return vload_half(0, (const half*)&x); }",
        Op.FLOAT_TO_HALF: "ushort float_to_half(float x) { ushort y; vstore_half_rte(x, 0, (half*)&y); return y; }",
    },
)
