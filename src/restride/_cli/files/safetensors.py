"""The .safetensors format: 8 bytes that give a header's length, the header in JSON, then all the data.

The safetensors package neither tells where a tensor lies nor writes a file piece by piece, and a
checkpoint larger than memory needs both.

    with path.open("rb") as source, replacing(other_path) as target:
        tensors, metadata = read(source)
        for header, region in write(target, tensors, metadata):
            region.write(0, ...)
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import IO, Any

from restride._base.dtypes import DTYPES, DType
from restride._base.errors import FileError
from restride._cli.files.records import split_records, with_records
from restride._cli.files.region import Region, length_of, unreadable
from restride._cli.files.tensors import Contents, FileTensor, Header, Regions, in_place, is_shape, quoted

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
_MAX_HEADER_VALUES = 5_000_000
_METADATA = "__metadata__"

_DTYPES = {
    **{f"F{bits}": DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64)},
    "BOOL": DTYPES["bool"],
    "BF16": DTYPES["bfloat16"],
    "C64": DTYPES["complex64"],
    "F8_E4M3": DTYPES["float8_e4m3fn"],
    "F8_E5M2": DTYPES["float8_e5m2"],
    "F8_E8M0": DTYPES["float8_e8m0fnu"],
    "F8_E4M3FNUZ": DTYPES["float8_e4m3fnuz"],
    "F8_E5M2FNUZ": DTYPES["float8_e5m2fnuz"],
    # These can only be copied.
    "F4": DType("float4_e2m1fn", 4, "opaque"),
    "F6_E2M3": DType("float6_e2m3fn", 6, "opaque"),
    "F6_E3M2": DType("float6_e3m2fn", 6, "opaque"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def read(file: IO[bytes]) -> Contents:
    """The tensors in the order of their names in the header, and the metadata apart from their records."""
    try:
        return _read(file)
    except FileError as error:
        raise unreadable(file, str(error)) from None


def _read(file: IO[bytes]) -> Contents:
    length = length_of(file)
    entries = _read_header(file, length)
    start = file.tell()
    metadata = entries.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FileError("its metadata is damaged: it must map text to text")
    records, metadata = split_records(metadata)

    placed = [_read_entry(name, entry) for name, entry in entries.items()]
    end = 0
    for offset, header in sorted(placed, key=lambda pair: (pair[0], pair[1].nbytes)):
        if offset != end:
            raise FileError(f"its header is damaged: {quoted(header.name)} starts at {offset:,}, not {end:,}")
        end += header.nbytes
    if start + end != length:
        fault = "truncated" if start + end > length else "damaged"
        cut = [header.name for offset, header in placed if offset <= length - start < offset + header.nbytes]
        raise FileError(
            f"it is {fault}: its header describes {start + end:,} bytes, but it has {length:,}"
            + (f" and ends within {quoted(cut[0])}" if cut else "")
        )
    tensors = [
        FileTensor(
            header.name,
            header.dtype,
            header.shape,
            records.get(header.name),
            open=in_place(file, start + offset, header.nbytes),
        )
        for offset, header in placed
    ]
    return Contents(tensors, metadata)


def _read_header(file: IO[bytes], length: int) -> dict[str, Any]:
    lead = file.read(_LENGTH_BYTES + 1)
    if lead.startswith(b"version h"):
        raise FileError("it is a Git LFS pointer; fetch the data with `git lfs pull`")
    if lead[_LENGTH_BYTES:] != b"{":
        raise FileError("it is not in the .safetensors format" if lead else "it is empty")
    header_bytes = int.from_bytes(lead[:_LENGTH_BYTES], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise FileError(f"its header claims {header_bytes:,} bytes; the limit is {_MAX_HEADER_BYTES:,}")
    if _LENGTH_BYTES + header_bytes > length:
        raise FileError("it is truncated within its header")
    file.seek(_LENGTH_BYTES)
    text = file.read(header_bytes)
    # Parsed, a header of tiny values would take thirty times its length in memory.
    if sum(map(text.count, b",[{")) > _MAX_HEADER_VALUES:
        raise FileError(f"its header has more than {_MAX_HEADER_VALUES:,} values, which is the limit")
    try:
        entries: dict[str, Any] = json.loads(text.decode(), object_pairs_hook=_strict_object)
    except (ValueError, RecursionError):
        raise FileError("its header is damaged: it is not JSON with distinct names") from None
    return entries


def _strict_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raises ValueError for a name given twice, and for half a surrogate pair, which no file could hold."""
    for pair in pairs:
        "".join(text for text in pair if isinstance(text, str)).encode()
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError
    return members


def _read_entry(name: str, entry: object) -> tuple[int, Header]:
    match entry:
        case {"dtype": str(code)} if code not in _DTYPES:
            raise FileError(f"{quoted(name)} has the unknown dtype {quoted(code)}")
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(begin), int(end)]} if is_shape(shape):
            header = Header(name, _DTYPES[code], tuple(shape))
            if end - begin == header.nbytes:
                return begin, header
    raise FileError(f"its header is damaged: the dtype, shape and offsets of {quoted(name)} do not agree")


def write(file: IO[bytes], headers: Sequence[Header], metadata: Mapping[str, str]) -> Regions:
    """Write the header, then yield each tensor's region. They stay valid, and may be filled in any order."""
    # The widest elements come first, so that every tensor is aligned although the format allows no gaps.
    offsets, end = {}, 0
    for header in sorted(headers, key=lambda header: -header.dtype.bits):
        offsets[header.name], end = end, end + header.nbytes

    # accelerate and transformers take a file without metadata for PyTorch's, but want any other to say so.
    if not metadata and any(header.record for header in headers):
        metadata = {"format": "pt"}
    metadata = with_records(metadata, headers)
    entries: dict[str, object] = {_METADATA: metadata} if metadata else {}
    entries |= {header.name: _entry(header, offsets[header.name]) for header in headers}
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    if len(text) > _MAX_HEADER_BYTES:
        raise FileError(f"the header would take {len(text):,} bytes; the limit is {_MAX_HEADER_BYTES:,}")
    start = file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for header in headers:
        yield header, Region(file, start + offsets[header.name], header.nbytes)


def _entry(header: Header, offset: int) -> dict[str, object]:
    if header.name == _METADATA:
        raise FileError(f"a .safetensors file keeps the name {_METADATA!r} for itself; rename that tensor")
    if header.foreign:
        raise FileError(
            f"a .safetensors file cannot hold {quoted(header.name)}, which is no array of numbers; "
            "write an .npz file, or pick one tensor for an .npy file"
        )
    if header.dtype not in _CODES:
        raise FileError(
            f"a .safetensors file cannot hold {quoted(header.name)}, whose dtype is {header.dtype}; "
            "write an .npz file, or if that is bfloat16 or float8, say which with --from-dtype"
        )
    return {
        "dtype": _CODES[header.dtype],
        "shape": header.shape,
        "data_offsets": (offset, offset + header.nbytes),
    }
