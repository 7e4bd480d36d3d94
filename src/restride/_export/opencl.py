"""Exports for OpenCL."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from restride._base.errors import DeviceError
from restride._codegen.ir import Op, expressions_in
from restride._codegen.lower import Channel
from restride._codegen.render.dialects import OPENCL
from restride._codegen.target import GpuTarget
from restride._export.cases import Case, gpu_cases
from restride._export.gpu import NOT_FOR_IT, blocks_of, device_code, fill_blocks, host_struct, memories_of
from restride._export.language import Language
from restride._export.subject import Subject
from restride._export.text import Parameter, comment, function, listed, prototype, snippet
from restride._runtime.opencl.limits import CHANNEL_TYPES, Limits

_HALF_CASTS = frozenset([Op.HALF_TO_FLOAT, Op.FLOAT_TO_HALF])
_TARGET = GpuTarget(_HALF_CASTS, max_threads=128, shared_bytes=16 << 10)
"""What phones have too. Their division is not exact, so the kernels do without it."""
_ABLE = Limits("", 0, 0, 0, 0, (0, 0), frozenset(), "", True, True, True, False)
_NEEDS = {
    "float64": "NEEDS_FLOAT64",
    "subnormals": "NEEDS_SUBNORMALS",
    "ieee_floats": "NEEDS_IEEE_FLOATS",
}
_QUEUEING = [
    Parameter("cl_program", "program"),
    Parameter("cl_command_queue", "queue"),
    Parameter("cl_event *", "event"),
]
_BUILDING = [
    Parameter("cl_context", "context"),
    Parameter("cl_device_id", "device"),
    Parameter("cl_program *", "program"),
]


class OpenClLanguage(Language):
    target, has_images = "opencl", True
    includes = (snippet("opencl_include.h"),)
    more_codes = {  # noqa: RUF012
        "bad_memory": "a buffer is too short, or an image has another size or format",
        "unfit_device": "the device would give other bits than the library",
    }
    first_code = 10001

    def __init__(self, subject: Subject, name: str, *, has_test: bool) -> None:
        super().__init__(subject, name, has_test=has_test)
        self._cases = gpu_cases(subject, _TARGET, has_images=True)
        self._kernels = device_code(self._cases, subject, OPENCL)
        self._images = subject.images()

    def pointer_type(self, pointer: Parameter) -> str:
        return "cl_mem"

    def parameters(self) -> list[Parameter]:
        def memory(pointer: Parameter) -> Parameter:
            channel = self._images.get(pointer.name)
            image = f"; a 2D image of CL_RGBA and {_channel_type(channel)}" if channel else ""
            return Parameter("cl_mem", pointer.name, pointer.about + image)

        return [*map(memory, self.subject.pointers), *self.subject.extents]

    def requirements(self) -> str:
        return (
            f"{self.name}.c is C11 and C++11, needs OpenCL 1.2, and keeps no state. It holds the kernels' text, of "
            f"which {self.name}.cl is a copy for offline compilers. Functions that return an int give 0, one of the "
            "codes, or OpenCL's own error."
        )

    def declarations(self) -> list[str]:
        building = "Builds the kernels, which takes long: keep the program, and release it at the end."
        running = (
            "Queues one kernel. Its event goes to `event`, unless that is NULL. Threads may share a program."
        )
        return [
            comment(building) + "\n" + prototype(f"int {self.name}_build", _BUILDING),
            comment(running) + "\n" + prototype(f"int {self.name}", [*self.parameters(), *_QUEUEING]),
        ]

    def files(self) -> dict[str, str]:
        return super().files() | {f"{self.name}.cl": f"{self.notice()}\n\n{self._kernels}"}

    def definitions(self) -> list[str]:
        lines = (f'  "{line}\\n",' for line in self._kernels.splitlines())
        return [
            "\n".join(["static const char *const kernel_lines[] = {", *lines, "};"]),
            *self.measuring(),
            "\n".join(f"#define {macro} {int(self._needs(ability))}" for ability, macro in _NEEDS.items()),
            f"#define {NOT_FOR_IT} INT32_MIN",
            snippet("opencl.h", name=self.name),
            *dict.fromkeys(
                host_struct(type_name, block)
                for case in self._cases
                for type_name, _, block in blocks_of(case)
            ),
            *map(self._launcher, self._cases),
            self._entry(),
        ]

    def _needs(self, ability: str) -> bool:
        """Whether the library would refuse a device that lacks it."""
        for case in self._cases[-1:]:
            if ability == "ieee_floats" and any(
                each.op in _HALF_CASTS for each in expressions_in(case.kernel.body)
            ):
                return True
            try:
                replace(_ABLE, **{ability: False}).check_rule(case.described.work.rule, case.described.values)  # type: ignore[arg-type]
            except DeviceError:
                return True
        return False

    def _entry(self) -> str:
        parameters, body = [*self.parameters(), *_QUEUEING], self.measured()
        body.append(
            "  if (!sizes.dst_bytes) return event ? clEnqueueMarkerWithWaitList(queue, 0, NULL, event) : 0;"
        )
        for name in (each.name for each in self.subject.pointers):
            check = f"is_buffer({name}, sizes.{name}_bytes)"
            if channel := self._images.get(name):
                check = f"is_image({name}, {_channel_type(channel)}, sizes.{name}_width, sizes.{name}_height)"
            body.append(f"  if (!{check}) return {self.name}_bad_memory;")
        attempts = [
            listed(
                f"  if (status == {NOT_FOR_IT}) status = launch_{case.name}(",
                (each.name for each in parameters),
                ");",
            )
            for case in self._cases
        ]
        return function(
            f"int {self.name}",
            parameters,
            [*body, f"  int status = {NOT_FOR_IT};", *attempts, "  return status;"],
        )

    def _launcher(self, case: Case) -> str:
        writer, kernel = case.bind(NOT_FOR_IT), case.kernel
        units = writer.number(case.schedule.units)
        fill_blocks(case, writer)
        names = [each for memory in memories_of(case, self.subject) for each in (memory, "offset")]
        names += [variable for _, variable, _ in blocks_of(case)]
        launch = [
            f'"{case.kernel.name}"',
            "parameters",
            len(names),
            units,
            kernel.threads,
            int(kernel.driver_chooses),
        ]
        body = [
            *writer.lines,
            "  const cl_long offset = 0;",
            listed(
                "  const Parameter parameters[] = {", (f"{{sizeof {each}, &{each}}}" for each in names), "};"
            ),
            listed("  return enqueue(", [*launch, *(each.name for each in _QUEUEING)], ");"),
        ]
        parameters = [*self.parameters(), *_QUEUEING]
        return comment(case.about) + "\n" + function(f"static int launch_{case.name}", parameters, body)

    def test_harness(self, arguments: Sequence[str]) -> str:
        extents = ", ".join(each for each in arguments if each.startswith("test_extents"))
        making = []
        for pointer, argument in zip(self.subject.pointers, arguments, strict=False):
            if channel := self._images.get(pointer.name):
                sides = (f"{self.name}_{pointer.name}_{side}({extents})" for side in ("width", "height"))
                place = argument.removeprefix("(cl_mem)test_buffers")
                making.append(
                    f"  test_images{place} = test_image({_channel_type(channel)}, {', '.join(sides)});\n"
                )
        return snippet(
            "test_opencl.h", name=self.name, arguments=", ".join(arguments), images="".join(making)
        )


def _channel_type(channel: Channel) -> str:
    return f"CL_{CHANNEL_TYPES[channel]}"
