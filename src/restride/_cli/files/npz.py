"""NumPy's .npz: a zip archive of .npy files."""

from __future__ import annotations

import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO

from restride._base.dtypes import UINT8
from restride._base.errors import FileError
from restride._cli.files import npy
from restride._cli.files.region import COPY_BYTES, Region, length_of, reason, scratch_region, unreadable
from restride._cli.files.tensors import Contents, FileTensor, Header, OpaqueMember, Regions, quoted

_SUFFIX = ".npy"
_GREATEST_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


def read(file: IO[bytes]) -> Contents:
    length = length_of(file)
    try:
        archive = zipfile.ZipFile(file)
    except _DAMAGE:
        raise unreadable(file, "it is truncated, or not an .npz archive") from None
    tensors = [_read_member(file, archive, member, length) for member in archive.infolist()]
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise unreadable(file, "it has two arrays of one name")
    return Contents(tensors)


def _read_member(
    file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo, length: int
) -> FileTensor:
    with _blaming(file, member):
        if member.compress_type not in _GREATEST_RATIO:
            raise FileError("it is compressed in a way that NumPy does not use")
        if member.file_size > min(member.compress_size, length) * _GREATEST_RATIO[member.compress_type]:
            raise FileError(f"it claims {member.file_size:,} bytes, more than the archive can hold")
        with archive.open(member) as stream:
            name = member.filename.removesuffix(_SUFFIX)
            try:
                tensor = npy.read_array(stream, member.file_size, name)
            except npy.NoArrayError as error:
                whole = partial(_extracted, file, archive, member, member.file_size)
                foreign = OpaqueMember(member.filename, str(error))
                return FileTensor(name, UINT8, (member.file_size,), foreign=foreign, open=whole)
    return replace(tensor, open=partial(_extracted, file, archive, member, tensor.nbytes))


@contextmanager
def _extracted(
    file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo, nbytes: int
) -> Iterator[Region]:
    """Even what is not compressed goes through zipfile, which verifies its checksum."""
    with scratch_region(nbytes) as region:
        with _blaming(file, member), archive.open(member) as stream:
            stream.read(member.file_size - nbytes)
            shutil.copyfileobj(stream, region.file, COPY_BYTES)
            region.file.flush()
            if region.file.tell() < nbytes:
                raise FileError("it is truncated")
        yield region


@contextmanager
def _blaming(file: IO[bytes], member: zipfile.ZipInfo) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise unreadable(file, f"its member {quoted(member.filename)}: {reason(error)}") from None


def write(file: IO[bytes], headers: Sequence[Header], metadata: Mapping[str, str]) -> Regions:
    for header in headers:
        # zipfile cuts a name at a null, and on Windows turns its backslashes.
        if zipfile.ZipInfo(header.name).filename != header.name or len(header.name.encode()) > 0xFFFF - len(
            _SUFFIX
        ):
            raise FileError(f"an .npz cannot hold the name {quoted(header.name)}; write a .safetensors file")
    with zipfile.ZipFile(file, "w") as archive:
        for header in headers:
            # A member can only be written from its start to its end.
            with scratch_region(header.nbytes, beside=file) as region:
                yield header, region
                filename = header.foreign.filename if header.foreign else header.name + _SUFFIX
                with archive.open(filename, "w", force_zip64=True) as stream:
                    stream.write(b"" if header.foreign else npy.preamble(header))
                    region.file.seek(0)
                    shutil.copyfileobj(region.file, stream, COPY_BYTES)
