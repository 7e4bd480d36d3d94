"""`restride export`."""

from __future__ import annotations

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from restride._base.errors import ArgumentError
from restride._cli import frame_options, options
from restride._cli.frame_options import refuse_given
from restride._cli.parsing import read_integers, read_numbers, read_sizes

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
    src: Annotated[
        str | None, Option("--from", metavar="LAYOUT", help="The source's layout or preset.")
    ] = None,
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
            'per O:1" is a scale for each O, and "float16:uint8 per N:1,K:32" a pair for each 32 of a row. End it with '
            '"half_away within -127:127" for the rounding and the limits of ncnn.',
        ),
    ] = None,
    pixel_format: Annotated[
        str | None,
        Option(
            "--pixel-format",
            metavar="NAME",
            help="In place of --from: the source is a frame, such as nv12. The options from here to --interpolation "
            "need it.",
        ),
    ] = None,
    matrix: frame_options.Matrix = None,
    range_: frame_options.Range = None,
    rotate: Annotated[
        int | None,
        Option("--rotate", metavar="DEGREES", help="The clockwise turn that makes a frame upright."),
    ] = None,
    mirror: Annotated[bool | None, Option("--mirror", help="Then exchange left and right.")] = None,
    channels: frame_options.Channels = None,
    resize: Annotated[
        str | None,
        Option("--resize", metavar="WIDTHxHEIGHT", help="The result's size; by default, arguments."),
    ] = None,
    fit: frame_options.Fit = None,
    border: frame_options.Border = None,
    interpolation: frame_options.Interpolation = None,
    antialias: Annotated[bool, Option("--antialias", hidden=True)] = False,
    crop: Annotated[str | None, Option("--crop", hidden=True)] = None,
    target: Annotated[TargetName, Option("--target", help="c is for CPUs.")] = TargetName.c,
    test: Annotated[bool, Option("--test", help="Add a program that checks the code where it runs.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a conversion as C, CUDA or OpenCL that needs no Python.

    The extents that --size leaves open become arguments.

    \b
      restride export out --name pack --from NHWC --from-dtype uint8 --to NCHW4c --dtype float16 --size C=3
      restride export out --name feed --pixel-format nv12 --matrix bt709 --range limited --to NCHW --resize 224x224
    """
    import restride
    from restride._cli.output import say
    from restride._cli.pointers import read_format
    from restride._format.formats import Format

    if antialias:
        raise ArgumentError(
            "--antialias cannot be exported, as it needs memory for its weights; leave it out"
        )
    refuse_given({"--crop": crop}, "is an argument of the exported function; leave it out")
    result = _with_quant(read_format(dst), "--quant", dst_quant)
    common: dict[str, Any] = {"name": name, "dtype": dtype, "target": target.value, "test": test}
    common |= {"mean": read_numbers("--mean", mean), "std": read_numbers("--std", std)}
    borders = read_numbers("--border", border)
    of_frames: dict[str, Any] = {
        "matrix": matrix, "range": range_, "rotate": rotate, "mirror": mirror, "channels": channels and channels.value,
        "resize": read_integers("--resize", resize, "224x224", 2),
        "fit": fit and fit.value, "border": borders[0] if borders and len(borders) == 1 else borders,
        "interpolation": interpolation and interpolation.value,
    }  # fmt: skip
    if pixel_format is not None:
        refuse_given(
            {"--size": sizes or None}, "is for tensors; for a frame, --resize gives the result's size"
        )
        of_tensors = {
            "--from": src, "--from-dtype": src_dtype, "--from-quant": src_quant, "--saturate": saturate or None,
            "--rounding": None if rounding == options.RoundingName.nearest else rounding,
        }  # fmt: skip
        refuse_given(of_tensors, "is for tensors, but the source is a frame")
        given = {
            key.replace("resize", "size"): value for key, value in of_frames.items() if value is not None
        }
        written = restride.export_frame(folder, pixel_format, result, **given, **common)
    else:
        refuse_given(
            {f"--{key}": value for key, value in of_frames.items()}, "is for frames; give --pixel-format"
        )
        if src is None:
            raise ArgumentError("give the source, as in --from NHWC or --pixel-format nv12")
        source = Format(read_format(src), src_dtype)
        if source.dtype is None:
            raise ArgumentError("give the source's dtype, as in --from-dtype float32")
        common |= {"sizes": read_sizes(sizes, source), "rounding": rounding.value, "saturate": saturate}
        written = restride.export(folder, _with_quant(source, "--from-quant", src_quant), result, **common)
    if not quiet:
        say(f"Wrote {', '.join(map(str, written))}")


def _with_quant(fmt: Format, option: str, text: str | None) -> Format:
    import numpy as np

    from restride._base.dtypes import as_dtype
    from restride._format.formats import Format
    from restride._format.quant import Quant, split_coding

    if text is None:
        return fmt
    values, coding = split_coding(text)
    found = _QUANT.fullmatch(values)
    if not found or any(word and word[0].isalpha() for word in found.groups()[:2]) != bool(found[3]):
        raise ArgumentError(
            f'cannot read {option} {text!r}; write numbers as in 0.5:128, and arrays as in "float32:uint8 per O:1"; '
            '"half_away" and "within -127:127" may follow, in that order'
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

    return Format(fmt, quant=Quant(value(found[1]), value(found[2]), block, **coding))
