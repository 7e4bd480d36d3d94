"""Raw files: a tensor's bytes and nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO

from restride._base.dtypes import UINT8
from restride._cli.files.region import Region, length_of
from restride._cli.files.tensors import Contents, FileTensor, Header, Regions, in_place, name_after


def read(file: IO[bytes]) -> Contents:
    length = length_of(file)
    return Contents(
        [FileTensor(name_after(file), UINT8, (length,), open=in_place(file, 0, length), is_raw=True)]
    )


def write(file: IO[bytes], headers: Sequence[Header], metadata: Mapping[str, str]) -> Regions:
    [header] = headers
    yield header, Region(file, 0, header.nbytes)
