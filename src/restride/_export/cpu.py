"""Exports for CPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from restride._base.symbols import hint, is_open
from restride._codegen.ir import Kernel, Op, expressions_in, specialised, split
from restride._codegen.lower.cpu.blocks import BlockedTileKernel
from restride._codegen.lower.cpu.packed import PackedView, packings_of
from restride._codegen.render.c import byte_list
from restride._codegen.render.host_c import Definitions, c_type, render_body
from restride._export.cases import Case, cpu_cases, field_value
from restride._export.halves import half_casts
from restride._export.language import Language, passed
from restride._export.subject import Quotient, Subject
from restride._export.text import Parameter, comment, function, listed, prototype, snippet

_SHARE = [Parameter("int64_t", "part"), Parameter("int64_t", "parts")]
_HALF_CASTS = (Op.HALF_TO_FLOAT, Op.FLOAT_TO_HALF)
STACK_KIB = 32


class Cpu(Language):
    target, on_gpu = "c", False
    more_codes = {"bad_part": "part is not from 0 to parts - 1"}  # noqa: RUF012

    def __init__(self, subject: Subject, name: str, *, has_test: bool) -> None:
        super().__init__(subject, name, has_test=has_test)
        self._cases = [case._replace(kernel=_prepared(case)) for case in cpu_cases(subject)]
        self._has_floats = any(
            each.type.kind == "float" for case in self._cases for each in expressions_in(case.kernel.body)
        )

    def requirements(self) -> str:
        floats = " It refuses -ffast-math, which would change its results." * self._has_floats
        return (
            f"{self.name}.c is C11 and C++11. It allocates nothing, keeps no state, and takes less than "
            f"{STACK_KIB} KiB of stack if it is optimised. Buffers may have any alignment. With gcc 12 or clang it "
            f"uses the widest vectors that it is compiled for, as with -O2 -march=native.{floats}"
        )

    def declarations(self) -> list[str]:
        sharing = comment(
            "Does one share of the work. The parts 0 to parts - 1 write different bytes, and may run at once."
        )
        return [
            comment("Returns 0, or one of the codes.")
            + "\n"
            + prototype(f"int {self.name}", self.parameters()),
            sharing + "\n" + prototype(f"int {self.name}_part", [*self.parameters(), *_SHARE]),
        ]

    def definitions(self) -> list[str]:
        shared = Definitions()
        kernels = [_conditional(case, self._function(case, shared)) for case in self._cases]
        halves = half_casts(shared)
        tables = {name: data for case in self._cases for name, data in _tables(case)}
        vectors = "\n".join(shared.vector_lines())
        return [
            snippet("floats.h") * self._has_floats,
            snippet("vectors.h") * bool(vectors),
            snippet("streaming.h") * any("STREAM_" in each for each in kernels),
            *self.measuring(),
            f"#if VECTOR_BYTES\n{vectors}\n#endif" * bool(vectors),
            "\n".join(shared.helpers),
            *halves,
            *(f"static const unsigned char {name}[] = {byte_list(data)};" for name, data in tables.items()),
            comment("Each kernel returns 0 if the extents are not for it."),
            *kernels,
            *self._entries(),
        ]

    def _function(self, case: Case, shared: Definitions) -> str:
        writer, numbers = case.bind("0"), {**case.schedule.arguments, **case.described.values}
        used = {each.detail: None for each in expressions_in(case.kernel.body) if each.op == Op.FIELD}
        for field in used:
            value = field_value(field, numbers[field.name], writer)
            writer.lines.append(f"  const {c_type(field.type)} {field.name} = {value};")
        units = writer.number(case.schedule.units)
        aliases = [
            f"  const unsigned char *const {memory.name} = {self.subject.aliases[memory.name]};"
            for memory in case.kernel.memories
            if memory.name in self.subject.aliases and memory.name not in dict(_tables(case))
        ]
        body = [
            *aliases,
            *writer.lines,
            f"  const int64_t first = {units} / parts * part + smaller(part, {units} % parts);",
            f"  const int64_t last = first + {units} / parts + (part < {units} % parts);",
            *render_body(case.kernel, shared),
            "  return 1;",
        ]
        parameters = [*(each.as_bytes() for each in self.parameters()), *_SHARE]
        return comment(case.about) + "\n" + function(f"static int {case.name}", parameters, body)

    def _entries(self) -> list[str]:
        name, parameters = self.name, [*self.parameters(), *_SHARE]
        attempts = [
            _conditional(case, listed(f"  done = done || {case.name}(", passed(parameters), ");"))
            for case in self._cases
        ]
        attempts = ["  int done = !sizes.dst_bytes;", *attempts, "  (void)done;"]
        if self._has_floats:
            attempts = [
                "  const uintptr_t mode = swap_float_mode(IEEE_MODE);",
                *attempts,
                "  swap_float_mode(mode);",
            ]
        checks = [*self.measured(), f"  if (part < 0 || part >= parts) return {name}_bad_part;"]
        whole = listed(f"  return {name}_part(", [*(each.name for each in self.parameters()), 0, 1], ");")
        return [
            function(f"int {name}_part", parameters, [*checks, *attempts, "  return 0;"]),
            function(f"int {name}", self.parameters(), [whole]),
        ]

    def test_harness(self, arguments: Sequence[str]) -> str:
        return snippet("test_cpu.h", name=self.name, arguments=", ".join(arguments))


def _prepared(case: Case) -> Kernel:
    numbers = {**case.schedule.arguments, **case.described.values}
    known: dict[str, float | bytes] = {}
    for name, value in numbers.items():
        if isinstance(value, Quotient):
            known |= {} if is_open(value.divisor) else {name: value.dividend / hint(value.divisor)}
        elif not is_open(value):
            known[name] = hint(value)
    key = case.schedule.key
    packings = packings_of(key.rule) if isinstance(key, BlockedTileKernel) else {}
    views = {track: PackedView(packing) for track, packing in packings.items()}
    return split(specialised(case.kernel, known, views), case.vector_bytes)


def _tables(case: Case) -> Iterator[tuple[str, bytes]]:
    """The constants that its kernel reads from memory."""
    for each in expressions_in(case.kernel.body):
        if each.op == Op.LOAD and (data := case.described.values.get(each.detail.name)):
            operand = case.described.work.rule.operand(each.detail.name)
            yield operand.name, data.ljust(operand.inline * operand.dtype.size, b"\0")


def _conditional(case: Case, text: str) -> str:
    if not case.vector_bytes:
        return text
    return f"#if VECTOR_BYTES {'>=' if case.is_for_wider else '=='} {case.vector_bytes}\n{text}\n#endif"
