"""What the user asked for, and what that means for one tensor."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field, replace
from typing import Any

from restride._base.arguments import MAX_BYTES
from restride._base.arithmetic import ceil_div
from restride._base.dtypes import UINT8, DType, unsigned
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._cli.files.tensors import FileTensor, FormatRecord, Header, quoted
from restride._cli.files.transfer import MOVABLE_BITS, Change
from restride._describe.placement import ArraySpec, shown_extents, spell_sizes
from restride._format.formats import Format, declared_quant, storage_of
from restride._format.notation import Piece
from restride._format.storage import Sizes, Storage
from restride._plan import Options, describe_on_host


@dataclass(frozen=True)
class FileRequest:
    dst: Format
    src: Format | None = None
    """None leaves it to the file's records."""
    src_dtype: DType | None = None
    options: Options = field(default_factory=Options)
    patterns: tuple[str, ...] = ()
    device: str = "cpu"
    may_round: bool = False
    """Whether the user named a rounding, and so accepts what it loses."""
    excluded: tuple[str, ...] = ()

    @property
    def sizes(self) -> Sizes:
        return self.options.sizes or {}

    def with_options(self, **changes: Any) -> FileRequest:
        return replace(self, options=self.options._replace(**changes))

    @property
    def changes_values(self) -> bool:
        return any((self.options.dtype, self.dst.dtype, self.dst.quant, self.options.mean, self.options.std))


def change_for(tensor: FileTensor, request: FileRequest) -> Change:
    """Every check is made here, before anything is written."""
    src, sizes = read_as(tensor, request.src, request.src_dtype, request.sizes)
    if _is_void(storage_of(src).element) and request.changes_values:
        raise ArgumentTypeError(
            "its dtype has no name in the file, as happens to bfloat16 and float8; give it with --from-dtype"
        )
    options = request.options._replace(sizes=sizes)
    conversion = describe_on_host(flat_buffer(src.nbytes(sizes)), src, request.dst, options)
    dst = Format(request.dst, conversion.dst.element)
    return Change(src, dst, conversion.sizes, options, request.device)


def flat_buffer(nbytes: int) -> ArraySpec:
    if nbytes > MAX_BYTES:
        raise ArgumentError("a tensor of these sizes is too large to address")
    return ArraySpec.dense((nbytes,), UINT8)


def read_as(tensor: FileTensor, src: Format | None, dtype: DType | None, sizes: Sizes) -> FormatRecord:
    """A tensor's format and sizes, from its record or else from the options and its shape."""
    check_is_array(tensor)
    record = tensor.record
    if record and is_current(tensor):
        _check_against_record(record, src, dtype, sizes)
        return FormatRecord(
            Format(record.format, quant=declared_quant(src) if src else None), {**sizes, **record.sizes}
        )
    if src is None:
        stale = record and "its recorded format no longer fits its shape or dtype"
        raise ArgumentError(
            f"{stale or 'its layout is not recorded'}; give it with --from, as in --from NCHW"
        )
    dtype = dtype or storage_of(src).dtype
    if dtype is None and tensor.is_raw:
        raise ArgumentError("a raw file does not say its dtype; give it, as in --from-dtype float32")
    if dtype and dtype.bits < 8 and _is_void(tensor.dtype):
        raise ArgumentTypeError(f"{dtype} is read only when packed; save these values as int8 or uint8")
    if dtype and not can_hold(tensor, dtype):
        raise ArgumentTypeError(f"it holds {tensor.dtype}, not {dtype}; to cast it, use --dtype")
    if tensor.dtype.kind == "opaque" and tensor.dtype.bits not in MOVABLE_BITS:
        raise ArgumentTypeError(f"elements of dtype {tensor.dtype} can only be copied")
    src = Format(src, dtype or tensor.dtype)
    return FormatRecord(src, _extents(tensor, src, sizes))


def check_is_array(tensor: FileTensor) -> None:
    if tensor.foreign:
        raise ArgumentTypeError(f"its member {quoted(tensor.foreign.filename)}: {tensor.foreign.problem}")


def is_current(tensor: FileTensor) -> bool:
    """Whether it has a record that fits it. Other tools change tensors and keep the metadata."""
    if tensor.record is None:
        return False
    recorded = Header.of(tensor.name, tensor.record)
    return (recorded.dtype, recorded.shape) == (tensor.dtype, tensor.shape)


def can_hold(tensor: FileTensor, dtype: DType) -> bool:
    """Whether a tensor has this dtype, or is raw storage for it."""
    if tensor.dtype == dtype or (tensor.dtype == UINT8 and len(tensor.shape) == 1):
        return True
    if dtype.bits < 8:
        return tensor.dtype.is_integer and not tensor.is_byte_swapped
    is_unnamed = _is_void(tensor.dtype) or (dtype.needs_ml_dtypes and tensor.dtype == unsigned(dtype.bits))
    return is_unnamed and tensor.dtype.bits == dtype.bits


def agrees(record: FormatRecord, src: Format) -> bool:
    """Whether `src` says what the record says, but for axes of extent 1 and for what it leaves open."""

    def pieces(storage: Storage) -> list[Piece]:
        return [each for each in storage.layout.pieces if each.size or record.sizes.get(each.axis, 1) != 1]

    recorded, given = storage_of(record.format), storage_of(src)
    options_agree = all(value in (None, {}, recorded.options[name]) for name, value in given.options.items())
    # Codes that were recorded without a scale may be given one.
    quants = declared_quant(record.format), declared_quant(src)
    return options_agree and (None in quants or quants[0] == quants[1]) and pieces(given) == pieces(recorded)


def _check_against_record(
    record: FormatRecord, src: Format | None, dtype: DType | None, sizes: Sizes
) -> None:
    if (src and not agrees(record, src)) or dtype not in (None, storage_of(record.format).element):
        raise ArgumentError(f"the file says that it is {record.format}; leave out --from and --from-dtype")
    for axis, extent in sizes.items():
        if record.sizes.get(axis, extent) != extent:
            raise ArgumentError(
                f"the file says {axis}={record.sizes[axis]}, not {extent}; leave out that --size"
            )


def _is_void(dtype: DType) -> bool:
    return dtype.numpy_dtype is not None and dtype.numpy_dtype.kind == "V" and not dtype.numpy_dtype.names


def _extents(tensor: FileTensor, src: Format, given: Sizes) -> dict[str, int]:
    storage, sizes = storage_of(src), dict(given)
    is_empty_vector = tensor.shape == (0,) and len(src.axes) == 1 and not tensor.is_raw
    is_buffer = len(tensor.shape) == 1 and not is_empty_vector
    if not is_buffer:
        element = storage.element if tensor.dtype.bits == storage.element.bits else tensor.dtype
        sizes |= shown_extents("the array", storage, ArraySpec.dense(tensor.shape, element), sizes)
    missing = [axis for axis in src.axes if axis not in sizes]
    if is_buffer and len(missing) == 1 and missing[0] not in storage.layout.blocked_axes:
        axis = missing.pop()
        sizes[axis] = _extent_that_fills(tensor.nbytes, src, sizes, axis)
    if missing:
        raise ArgumentError(
            f"{src.layout} does not show the extent of {', '.join(missing)} here; "
            f"give --size {','.join(f'{axis}=...' for axis in missing)}"
        )
    nbytes = src.nbytes(sizes)
    has_own_shape = not is_buffer and tensor.dtype.size == storage.element.size
    if has_own_shape and (storage.is_texture or storage.has_gaps) and tensor.shape != src.shape(sizes):
        raise ArgumentError(
            f"it has shape {tensor.shape}, but {src.layout} at {spell_sizes(sizes)} has {src.shape(sizes)}"
        )
    if not _least_bytes(src, sizes) <= tensor.nbytes <= nbytes:
        raise ArgumentError(
            f"it has {tensor.nbytes:,} bytes, but {src} at {spell_sizes(sizes)} takes {nbytes:,}; "
            "check --from, --from-dtype and --size, and that the file is complete"
        )
    return sizes


def _extent_that_fills(nbytes: int, src: Format, sizes: Sizes, axis: str) -> int:
    """As -1 does in a reshape. If none fills the buffer, the next larger one, which will be refused."""

    def taken(extent: int) -> int:
        try:
            return src.nbytes({**sizes, axis: extent})
        except ArgumentError:
            return nbytes + 1

    extent = bisect.bisect_left(range(8 * nbytes + 1), nbytes, key=taken)
    if taken(extent) == taken(extent + 1) == nbytes or not nbytes:
        raise ArgumentError(f"its {nbytes:,} bytes do not show the extent of {axis}; give --size {axis}=...")
    return extent


def _least_bytes(src: Format, sizes: Sizes) -> int:
    """A source with gaps may end right after its last element."""
    storage = storage_of(src)
    if not storage.has_gaps or 0 in sizes.values():
        return src.nbytes(sizes)
    last = src.offset({axis: sizes[axis] - 1 for axis in src.axes}, sizes)
    return ceil_div((last + 1) * storage.element.bits, 8)
