"""The bytes of one tensor within an open file."""

from __future__ import annotations

import io
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._base.errors import FileError
from restride._cli.text import quoted_path

COPY_BYTES = 16 << 20


class Runs(NamedTuple):
    """Stretches of one length that together fill a buffer."""

    offsets: Iterable[tuple[int, int]]
    """Where each starts in the buffer, and where in the region."""
    length: int
    buffer_bytes: int


@dataclass(frozen=True)
class Region:
    file: IO[bytes]
    start: int
    nbytes: int

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        """One stretch, mapped if the file allows it. The map lasts as long as the array."""
        if 0 < length <= self.nbytes - offset:
            page, lead = divmod(self.start + offset, mmap.ALLOCATIONGRANULARITY)
            with suppress(OSError, ValueError):
                mapped = mmap.mmap(
                    self.file.fileno(),
                    lead + length,
                    access=mmap.ACCESS_READ,
                    offset=page * mmap.ALLOCATIONGRANULARITY,
                )
                return np.frombuffer(mapped, np.uint8, length, lead)
        return self._copied(Runs([(0, offset)], length, length))

    def gather(self, runs: Runs) -> NDArray[np.uint8]:
        if runs.length == runs.buffer_bytes > 0:
            [(_, offset)] = runs.offsets
            return self.read(offset, runs.length)
        return self._copied(runs)

    def _copied(self, runs: Runs) -> NDArray[np.uint8]:
        """What lies beyond the region, as the gap after a last row may, reads as zeros."""
        buffer = np.zeros(runs.buffer_bytes, np.uint8)
        memory = buffer.data
        try:
            for in_buffer, offset in runs.offsets:
                length = max(min(runs.length, self.nbytes - offset), 0)
                self.file.seek(self.start + offset)
                if self.file.readinto(memory[in_buffer : in_buffer + length]) < length:  # type: ignore[attr-defined]
                    raise unreadable(self.file, "it became shorter while it was being read")
        except OSError as error:
            raise unreadable(self.file, reason(error)) from None
        return buffer

    def reserve(self) -> None:
        """Make a new file long enough, so that what is never written reads as zeros."""
        if self.nbytes:
            self.write(self.nbytes - 1, np.zeros(1, np.uint8))

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        self.scatter(Runs([(0, offset)], data.size, data.size), data)

    def scatter(self, runs: Runs, buffer: NDArray[np.uint8]) -> None:
        # Through a map, a full disk would be a fatal signal instead of an error.
        memory = buffer.data
        for in_buffer, offset in runs.offsets:
            self.file.seek(self.start + offset)
            self.file.write(memory[in_buffer : in_buffer + runs.length])


@contextmanager
def scratch_region(nbytes: int, *, beside: IO[bytes] | None = None) -> Iterator[Region]:
    """Room for a tensor on its way. A large one goes to a nameless file, on the disk of `beside` if given."""
    name = getattr(beside, "name", None)
    folder = Path(name).parent if isinstance(name, str) else None
    with io.BytesIO() if nbytes <= COPY_BYTES else tempfile.TemporaryFile(dir=folder) as file:
        yield Region(file, 0, nbytes)


def length_of(file: IO[bytes]) -> int:
    """Leaves the file at its start."""
    length = file.seek(0, io.SEEK_END)
    file.seek(0)
    return length


def unreadable(file: IO[bytes] | Path, problem: str) -> FileError:
    name = file if isinstance(file, Path) else getattr(file, "name", "the file")
    return FileError(f"cannot read {quoted_path(name)}: {problem}")


def check_exists(path: Path) -> None:
    if not path.exists():
        raise unreadable(path, "there is no such file or folder")


def reason(error: BaseException) -> str:
    """Another library's complaint, as the end of one short line."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    line = text.splitlines()[0][:200].rstrip(".")
    return line[0].lower() + line[1:] if line[1:2].islower() else line
