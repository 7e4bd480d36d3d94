"""Each tensor's format and logical sizes, as one entry in a file's metadata.

    "restride.v1": '{"conv1.weight": {"format": "IOHW4o; dtype=float16", "sizes": {"I": 3, "O": 64, ...}}}'

A change that an older reader would misread takes a new version in the key.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

from restride._base.errors import Error, FileError
from restride._cli.files.region import reason
from restride._cli.files.tensors import FormatRecord, Header, quoted
from restride._format.formats import Format, read_sizes

VERSION = 1
KEY = f"restride.v{VERSION}"
_ANY_KEY = re.compile(r"restride\.v[0-9]+")


def with_records(metadata: Mapping[str, str], headers: Iterable[Header]) -> dict[str, str]:
    entries = {
        header.name: {"format": str(header.record.format), "sizes": dict(header.record.sizes)}
        for header in headers
        if header.record
    }
    return {**metadata, KEY: json.dumps(entries, ensure_ascii=False)} if entries else dict(metadata)


def split_records(metadata: Mapping[str, str]) -> tuple[dict[str, FormatRecord], dict[str, str]]:
    """The records by tensor name, and the rest of the metadata."""
    others = dict(metadata)
    text = others.pop(KEY, "{}")
    if newer := next(filter(_ANY_KEY.fullmatch, others), None):
        raise FileError(
            f"it records its formats as {quoted(newer)}, but this restride reads only {KEY!r}; upgrade restride"
        )
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise FileError(f"its metadata {KEY!r} is damaged: it is not a JSON object")
    return {name: _read_record(name, entry) for name, entry in entries.items()}, others


def _read_record(name: str, entry: object) -> FormatRecord:
    try:
        match entry:
            case {"format": str(text), "sizes": dict(given)}:
                fmt, sizes = Format(text), read_sizes(given)
                if fmt.dtype and sizes.keys() == set(fmt.axes):
                    fmt.shape(sizes)
                    return FormatRecord(fmt, sizes)
        problem = "it needs a format with a dtype, and a size for each axis"
    except Error as error:
        problem = reason(error)
    raise FileError(f"the format recorded for {quoted(name)} cannot be used: {problem}")
