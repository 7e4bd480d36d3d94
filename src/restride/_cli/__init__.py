"""The `restride` command.

Each command is a function in a module of its own. So that `--help` starts at once, those modules import the
engine, NumPy and Rich only inside their functions.
"""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence
from errno import EINVAL
from types import FrameType
from typing import Annotated, NoReturn

import typer

import restride
from restride._base.errors import Error, FormatError
from restride._cli import (
    cache,
    convert,
    dequantize,
    devices,
    explain,
    export,
    formats,
    identify,
    info,
    preprocess,
    quantize,
    repack,
    show,
    tune,
)
from restride._cli.parsing import with_lists_joined
from restride._cli.text import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    convert.convert,
    preprocess.preprocess,
    quantize.quantize,
    dequantize.dequantize,
    repack.repack,
    info.info,
    export.export,
    explain.explain,
    show.show,
    identify.identify,
    formats.formats,
    devices.devices,
    tune.tune,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"restride {restride.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Convert tensors between memory layouts and precisions."""


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if arguments is None:
        arguments = sys.argv[1:]
        _unwind_on_termination()
    try:
        app(with_lists_joined(arguments), prog_name="restride")
    except FormatError as error:
        # These point at a character, on lines of their own.
        _fail(*str(error).split("\n"))
    except (Error, OSError) as error:
        # This is how Windows tells that a pipe's reader has left, as `more` does. Elsewhere Typer sees to it.
        if isinstance(error, OSError) and (sys.platform, error.errno, error.filename) == (
            "win32",
            EINVAL,
            None,
        ):
            os._exit(1)
        _fail(str(error))
    except MemoryError:
        _fail("out of memory")


def _fail(*lines: str) -> NoReturn:
    print("restride: " + "\n".join(map(printable, lines)), file=sys.stderr)
    sys.exit(1)


def _unwind_on_termination() -> None:
    """As Ctrl-C does, so that a half-written file is removed."""

    def leave(number: int, frame: FrameType | None) -> NoReturn:
        sys.exit(128 + number)

    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        # Under nohup, SIGHUP is ignored and must stay so.
        if hasattr(signal, name) and signal.getsignal(signal.Signals[name]) == signal.SIG_DFL:
            signal.signal(signal.Signals[name], leave)
