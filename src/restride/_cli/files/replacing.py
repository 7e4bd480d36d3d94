"""Writing a file so that it is either complete or as it was before."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from restride._base.errors import FileError
from restride._cli.files.region import reason
from restride._cli.text import quoted_path


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` if the block ends well, and vanishes if it does not."""
    target = _destination(path)
    temporary = target.with_name(f".restride-{secrets.token_hex(8)}.tmp")
    try:
        _check_replaceable(path, target)
        with temporary.open("xb+") as file:
            # Some file systems have no modes to copy.
            with suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            temporary.replace(target)
        except PermissionError as error:
            # Windows replaces no file that is open or mapped.
            raise unwritable(path, f"{reason(error)}; close the program that has it open") from None
    except OSError as error:
        raise unwritable(path, reason(error)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def _destination(path: Path) -> Path:
    """A link is followed, but not to a blob of the model hub's cache: other snapshots share that."""
    real = Path(os.path.realpath(path))
    is_blob = path.is_symlink() and "blobs" in real.parts[-3:-1]
    return Path(os.path.realpath(path.parent), path.name) if is_blob else real


def _check_replaceable(path: Path, target: Path) -> None:
    if not target.parent.is_dir():
        raise unwritable(path, f"there is no folder {quoted_path(target.parent)}; create it first")
    if target.exists() and not target.is_file():
        raise unwritable(path, "it is a folder or a device; name a file")
    if target.exists() and not os.access(target, os.W_OK):
        raise unwritable(path, "it is read-only")


def check_room(path: Path, nbytes: int) -> None:
    """Fail now, rather than after filling the disk."""
    usage = shutil.disk_usage(_destination(path).parent)
    # Some network file systems report no capacity at all.
    if usage.total and nbytes > usage.free:
        raise unwritable(path, f"it would take {nbytes:,} bytes, but the disk has {usage.free:,} free")


def unwritable(path: Path, problem: str) -> FileError:
    return FileError(f"cannot write {quoted_path(path)}: {problem}")
