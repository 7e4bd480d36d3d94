"""A preprocessor's outputs for each picture of a folder, a file for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from restride._base.errors import ArgumentError, ArgumentTypeError, FileError
from restride._cli.files import pictures
from restride._cli.files.convert import Progress, concerning
from restride._cli.files.kinds import KINDS, kind_to_write, open_to_read
from restride._cli.files.region import reason, unreadable
from restride._cli.files.replacing import replacing, unwritable
from restride._cli.files.tensors import Header
from restride._cli.files.transfer import host_bytes
from restride._cli.text import quoted_path
from restride._runtime.arrays import library_of


class Outcome(NamedTuple):
    written: int
    problems: list[str]
    """One for each picture that was left out."""


def preprocess_folder(
    source: Path,
    target: Path,
    process: Callable[[Any], Mapping[str, Any]],
    suffix: str,
    progress: Progress,
) -> Outcome:
    """A bad picture does not stop the others."""
    paths, problems = _pictures_in(source), []
    for done, (path, name) in enumerate(paths):
        progress(str(name), done, len(paths))
        try:
            with open_to_read(path) as file, concerning(quoted_path(path)):
                outputs = process(pictures.pixels_of(file))
        except (FileError, ArgumentError, ArgumentTypeError) as error:
            problems.append(str(error))
        else:
            _write(target / f"{name}{suffix}", outputs)
    return Outcome(len(paths) - len(problems), problems)


def _pictures_in(source: Path) -> list[tuple[Path, Path]]:
    """Each with its name in the output. Hidden files are no pictures, whatever macOS calls its own."""
    if not source.is_dir():
        open_to_read(source).close()
        return [(source, Path(source.name))]
    suffixes = [suffix for suffix, kind in KINDS.items() if kind.encoding]
    named = ((path, path.relative_to(source)) for path in sorted(source.rglob("*")))
    found = [
        (path, name)
        for path, name in named
        if path.suffix.lower() in suffixes
        and not path.is_dir()
        and not any(part.startswith(".") for part in name.parts)
    ]
    if not found:
        raise unreadable(source, f"it holds no pictures, whose names end in {' '.join(suffixes)}")
    return found


def _write(path: Path, outputs: Mapping[str, Any]) -> None:
    kind, write = kind_to_write(path)
    views = {name: library_of(array).view(array, None) for name, array in outputs.items()}
    specs = {name: view.library.spec(view) for name, view in views.items()}
    headers = [Header(name, spec.dtype, spec.shape) for name, spec in specs.items()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(path, reason(error)) from None
    with (
        replacing(path) as file,
        closing(write(file, headers if kind.holds_many else headers[:1], {})) as regions,
    ):
        for header, region in regions:
            region.write(0, host_bytes(outputs[header.name]))
