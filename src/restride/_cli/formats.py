"""`restride formats`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from restride._base.errors import ArgumentError


def formats(
    words: Annotated[
        list[str] | None, Argument(metavar="[WORD]...", help="List only presets that mention all of these.")
    ] = None,
) -> None:
    """List the presets: other engines' layouts, by name.

    \b
      restride formats mnn image
      restride formats NCHW4c
    """
    from restride._cli.output import print_table
    from restride._cli.pointers import refuse_other_name
    from restride._inspect.catalogue import entries

    found = entries(" ".join(words or ()).split())
    if not found:
        for word in words or ():
            refuse_other_name(word)
        raise ArgumentError(
            f"no preset mentions {' '.join(words or ())!r}; `restride formats` lists them all"
        )
    print_table(
        ("preset", "format", "checked against", "what it is"),
        [
            (entry.name, entry.format, "the engine" if entry.engine.was_run else "documents", entry.about)
            for entry in found
        ],
    )
