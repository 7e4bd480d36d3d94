"""`Language`: what the exports for C, CUDA and OpenCL have in common, which is the header and the checks of extents."""

from __future__ import annotations

import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import restride
from restride._base.symbols import Trace
from restride._export.arithmetic import CappedArithmetic
from restride._export.subject import Subject
from restride._export.text import Parameter, comment, function, listed, prototype, snippet

_CODES = {
    "negative_extent": "an extent is negative",
    "too_large": "a buffer would have more than 2^59 bytes, or more than PTRDIFF_MAX",
    "unfit": "the arguments break a rule that is stated above, such as a stride too short for its row",
}


class Language(ABC):
    target: ClassVar[str]
    suffix: ClassVar[str] = ".c"
    on_gpu: ClassVar[bool] = True
    has_images: ClassVar[bool] = False
    includes: ClassVar[Sequence[str]] = ()
    more_codes: ClassVar[dict[str, str]] = {}
    first_code: ClassVar[int] = 1
    """Codes count down from minus this, clear of those of the language's own runtime."""

    def __init__(self, subject: Subject, name: str, *, has_test: bool) -> None:
        self.subject, self.name, self._trace = subject, name, Trace()
        self.measures = subject.measures(self._trace, has_images=self.has_images)
        target = ["--target", self.target] * (self.target != "c")
        options = ["--name", name, *subject.options, *target, *["--test"] * has_test]
        self.command = f"restride export DIR {shlex.join(options)}"

    @abstractmethod
    def requirements(self) -> str:
        """A paragraph on how to compile it."""

    @abstractmethod
    def declarations(self) -> list[str]: ...

    @abstractmethod
    def definitions(self) -> list[str]: ...

    @abstractmethod
    def test_harness(self, arguments: Sequence[str]) -> str:
        """Defines `test_convert`, which passes these arguments on."""

    def pointer_type(self, pointer: Parameter) -> str:
        return pointer.type

    def files(self) -> dict[str, str]:
        source = [self.notice(), f'#include "{self.name}.h"', snippet("prelude.h"), *self.definitions()]
        return {
            f"{self.name}.h": self._header(),
            self.name + self.suffix: "\n\n".join(filter(None, source)) + "\n",
        }

    def notice(self) -> str:
        return comment(
            f"Written by restride {restride.__version__}. Do not edit it: {self.name}.h has the command."
        )

    def parameters(self) -> list[Parameter]:
        return [*self.subject.pointers, *self.subject.extents]

    def _header(self) -> str:
        name, subject = self.name, self.subject
        width = max(len(each.name) for each in self.parameters()) + 2
        opening = comment(
            f"{name}: written by restride {restride.__version__}, with the command",
            "",
            f"    {self.command}",
            "",
            *(f"{heading:<8}{text}" for heading, text in subject.facts),
            "",
            *(f"{each.name:<{width}}{each.about}" for each in self.parameters()),
            "",
            self.requirements(),
        )
        codes = [
            f"  {name}_{code} = {-number}, {comment(about)}"
            for number, (code, about) in enumerate((_CODES | self.more_codes).items(), self.first_code)
        ]
        sizes = [prototype(f"int64_t {name}_{measure}", subject.extents) for measure in self.measures]
        guard = f"RESTRIDE_EXPORT_{name}_H"
        parts = [
            opening,
            f"#ifndef {guard}\n#define {guard}",
            "\n".join(["#include <stdint.h>", *self.includes]),
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            "\n".join(
                [comment("Why a call was refused. It has then written nothing."), "enum {", *codes, "};"]
            ),
            *self.declarations(),
            "\n".join([comment("The size of each buffer or picture, or one of the codes."), *sizes]),
            "#ifdef __cplusplus\n}\n#endif",
            "#endif\n",
        ]
        return "\n\n".join(parts)

    def measuring(self) -> list[str]:
        """Defines `measure`, and the public functions that give its sizes."""
        name, extents = self.name, self.subject.extents
        names, writer = [each.name for each in extents], CappedArithmetic(self._trace, f"{name}_unfit")
        for condition, code in (("< 0", "negative_extent"), ("> HUGE_SIZE", "too_large")):
            failures = " || ".join(f"{each} {condition}" for each in names)
            writer.lines += [f"  if ({failures}) return {name}_{code};"] * bool(names)
        writer.check(self._trace.guards)
        for measure, number in self.measures.items():
            value = writer.number(number)
            writer.lines.append(f"  if ((sizes->{measure} = {value}) > MOST_BYTES) return {name}_too_large;")
        public = [
            function(f"int64_t {name}_{each}", extents, [*self.measured(), f"  return sizes.{each};"])
            for each in self.measures
        ]
        return [
            snippet("integers.h"),
            f"typedef struct {{ int64_t {', '.join(self.measures)}; }} Sizes;",
            function(
                "static int measure",
                [*extents, Parameter("Sizes *", "sizes")],
                [*writer.lines, "  return 0;"],
            ),
            *public,
        ]

    def measured(self) -> list[str]:
        """Lines that define `sizes`, or return a code."""
        call = listed(
            "  const int refusal = measure(", [*(each.name for each in self.subject.extents), "&sizes"], ");"
        )
        return ["  Sizes sizes;", call, "  if (refusal) return refusal;"]


def passed(parameters: Sequence[Parameter]) -> list[str]:
    """To a function that takes them as bytes."""
    return [f"({each.as_bytes().type}){each.name}" if each.is_pointer else each.name for each in parameters]
