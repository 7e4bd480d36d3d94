"""What every kind of file has in common."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeGuard

from numpy.typing import NDArray

from restride._base.arguments import MAX_BYTES
from restride._base.arithmetic import ceil_div
from restride._base.dtypes import UINT8, DType, as_dtype
from restride._cli.files.region import Region
from restride._format.formats import Format, storage_of
from restride._format.storage import Sizes

MAX_RANK = 64


class FormatRecord(NamedTuple):
    """What an array's shape does not say: its format, with the dtype, and its logical extents."""

    format: Format
    sizes: Sizes


class OpaqueMember(NamedTuple):
    """A member of an .npz that is no array, such as a pickle. Its bytes can only be copied to another .npz."""

    filename: str
    problem: str


@dataclass(frozen=True)
class Header:
    """A tensor without its data."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    record: FormatRecord | None = None
    foreign: OpaqueMember | None = None

    @classmethod
    def of(cls, name: str, record: FormatRecord) -> Header:
        dtype = storage_of(record.format).element
        return cls(name, dtype if dtype.bits >= 8 else UINT8, record.format.shape(record.sizes), record)

    @property
    def nbytes(self) -> int:
        return ceil_div(math.prod(self.shape) * self.dtype.bits, 8)


@dataclass(frozen=True, kw_only=True)
class FileTensor(Header):
    """A tensor in an open file."""

    open: Callable[[], AbstractContextManager[Region]]
    is_byte_swapped: bool = False
    is_fortran: bool = False
    is_raw: bool = False
    """The file says nothing of dtype or shape, so these are those of its bytes."""
    frame_levels: DType | None = None
    """For decoded frames, which are floats: the dtype whose range their values have."""


class Contents(NamedTuple):
    tensors: Sequence[FileTensor]
    metadata: Mapping[str, str] = {}


Reader = Callable[[IO[bytes]], Contents]

Regions = Generator[tuple[Header, Region], None, None]
"""Each tensor with the region to fill before asking for the next. The file is complete when they run out."""

Writer = Callable[[IO[bytes], Sequence[Header], Mapping[str, str]], Regions]


def in_place(file: IO[bytes], start: int, nbytes: int) -> Callable[[], AbstractContextManager[Region]]:
    return lambda: nullcontext(Region(file, start, nbytes))


def in_memory(name: str, values: NDArray[Any]) -> FileTensor:
    """For a file that had to be decoded as a whole."""
    data = io.BytesIO(values.tobytes())
    return FileTensor(name, as_dtype(values.dtype), values.shape, open=in_place(data, 0, values.nbytes))


def name_after(file: IO[bytes]) -> str:
    """For the one tensor of a file that has no names."""
    return Path(file.name).stem.encode(errors="replace").decode()


def is_shape(value: object) -> TypeGuard[Sequence[int]]:
    """Whether a value from a file's header is a shape that an array could have."""
    return (
        isinstance(value, (list, tuple))
        and len(value) <= MAX_RANK
        and all(type(extent) is int and 0 <= extent <= MAX_BYTES for extent in value)
        and math.prod(extent for extent in value if extent) <= MAX_BYTES
    )


def quoted(value: object) -> str:
    """A name or a value from a file, short and on one line."""
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."
