"""`export` and `export_frame`: their arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._export.cpu import Cpu
from restride._export.cuda import CudaLanguage
from restride._export.folder import write_files
from restride._export.frame_arguments import read_form, read_taking
from restride._export.frames import FrameSubject
from restride._export.language import Language
from restride._export.names import check_is_free, read_name
from restride._export.opencl import OpenClLanguage
from restride._export.self_test import self_test
from restride._export.subject import Subject
from restride._export.tensors import TensorSubject
from restride._format.formats import Format, as_format
from restride._frames.api import Channels
from restride._frames.form import read_orientation
from restride._plan import Options
from restride._runtime.cpu.float_mode import in_default_float_mode

_LANGUAGES: Mapping[str, type[Language]] = {each.target: each for each in (Cpu, CudaLanguage, OpenClLanguage)}


@in_default_float_mode
def export(
    folder: str | os.PathLike[str],
    src: str | Format,
    dst: str | Format,
    *,
    name: str,
    dtype: Any = None,
    sizes: Mapping[str, int] | None = None,
    mean: Any = None,
    std: Any = None,
    rounding: Literal["nearest", "toward_zero"] = "nearest",
    saturate: bool = False,
    target: Literal["c", "cuda", "opencl"] = "c",
    test: bool = False,
) -> list[Path]:
    """Write a conversion as source code that needs no Python, and return the files, the header first.

    Args:
        folder: Where to write. It is made if need be. Only files of an earlier export are replaced.
        src: The source's format, with its dtype.
        dst: The result's format. An array in the `Quant` of either becomes an argument, and only its dtype counts.
        name: Of the function and of the files; a C identifier.
        dtype: The result's dtype, as for `convert`.
        sizes: The extents to fix. The others become arguments, in the order of the source's axes.
        mean: As for `convert`. It becomes a constant.
        std: Likewise.
        rounding: As for `convert`.
        saturate: Likewise.
        target: "c" for CPUs, "cuda" or "opencl".
        test: Whether to add a program that checks the code on the machine that runs it.
    """
    options = Options(dtype, sizes, mean, std, rounding, saturate, checks_units=True)
    return _write(folder, TensorSubject(as_format(src), as_format(dst), options), name, target, test)


@in_default_float_mode
def export_frame(
    folder: str | os.PathLike[str],
    pixel_format: str,
    dst: str | Format,
    *,
    name: str,
    matrix: str | None = None,
    range: str | None = None,
    rotate: int = 0,
    mirror: bool = False,
    channels: Channels = "rgb",
    size: Sequence[int] | None = None,
    fit: Literal["stretch", "letterbox", "cover"] = "stretch",
    border: float | Sequence[float] | None = None,
    interpolation: Literal["bilinear", "nearest"] = "bilinear",
    mean: Any = None,
    std: Any = None,
    dtype: Any = None,
    target: Literal["c", "cuda", "opencl"] = "c",
    test: bool = False,
) -> list[Path]:
    """Write `from_frame` of one frame as source code, and return the files, the header first.

    The planes, their strides, the frame's size and the crop become arguments.

    Args:
        folder: As for `export`.
        pixel_format: As for `Frame`.
        dst: Any format with the axes C, H and W.
        name: As for `export`.
        matrix: As for `Frame`.
        range: Likewise.
        rotate: Likewise.
        mirror: Likewise.
        channels: As for `from_frame`.
        size: The result's (width, height). By default they are arguments too.
        fit: As for `from_frame`.
        border: What lies around a letterboxed picture. The crop must lie within the frame.
        interpolation: "bilinear" or "nearest".
        mean: As for `from_frame`.
        std: Likewise.
        dtype: Likewise.
        target: As for `export`.
        test: Likewise.
    """
    form = read_form(pixel_format, matrix, range, read_orientation(rotate, mirror))
    taking = read_taking(form, channels, size, fit, border, interpolation)
    options = Options(dtype, mean=mean, std=std, checks_units=not form.pixels.is_data)
    return _write(folder, FrameSubject(form, taking, as_format(dst), options), name, target, test)


def _write(folder: object, subject: Subject, name: str, target: str, test: bool) -> list[Path]:
    if not isinstance(folder, (str, os.PathLike)):
        raise ArgumentTypeError(f"folder must be a path, not {folder!r}")
    if not isinstance(target, str) or target not in _LANGUAGES:
        raise ArgumentError(f'target is {target!r}; choose "c", "cuda" or "opencl"')
    language = _LANGUAGES[target](subject, read_name(name), has_test=bool(test))
    files = language.files() | (self_test(language) if test else {})
    check_is_free(name, files.values())
    return write_files(Path(folder), files)
