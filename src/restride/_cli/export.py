"""`restride export`."""

from __future__ import annotations

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from restride._base.errors import ArgumentError
from restride._cli import options
from restride._cli.parsing import read_numbers, read_sizes

if TYPE_CHECKING:
    from restride._format.formats import Format

_QUANT = re.compile(r"([^\s:]+)(?::([^\s:]+))?(?:\s+per\s+([A-Za-z]:[0-9]{1,18}(?:,[A-Za-z]:[0-9]{1,18})*))?")


class TargetName(StrEnum):
    c = "c"
    cuda = "cuda"
    opencl = "opencl"


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the files. It is made if need be.")],
    name: Annotated[str, Option("--name", metavar="NAME", help="Of the function and the files.")],
    dst: Annotated[str, Option("--to", metavar="LAYOUT", help="The result's layout or preset.")],
    src: Annotated[str, Option("--from", metavar="LAYOUT", help="The source's layout or preset.")],
    src_dtype: options.SourceDType = None,
    dtype: options.DType = None,
    sizes: options.Sizes = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rounding: options.RoundingMode = options.RoundingName.nearest,
    saturate: options.Saturate = False,
    src_quant: Annotated[
        str | None, Option("--from-quant", metavar="QUANT", help="As --quant, for the source.")
    ] = None,
    dst_quant: Annotated[
        str | None,
        Option(
            "--quant",
            metavar="QUANT",
            help="The result's SCALE[:ZERO_POINT]. A dtype stands for an array that becomes an argument: \"float32 "
            'per O:1" is a scale for each O, and "float16:uint8 per N:1,K:32" a pair for each 32 of a row.',
        ),
    ] = None,
    target: Annotated[TargetName, Option("--target", help="c is for CPUs.")] = TargetName.c,
    test: Annotated[bool, Option("--test", help="Add a program that checks the code where it runs.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a conversion as C, CUDA or OpenCL that needs no Python.

    The extents that --size leaves open become arguments.

    \b
      restride export out --name pack --from NHWC --from-dtype uint8 --to NCHW4c --dtype float16 --size C=3
    """
    import restride
    from restride._cli.output import say
    from restride._cli.pointers import read_format
    from restride._format.formats import Format

    source = Format(read_format(src), src_dtype)
    if source.dtype is None:
        raise ArgumentError("give the source's dtype, as in --from-dtype float32")
    written = restride.export(
        folder,
        _with_quant(source, "--from-quant", src_quant),
        _with_quant(read_format(dst), "--quant", dst_quant),
        name=name,
        dtype=dtype,
        sizes=read_sizes(sizes, source),
        mean=read_numbers("--mean", mean),
        std=read_numbers("--std", std),
        rounding=rounding.value,
        saturate=saturate,
        target=target.value,
        test=test,
    )
    if not quiet:
        say(f"Wrote {', '.join(map(str, written))}")


def _with_quant(fmt: Format, option: str, text: str | None) -> Format:
    import numpy as np

    from restride._base.dtypes import as_dtype
    from restride._format.formats import Format
    from restride._format.quant import Quant

    if text is None:
        return fmt
    found = _QUANT.fullmatch(text.strip())
    if not found or any(word and word[0].isalpha() for word in found.groups()[:2]) != bool(found[3]):
        raise ArgumentError(
            f'cannot read {option} {text!r}; write numbers as in 0.5:128, and arrays as in "float32:uint8 per O:1"'
        )
    block = {axis.upper(): int(extent) for axis, extent in re.findall(r"(\w):(\d+)", found[3] or "")}

    def value(word: str | None) -> Any:
        if word and word[0].isalpha():
            return np.ones((1,) * len(block), as_dtype(word).to_numpy())
        if word and re.fullmatch("-?[0-9]{1,20}", word):
            return int(word)
        numbers = read_numbers(option, word) or (None,)
        if len(numbers) > 1:
            raise ArgumentError(f"{option} has the list {word}; give one number, or a dtype for an array")
        return numbers[0]

    return Format(fmt, quant=Quant(value(found[1]), value(found[2]), block))
