"""Moving one tensor from its file to another, in bounded memory."""

from __future__ import annotations

import string
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from restride._api import permute
from restride._base.errors import FileError
from restride._cli.files.boxes import FileBox, cut_into_boxes, with_layout
from restride._cli.files.region import COPY_BYTES, Region, scratch_region
from restride._cli.files.tensors import FileTensor, in_place, quoted
from restride._describe.conversion import CHANNELS
from restride._format.formats import Format, storage_of
from restride._format.notation import Layout
from restride._format.storage import Sizes
from restride._plan import Options, convert

BOX_BYTES = 128 << 20
MOVABLE_BITS = (8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Change:
    """The arguments of `convert` for one tensor. Both formats have their dtypes, and every axis its size."""

    src: Format
    dst: Format
    sizes: Sizes
    options: Options = field(default_factory=Options)
    device: str = "cpu"


def convert_tensor(tensor: FileTensor, change: Change, target: Region) -> Iterator[int]:
    """Yields the bytes written, box by box."""
    target.reserve()
    for box, data in converted_boxes(tensor, change, target.file):
        target.scatter(box.writes, data)
        del data  # before the next box is made
        yield box.writes.buffer_bytes


def converted_boxes(
    tensor: FileTensor, change: Change, beside: IO[bytes]
) -> Iterator[tuple[FileBox, NDArray[np.uint8]]]:
    """Each box with the bytes of its result. A scratch file, if one is needed, goes on the disk of `beside`."""
    src = _as_it_lies(tensor, change.src)
    if src is None:
        with scratch_region(tensor.nbytes, beside=beside) as copy:
            for _ in copy_tensor(tensor, copy):
                pass
            copy.file.flush()
            ordered = replace(
                tensor, open=in_place(copy.file, 0, copy.nbytes), is_fortran=False, is_byte_swapped=False
            )
            yield from converted_boxes(ordered, change, beside)
        return
    with tensor.open() as source:
        for box in cut_into_boxes(src, change.dst, change.sizes, BOX_BYTES):
            yield box, _convert_box(_elements(tensor, source.gather(box.reads)), box, change)


def copy_tensor(tensor: FileTensor, target: Region) -> Iterator[int]:
    """The same array, in C order and the machine's byte order. Yields the bytes written, piece by piece."""
    if tensor.is_fortran or tensor.is_byte_swapped:
        shape = tuple(extent for extent in tensor.shape if extent != 1) if tensor.is_fortran else None
        yield from _reorder(replace(tensor, shape=shape or (tensor.nbytes * 8 // tensor.dtype.bits,)), target)
        return
    with tensor.open() as source:
        for offset in range(0, tensor.nbytes, COPY_BYTES):
            length = min(COPY_BYTES, tensor.nbytes - offset)
            target.write(offset, source.read(offset, length))
            yield length


def _reorder(tensor: FileTensor, target: Region) -> Iterator[int]:
    axes = string.ascii_uppercase[: len(tensor.shape)]
    if len(axes) < len(tensor.shape) or tensor.dtype.bits not in MOVABLE_BITS:
        raise FileError(f"cannot reorder {quoted(tensor.name)} from Fortran order; save it in C order")
    plain = Format(axes, tensor.dtype)
    return convert_tensor(tensor, Change(plain, plain, dict(zip(axes, tensor.shape, strict=True))), target)


def _as_it_lies(tensor: FileTensor, fmt: Format) -> Format | None:
    """Fortran order reverses the pieces. None if the array's dimensions are not the pieces."""
    if not tensor.is_fortran:
        return fmt
    storage = storage_of(fmt)
    pieces = storage.layout.pieces
    if len(tensor.shape) != len(pieces) or storage.is_texture or storage.element.bits < 8:
        return None
    return with_layout(fmt, str(Layout(pieces[::-1])))


def _elements(tensor: FileTensor, data: NDArray[np.uint8]) -> NDArray[Any]:
    return data.view(tensor.dtype.to_numpy().newbyteorder()) if tensor.is_byte_swapped else data


def _convert_box(x: Any, box: FileBox, change: Change) -> NDArray[np.uint8]:
    def in_box(values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if values is None or len(values) == 1:
            return values
        return values[box.indices[CHANNELS].start : box.indices[CHANNELS].stop] or values[:1]

    # Left to itself, the engine would convert on whichever side makes fewer bytes cross the bus.
    options = change.options._replace(
        dtype=None, sizes=box.sizes, mean=in_box(change.options.mean), std=in_box(change.options.std)
    )
    return host_bytes(convert(placed_on(change.device, x), box.src, box.dst, options))


def placed_on(device: str, buffer: NDArray[Any]) -> Any:
    return buffer if device == "cpu" else permute(buffer, [0], device=device)


def host_bytes(array: Any) -> NDArray[np.uint8]:
    if not isinstance(array, np.ndarray):
        array = permute(array, range(len(array.shape)), device="cpu")
    return np.asarray(array).reshape(-1).view(np.uint8)
