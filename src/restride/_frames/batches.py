"""Reading pictures that differ from one another, or that are resized in two passes or warped, as a task.

Each picture has a record. Neighbours that need the same code make a *batch*, which is one launch. These kernels
store only to a canvas, so for any other destination they fill a float32 NCHW array, which is then converted.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError
from restride._base.lazy import lazy
from restride._codegen.lower.frames.canvas import is_canvas
from restride._codegen.lower.frames.planes import frames_memory
from restride._codegen.lower.frames.records import RECORDS, WEIGHTS
from restride._describe.chunks import Chunk
from restride._describe.job import Job, NewArray, Pass, Within
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._describe.work import Work
from restride._format.sampling import Resampling, Sampling
from restride._frames.tasks import FIRST_FRAME, PICTURES, array_names, plain_part
from restride._plan import ConvertTask, Options, Task, Types, describe_on_host
from restride._runtime.arrays import ArrayType

_PAINTED = "painted"
_MAX_PIXELS = (1 << 31) - (1 << 10)


class Batch(NamedTuple):
    loader: Sampling | Resampling
    arrays: int
    """Of each frame."""
    frames: int
    """For the last batch, all that it has room for."""


def table_name(table: str, batch: int) -> str:
    return f"{table} of batch {batch}"


@dataclass(frozen=True, eq=False)
class BatchesTask(Task):
    tensor: ConvertTask
    """From the pictures to the tensor."""
    batches: tuple[Batch, ...]

    @lazy
    def frame_arrays(self) -> tuple[str, ...]:
        return array_names(sum(each.frames * each.arrays for each in self.batches))

    @lazy
    def arrays(self) -> tuple[str, ...]:  # type: ignore[override]
        return (FIRST_FRAME, *self.tensor.arrays[1:])

    @lazy
    def written(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.tensor.written

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        """The sizes are H, W, and the pictures of each batch."""
        height, width, *counts = sizes
        if any(count * height * width > _MAX_PIXELS for count in counts):
            raise ArgumentError("the result would have over 2**31 pixels; give fewer pictures at a time")
        pictures = ArraySpec.dense(
            (sum(counts), len(self.batches[0].loader.channels), height, width), FLOAT32
        )
        job = self.tensor.describe({**types, SRC: ArrayType(pictures)}, ())
        (whole,) = job.passes
        if job.about.dst.is_texture or not is_canvas(whole.work):
            plain = describe_on_host(pictures, PICTURES, PICTURES, Options()).work
            passes = [
                *self._passes(Pass(plain), _PAINTED, counts),
                whole._replace(arrays={**whole.arrays, SRC: [Within(_PAINTED)]}),
            ]
            job = job._replace(new={**job.new, _PAINTED: NewArray(pictures, is_temporary=True)})
        else:
            passes = list(self._passes(whole, DST, counts))
        tables = [
            table_name(table, index)
            for index, batch in enumerate(self.batches)
            for table in _tables_of(batch)
        ]
        return job._replace(passes=passes, apart=job.apart[1:], tables=tables)

    def _passes(self, whole: Pass, canvas: str, counts: Sequence[int]) -> Iterator[Pass]:
        first, names = 0, iter(self.frame_arrays)
        for index, (batch, count) in enumerate(zip(self.batches, counts, strict=True)):
            part, offsets = (
                plain_part(whole.work, first, first + count) if len(counts) > 1 else Chunk(whole.work)
            )
            own = list(map(Within, itertools.islice(names, batch.frames * batch.arrays)))
            arrays = {
                **whole.arrays,
                **{frames_memory(array): own[array :: batch.arrays] for array in range(batch.arrays)},
                **{table: [Within(table_name(table, index))] for table in _tables_of(batch)},
                SRC: [],
                DST: [Within(canvas, offsets.get(DST, 0))],
            }
            yield Pass(_loaded_by(part, batch.loader), arrays)
            first += count


batches_task = lru_cache(maxsize=256)(BatchesTask)


def _tables_of(batch: Batch) -> tuple[str, ...]:
    return (RECORDS, WEIGHTS) if isinstance(batch.loader, Resampling) else (RECORDS,)


def _loaded_by(work: Work, loader: Sampling | Resampling) -> Work:
    return replace(work, rule=replace(work.rule, loader=loader))
