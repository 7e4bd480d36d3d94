"""NumPy's .npy: a magic string, a Python literal that describes the array, then its bytes.

NumPy's own reader takes the header's length on trust, and cannot read back the float8_e5m2 that it writes.
"""

from __future__ import annotations

import ast
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from restride._base.dtypes import DTYPES, DType, as_dtype
from restride._base.errors import ArgumentTypeError, FileError
from restride._cli.files.region import Region, length_of, unreadable
from restride._cli.files.tensors import (
    Contents,
    FileTensor,
    Header,
    Regions,
    in_place,
    is_shape,
    name_after,
    quoted,
)

_MAGIC = b"\x93NUMPY"
_LENGTH_BYTES = {1: 2, 2: 4, 3: 4}
_MAX_HEADER_BYTES = 1 << 16
_FLOAT8_E5M2 = ("<f1", "|f1")


def read(file: IO[bytes]) -> Contents:
    try:
        return Contents([read_array(file, length_of(file), name_after(file))])
    except FileError as error:
        raise unreadable(file, str(error)) from None


def read_array(stream: IO[bytes], length: int, name: str) -> FileTensor:
    """The array in a stream of `length` bytes, which is left at the start of the data."""
    fields = _read_fields(stream)
    dtype, is_byte_swapped = _read_dtype(fields["descr"])
    header = Header(name, dtype, tuple(fields["shape"]))
    start = stream.tell()
    if length - start < header.nbytes:
        raise FileError(
            f"it is truncated: {dtype} of shape {header.shape} takes {header.nbytes:,} bytes, "
            f"but only {length - start:,} follow the header"
        )
    if length - start > header.nbytes:
        raise FileError(
            f"{length - start - header.nbytes:,} bytes follow the array; save each array to a file of its own"
        )
    return FileTensor(
        name,
        dtype,
        header.shape,
        open=in_place(stream, start, header.nbytes),
        is_byte_swapped=is_byte_swapped,
        is_fortran=fields["fortran_order"] and header.nbytes > 0 and sum(n > 1 for n in header.shape) > 1,
    )


def _read_fields(stream: IO[bytes]) -> dict[str, Any]:
    lead = stream.read(len(_MAGIC) + 2)
    if len(lead) < len(_MAGIC) + 2 or not lead.startswith(_MAGIC):
        raise FileError("it is not in the .npy format" if lead else "it is empty")
    version = lead[len(_MAGIC)]
    if version not in _LENGTH_BYTES:
        raise FileError(f"it has .npy version {version}, but only 1 to 3 are known")
    length = int.from_bytes(stream.read(_LENGTH_BYTES[version]), "little")
    if length > _MAX_HEADER_BYTES:
        raise FileError(f"its header claims {length:,} bytes; the limit is {_MAX_HEADER_BYTES:,}")
    header = stream.read(length)
    if len(header) < max(length, 1):
        raise FileError("it is truncated within its header")
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Python 2 wrote shapes as (3L, 4L).
        text = re.sub(r"(?<=[0-9])L(?=[,)])", "", header.decode("utf-8" if version == 3 else "latin-1"))
        match ast.literal_eval(text):
            case {"descr": _, "fortran_order": bool(), "shape": shape} as fields if is_shape(shape):
                return dict(fields)
    raise FileError("its header is damaged: it does not give a dtype, an order and a possible shape")


def _read_dtype(description: Any) -> tuple[DType, bool]:
    if description in _FLOAT8_E5M2:
        return DTYPES["float8_e5m2"], False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dtype = npy_format.descr_to_dtype(description)
    except (TypeError, ValueError, LookupError, SyntaxError, OverflowError, RecursionError):
        raise FileError(f"its dtype {quoted(description)} is unknown") from None
    if dtype.hasobject:
        raise FileError("it holds pickled Python objects, which are never loaded; save an array of numbers")
    try:
        known = as_dtype(dtype)
    except ArgumentTypeError:
        # Such as the strings that label the other arrays of an .npz: they can still be copied.
        known = DType(str(dtype), 8 * dtype.itemsize, "opaque", numpy_dtype=dtype)
    return known, known.numpy_dtype is None and not dtype.isnative


def write(file: IO[bytes], headers: Sequence[Header], metadata: Mapping[str, str]) -> Regions:
    [header] = headers
    yield header, Region(file, file.write(preamble(header)), header.nbytes)


def preamble(header: Header) -> bytes:
    """All that comes before the data. The format has no names for bfloat16 and float8, so they are void."""
    if header.dtype.bits % 8:
        raise FileError(f"NumPy's files cannot hold {quoted(header.name)}, whose dtype is {header.dtype}")
    dtype = (
        np.dtype(f"V{header.dtype.bits // 8}") if header.dtype.needs_ml_dtypes else header.dtype.to_numpy()
    )
    stream = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": header.shape}
    try:
        npy_format.write_array_header_1_0(stream, fields)
    except ValueError:
        raise FileError(f"the dtype of {quoted(header.name)} does not fit a .npy header") from None
    return stream.getvalue()
