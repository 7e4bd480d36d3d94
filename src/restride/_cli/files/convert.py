"""Converting one file into another: decide everything from the headers, then move tensor by tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from restride._base.dtypes import DTYPES, UINT8
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._cli.files import pictures
from restride._cli.files.kinds import RAW, Kind, kind_to_read, kind_to_write, opened
from restride._cli.files.region import Region
from restride._cli.files.replacing import check_room, replacing
from restride._cli.files.request import FileRequest, change_for, is_current
from restride._cli.files.selection import only, select
from restride._cli.files.tensors import FileTensor, FormatRecord, Header, Reader, Writer, quoted
from restride._cli.files.transfer import Change, convert_tensor, copy_tensor
from restride._format.storage import Sizes


class FileJob(NamedTuple):
    source: FileTensor
    result: Header
    change: Change | None = None
    """None for a tensor that is copied."""

    def run(self, target: Region) -> Iterator[int]:
        if self.change is None:
            return copy_tensor(self.source, target)
        return convert_tensor(self.source, self.change, target)


Progress = Callable[[str, int, int], None]
"""Told a tensor's name, the bytes written so far, and the bytes to write in all."""


def convert_file(
    source: Path,
    target: Path,
    request: FileRequest,
    progress: Progress,
    *,
    read: Reader | None = None,
    write: Writer | None = None,
) -> list[FileJob]:
    """Returns what was done. `target` may be `source`. `read` and `write` override what the extensions say."""
    read = read or reader_for(kind_to_read(source), request.sizes)
    kind, write = (RAW, write) if write else kind_to_write(target)
    with replacing(target) as file, opened(source, read) as (tensors, metadata):
        with concerning(repr(str(source))):
            jobs = {job.result.name: job for job in _jobs(tensors, request, kind)}
        done, total = 0, sum(job.result.nbytes for job in jobs.values())
        check_room(target, total)
        with closing(write(file, [job.result for job in jobs.values()], metadata)) as regions:
            for header, region in regions:
                for nbytes in jobs[header.name].run(region):
                    done += nbytes
                    progress(header.name, done, total)
    return list(jobs.values())


def reader_for(kind: Kind, sizes: Sizes) -> Reader:
    return partial(pictures.read, as_rgb=True) if kind.is_picture and sizes.get("C") == 3 else kind.read


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Inner code states the fault, and this adds whose it is."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{subject}: {error}") from None


def _jobs(tensors: Sequence[FileTensor], request: FileRequest, output: Kind) -> list[FileJob]:
    chosen = select(tensors, request)
    if not output.holds_many:
        # Dropping the others must be asked for.
        tensors = chosen = [only(chosen if request.patterns else tensors, ())]
    names = {tensor.name for tensor in chosen}
    # A checkpoint that is cast to a float type keeps its indices and packed codes, unless they are asked for.
    casts_to_float = request.options.dtype is not None and request.options.dtype.kind == "float"
    has_floats = any(tensor.dtype.kind == "float" for tensor in chosen)
    spares_indices = (
        casts_to_float
        and has_floats
        and not (request.patterns or request.options.mean or request.options.std)
    )
    jobs = []
    for tensor in tensors:
        with concerning(f"tensor {quoted(tensor.name)}") if len(tensors) > 1 else nullcontext():
            wanted = (
                request.with_options(dtype=None) if spares_indices and _may_be_indices(tensor) else request
            )
            jobs.append(_conversion(tensor, wanted, output) if tensor.name in names else _copy(tensor))
    return jobs


def _may_be_indices(tensor: FileTensor) -> bool:
    return tensor.dtype.is_integer and tensor.dtype.bits >= 32


def _conversion(tensor: FileTensor, request: FileRequest, output: Kind) -> FileJob:
    change = change_for(tensor, request)
    if output.is_picture and not (request.options.dtype or request.dst.dtype):
        keeps_depth = change.dst.dtype == "uint16"
        change = change_for(tensor, request.with_options(dtype=DTYPES["uint16"] if keeps_depth else UINT8))
    record = FormatRecord(change.dst, {axis: change.sizes[axis] for axis in change.dst.axes})
    return FileJob(tensor, Header.of(tensor.name, record), change)


def _copy(tensor: FileTensor) -> FileJob:
    record = tensor.record if is_current(tensor) else None
    return FileJob(tensor, Header(tensor.name, tensor.dtype, tensor.shape, record))
