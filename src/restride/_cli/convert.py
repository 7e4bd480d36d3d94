"""`restride convert`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from restride._cli import options
from restride._cli.parsing import read_numbers, read_sizes
from restride._errors import ArgumentError

if TYPE_CHECKING:
    from restride._files.convert import Job


def convert(
    source: Annotated[
        Path, Argument(metavar="IN", help="A .npy, .npz, .safetensors, raw .bin or picture file.")
    ],
    target: Annotated[
        Path, Argument(metavar="OUT", help="The file to write, of any of those kinds. It may be IN.")
    ],
    src: Annotated[
        str | None,
        Option("--from", metavar="LAYOUT", help="IN's layout. A picture or a recorded tensor needs none."),
    ] = None,
    dst: Annotated[
        str | None,
        Option("--to", metavar="LAYOUT", help="OUT's layout or preset. For a picture, HWC by default."),
    ] = None,
    src_dtype: options.SourceDType = None,
    dtype: options.DType = None,
    sizes: options.Sizes = None,
    patterns: options.Patterns = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rounding: options.RoundingMode = options.Rounding.nearest,
    saturate: options.Saturate = False,
    device: options.Device = "cpu",
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only errors and warnings.")] = False,
) -> None:
    """Convert the tensors in a file to another layout and dtype.

    Of many tensors, those whose rank fits --from are converted and the others are copied. A .safetensors
    output records each tensor's format, so converting it back needs only --to.

    \b
      restride convert photo.jpg input.bin --to NCHW4c --dtype float16 --std 255
      restride convert model.safetensors packed.safetensors --from OIHW --to mnn.conv
      restride convert dump.bin x.npy --from NCHW4c --from-dtype float16 --size N=1,C=3,H=8,W=8 --to NCHW
    """
    from restride._cli.output import progress_bar
    from restride._dtypes import as_dtype
    from restride._files.convert import convert_file
    from restride._files.kinds import kind_to_write
    from restride._files.request import Request
    from restride._formats import Format
    from restride._runtime.devices import read_device

    if dst is None and not kind_to_write(target)[0].is_picture:
        raise ArgumentError(
            "give the layout to convert to, as in --to NCHW4c; `restride formats` lists presets"
        )
    src_format = None if src is None else Format(src)
    request = Request(
        Format("HWC" if dst is None else dst),
        src_format,
        src_dtype=None if src_dtype is None else as_dtype(src_dtype),
        dtype=None if dtype is None else as_dtype(dtype),
        sizes=read_sizes(sizes, src_format),
        patterns=tuple(patterns or ()),
        mean=read_numbers("--mean", mean),
        std=read_numbers("--std", std),
        rounding=rounding.value,
        saturate=saturate,
        device="cpu" if read_device(device).kind == "cpu" else device,
    )
    with progress_bar(is_wanted=not quiet) as progress:
        jobs = convert_file(source, target, request, progress)
    _warn_about_units(jobs, request.mean)
    if not quiet:
        _summarise(jobs, target)


def _warn_about_units(jobs: Sequence[Job], mean: Sequence[float] | None) -> None:
    from restride._cli.output import say

    has_pixels = any(job.change and job.change.src.dtype == "uint8" for job in jobs)
    if has_pixels and mean and all(0 < value < 1 for value in mean):
        say(
            "restride: warning: --mean and --std are in the source's units, here 0 to 255; "
            f"you may have meant {mean[0]:g}*255",
            stderr=True,
        )


def _summarise(jobs: Sequence[Job], target: Path) -> None:
    from restride._cli.output import counted, print_table, say

    rows = [
        (
            job.result.name,
            f"{job.change.src.layout} {job.change.src.dtype} {job.change.src.shape(job.change.sizes)}",
            f"{job.change.dst.layout} {job.change.dst.dtype} {job.result.shape}",
        )
        for job in jobs
        if job.change
    ]
    print_table(("tensor", "from", "to"), rows)
    copied = f" and copied {len(jobs) - len(rows):,}" if len(jobs) > len(rows) else ""
    say(
        f"Converted {counted(len(rows), 'tensor')}{copied}; wrote {target.stat().st_size:,} bytes to {target}"
    )
