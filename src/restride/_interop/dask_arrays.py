"""Dask arrays, converted lazily and chunk by chunk."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import dask.array
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from restride import _plan
from restride._base.arithmetic import ceil_div
from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError
from restride._describe.conversion import CHANNELS, OperandSpec
from restride._describe.placement import ArraySpec
from restride._format.formats import Format, as_format, storage_of
from restride._format.storage import Sizes
from restride._interop.arguments import snapshot, with_scales
from restride._interop.dask_chunks import chunk_lengths, cuts_near, runs
from restride._plan import Options, describe_on_host
from restride._runtime.devices import read_device


class _ChunkConversion(NamedTuple):
    src: Format
    dst: Format
    options: Options
    device: str | None

    def run(self, chunk: Any) -> Any:
        is_storage = chunk.ndim == 1 or self.src.is_texture or storage_of(self.src).packing.per_byte > 1
        if is_storage and not chunk.flags.c_contiguous:
            chunk = chunk.copy()
        return _plan.convert(chunk, self.src, self.dst, self.options, device=self.device)

    def within(self, box: Mapping[str, range], sizes: Sizes) -> _ChunkConversion:
        """The same conversion for a box of the tensor."""
        options = self.options._replace(
            sizes={**sizes, **{axis: len(indices) for axis, indices in box.items()}},
            mean=_channels_within(self.options.mean, box),
            std=_channels_within(self.options.std, box),
        )
        src, dst = (_format_within(fmt, box, sizes) for fmt in (self.src, self.dst))
        return self._replace(src=src, dst=dst, options=options)


def convert(
    x: Any, src: str | Format, dst: str | Format, options: Options, out: Any, device: Any, stream: Any
) -> Any:
    src, dst = as_format(src), as_format(dst)
    _check_can_wait(x, out, device, stream)
    operands = _host_operands(src, dst, options)
    given = ArraySpec.dense(x.shape, as_dtype(x.dtype))
    conversion = describe_on_host(given, src, dst, options)
    sizes, result = conversion.sizes, conversion.result
    whole = _ChunkConversion(*snapshot(src, dst, options), None if device is None else "cpu")

    source, target = runs(conversion.src, given, sizes), runs(conversion.dst, result, sizes)
    cuts = {}
    for axis in (axis for axis in source if axis in target):
        blocks = [block for operand in operands for along, block in operand.block if along == axis]
        cuts[axis] = cuts_near(
            x.chunks[source[axis].dimension], source[axis], target[axis], sizes[axis], blocks
        )
    x = x.rechunk(tuple(chunk_lengths(x.shape, source, cuts)))

    # Query planning gives chunks their names only when it optimises.
    x = x.optimize() if hasattr(x, "expr") else x

    name, tasks = f"restride-{tokenize(x, *whole)}", {}
    for numbers in itertools.product(*(range(len(indices) - 1) for indices in cuts.values())):
        box, read, written = {}, [0] * x.ndim, [0] * len(result.shape)
        for (axis, indices), number in zip(cuts.items(), numbers, strict=True):
            box[axis] = range(*indices[number : number + 2])
            read[source[axis].dimension] = written[target[axis].dimension] = number
        part = whole.within(box, sizes)
        if not any(numbers):
            # Raise now what would be raised on a worker.
            describe_on_host(ArraySpec.dense([lengths[0] for lengths in x.chunks], given.dtype), *part[:3])
        tasks[name, *written] = (part.run, (x.name, *read))

    meta = meta_from_array(x if device is None else np.empty(0), len(result.shape), result.dtype.to_numpy())
    chunks = tuple(chunk_lengths(result.shape, target, cuts))
    if hasattr(x, "expr"):
        # With query planning, the only public way from a graph to an array is the one that `persist` takes.
        from_graph, _ = x.__dask_postpersist__()
        return from_graph({**x.__dask_graph__(), **tasks}, meta, chunks, list(tasks), "restride")
    return dask.array.Array(
        HighLevelGraph.from_collections(name, tasks, dependencies=[x]), name, chunks, meta=meta
    )


def _check_can_wait(x: Any, out: Any, device: Any, stream: Any) -> None:
    if out is not None:
        raise ArgumentError("a Dask array is converted later, so it takes no out; use dask.array.store")
    if stream is not None or (device is not None and read_device(device).kind != "cpu"):
        raise ArgumentError(
            'a Dask array is converted where its chunks are; give no stream, and no device but "cpu"'
        )
    if any(map(math.isnan, x.shape)):
        raise ArgumentError("the shape of this Dask array is not known; call its compute_chunk_sizes() first")


def _host_operands(src: Format, dst: Format, options: Options) -> list[OperandSpec]:
    _, operands, _ = _plan.read_call(src, dst, options, None, has_out=False)
    if operands.on_device:
        raise ArgumentError(
            "a mean, a std or scales for a Dask array go to its workers; pass them from the host"
        )
    return [kind.spec(type_) for kind, type_ in zip(operands.kinds, operands.types().values(), strict=True)]


def _channels_within(values: Any, box: Mapping[str, range]) -> Any:
    if CHANNELS not in box or np.size(values) == 1:
        return values
    return values.ravel()[box[CHANNELS].start : box[CHANNELS].stop]


def _format_within(fmt: Format, box: Mapping[str, range], sizes: Sizes) -> Format:
    """Only the chunks at the ends of an axis have its padding, and each has only its own scales."""
    if pad := {
        axis: (before * (box[axis].start == 0), after * (box[axis].stop == sizes[axis]))
        for axis, (before, after) in fmt.pad.items()
        if axis in box
    }:
        fmt = Format(fmt, pad=pad)
    blocks = tuple(
        slice(box[axis].start // block, ceil_div(box[axis].stop, block)) if axis in box else slice(None)
        for axis, block in (fmt.quant.block if fmt.quant else {}).items()
    )
    return with_scales(fmt, lambda values: values[blocks] if np.ndim(values) else values)
