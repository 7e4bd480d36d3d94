"""Exports for CUDA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from restride._codegen.ir import BOOL, F32, F64, Op, Type
from restride._codegen.lower import WORD_BYTES
from restride._codegen.render.dialects import CUDA
from restride._describe.nest import DST, SRC
from restride._export.cases import Case, gpu_cases
from restride._export.gpu import NOT_FOR_IT, blocks_of, device_code, fill_blocks, memories_of
from restride._export.language import Language, passed
from restride._export.subject import Subject
from restride._export.text import Parameter, comment, function, listed, prototype, snippet
from restride._runtime.cuda.device import target_for

_STREAM = Parameter("cudaStream_t", "stream")
_ARITHMETIC = {Op.ADD: "add", Op.SUBTRACT: "sub", Op.MULTIPLY: "mul", Op.DIVIDE: "div"}
_TESTS = {Op.LESS: "lt", Op.AT_MOST: "le", Op.EQUAL: "eq", Op.DIFFERENT: "neu"}


def _instruction(name: str, result: str, operands: Sequence[str], text: str) -> tuple[str, str]:
    registers = {"float": "f", "double": "d", "int": "r"}
    pairs = list(zip(operands, "abc", strict=False))
    parameters = ", ".join(f"{type_} {each}" for type_, each in pairs)
    inputs = ", ".join(f'"{registers[type_]}"({each})' for type_, each in pairs)
    body = f'{result} y; asm("{text}" : "={registers[result]}"(y) : {inputs}); return y;'
    return name, f"__device__ inline {result} {name}({parameters}) {{\n  {body}\n}}"


def _exact() -> Iterator[tuple[tuple[Op, Type, Type], tuple[str, str]]]:
    """nvcc fuses by default, and -use_fast_math flushes subnormals without a macro to say so. Neither touches PTX."""
    for type_, spelled in ((F32, "float"), (F64, "double")):
        for op, name in _ARITHMETIC.items():
            text = f"{name}.rn.f{type_.bits} %0, %1, %2;"
            yield (op, type_, type_), _instruction(f"{name}_f{type_.bits}", spelled, [spelled] * 2, text)
    for op, name in _TESTS.items():
        text = f"{{ .reg .pred p; setp.{name}.f32 p, %1, %2; selp.b32 %0, 1, 0, p; }}"
        yield (op, F32, BOOL), _instruction(f"{name}_f32", "int", ["float"] * 2, text)
    yield (
        (Op.MULTIPLY_ADD, F32, F32),
        _instruction("fma_f32", "float", ["float"] * 3, "fma.rn.f32 %0, %1, %2, %3;"),
    )
    yield (Op.CONVERT, F32, F64), _instruction("f32_to_f64", "double", ["float"], "cvt.f64.f32 %0, %1;")
    yield (Op.CONVERT, F64, F32), _instruction("f64_to_f32", "float", ["double"], "cvt.rn.f32.f64 %0, %1;")


_DIALECT = CUDA._replace(
    head="static __global__ void {group_size} {name}",
    intrinsics={
        **CUDA.intrinsics,
        Op.COPY_TO_SHARED: "COPY_TO_SHARED(stage, {0}, src + {1})",
        Op.WAIT_FOR_COPIES: "WAIT_FOR_COPIES()",
    },
    helpers={**CUDA.helpers, Op.FLOAT_TO_BFLOAT: snippet("cuda_bfloat.h")},
    exact=dict(_exact()),
)


class CudaLanguage(Language):
    target, suffix = "cuda", ".cu"
    includes = ("#include <cuda_runtime_api.h>",)

    def __init__(self, subject: Subject, name: str, *, has_test: bool) -> None:
        super().__init__(subject, name, has_test=has_test)
        # It may be built for older GPUs too, and this hint has no stand-in there.
        target = target_for(80)
        target = target._replace(native=target.native - {Op.COPY_AND_KEEP})
        self._cases = gpu_cases(subject, target, has_images=False)

    def requirements(self) -> str:
        return (
            f"Compile {self.name}.cu with nvcc, whose options for floats do not change its results. It allocates "
            f"nothing and keeps no state. Pointers are the current device's. Buffers may have any alignment, "
            f"but are fastest on multiples of {WORD_BYTES} bytes. Scales and zero points must be aligned to their type."
        )

    def declarations(self) -> list[str]:
        about = "Queues one kernel on the stream. Returns 0, one of the codes, or a cudaError_t, which is positive."
        return [comment(about) + "\n" + prototype(f"int {self.name}", [*self.parameters(), _STREAM])]

    def definitions(self) -> list[str]:
        parameters = [*self.parameters(), _STREAM]
        attempts = [
            listed(f"  if (status == {NOT_FOR_IT}) status = launch_{case.name}(", passed(parameters), ");")
            for case in self._cases
        ]
        body = [
            *self.measured(),
            f"  int status = sizes.dst_bytes ? {NOT_FOR_IT} : 0;",
            *attempts,
            "  return status;",
        ]
        return [
            snippet("cuda.h"),
            "namespace {",
            device_code(self._cases, self.subject, _DIALECT).rstrip(),
            "} // namespace",
            *self.measuring(),
            f"#define {NOT_FOR_IT} INT32_MIN",
            *map(self._launcher, self._cases),
            function(f"int {self.name}", parameters, body),
        ]

    def _launcher(self, case: Case) -> str:
        writer = case.bind(NOT_FOR_IT)
        if case.is_aligned:
            ends = " | ".join(
                f"(uintptr_t){each.name}" for each in self.subject.pointers if each.name in (SRC, DST)
            )
            writer.lines.insert(0, f"  if (({ends}) % {WORD_BYTES}) return {NOT_FOR_IT};")
        units = writer.number(case.schedule.units)
        writer.lines.append(f"  if ({units} > INT32_MAX) return {self.name}_too_large;")
        fill_blocks(case, writer)
        names = [*memories_of(case, self.subject), *(variable for _, variable, _ in blocks_of(case))]
        grid = [f"dim3((unsigned){units})", f"dim3({case.kernel.threads})"]
        body = [
            *writer.lines,
            listed("  void *parameters[] = {", (f"&{each}" for each in names), "};"),
            listed(
                "  return cudaLaunchKernel(",
                [f"(const void *){case.kernel.name}", *grid, "parameters", 0, "stream"],
                ");",
            ),
        ]
        parameters = [*(each.as_bytes() for each in self.parameters()), _STREAM]
        return comment(case.about) + "\n" + function(f"static int launch_{case.name}", parameters, body)

    def test_harness(self, arguments: Sequence[str]) -> str:
        return snippet("test_cuda.h", name=self.name, arguments=", ".join(arguments))
