"""The README and the pages under docs/, read as far as the tests need."""

import re
from typing import NamedTuple

from tests.support.processes import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^```(\w*)(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


class Fence(NamedTuple):
    language: str
    needs_cuda: bool
    line: int
    code: str


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def fences_in(page):
    text = text_of(page)
    return [
        Fence(match[1], 'title="cuda"' in match[2], text.count("\n", 0, match.start(3)), match[3])
        for match in _FENCE.finditer(text)
    ]


def commands_in(fence):
    commands = re.findall(r"^\$ (.*)", fence.code.replace("\\\n", " "), re.MULTILINE)
    assert commands, f"the console example at line {fence.line} has no line that starts with $"
    return commands


def prose_of(page):
    return _FENCE.sub("", text_of(page))
