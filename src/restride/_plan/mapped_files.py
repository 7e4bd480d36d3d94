"""Which bytes of a file an array shows. Two mappings of one file are the same memory at other addresses."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from restride._runtime.host import address_of

_MAPS = Path("/proc/self/maps")


class MappedFile(NamedTuple):
    identity: Hashable
    shift: int
    """From an address to its offset in the file."""
    is_shared: bool
    """What is written reaches the file."""


_known: WeakKeyDictionary[mmap.mmap, MappedFile | None] = WeakKeyDictionary()


def mapped_file(array: Any) -> MappedFile | None:
    """For NumPy's view of an `mmap`, through any number of other views."""
    first = None
    while isinstance(array, (np.ndarray, memoryview)):
        first, array = array, array.obj if isinstance(array, memoryview) else array.base
    if not isinstance(array, mmap.mmap):
        return None
    if array not in _known:
        _known[array] = _by_address(address_of(np.frombuffer(array, np.uint8))) or _by_name(first)
    return _known[array]


def _by_address(address: int) -> MappedFile | None:
    """Linux lists every mapping, also those of shared memory and of files that have no name any more."""
    with contextlib.suppress(OSError):
        for line in _MAPS.read_bytes().splitlines() if sys.platform == "linux" else ():
            span, permissions, offset, device, inode = line.split()[:5]
            start, stop = (int(end, 16) for end in span.split(b"-"))
            if start <= address < stop and int(inode):
                return MappedFile((device, inode), int(offset, 16) - start, permissions.endswith(b"s"))
    return None


def _by_name(array: Any) -> MappedFile | None:
    if isinstance(array, np.memmap) and array.filename:
        # By its name alone, Windows may not say which file it is while someone has it open.
        with contextlib.suppress(OSError), Path(array.filename).open("rb") as file:
            status = os.fstat(file.fileno())
            shift = array.offset - address_of(array)
            return MappedFile((status.st_dev, status.st_ino), shift, array.mode != "c")
    return None


def shifts_into_one_file(x: Any, out: Any) -> tuple[int, int] | None:
    """If writing to `out` changes the file that `x` shows: the shift of each."""
    written = mapped_file(out)
    read = written and written.is_shared and mapped_file(x)
    return (read.shift, written.shift) if read and written and read.identity == written.identity else None
