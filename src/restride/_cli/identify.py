"""`restride identify`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from restride._base.errors import ArgumentError
from restride._cli import options
from restride._cli.parsing import read_sizes

if TYPE_CHECKING:
    from restride._base.dtypes import DType
    from restride._inspect.match import Match

_VALUES = {"nearest": "rounded to nearest", "toward_zero": "rounded toward zero"}
_MOST_FOR_DIGITS = 0.2
"""The tolerance to which a text with few digits may raise the one that was given."""


def identify(
    dump: Annotated[
        Path,
        Argument(
            metavar="DUMP",
            help="The bytes to explain: a raw file of any name, an array, an ONNX .pb tensor, or numbers as text.",
        ),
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
    It also finds reversed axes, a header, scaled integers, noise and a few wrong values.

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
    data, text = load_dump(dump, patterns or ())
    text_dtype, rounding = (text.dtype, text.rounding) if text else (None, 0.0)
    if text and rounding and 0 < tolerance < _MOST_FOR_DIGITS:
        tolerance = min(
            tolerance + rounding / _root_mean_square(data.view(text.dtype.to_numpy())), _MOST_FOR_DIGITS
        )
    matches = find_matches(data, reference, fmt, sizes=extents, tolerance=tolerance)
    if not matches:
        count = math.prod(extents.values())
        is_short = data.size < count * text.dtype.size if text else data.size < reference.size
        raise ArgumentError(
            f"no layout and dtype turn the reference ({spell_sizes(extents)}; {count:,} values) into these "
            f"{_amount(data.size, text_dtype)}; check that {'the dump is whole, and that ' * is_short}"
            "both come from the same input and the same layer, or raise --tolerance"
        )
    # What the printing explains is no noise of the engine's.
    matches = [replace(each, noise=None) if each.error <= rounding else each for each in matches]
    _report(matches, text_dtype, fmt.axes)


def _root_mean_square(values: Any) -> float:
    finite = values[abs(values) < math.inf].astype("float64")
    return math.sqrt(finite @ finite / finite.size)


def _amount(nbytes: int, text_dtype: DType | None) -> str:
    from restride._cli.output import counted

    return counted(nbytes // text_dtype.size, "number") if text_dtype else counted(nbytes, "byte")


def _report(matches: Sequence[Match], text_dtype: DType | None, axes: Sequence[str]) -> None:
    from restride._cli.output import print_table, say

    def values(match: Match) -> str:
        error = f", off by up to {match.error:.3g}" if match.error else ""
        notes = list(replace(match, header_bytes=0).notes)
        notes += [f"after a header of {_amount(match.header_bytes, text_dtype)}"] * bool(match.header_bytes)
        notes += [f"followed by {_amount(match.spare_bytes, text_dtype)}"] * bool(match.spare_bytes)
        return "; ".join([_VALUES.get(match.values, match.values) + error, *notes])

    rows = [(str(match.format), values(match), " ".join(match.presets)) for match in matches]
    print_table(("format", "values", "presets"), rows)
    if text_dtype:
        say(f"Text has no dtype; these numbers were read as {text_dtype}.")
    # A preset may have an axis that the reference lacks, and is no other layout for that.
    if len({re.sub(f"(?i)[0-9]*[^0-9{''.join(axes)}]", "", match.format.layout) for match in matches}) > 1:
        say(
            "These sizes cannot tell them apart. Give every axis more than one element and more than one block."
        )
