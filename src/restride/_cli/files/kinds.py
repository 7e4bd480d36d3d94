"""The kinds of file, told apart by their extensions."""

from __future__ import annotations

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from restride._cli.files import npy, npz, pictures, raw, safetensors
from restride._cli.files.region import reason, unreadable
from restride._cli.files.replacing import unwritable
from restride._cli.files.tensors import Contents, Reader, Writer


class Kind(NamedTuple):
    read: Reader
    write: Writer | None
    holds_many: bool = False
    encoding: str | None = None
    """A picture's format, as Pillow names it."""
    keeps_records: bool = False


def _picture(encoding: str) -> Kind:
    return Kind(pictures.read, partial(pictures.write, encoding=encoding), encoding=encoding)


RAW = Kind(raw.read, raw.write)
KINDS = {
    ".npy": Kind(npy.read, npy.write),
    ".npz": Kind(npz.read, npz.write, holds_many=True),
    ".safetensors": Kind(safetensors.read, safetensors.write, holds_many=True, keeps_records=True),
    **dict.fromkeys((".bin", ".raw"), RAW),
    ".png": _picture("PNG"),
    **dict.fromkeys((".jpg", ".jpeg"), _picture("JPEG")),
    **dict.fromkeys((".tif", ".tiff"), _picture("TIFF")),
    ".webp": _picture("WEBP"),
    ".bmp": _picture("BMP"),
    ".ppm": _picture("PPM"),
    ".pgm": _picture("PGM"),
    ".gif": Kind(pictures.read, None, encoding="GIF"),
}
_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt")


def is_raw(path: Path) -> bool:
    """For frames, whose files are named in many ways: .yuv, .nv12, .rgba."""
    suffix = path.suffix.lower()
    return KINDS.get(suffix, RAW) is RAW and suffix not in _PICKLES


def kind_to_read(path: Path) -> Kind:
    suffix = path.suffix.lower()
    if suffix in KINDS:
        return KINDS[suffix]
    problem = f"the extension must be one of {' '.join(KINDS)}"
    if suffix in _PICKLES:
        problem = "pickles are never loaded; save the tensors as .safetensors"
    elif (path / "config.json").is_file():
        problem = (
            "it is a model's folder; name one of its shards, give only --dtype, or use `restride repack`"
        )
    elif suffix == ".gguf":
        problem = "`restride dequantize` turns its tensors into a .safetensors file"
    elif suffix in (".yuv", ".nv12", ".nv21", ".rgb", ".rgba"):
        problem = "raw frames need --pixel-format, --width and --height"
    raise unreadable(path, problem)


def kind_to_write(path: Path) -> tuple[Kind, Writer]:
    kind = KINDS.get(path.suffix.lower())
    if kind is None or kind.write is None:
        choices = " ".join(suffix for suffix, kind in KINDS.items() if kind.write)
        raise unwritable(path, f"the extension must be one of {choices}")
    return kind, kind.write


def open_to_read(path: Path) -> IO[bytes]:
    with _reading(path):
        # Opening a pipe would wait for its other end.
        if not stat.S_ISREG(path.stat().st_mode):
            raise unreadable(path, "it is a folder, a pipe or a device; name a file")
        return path.open("rb")


@contextmanager
def opened(path: Path, read: Reader) -> Iterator[Contents]:
    """A file's tensors, whose data can be read until the block ends."""
    with open_to_read(path) as file:
        with _reading(path):
            contents = read(file)
        yield contents


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, reason(error)) from None
