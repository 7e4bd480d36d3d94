"""Tuning results as a file that can ship with an application."""

from __future__ import annotations

import json
from collections.abc import Iterable

from restride._base.errors import FileError
from restride._runtime.tuned import Result

FORMAT, VERSION = "restride tuning results", 1
MAX_BYTES = 16 << 20


def to_text(results: Iterable[Result]) -> str:
    records = [result._asdict() for result in sorted(results, key=lambda result: result.key)]
    return json.dumps({"format": FORMAT, "version": VERSION, "results": records}, indent=1) + "\n"


def from_bytes(contents: bytes) -> list[Result]:
    """All of a file's results, or an error."""
    if len(contents) > MAX_BYTES:
        raise FileError(f"it is more than the {MAX_BYTES >> 20} MiB that a file of tuning results may have")
    try:
        document = json.loads(contents)
    except json.JSONDecodeError as error:
        raise FileError(f"it is not JSON, or it is truncated: {error}") from None
    except (ValueError, RecursionError):
        raise FileError("it is not JSON") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FileError("it does not hold restride's tuning results; `restride cache export` writes those")
    version = document.get("version")
    if not isinstance(version, int):
        raise FileError("its version is missing, or is no whole number")
    if version != VERSION:
        raise FileError(f"it has version {str(version)[:20]}, but this restride reads {VERSION}; upgrade it")
    records = document.get("results")
    if not isinstance(records, list):
        raise FileError("it has no list of results")
    results = [Result.from_record(record) for record in records]
    if None in results:
        raise FileError(f"its result number {results.index(None) + 1} is damaged")
    return list(filter(None, results))
