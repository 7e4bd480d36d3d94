"""Writing an export's files: all of them or none, and never over somebody's own."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from restride._base.errors import FileError

_OUR_FIRST_LINE = re.compile(rb"/\* (\w+: w|W)ritten by restride ")


def write_files(folder: Path, files: Mapping[str, str]) -> list[Path]:
    temporaries = {folder / name: folder / f".restride-{secrets.token_hex(8)}.tmp" for name in files}
    try:
        for path in temporaries:
            _check_replaceable(path)
        folder.mkdir(parents=True, exist_ok=True)
        for temporary, text in zip(temporaries.values(), files.values(), strict=True):
            temporary.write_bytes(text.encode("ascii"))
        for path, temporary in temporaries.items():
            temporary.replace(path)
    except FileError:
        raise
    except (OSError, ValueError) as error:
        problem = (
            "it is not a folder" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
        )
        raise FileError(f"cannot write into '{folder}': {problem}") from None
    finally:
        for temporary in temporaries.values():
            with suppress(OSError, ValueError):
                temporary.unlink()
    return list(temporaries)


def _check_replaceable(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if _OUR_FIRST_LINE.match(file.read(128)):
                return
    if path.exists():
        raise FileError(
            f"'{path}' exists, and no export wrote it; choose another name or folder, or remove it"
        )
