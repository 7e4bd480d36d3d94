"""The name of an export, which C, C++ and the export's own text must all leave free."""

from __future__ import annotations

import re
from collections.abc import Iterable

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._export.text import snippet

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_RESERVED = re.compile(r"\w*__\w*|\w+_|\w+_t|(cl|cuda)[A-Z]\w*|(cl|CL|U?INT\d*|FLT|DBL|SIZE|PTRDIFF)_\w+")
_DEFINED = re.compile(
    r"^(?:# *define |static __global__ void \S* ?|static [^(=]*[ *]"
    r"|HELPER [^(]* |__device__ [^(]* |typedef .* |\} )(\w+)(?=[ (;[])",
    re.MULTILINE,
)


def read_name(given: object) -> str:
    if not isinstance(given, str):
        raise ArgumentTypeError(f"name must be a string, not {given!r}")
    if not _IDENTIFIER.fullmatch(given):
        raise ArgumentError(
            f"name is {given[:80]!r}, but must be a C identifier: a letter, then at most 63 letters, digits or _"
        )
    taken = snippet("reserved.txt").split()
    if given in taken or _RESERVED.fullmatch(given):
        raise ArgumentError(f"name is {given!r}, which C, C++ or their headers reserve; choose another")
    return given


def check_is_free(name: str, texts: Iterable[str]) -> None:
    if any(name in _DEFINED.findall(text) for text in texts):
        raise ArgumentError(f"name is {name!r}, which the exported code uses itself; choose another")
