"""NumPy's .npy: a magic string, a Python literal that describes the array, then its bytes.

NumPy parses the header, but we fetch it: NumPy takes its length on trust, has no public reader for version 3,
and cannot read back the float8_e5m2 that it writes.
"""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import IO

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

_LENGTH_BYTES = {1: 2, 2: 4, 3: 4}
_MAX_HEADER_BYTES = 1 << 16
_DAMAGED = "its header is damaged: it does not give a dtype, an order and a possible shape"
_FLOAT8_E5M2 = re.compile(rb"""(descr['"]\s*:\s*['"])[<|]f1(?=['"])""")


class NoArrayError(FileError):
    """The bytes may be sound, but they are not an array of numbers."""


def read(file: IO[bytes]) -> Contents:
    try:
        return Contents([read_array(file, length_of(file), name_after(file))])
    except FileError as error:
        raise unreadable(file, str(error)) from None


def read_array(stream: IO[bytes], length: int, name: str) -> FileTensor:
    """The array in a stream of `length` bytes, which is left at the start of the data."""
    shape, is_fortran, dtype, is_byte_swapped = _parse(*_read_header(stream))
    header = Header(name, dtype, shape)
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
        is_fortran=is_fortran and header.nbytes > 0 and sum(n > 1 for n in header.shape) > 1,
    )


def _read_header(stream: IO[bytes]) -> tuple[bytes, str]:
    """Its text and the text's encoding."""
    try:
        version, _ = npy_format.read_magic(stream)
    except ValueError:
        raise NoArrayError("it is not in the .npy format" if stream.tell() else "it is empty") from None
    if version not in _LENGTH_BYTES:
        raise FileError(f"it has .npy version {version}, but only 1 to 3 are known")
    length = int.from_bytes(stream.read(_LENGTH_BYTES[version]), "little")
    if length > _MAX_HEADER_BYTES:
        raise FileError(f"its header claims {length:,} bytes; the limit is {_MAX_HEADER_BYTES:,}")
    header = stream.read(length)
    if len(header) < max(length, 1):
        raise FileError("it is truncated within its header")
    return header, "utf-8" if version == 3 else "latin-1"


def _parse(header: bytes, encoding: str) -> tuple[tuple[int, ...], bool, DType, bool]:
    """The shape, whether it is in Fortran order, the dtype, and whether its bytes are swapped."""
    header, is_e5m2 = _FLOAT8_E5M2.subn(rb"\1|u1", header)
    try:
        # With escapes for what Latin-1 lacks, every header is one of version 2.
        header = header.decode(encoding).encode("latin-1", "backslashreplace")
        stream = io.BytesIO(len(header).to_bytes(4, "little") + header)
        with warnings.catch_warnings(action="ignore"):
            shape, is_fortran, dtype = npy_format.read_array_header_2_0(stream, max_header_size=len(header))
    except Exception as error:  # Python's parser reports damage with many types of exception.
        description = str(error).partition("descr is not a valid dtype descriptor: ")[2]
        raise FileError(f"its dtype {description[:120]} is unknown" if description else _DAMAGED) from None
    if not is_shape(shape):
        raise FileError(_DAMAGED)
    if dtype.hasobject:
        raise NoArrayError(
            "it holds pickled Python objects, which are never loaded; save an array of numbers"
        )
    try:
        known = DTYPES["float8_e5m2"] if is_e5m2 else as_dtype(dtype)
    except ArgumentTypeError:
        # Such as the strings that label the other arrays of an .npz: they can still be copied.
        known = DType(str(dtype), 8 * dtype.itemsize, "opaque", numpy_dtype=dtype)
    return shape, is_fortran, known, known.numpy_dtype is None and not dtype.isnative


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
