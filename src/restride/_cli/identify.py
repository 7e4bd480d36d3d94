"""`restride identify`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from restride._base.errors import ArgumentError
from restride._cli import options
from restride._cli.parsing import read_sizes

if TYPE_CHECKING:
    from restride._inspect.identify import Match

_VALUES = {"nearest": "rounded to nearest", "toward_zero": "rounded toward zero"}


def identify(
    dump: Annotated[
        Path, Argument(metavar="DUMP", help="The bytes to explain: a raw file of any name, or an array.")
    ],
    like: Annotated[
        Path, Option("--like", metavar="REFERENCE", help="A file with the values that the dump should hold.")
    ],
    src: Annotated[str | None, Option("--from", metavar="LAYOUT", help="The reference's layout.")] = None,
    src_dtype: options.SourceDType = None,
    sizes: options.Sizes = None,
    patterns: options.Patterns = None,
    tolerance: Annotated[
        float,
        Option(
            "--tolerance",
            metavar="SHARE",
            help="How far beyond rounding a value may be off, as a share of the reference's root mean square.",
        ),
    ] = 0.01,
) -> None:
    """Find the layout and dtype that turn a reference into a dump.

    It tries the presets, all orders of the axes, the usual blocks and aligned rows, and lists all that fit.

    \b
      restride identify dump.bin --like reference.npy --from NCHW
    """
    from restride._base.dtypes import as_dtype
    from restride._cli.files.loading import load_dump, load_tensor
    from restride._cli.pointers import read_format
    from restride._describe.placement import spell_sizes
    from restride._inspect.identify import identify as find_matches

    layout = None if src is None else read_format(src)
    dtype = None if src_dtype is None else as_dtype(src_dtype)
    reference, (fmt, extents) = load_tensor(like, patterns or (), layout, dtype, read_sizes(sizes, layout))
    data = load_dump(dump, patterns or ())
    matches = find_matches(data, reference, fmt, sizes=extents, tolerance=tolerance)
    if not matches:
        raise ArgumentError(
            f"no layout and dtype turn the reference ({spell_sizes(extents)}) into these {data.size:,} bytes; "
            "check that the dump has no header and that its values are not scaled, or raise --tolerance"
        )
    _report(matches)


def _report(matches: Sequence[Match]) -> None:
    from restride._cli.output import print_table, say

    def values(match: Match) -> str:
        error = f", off by up to {match.error:.3g}" if match.error else ""
        spare = f"; {match.spare_bytes:,} bytes follow" if match.spare_bytes else ""
        return _VALUES.get(match.values, match.values) + error + spare

    rows = [(str(match.format), values(match), " ".join(match.presets)) for match in matches]
    print_table(("format", "values", "presets"), rows)
    if len({match.format.layout for match in matches}) > 1:
        say(
            "These sizes cannot tell them apart. Give every axis more than one element and more than one block."
        )
