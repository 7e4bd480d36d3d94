"""`restride convert`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from restride._base.errors import ArgumentError
from restride._cli import frame_options, options
from restride._cli.frame_options import is_source_the_frame, refuse_given
from restride._cli.parsing import read_integers, read_numbers, read_sizes

if TYPE_CHECKING:
    from restride._cli.files.convert import FileJob
    from restride._cli.files.request import FileRequest


def convert(
    source: Annotated[
        Path,
        Argument(
            metavar="IN",
            help="A .npy, .npz, .safetensors, raw .bin or picture file, raw frames, or a model's folder.",
        ),
    ],
    target: Annotated[
        Path, Argument(metavar="OUT", help="The file to write, which may be IN; for a folder, a new folder.")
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
    excluded: options.Excluded = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rounding: Annotated[
        options.RoundingName | None,
        Option("--rounding", help="How a cast rounds; by default to nearest. Accepts what rounding loses."),
    ] = None,
    saturate: Annotated[
        bool, Option("--saturate", help="Clamp values that the result cannot hold, instead of refusing them.")
    ] = False,
    device: options.Device = "cpu",
    pixel_format: frame_options.PixelFormat = None,
    width: frame_options.Width = None,
    height: frame_options.Height = None,
    strides: frame_options.Strides = None,
    offsets: frame_options.Offsets = None,
    frame_bytes: frame_options.FrameBytes = None,
    matrix: frame_options.Matrix = None,
    range_: frame_options.Range = None,
    channels: frame_options.Channels = None,
    index: frame_options.Index = None,
    crop: frame_options.Crop = None,
    resize: frame_options.Resize = None,
    fit: frame_options.Fit = None,
    border: frame_options.Border = None,
    interpolation: frame_options.Interpolation = None,
    antialias: frame_options.Antialias = None,
    quiet: options.Quiet = False,
) -> None:
    """Convert the tensors in a file to another layout and dtype.

    Of many tensors, those whose rank fits --from are converted and the others are copied. A .safetensors
    output records each tensor's format, so converting it back needs only --to. A cast that would clamp values,
    or round them away, is refused unless --saturate or --rounding asks for that. With --dtype and no layouts,
    every float tensor of a file or of a model's folder is cast, and nothing else.

    \b
      restride convert photo.jpg input.bin --to NCHW4c --dtype float16 --std 255
      restride convert model.safetensors packed.safetensors --from OIHW --to mnn.conv
      restride convert llama llama-half --dtype float16 --exclude "*norm*"
      restride convert dump.bin x.npy --from NCHW4c --from-dtype float16 --size N=1,C=3,H=8,W=8 --to NCHW
      restride convert a.yuv a.png --pixel-format nv12 --width 1920 --height 1080 --matrix bt709 --range limited
    """
    from restride._base.dtypes import as_dtype
    from restride._cli.files.convert import convert_file
    from restride._cli.files.frames import RawFrames, read_frames, write_frames
    from restride._cli.files.kinds import kind_to_write
    from restride._cli.files.region import check_exists
    from restride._cli.files.request import FileRequest
    from restride._cli.output import progress_bar
    from restride._cli.pointers import read_format
    from restride._plan import Options
    from restride._runtime.devices import read_device

    describing = {
        "--width": width, "--height": height, "--stride": strides, "--offsets": offsets,
        "--frame-bytes": frame_bytes, "--matrix": matrix, "--range": range_, "--channels": channels,
    }  # fmt: skip
    picking = {
        "--frame": index, "--crop": crop, "--resize": resize,
        "--fit": fit, "--border": border, "--interpolation": interpolation, "--antialias": antialias,
    }  # fmt: skip
    reads_frames = pixel_format is not None and is_source_the_frame(source, target, src, dst)
    writes_frames = pixel_format is not None and not reads_frames
    if reads_frames:
        refuse_given({"--from": src, "--from-dtype": src_dtype}, "describes a tensor, but IN holds frames")
    elif writes_frames:
        refuse_given({"--to": dst, "--dtype": dtype}, "describes a tensor, but OUT holds frames")
        refuse_given(picking, "is for reading frames, but here they are written")
    else:
        refuse_given(describing | picking, "is for raw frames; give --pixel-format too")

    if not source.suffix:
        check_exists(source)
    needs_layout = (
        dst is None and not writes_frames and (source.is_dir() or not kind_to_write(target)[0].encoding)
    )
    if needs_layout and (dtype is None or any((src, src_dtype, sizes, mean, std, reads_frames))):
        raise ArgumentError(
            "give the layout to convert to, as in --to NCHW4c; `restride formats` lists presets"
        )
    src_format = None if src is None else read_format(src)
    request = FileRequest(
        read_format("HWC" if dst is None else dst),
        src_format,
        src_dtype=None if src_dtype is None else as_dtype(src_dtype),
        options=Options(
            None if dtype is None else as_dtype(dtype),
            read_sizes(sizes, src_format),
            read_numbers("--mean", mean),
            read_numbers("--std", std),
            (rounding or options.RoundingName.nearest).value,
            saturate,
        ),
        patterns=tuple(patterns or ()),
        device="cpu" if read_device(device).kind == "cpu" else device,
        may_round=rounding is not None,
        excluded=tuple(excluded or ()),
    )
    if needs_layout:
        _cast(source, target, request, quiet=quiet)
        return
    with progress_bar(is_wanted=not quiet) as progress:
        if pixel_format is None:
            jobs = convert_file(source, target, request, progress)
        else:
            steps = read_integers("--frame-bytes", frame_bytes, "2048*1632", 1)
            raw = RawFrames(
                pixel_format, width, height,
                read_integers("--stride", strides, "2048,1024,1024"),
                read_integers("--offsets", offsets, "0,2048*1088"),
                steps[0] if steps else None, matrix, range_, channels, index,
                _geometry(crop, resize, fit, border, interpolation, antialias),
            )  # fmt: skip
            jobs = (read_frames if reads_frames else write_frames)(source, target, raw, request, progress)
    if not quiet:
        _summarise(
            jobs, target, pixel_format if reads_frames else None, pixel_format if writes_frames else None
        )


def _cast(source: Path, target: Path, request: FileRequest, *, quiet: bool) -> None:
    from restride._cli.checkpoints.casting import cast_checkpoint
    from restride._cli.checkpoints.summary import say_what_else
    from restride._cli.files.casts import Cast
    from restride._cli.files.convert import convert_file
    from restride._cli.output import counted, progress_bar, say

    dtype, written = request.options.dtype, None
    if not dtype or dtype.kind != "float" or dtype.bits < 8:
        raise ArgumentError(
            f"without layouts, floats are cast to floats of 8 bits or more; for {dtype}, give --from and --to"
        )
    cast = Cast(dtype, request.patterns, request.excluded, request.options, request.device, request.may_round)
    with progress_bar(is_wanted=not quiet) as progress:
        if source.is_dir():
            jobs, written = cast_checkpoint(source, target, cast, progress)
        else:
            jobs = convert_file(source, target, cast, progress)
    if quiet:
        return
    count, nbytes = sum(1 for job in jobs if job.change), sum(job.result.nbytes for job in jobs)
    say(
        f"Cast {counted(count, 'tensor')} to {dtype} and copied {len(jobs) - count:,}; "
        f"wrote {nbytes:,} bytes of tensors to {target}"
    )
    if written:
        say_what_else(written)


def _geometry(
    crop: str | None,
    resize: str | None,
    fit: str | None,
    border: str | None,
    interpolation: str | None,
    antialias: bool | None,
) -> dict[str, object]:
    if resize is None:
        resizing = {
            "--fit": fit,
            "--border": border,
            "--interpolation": interpolation,
            "--antialias": antialias,
        }
        refuse_given(resizing, "needs --resize")
    borders = read_numbers("--border", border)
    arguments = {
        "crop": read_integers("--crop", crop, "0,0,640,480", 4),
        "size": read_integers("--resize", resize, "640x480", 2),
        "fit": fit and str(fit),
        "border": borders[0] if borders and len(borders) == 1 else borders,
        "interpolation": interpolation and str(interpolation),
        "antialias": antialias,
    }
    return {name: value for name, value in arguments.items() if value is not None}


def _summarise(jobs: Sequence[FileJob], target: Path, src_pixels: str | None, dst_pixels: str | None) -> None:
    """A side that holds frames is told by its pixel format."""
    from restride._cli.output import counted, print_table, say

    rows = [
        (
            job.result.name,
            src_pixels
            or f"{job.change.src.layout} {job.change.src.dtype} {job.change.src.shape(job.change.sizes)}",
            dst_pixels or f"{job.change.dst.layout} {job.change.dst.dtype} {job.result.shape}",
        )
        for job in jobs
        if job.change
    ]
    print_table(("tensor", "from", "to"), rows)
    copied = f" and copied {len(jobs) - len(rows):,}" if len(jobs) > len(rows) else ""
    say(
        f"Converted {counted(len(rows), 'tensor')}{copied}; wrote {target.stat().st_size:,} bytes to {target}"
    )
