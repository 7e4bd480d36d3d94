"""One tensor from a file of any kind, as bytes in memory."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from restride._base.dtypes import DType
from restride._cli.files import onnx_tensors, printed
from restride._cli.files.convert import concerning, reader_for
from restride._cli.files.kinds import KINDS, RAW, Kind, kind_to_read, open_to_read, opened
from restride._cli.files.region import Region
from restride._cli.files.request import check_is_array, read_as
from restride._cli.files.selection import only
from restride._cli.files.tensors import FileTensor, FormatRecord
from restride._cli.files.transfer import copy_tensor
from restride._cli.text import quoted_path
from restride._format.formats import Format
from restride._format.storage import Sizes

TEXT = Kind(printed.read, None)
_MORE_KINDS = {".pb": Kind(onnx_tensors.read, None), **dict.fromkeys(printed.SUFFIXES, TEXT)}
_SNIFFED_BYTES = 4096


def load_tensor(
    path: Path, patterns: Sequence[str], src: Format | None, dtype: DType | None, sizes: Sizes
) -> tuple[NDArray[np.uint8], FormatRecord]:
    kind = _MORE_KINDS.get(path.suffix.lower()) or kind_to_read(path)
    with _one_tensor(path, kind, patterns, sizes) as tensor:
        record = read_as(tensor, src, dtype, sizes)
        return _bytes_of(tensor), record


def load_dump(path: Path, patterns: Sequence[str]) -> tuple[NDArray[np.uint8], printed.PrintedTensor | None]:
    """With how its numbers were read, if it is text."""
    with _one_tensor(path, _kind_of_dump(path), patterns, {}) as tensor:
        check_is_array(tensor)
        return _bytes_of(tensor), tensor if isinstance(tensor, printed.PrintedTensor) else None


def _kind_of_dump(path: Path) -> Kind:
    """Engines name their dumps in many ways, so a file of no known kind is raw, unless it looks like text."""
    if kind := (KINDS | _MORE_KINDS).get(path.suffix.lower()):
        return kind
    with open_to_read(path) as file:
        return TEXT if printed.is_text(file.read(_SNIFFED_BYTES)) else RAW


@contextmanager
def _one_tensor(path: Path, kind: Kind, patterns: Sequence[str], sizes: Sizes) -> Iterator[FileTensor]:
    with opened(path, reader_for(kind, sizes)) as (tensors, _), concerning(quoted_path(path)):
        yield only(tensors, patterns if kind.holds_many else ())


def _bytes_of(tensor: FileTensor) -> NDArray[np.uint8]:
    """In C order and the machine's byte order."""
    if not tensor.is_fortran and not tensor.is_byte_swapped:
        with tensor.open() as region:
            return region.read(0, region.nbytes)
    memory = io.BytesIO()
    for _ in copy_tensor(tensor, Region(memory, 0, tensor.nbytes)):
        pass
    return np.frombuffer(memory.getvalue(), np.uint8)
