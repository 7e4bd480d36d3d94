"""Small pieces of C."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import NamedTuple

from restride._codegen.render.host_c import without_unused

WIDTH = 110


class Parameter(NamedTuple):
    type: str
    name: str
    about: str = ""

    def __str__(self) -> str:
        return f"{self.type}{'' if self.is_pointer else ' '}{self.name}"

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*")

    def as_bytes(self) -> Parameter:
        """As kernels take it."""
        pointee = "const unsigned char *" if self.type.startswith("const") else "unsigned char *"
        return self._replace(type=pointee) if self.is_pointer else self


def snippet(file: str, /, **fillers: object) -> str:
    """A file of the folder `c`, with each $name filled in."""
    text = (files("restride._export") / "c" / file).read_text("ascii")
    return re.sub(r"\$(\{\w+\}|[a-z_]+)", lambda found: str(fillers[found[1].strip("{}")]), text).rstrip()


def listed(opening: str, items: Iterable[object], closing: str) -> str:
    """With commas, over as many lines as it takes."""
    lines, words = [opening], [f"{item}," for item in items]
    indent = " " * (len(opening) - len(opening.lstrip()) + 4)
    for index, word in enumerate(words):
        if len(lines[-1]) + len(word) + len(closing) > WIDTH:
            lines.append(indent + word)
        else:
            lines[-1] += " " * (index > 0) + word
    return "\n".join(lines).removesuffix(",") + closing


def prototype(head: str, parameters: Sequence[Parameter], closing: str = ";") -> str:
    return listed(f"{head}(", parameters or ["void"], f"){closing}")


def function(head: str, parameters: Sequence[Parameter], body: Sequence[str]) -> str:
    body = without_unused(body)
    used = set(re.findall(r"\w+", "\n".join(body)))
    unused = [f"(void){each.name};" for each in parameters if each.name not in used]
    return "\n".join(
        [prototype(head, parameters, " {"), *[f"  {' '.join(unused)}"] * bool(unused), *body, "}"]
    )


def comment(*paragraphs: str) -> str:
    """Each is wrapped after its heading, which two spaces end, unless it is indented. No text can end the comment."""
    lines = []
    for paragraph in paragraphs:
        safe = paragraph.encode("unicode_escape").decode("ascii")
        safe = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", safe)
        if safe.startswith("    "):
            lines.append(safe)
            continue
        heading = re.match(r" *\S.{0,24}?  +| *", safe)
        indent = " " * (heading.end() if heading else 0)
        lines += textwrap.wrap(
            safe, WIDTH - 6, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        ) or [""]
    return "/* " + "\n * ".join(lines).replace(" * \n", " *\n") + " */"
