"""`restride cache`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

from restride._base.errors import FileError
from restride._cli.text import quoted_path

app = Typer(rich_markup_mode=None)


class CachePart(StrEnum):
    kernels = "kernels"
    tuning = "tuning"


@app.callback(invoke_without_command=True)
def _cache(context: Context) -> None:
    """List, clear, export and import compiled kernels and tuning results."""
    if context.invoked_subcommand is None:
        list_contents()


@app.command("list")
def list_contents() -> None:
    """Show the folder, its size and each tuning result. This is the default."""
    from restride._cli.output import counted, print_table, say, spell_changes, spell_seconds
    from restride._runtime import disk, tuned

    results = sorted(tuned.stored(), key=lambda result: result.key)
    say(f"{'folder':<9}{disk.folder()}")
    counts = {
        disk.KERNELS: counted(len(disk.files(disk.KERNELS)), "kernel"),
        disk.TUNING: counted(len(results), "result"),
    }
    for kind, count in counts.items():
        say(f"{kind:<9}{count}, {disk.bytes_used(kind) / 2**20:.1f} of {disk.LIMITS[kind] >> 20} MiB")
    rows = [
        (
            each.device, each.conversion, "x".join(map(str, each.sizes)),
            each.level, spell_seconds(each.seconds), spell_changes(each.options),
        )
        for each in results
    ]  # fmt: skip
    if rows:
        say("")
        print_table(("device", "conversion", "sizes", "level", "time", "winner"), rows)


@app.command()
def clear(
    part: Annotated[CachePart | None, Argument(metavar="[kernels|tuning]", help="By default both.")] = None,
) -> None:
    """Delete the cache's entries, and nothing else in its folder."""
    from restride._cli.output import counted, say
    from restride._runtime import disk

    paths = [path for kind in ([part] if part else CachePart) for path in disk.files(kind)]
    if left := sum(not disk.remove(path) for path in paths):
        raise FileError(
            f"cannot delete {counted(left, 'file')} in {quoted_path(disk.folder())}; check its permissions"
        )
    say(f"Deleted {counted(len(paths), 'file')} from {disk.folder()}")


@app.command()
def export(target: Annotated[Path, Argument(metavar="FILE", help="The JSON file to write.")]) -> None:
    """Write the tuning results to a file that can ship with an application."""
    from restride._cli.files.kinds import KINDS
    from restride._cli.files.replacing import replacing, unwritable
    from restride._cli.output import counted, say
    from restride._runtime import tuned
    from restride._runtime.tuning import exchange

    if target.suffix.lower() in KINDS:
        raise unwritable(target, "that extension is for tensors; name a .json file")
    results = tuned.stored()
    with replacing(target) as file:
        file.write(exchange.to_text(results).encode())
    say(f"Exported {counted(len(results), 'result')} to {target}")


@app.command("import")
def import_results(source: Annotated[Path, Argument(metavar="FILE", help="What export wrote.")]) -> None:
    """Add a file's tuning results, in place of any for the same device, conversion and sizes."""
    from restride._cli.files.kinds import open_to_read
    from restride._cli.files.region import unreadable
    from restride._cli.output import counted, say
    from restride._runtime import disk, tuned
    from restride._runtime.tuning import exchange

    with open_to_read(source) as file:
        try:
            results = {each.key: each for each in exchange.from_bytes(file.read(exchange.MAX_BYTES + 1))}
        except FileError as error:
            raise unreadable(file, str(error)) from None
    for result in results.values():
        tuned.keep(result)
    # Checked afterwards, because a later result may have pushed an earlier one out.
    if lost := sum(not tuned.is_on_disk(result) for result in results.values()):
        raise FileError(
            f"{lost:,} of {counted(len(results), 'result')} could not be stored in {quoted_path(disk.folder())}: "
            "it is read-only, or the disk or the cache is full"
        )
    say(f"Imported {counted(len(results), 'result')} into {disk.folder()}")
