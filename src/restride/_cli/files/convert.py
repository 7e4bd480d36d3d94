"""Converting one file into another: decide everything from the headers, then move tensor by tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from restride._base.dtypes import DType
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._cli.files import pictures
from restride._cli.files.boxes import with_layout
from restride._cli.files.casts import Cast
from restride._cli.files.kinds import RAW, Kind, kind_to_read, kind_to_write, opened
from restride._cli.files.losses import Inspection
from restride._cli.files.region import Region
from restride._cli.files.replacing import check_room, replacing
from restride._cli.files.request import FileRequest, change_for, is_current
from restride._cli.files.selection import only, select
from restride._cli.files.tensors import FileTensor, FormatRecord, Header, Reader, Writer, quoted
from restride._cli.files.transfer import Change, convert_tensor, copy_tensor
from restride._cli.text import quoted_path
from restride._format.formats import declared_quant, storage_of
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
    request: FileRequest | Cast,
    progress: Progress,
    *,
    read: Reader | None = None,
    write: Writer | None = None,
    frame_levels: DType | None = None,
) -> list[FileJob]:
    """Returns what was done. `target` may be `source`.

    `read` and `write` are those of raw frames, and `frame_levels` is the dtype whose range written frames hold.
    """
    read = read or reader_for(kind_to_read(source), {} if isinstance(request, Cast) else request.sizes)
    kind, write = (RAW, write) if write else kind_to_write(target)
    with replacing(target) as file, opened(source, read) as (tensors, metadata):
        with concerning(quoted_path(source)):
            planned = (
                _casts(tensors, request, kind) if isinstance(request, Cast) else _jobs(tensors, request, kind)
            )
        jobs = {job.result.name: job for job in planned}
        done, total = 0, sum(job.result.nbytes for job in jobs.values())
        check_room(target, total)
        for name, (tensor, result, change) in jobs.items():
            if change:
                progress(f"checking {name}", 0, total)
                levels = frame_levels or (result.dtype if kind.encoding else None)
                with concerning(quoted_path(source)), _concerning_one_of(tensors, tensor):
                    Inspection(tensor, change, levels, file).refuse_losses(may_round=request.may_round)
        with closing(write(file, [job.result for job in jobs.values()], metadata)) as regions:
            for header, region in regions:
                for nbytes in jobs[header.name].run(region):
                    done += nbytes
                    progress(header.name, done, total)
    return list(jobs.values())


def reader_for(kind: Kind, sizes: Sizes) -> Reader:
    return partial(pictures.read, as_rgb=True) if kind.encoding and sizes.get("C") == 3 else kind.read


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Inner code states the fault, and this adds whose it is."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{subject}: {error}") from None


def _concerning_one_of(tensors: Sequence[FileTensor], tensor: FileTensor) -> AbstractContextManager[None]:
    return concerning(f"tensor {quoted(tensor.name)}") if len(tensors) > 1 else nullcontext()


def cast_jobs(tensors: Sequence[FileTensor], cast: Cast, output: Kind) -> list[FileJob]:
    chosen = {tensor.name for tensor in cast.floats_among(tensors) if tensor.dtype != cast.dtype}
    jobs = []
    for tensor in tensors:
        with _concerning_one_of(tensors, tensor):
            job = _copy(tensor, output)
            jobs.append(FileJob(tensor, *cast.of(tensor)) if tensor.name in chosen else job)
    return jobs


def _casts(tensors: Sequence[FileTensor], cast: Cast, output: Kind) -> list[FileJob]:
    if not cast.floats_among(tensors):
        raise ArgumentError(
            "it has no floats to cast; to cast other tensors, give their layouts with --from and --to"
        )
    if not output.holds_many:
        tensors, cast = [only(tensors, cast.patterns)], cast._replace(patterns=(), excluded=())
    return cast_jobs(tensors, cast, output)


def _jobs(tensors: Sequence[FileTensor], request: FileRequest, output: Kind) -> list[FileJob]:
    chosen = select(tensors, request)
    if not output.holds_many:
        # Dropping the others must be asked for.
        tensors = chosen = [only(chosen if request.patterns else tensors, ())]
    requests = {tensor.name: request for tensor in chosen}
    if spared := _integers_to_spare(tensors, chosen, request):
        layout = with_layout(request.dst, request.dst.layout, dtype=None, quant=None)
        only_moved = replace(request, dst=layout).with_options(dtype=None)
        requests |= {tensor.name: only_moved for tensor in spared}
    jobs = []
    for tensor in tensors:
        with _concerning_one_of(tensors, tensor):
            wanted = requests.get(tensor.name)
            jobs.append(_conversion(tensor, wanted, output) if wanted else _copy(tensor, output))
    return jobs


def _integers_to_spare(
    tensors: Sequence[FileTensor], chosen: Sequence[FileTensor], request: FileRequest
) -> list[FileTensor]:
    """Beside floats, integers are indices, masks or packed codes, and a cast is not meant for them."""
    options = request.options
    dtype = options.dtype or storage_of(request.dst).dtype
    names_them = request.patterns or request.src_dtype or (request.src and request.src.dtype)
    if not dtype or names_them or options.mean or options.std:
        return []

    def stands_for_floats(tensor: FileTensor) -> bool:
        fmt = tensor.record.format if tensor.record and is_current(tensor) else None
        return tensor.dtype.kind == "float" or any(
            each and declared_quant(each) for each in (fmt, request.src)
        )

    integers = [tensor for tensor in chosen if tensor.dtype.is_integer and not stands_for_floats(tensor)]
    if len(integers) < len(chosen):
        return integers
    if dtype.kind == "float" and any(map(stands_for_floats, tensors)):
        raise ArgumentError(
            f"only integers such as {quoted(chosen[0].name)} fit, which may be indices or packed codes; "
            f"name them with --match to cast them to {dtype}"
        )
    return []


def _conversion(tensor: FileTensor, request: FileRequest, output: Kind) -> FileJob:
    change = change_for(tensor, request)
    if output.encoding and not (request.options.dtype or request.dst.dtype):
        levels = None if request.options.mean or request.options.std else tensor.frame_levels
        dtype = pictures.default_dtype(output.encoding, levels or storage_of(change.dst).element)
        change = change_for(tensor, request.with_options(dtype=dtype))
    record = FormatRecord(change.dst, {axis: change.sizes[axis] for axis in change.dst.axes})
    result = Header.of(tensor.name, record)
    if output.encoding:
        pictures.check_writable(result, output.encoding)
    return FileJob(tensor, result, change)


def _copy(tensor: FileTensor, output: Kind) -> FileJob:
    record = tensor.record if is_current(tensor) else None
    if record and not output.keeps_records and not _is_plain_array(record):
        raise ArgumentError(
            f"it is {record.format}, which its copy in an .npz would no longer say; "
            "write a .safetensors file, or first convert it to a plain layout and dtype"
        )
    return FileJob(tensor, Header(tensor.name, tensor.dtype, tensor.shape, record, tensor.foreign))


def _is_plain_array(record: FormatRecord) -> bool:
    """Whether its elements are its values, and its shape is its extents."""
    fmt, sizes = record
    extents = tuple(sizes[axis] for axis in fmt.axes)
    return not fmt.quant and storage_of(fmt).element.bits >= 8 and fmt.shape(sizes) == extents
