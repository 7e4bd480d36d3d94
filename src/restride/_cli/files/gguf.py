"""The tensors of a GGUF file: typed metadata, then each tensor's name, shape, type and offset, then the data.

The gguf package would bring more dependencies, and first makes an array of every token in the vocabulary.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import DTYPES, UINT8
from restride._base.errors import FileError
from restride._cli.files.kinds import opened
from restride._cli.files.region import length_of, unreadable
from restride._cli.files.tensors import Contents, FileTensor, Header, in_place, is_shape, quoted
from restride._weights import SCHEMES, Scheme

_PLAIN = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
_UNREAD = {
    9: "q8_1", 15: "q8_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s", 21: "iq3_s", 22: "iq2_s",
    29: "iq1_m", 34: "tq1_0", 35: "tq2_0",
}  # fmt: skip
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_PARTS = "split.count"
_MAX_RANK, _MAX_NAME_BYTES, _MAX_NESTING, _USUAL_ALIGNMENT = 4, 1 << 16, 8, 32


@dataclass(frozen=True, kw_only=True)
class QuantisedTensor(FileTensor):
    """Its shape is that of its bytes. One of a type that is not read has none."""

    scheme: Scheme | None
    type_name: str
    weight_shape: tuple[int, ...]


@contextmanager
def opened_whole(path: Path) -> Iterator[Contents]:
    """With the other parts of a model that is split, which llama.cpp too finds by their names."""
    with ExitStack() as stack:
        contents = stack.enter_context(opened(path, _read))
        if (count := int(contents.metadata.get(_PARTS, 1))) > 1:
            if not (match := re.fullmatch(rf"(.*)-[0-9]{{5}}(-of-{count:05}\.gguf)", path.name)):
                raise unreadable(
                    path, f"it is one of {count} parts, so its name must end as in -00001-of-{count:05}.gguf"
                )
            names = (f"{match[1]}-{number:05}{match[2]}" for number in range(1, count + 1))
            parts = [
                contents if name == path.name else stack.enter_context(opened(path.with_name(name), _read))
                for name in names
            ]
            contents = Contents([tensor for part in parts for tensor in part.tensors])
        if len({tensor.name for tensor in contents.tensors}) < len(contents.tensors):
            raise unreadable(path, "its header is damaged: two tensors have one name")
        yield contents


def _read(file: IO[bytes]) -> Contents:
    try:
        return _Reader(file).contents()
    except FileError as error:
        raise unreadable(file, str(error)) from None


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._length = file, length_of(file)

    def contents(self) -> Contents:
        if self._file.read(4) != b"GGUF":
            raise FileError("it is not in the GGUF format")
        if (version := self._number("I")) not in (2, 3):
            raise FileError(
                "it is big-endian" if not version & 0xFFFF else f"it has version {version}, not 2 or 3"
            )
        count, keys, alignment = self._number("Q"), self._number("Q"), _USUAL_ALIGNMENT
        metadata = {}
        for _ in range(keys):
            key, kind = self._name(), self._number("I")
            if key == "general.alignment" and _NUMBERS.get(kind) == "I":
                alignment = self._number("I") or 1
            elif key == _PARTS and _NUMBERS.get(kind) == "H":
                metadata[key] = str(self._number("H"))
            else:
                self._skip_values(kind, 1)
        entries = [self._entry() for _ in range(count)]
        start = ceil_div(self._file.tell(), alignment) * alignment
        tensors = [self._tensor(name, shape, kind, start + offset) for name, shape, kind, offset in entries]
        return Contents(tensors, metadata)

    def _entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self._name(), self._number("I")
        # The fastest dimension comes first.
        shape = tuple(self._number("Q") for _ in range(min(rank, _MAX_RANK)))[::-1]
        if rank > _MAX_RANK or not is_shape(shape):
            raise FileError(f"its header is damaged: {quoted(name)} has no shape that a tensor could have")
        return name, tuple(shape), self._number("I"), self._number("Q")

    def _tensor(self, name: str, shape: tuple[int, ...], kind: int, start: int) -> FileTensor:
        scheme = next((scheme for scheme in SCHEMES.values() if scheme.ggml_type == kind), None)
        header = Header(name, DTYPES[_PLAIN[kind]], shape) if kind in _PLAIN else Header(name, UINT8, (0,))
        if scheme:
            weights, nbytes = scheme.codes.field.record
            if not shape or shape[-1] % weights:
                raise FileError(
                    f"{quoted(name)} has shape {shape}, but {scheme.name} has records of {weights} weights"
                )
            header = Header(name, UINT8, (*shape[:-1], shape[-1] // weights * nbytes))
        if start + header.nbytes > self._length:
            raise FileError(
                f"it is truncated: {quoted(name)} ends at byte {start + header.nbytes:,} of {self._length:,}"
            )
        data = in_place(self._file, start, header.nbytes)
        if kind in _PLAIN:
            return FileTensor(name, header.dtype, shape, open=data)
        type_name = scheme.name if scheme else _UNREAD.get(kind, f"number {kind}")
        return QuantisedTensor(
            name, UINT8, header.shape, open=data, scheme=scheme, type_name=type_name, weight_shape=shape
        )

    def _take(self, nbytes: int) -> bytes:
        if len(data := self._file.read(nbytes)) < nbytes:
            raise FileError("it is truncated within its header")
        return data

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _name(self) -> str:
        if (nbytes := self._number("Q")) > _MAX_NAME_BYTES:
            raise FileError(f"its header is damaged: it has a name of {nbytes:,} bytes")
        return self._take(nbytes).decode(errors="replace")

    def _skip(self, nbytes: int) -> None:
        if nbytes > self._length - self._file.tell():
            raise FileError("it is truncated within its header")
        self._file.seek(nbytes, 1)

    def _skip_values(self, kind: int, count: int, depth: int = 0) -> None:
        if kind in _NUMBERS:
            self._skip(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        elif kind == _STRING:
            for _ in range(count):
                self._skip(self._number("Q"))
        elif kind == _ARRAY and depth < _MAX_NESTING:
            for _ in range(count):
                self._skip_values(self._number("I"), self._number("Q"), depth + 1)
        else:
            raise FileError(f"its header is damaged: it has a value of the unknown type {kind}")
