"""Printing. Text from a file is never read as markup, and its control characters are spelled out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from restride._cli.text import printable

_WIDEST_ALIGNED = 72


def console(*, stderr: bool = False) -> Console:
    """Leaves long lines whole, so that they can be searched and copied."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(line: str, *, style: str = "", stderr: bool = False) -> None:
    console(stderr=stderr).print(Text(printable(line), style))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """One line a row, however narrow the terminal."""
    table = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [min(max(map(cell_len, column)), _WIDEST_ALIGNED) for column in zip(*table, strict=True)]
    head, *lines = (
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in table
    )
    console().print(Text(head, "bold"), *map(Text, lines), sep="\n")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spell_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def spell_changes(options: Mapping[str, float]) -> str:
    """How a tuned schedule differs from the default."""
    return ", ".join(f"{name}={value}" for name, value in options.items()) or "the default"


@contextmanager
def progress_bar(*, is_wanted: bool, counts_bytes: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes a label, how much is done and how much there is. Only a terminal shows it."""
    errors = Console(stderr=True)
    if not (is_wanted and errors.is_terminal):
        yield lambda label, done, total: None
        return
    name = TextColumn("{task.description}", markup=False)
    amount = DownloadColumn() if counts_bytes else MofNCompleteColumn()
    with Progress(BarColumn(), amount, TimeRemainingColumn(), name, console=errors, transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda label, done, total: bar.update(
            task, description=printable(label), completed=done, total=total
        )
