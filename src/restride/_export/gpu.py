"""What the launchers for CUDA and OpenCL have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from restride._codegen.ir import Block, Field, uint
from restride._codegen.render.c import render_program
from restride._codegen.render.dialects import Dialect
from restride._codegen.render.host_c import c_type, literal
from restride._export.arithmetic import CArithmetic
from restride._export.cases import Case, field_value
from restride._export.subject import Subject

NOT_FOR_IT = "NOT_FOR_IT"
"""What a launcher returns if a guard fails."""


def device_code(cases: Sequence[Case], subject: Subject, dialect: Dialect) -> str:
    passed = {each.name for each in subject.pointers} | subject.aliases.keys()
    constants = {
        memory.name: case.described.values[memory.name]
        for case in cases
        for memory in case.kernel.parameters
        if memory.name not in passed or case.described.values.get(memory.name)
    }
    return render_program({f"{case.kernel.name}_": case.kernel for case in cases}, dialect, constants)


def memories_of(case: Case, subject: Subject) -> list[str]:
    """The parameters that its kernel is passed. Constants are part of its text."""
    names = (memory.name for memory in case.kernel.parameters if not case.described.values.get(memory.name))
    return [subject.aliases.get(name, name) for name in names]


def blocks_of(case: Case) -> Iterator[tuple[str, str, Block]]:
    """The structs that its kernel takes, each after its type and its variable."""
    for kind, block in (("Arguments", case.kernel.arguments), ("Values", case.kernel.values)):
        if block.fields:
            yield f"{case.kernel.name}_{kind}", kind.lower(), block


def fill_blocks(case: Case, writer: CArithmetic) -> None:
    """Adds the lines that define those structs."""
    numbers = {**case.schedule.arguments, **case.described.values}
    for type_name, variable, block in blocks_of(case):
        settings = [
            f"  {variable}.{place} = {value};"
            for field in block.fields
            for place, value in _settings(field, numbers[field.name], writer)
            if value not in ("0", "0u", "0ull")
        ]
        writer.lines += [
            f"  {type_name} {variable};",
            f"  memset(&{variable}, 0, sizeof {variable});",
            *settings,
        ]


def _settings(field: Field, value: object, writer: CArithmetic) -> Iterator[tuple[str, str]]:
    if not isinstance(value, bytes):
        yield field.name, field_value(field, value, writer)
        return
    size = field.type.size
    for index in range(min(len(value) // size, field.length)):
        bits = int.from_bytes(value[index * size : (index + 1) * size], "little")
        yield field.name + f"[{index}]" * (field.length > 1), literal(bits, uint(8 * size))


def host_struct(type_name: str, block: Block) -> str:
    """With the layout of the device's, whatever the host's rules of alignment are."""
    fields = [
        f"  {c_type(each.type)} {each.name}{f'[{each.length}]' * (each.length > 1)};" for each in block.fields
    ]
    spare = block.layout.size - sum(field.size for field in block.fields)
    return "\n".join(
        ["typedef struct {", *fields, *[f"  unsigned char spare[{spare}];"] * bool(spare), f"}} {type_name};"]
    )
