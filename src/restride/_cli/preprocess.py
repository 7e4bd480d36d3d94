"""`restride preprocess`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from restride._cli import options

_MAX_PROBLEMS = 5


class FileKind(StrEnum):
    npz = "npz"
    safetensors = "safetensors"
    npy = "npy"
    bin = "bin"


def preprocess(
    source: Annotated[
        Path, Argument(metavar="IN", help="A folder of pictures, with its subfolders, or one picture.")
    ],
    target: Annotated[Path, Argument(metavar="OUT_DIR", help="Where cat.jpg becomes cat.jpg.npz.")],
    config: Annotated[
        Path, Option("--config", metavar="PATH", help="A model's folder, or its preprocessor_config.json.")
    ],
    dst: Annotated[
        str | None, Option("--to", metavar="FORMAT", help="That of pixel_values; by default NCHW.")
    ] = None,
    dtype: Annotated[
        str | None, Option("--dtype", metavar="DTYPE", help="Theirs; by default float32.")
    ] = None,
    kind: Annotated[
        FileKind,
        Option("--as", case_sensitive=False, help="The kind of file. npy and bin hold only pixel_values."),
    ] = FileKind.npz,
    device: options.Device = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Make a model's input of each picture, as its Hugging Face processor would.

    \b
      restride preprocess photos inputs --config vit-base-patch16-224
    """
    from restride._base.errors import FileError
    from restride._cli.files.picture_folder import preprocess_folder
    from restride._cli.output import counted, progress_bar, say
    from restride._frames import preprocessor

    process = preprocessor(config, dst, dtype=dtype, device=device)
    with progress_bar(is_wanted=not quiet, counts_bytes=False) as progress:
        written, problems = preprocess_folder(source, target, process, f".{kind.value}", progress)
    if written and not quiet:
        say(f"Wrote the inputs of {counted(written, 'picture')} to {target}")
    if problems:
        raise FileError(
            f"left out {counted(len(problems), 'picture')}: {'; '.join(problems[:_MAX_PROBLEMS])}"
        )
