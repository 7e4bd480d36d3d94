"""The cache folder. Whatever goes wrong with it is a miss, and never an error.

Each entry is one file that carries a checksum of its key and contents, and arrives by a rename. So there are
no locks, and a process that races with another or is killed leaves at worst a file that nobody reads.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from restride._base.arithmetic import ceil_div
from restride._base.setting_up import imported

KERNELS, TUNING = "kernels", "tuning"
LIMITS = {KERNELS: 256 << 20, TUNING: 16 << 20}
_SHELVES = 64
"""Each has its share of the limit, so that making room never means listing the whole cache."""
_BLOCK_BYTES = 4096
_DIGEST_BYTES = 32


def folder() -> Path:
    if given := os.environ.get("RESTRIDE_CACHE_DIR", "").strip():
        return Path(given).expanduser()
    return Path(imported("platformdirs").user_cache_path("restride", appauthor=False))


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def compiled(source: str, toolchain: str, compile_: Callable[[], bytes]) -> bytes:
    """`toolchain` names all else that the result depends on: compiler, options, device and driver."""
    name = digest(toolchain, source)
    if (binary := read(KERNELS, name)) is None:
        write(KERNELS, name, binary := compile_())
    return binary


def read(kind: str, name: str) -> bytes | None:
    with contextlib.suppress(OSError, RuntimeError):
        return _contents(_shelf(kind, name) / name, kind)
    return None


def read_all(kind: str, prefix: str = "") -> Iterator[bytes]:
    """The entries whose names start with a digest, or with none all."""
    for path in files(kind, prefix):
        with contextlib.suppress(OSError):
            if (contents := _contents(path, kind)) is not None:
                yield contents


def write(kind: str, name: str, contents: bytes) -> bool:
    """Whether it could be stored."""
    if _DIGEST_BYTES + len(contents) > _shelf_limit(kind):
        return False
    temporary = None
    try:
        shelf = _shelf(kind, name)
        for level in (shelf.parent.parent, shelf.parent, shelf):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary = shelf / f"partial-{os.urandom(8).hex()}"
        with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(_checksum(name, contents) + contents)
        temporary.replace(shelf / name)
        _make_room(shelf, _shelf_limit(kind))
    except (OSError, RuntimeError):
        if temporary:
            remove(temporary)
        return False
    return True


def files(kind: str, prefix: str = "") -> list[Path]:
    with contextlib.suppress(OSError, RuntimeError):
        if prefix:
            return [path for path in _shelf(kind, prefix).iterdir() if path.name.startswith(prefix)]
        return [path for path in (folder() / kind).glob("[0-9][0-9]/*") if _is_ours(path.name)]
    return []


def bytes_used(kind: str) -> int:
    return sum(_footprint(status) for status, _ in _with_status(files(kind)))


def remove(path: Path) -> bool:
    """Whether it is gone."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _shelf_limit(kind: str) -> int:
    return LIMITS[kind] // _SHELVES


def _shelf(kind: str, name: str) -> Path:
    return folder() / kind / f"{int(name[:4], 16) % _SHELVES:02}"


def _is_ours(name: str) -> bool:
    """The folder is the caller's choice, so nothing else in it may be deleted."""
    digits = name.removeprefix("partial-")
    return len(digits) >= 16 and all(digit in "0123456789abcdef" for digit in digits)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _contents(path: Path, kind: str) -> bytes | None:
    with open(
        path, "rb", opener=lambda path, flags: os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
    ) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > _shelf_limit(kind):
            return None
        # Kernels are run, so one that another user could have written is not ours.
        if hasattr(os, "geteuid") and (
            status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        ):
            return None
        checksum, contents = file.read(_DIGEST_BYTES), file.read()
    return contents if checksum == _checksum(path.name, contents) else None


def _make_room(shelf: Path, limit: int) -> None:
    """Those that were last read longest ago go, as far as the file system keeps track."""
    entries = _with_status(path for path in shelf.iterdir() if _is_ours(path.name))
    for status, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime_ns, entry[0].st_mtime_ns)):
        if _footprint(status) <= limit:
            limit -= _footprint(status)
        else:
            remove(path)


def _with_status(paths: Iterable[Path]) -> Iterator[tuple[os.stat_result, Path]]:
    """Another process may delete any of them meanwhile."""
    for path in paths:
        with contextlib.suppress(OSError):
            yield path.lstat(), path


def _footprint(status: os.stat_result) -> int:
    return max(ceil_div(status.st_size, _BLOCK_BYTES), 1) * _BLOCK_BYTES
